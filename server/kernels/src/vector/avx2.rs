use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Vector, methods};

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

impl Vector for Avx2 {
    const LANES: usize = 8;
    const TILE_ROWS: usize = 6;

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enter<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    methods! {
        fn splat(value: f32) -> Self = Self(_mm256_set1_ps(value));
        fn load(from: *const f32) -> Self = Self(_mm256_loadu_ps(from));
        fn load_f16(from: *const f16) -> Self = Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast())));
        fn load_bf16(from: *const bf16) -> Self = {
            let widened = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(widened)))
        };
        fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self.0);
        fn add(self, other: Self) -> Self = Self(_mm256_add_ps(self.0, other.0));
        fn sub(self, other: Self) -> Self = Self(_mm256_sub_ps(self.0, other.0));
        fn mul(self, other: Self) -> Self = Self(_mm256_mul_ps(self.0, other.0));
        fn div(self, other: Self) -> Self = Self(_mm256_div_ps(self.0, other.0));
        fn max(self, other: Self) -> Self = Self(_mm256_max_ps(self.0, other.0));
        fn min(self, other: Self) -> Self = Self(_mm256_min_ps(self.0, other.0));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm256_fmadd_ps(self.0, factor.0, addend.0));
        fn select_at_least(self, bound: Self, then: Self, otherwise: Self) -> Self =
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_GE_OQ>(self.0, bound.0)));
        fn shift_to_exponent(self) -> Self =
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))));
        fn first(self) -> f32 = _mm256_cvtss_f32(self.0);
        fn lane_sum(self) -> f32 = {
            let [a, b, c, d, e, f, g, h] = std::mem::transmute::<__m256, [f32; 8]>(self.0);
            ((a + e) + (c + g)) + ((b + f) + (d + h))
        };
        fn lane_max(self) -> f32 = {
            let halves = self.max(Self(_mm256_permute2f128_ps::<1>(self.0, self.0)));
            let pairs = halves.max(Self(_mm256_permute_ps::<0b01_00_11_10>(halves.0)));
            pairs.max(Self(_mm256_permute_ps::<0b10_11_00_01>(pairs.0))).first()
        };
    }
}
