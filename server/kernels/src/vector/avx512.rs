use std::arch::x86_64::*;
use std::mem::transmute;

use half::{bf16, f16};

use super::{Vector, methods};
use crate::arithmetic::Arithmetic;

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

impl Vector for Avx512 {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
    unsafe fn enter<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    methods! {
        fn splat(value: f32) -> Self = Self(_mm512_set1_ps(value));
        fn load(from: *const f32) -> Self = Self(_mm512_loadu_ps(from));
        fn load_f16(from: *const f16) -> Self = Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
        fn load_bf16(from: *const bf16) -> Self = {
            let widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(widened)))
        };
        fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self.0);
        fn add(self, other: Self) -> Self = Self(_mm512_add_ps(self.0, other.0));
        fn sub(self, other: Self) -> Self = Self(_mm512_sub_ps(self.0, other.0));
        fn mul(self, other: Self) -> Self = Self(_mm512_mul_ps(self.0, other.0));
        fn div(self, other: Self) -> Self = Self(_mm512_div_ps(self.0, other.0));
        fn max(self, other: Self) -> Self = Self(_mm512_max_ps(self.0, other.0));
        fn min(self, other: Self) -> Self = Self(_mm512_min_ps(self.0, other.0));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm512_fmadd_ps(self.0, factor.0, addend.0));
        fn select_at_least(self, bound: Self, then: Self, otherwise: Self) -> Self =
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GE_OQ>(self.0, bound.0), otherwise.0, then.0));
        fn shift_to_exponent(self) -> Self =
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))));
        fn first(self) -> f32 = _mm512_cvtss_f32(self.0);
        fn lane_sum(self) -> f32 = _mm512_reduce_add_ps(self.0);
        fn lane_max(self) -> f32 = _mm512_reduce_max_ps(self.0);
    }
}

/// `vdpbf16ps`: two `bf16` products a lane at once, summed in `f32`. Activations are rounded to `bf16` for it.
pub struct PairDot;

impl Arithmetic for PairDot {
    type Vector = Avx512;
    type Stored = bf16;
    type Operand = __m512bh;
    const DEPTH: usize = 2;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
    unsafe fn enter<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    methods! {
        fn stage(to: *mut f32, low: Avx512, high: Avx512) =
            to.cast::<__m512bh>().write_unaligned(_mm512_cvtne2ps_pbh(high.0, low.0));
        fn broadcast(cell: *const f32) -> __m512bh = transmute::<__m512, __m512bh>(_mm512_set1_ps(*cell));
        fn load(from: *const bf16) -> __m512bh = from.cast::<__m512bh>().read_unaligned();
        fn multiply_add(sum: Avx512, x: __m512bh, w: __m512bh) -> Avx512 = Avx512(_mm512_dpbf16_ps(sum.0, x, w));
    }
}
