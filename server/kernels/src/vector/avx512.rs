use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{FP8_BITS, Integers, Shuffles, Vector, methods};

#[derive(Clone, Copy)]
pub struct Avx512(pub __m512);

impl Avx512 {
    methods! {
        pub fn bits(self) -> __m512i = _mm512_castps_si512(self.0);
        pub fn from_bits(bits: __m512i) -> Self = Self(_mm512_castsi512_ps(bits));
        fn masked(self, mask: u32) -> Self = Self::from_bits(_mm512_and_si512(self.bits(), _mm512_set1_epi32(mask as i32)));
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn opaque(self) -> Self {
        let mut bits = self.bits();
        std::arch::asm!("/* {0} */", inout(zmm_reg) bits, options(nomem, nostack, preserves_flags));
        Self::from_bits(bits)
    }

    methods! {
        fn splat(value: f32) -> Self = Self(_mm512_set1_ps(value));
        fn load(from: *const f32) -> Self = Self(_mm512_loadu_ps(from));
        fn load_f16(from: *const f16) -> Self = Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
        fn load_bf16(from: *const bf16) -> Self =
            Self::from_bits(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))));
        fn load_fp8(from: *const u8) -> Self = {
            let moved = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            Self(_mm512_cvtph_ps(_mm256_and_si256(moved, _mm256_set1_epi16(FP8_BITS as i16))))
        };
        fn load_u8(from: *const u8) -> Self = Self::from_bits(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())));
        fn load_i8(from: *const i8) -> Self = Self::from_bits(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())));
        fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self.0);
        fn halves(self) -> [Self; 2] = [Self::from_bits(_mm512_slli_epi32::<16>(self.bits())), self.masked(0xffff_0000)];
        fn nibbles(self) -> [Self; 2] =
            [self.masked(0x0f0f_0f0f), Self::from_bits(_mm512_srli_epi32::<4>(self.bits())).masked(0x0f0f_0f0f)];
        fn insert_bits(self, source: Self, rotation: u32, mask: u32) -> Self = {
            let rotated = Self::from_bits(_mm512_rorv_epi32(source.bits(), _mm512_set1_epi32(rotation as i32)));
            Self::from_bits(_mm512_or_si512(self.bits(), rotated.masked(mask).bits()))
        };
        fn to_float(self) -> Self = Self(_mm512_cvtepi32_ps(self.bits()));
        fn look_up(self, table: &[f32; 16]) -> Self = Self(_mm512_permutexvar_ps(self.bits(), Self::load(table.as_ptr()).0));
        fn add(self, other: Self) -> Self = Self(_mm512_add_ps(self.0, other.0));
        fn sub(self, other: Self) -> Self = Self(_mm512_sub_ps(self.0, other.0));
        fn mul(self, other: Self) -> Self = Self(_mm512_mul_ps(self.0, other.0));
        fn div(self, other: Self) -> Self = Self(_mm512_div_ps(self.0, other.0));
        fn max(self, other: Self) -> Self = Self(_mm512_max_ps(self.0, other.0));
        fn min(self, other: Self) -> Self = Self(_mm512_min_ps(self.0, other.0));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm512_fmadd_ps(self.0, factor.0, addend.0));
        fn select_at_least(self, bound: Self, then: Self, otherwise: Self) -> Self =
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GE_OQ>(self.0, bound.0), otherwise.0, then.0));
        fn shift_to_exponent(self) -> Self = Self::from_bits(_mm512_slli_epi32::<23>(self.bits()));
        fn first(self) -> f32 = _mm512_cvtss_f32(self.0);
        fn lane_sum(self) -> f32 = _mm512_reduce_add_ps(self.0);
        fn lane_max(self) -> f32 = _mm512_reduce_max_ps(self.0);
    }
}

impl Shuffles for Avx512 {
    methods! {
        fn shuffle_bytes(self, indices: Self) -> Self = Self::from_bits(_mm512_shuffle_epi8(self.bits(), indices.bits()));
        fn interleave(self, high: Self) -> [Self; 2] = [
            Self::from_bits(_mm512_unpacklo_epi8(self.bits(), high.bits())),
            Self::from_bits(_mm512_unpackhi_epi8(self.bits(), high.bits())),
        ];
        fn deinterleave(self, second: Self) -> [Self; 2] = {
            let lows = (self.masked(0x00ff_00ff).bits(), second.masked(0x00ff_00ff).bits());
            let highs = (_mm512_srli_epi16::<8>(self.bits()), _mm512_srli_epi16::<8>(second.bits()));
            [Self::from_bits(_mm512_packus_epi16(lows.0, lows.1)), Self::from_bits(_mm512_packus_epi16(highs.0, highs.1))]
        };
    }
}

impl Integers for Avx512 {
    methods! {
        fn dot_i16(self, other: Self) -> Self = Self::from_bits(_mm512_madd_epi16(self.bits(), other.bits()));
        fn dot_u8(self, signed: Self) -> Self = Self::from_bits(_mm512_maddubs_epi16(self.bits(), signed.bits()));
        fn add_i16(self, other: Self) -> Self = Self::from_bits(_mm512_add_epi16(self.bits(), other.bits()));
        fn add_i32(self, other: Self) -> Self = Self::from_bits(_mm512_add_epi32(self.bits(), other.bits()));
    }
}
