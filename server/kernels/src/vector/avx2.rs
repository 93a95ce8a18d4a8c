use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{FP8_BITS, Integers, Shuffles, Vector, methods};

#[derive(Clone, Copy)]
pub struct Avx2(pub __m256);

impl Avx2 {
    methods! {
        fn bits(self) -> __m256i = _mm256_castps_si256(self.0);
        fn from_bits(bits: __m256i) -> Self = Self(_mm256_castsi256_ps(bits));
        // As `exp2`, for at most zero, and within 1e-4.
        pub fn rough_exp2(self) -> Self = self.exp2_from([0.055_008_93, 0.242_210_96, 0.693_282_9, 1.0]);
        fn masked(self, mask: u32) -> Self = Self::from_bits(_mm256_and_si256(self.bits(), _mm256_set1_epi32(mask as i32)));
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const TILE_ROWS: usize = 6;
    // A Zen 3 stalls on distant prefetches, for up to a third of a step. A Zen 4, which has AVX-512, gains from them.
    const PREFETCHES_NEAR: bool = true;

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn opaque(self) -> Self {
        let mut bits = self.bits();
        std::arch::asm!("/* {0} */", inout(ymm_reg) bits, options(nomem, nostack, preserves_flags));
        Self::from_bits(bits)
    }

    methods! {
        fn splat(value: f32) -> Self = Self(_mm256_set1_ps(value));
        fn load(from: *const f32) -> Self = Self(_mm256_loadu_ps(from));
        fn load_f16(from: *const f16) -> Self = Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast())));
        fn load_bf16(from: *const bf16) -> Self =
            Self::from_bits(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))));
        fn load_fp8(from: *const u8) -> Self = {
            let moved = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
            Self(_mm256_cvtph_ps(_mm_and_si128(moved, _mm_set1_epi16(FP8_BITS as i16))))
        };
        fn load_u8(from: *const u8) -> Self = Self::from_bits(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())));
        fn load_i8(from: *const i8) -> Self = Self::from_bits(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())));
        fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self.0);
        fn halves(self) -> [Self; 2] = [Self::from_bits(_mm256_slli_epi32::<16>(self.bits())), self.masked(0xffff_0000)];
        fn nibbles(self) -> [Self; 2] =
            [self.masked(0x0f0f_0f0f), Self::from_bits(_mm256_srli_epi32::<4>(self.bits())).masked(0x0f0f_0f0f)];
        fn insert_bits(self, source: Self, rotation: u32, mask: u32) -> Self = {
            let right = _mm256_srlv_epi32(source.bits(), _mm256_set1_epi32(rotation as i32));
            let left = _mm256_sllv_epi32(source.bits(), _mm256_set1_epi32(32 - rotation as i32));
            let inserted = Self::from_bits(_mm256_or_si256(right, left)).masked(mask);
            Self::from_bits(_mm256_or_si256(self.bits(), inserted.bits()))
        };
        fn to_float(self) -> Self = Self(_mm256_cvtepi32_ps(self.bits()));
        fn look_up(self, table: &[f32; 16]) -> Self = {
            let low = _mm256_permutevar8x32_ps(Self::load(table.as_ptr()).0, self.bits());
            let high = _mm256_permutevar8x32_ps(Self::load(table.as_ptr().add(8)).0, self.bits());
            Self(_mm256_blendv_ps(low, high, Self::from_bits(_mm256_slli_epi32::<28>(self.bits())).0))
        };
        fn add(self, other: Self) -> Self = Self(_mm256_add_ps(self.0, other.0));
        fn sub(self, other: Self) -> Self = Self(_mm256_sub_ps(self.0, other.0));
        fn mul(self, other: Self) -> Self = Self(_mm256_mul_ps(self.0, other.0));
        fn div(self, other: Self) -> Self = Self(_mm256_div_ps(self.0, other.0));
        fn max(self, other: Self) -> Self = Self(_mm256_max_ps(self.0, other.0));
        fn min(self, other: Self) -> Self = Self(_mm256_min_ps(self.0, other.0));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm256_fmadd_ps(self.0, factor.0, addend.0));
        fn select_at_least(self, bound: Self, then: Self, otherwise: Self) -> Self =
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_GE_OQ>(self.0, bound.0)));
        fn shift_to_exponent(self) -> Self = Self::from_bits(_mm256_slli_epi32::<23>(self.bits()));
        fn first(self) -> f32 = _mm256_cvtss_f32(self.0);
        fn lane_sum(self) -> f32 = {
            let [a, b, c, d, e, f, g, h] = std::mem::transmute::<__m256, [f32; 8]>(self.0);
            ((a + e) + (c + g)) + ((b + f) + (d + h))
        };
        fn lane_max(self) -> f32 = {
            let halves = self.max(self.swap_lanes(2));
            let pairs = halves.max(halves.swap_lanes(1));
            pairs.max(pairs.swap_lanes(0)).first()
        };
    }
}

impl Shuffles for Avx2 {
    methods! {
        fn swap_lanes(self, bit: usize) -> Self = Self(match bit {
            0 => _mm256_permute_ps::<0b10_11_00_01>(self.0),
            1 => _mm256_permute_ps::<0b01_00_11_10>(self.0),
            _ => _mm256_permute2f128_ps::<1>(self.0, self.0),
        });
        fn shuffle_bytes(self, indices: Self) -> Self = Self::from_bits(_mm256_shuffle_epi8(self.bits(), indices.bits()));
        fn interleave(self, high: Self) -> [Self; 2] = [
            Self::from_bits(_mm256_unpacklo_epi8(self.bits(), high.bits())),
            Self::from_bits(_mm256_unpackhi_epi8(self.bits(), high.bits())),
        ];
        fn deinterleave(self, second: Self) -> [Self; 2] = {
            let lows = (self.masked(0x00ff_00ff).bits(), second.masked(0x00ff_00ff).bits());
            let highs = (_mm256_srli_epi16::<8>(self.bits()), _mm256_srli_epi16::<8>(second.bits()));
            [Self::from_bits(_mm256_packus_epi16(lows.0, lows.1)), Self::from_bits(_mm256_packus_epi16(highs.0, highs.1))]
        };
    }
}

impl Integers for Avx2 {
    methods! {
        fn dot_i16(self, other: Self) -> Self = Self::from_bits(_mm256_madd_epi16(self.bits(), other.bits()));
        fn dot_u8(self, signed: Self) -> Self = Self::from_bits(_mm256_maddubs_epi16(self.bits(), signed.bits()));
        fn add_i16(self, other: Self) -> Self = Self::from_bits(_mm256_add_epi16(self.bits(), other.bits()));
        fn add_i32(self, other: Self) -> Self = Self::from_bits(_mm256_add_epi32(self.bits(), other.bits()));
        fn shift_i16(self, bits: i32) -> Self = Self::from_bits(_mm256_sll_epi16(self.bits(), _mm_cvtsi32_si128(bits)));
        fn xor(self, other: Self) -> Self = Self::from_bits(_mm256_xor_si256(self.bits(), other.bits()));
        fn to_i16(self, second: Self) -> Self = {
            let words = _mm256_packs_epi32(_mm256_cvtps_epi32(self.0), _mm256_cvtps_epi32(second.0));
            Self::from_bits(_mm256_permute4x64_epi64::<0b11_01_10_00>(words))
        };
    }
}
