//! x86's instructions that multiply pairs of 16-bit numbers.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::Arithmetic;
use crate::vector::{Integers, Vector, avx2::Avx2, avx512::Avx512, methods};

/// `vpmaddwd`: two `i16` products a lane at once. With its addition it still does half as much again as `vfmadd`.
/// At 512 bits the two would share the same ports, and gain nothing.
pub struct DotI16;

impl Arithmetic for DotI16 {
    type Vector = Avx2;
    type Stored = i16;
    type Operand = Avx2;
    const DEPTH: usize = 2;
    const INT16: bool = true;

    #[inline(always)]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        Avx2::vectorize(body)
    }

    methods! {
        fn pack_line(to: *mut f32, low: Avx2, high: Avx2) = {
            let words = _mm256_packs_epi32(_mm256_cvtps_epi32(low.0), _mm256_cvtps_epi32(high.0));
            Avx2::from_bits(_mm256_permute4x64_epi64::<0b11_01_10_00>(words)).store(to);
        };
        fn broadcast(word: *const f32) -> Avx2 = Avx2::splat(*word);
        fn load(from: *const i16) -> [Avx2; 2] = from.cast::<[Avx2; 2]>().read_unaligned();
        fn multiply_add(sum: Avx2, x: Avx2, w: Avx2) -> Avx2 = sum.add_i32(w.dot_i16(x)).opaque();
    }
}

/// `vdpbf16ps`: two `bf16` products a lane at once, summed in `f32`. Activations are rounded to `bf16` for it.
pub struct DotBf16;

impl Arithmetic for DotBf16 {
    type Vector = Avx512;
    type Stored = bf16;
    type Operand = __m512bh;
    const DEPTH: usize = 2;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    methods! {
        fn pack_line(to: *mut f32, low: Avx512, high: Avx512) =
            to.cast::<__m512bh>().write_unaligned(_mm512_cvtne2ps_pbh(high.0, low.0));
        fn pack_pair(even: Avx512, odd: Avx512) -> Avx512 = {
            let order = transmute::<[u32; 16], __m512i>(std::array::from_fn(|lane| 0x0010_0000 + 0x0001_0001 * lane as u32));
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(odd.0, even.0));
            Avx512::from_bits(_mm512_permutexvar_epi16(order, halves))
        };
        fn exp2_operand(x: Avx512) -> Avx512 = {
            // A cubic is within 1e-4. Results stay normal or become zero, since subnormal ones are slow on some CPUs.
            let fraction = Avx512(_mm512_sub_ps(x.0, _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF }>(x.0)));
            let mut power = Avx512::splat(0.077_068);
            for coefficient in [0.227_644, 0.695_117, 1.0] {
                power = power.mul_add(fraction, Avx512::splat(coefficient));
            }
            let normal = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(x.0, _mm512_set1_ps(-126.0));
            Avx512(_mm512_maskz_scalef_ps(normal, power.0, x.0))
        };
        fn broadcast(word: *const f32) -> __m512bh = transmute::<__m512, __m512bh>(_mm512_set1_ps(*word));
        fn load(from: *const bf16) -> [__m512bh; 2] = from.cast::<[__m512bh; 2]>().read_unaligned();
        fn multiply_add(sum: Avx512, x: __m512bh, w: __m512bh) -> Avx512 = Avx512(_mm512_dpbf16_ps(sum.0, x, w));
    }
}
