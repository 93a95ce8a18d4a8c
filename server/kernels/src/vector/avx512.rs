use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{FP8_BITS, Integers, Shuffles, Vector, methods};

#[derive(Clone, Copy)]
pub struct Avx512(pub __m512);

impl Avx512 {
    methods! {
        pub fn bits(self) -> __m512i = _mm512_castps_si512(self.0);
        pub fn from_bits(bits: __m512i) -> Self = Self(_mm512_castsi512_ps(bits));
        // As `exp2`, for at most zero, and within 1e-4. Results are normal or zero: subnormal ones are slow on some CPUs.
        pub fn rough_exp2(self) -> Self = {
            let fraction = self.sub(Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF }>(self.0)));
            let normal = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(self.0, _mm512_set1_ps(-126.0));
            Self(_mm512_maskz_scalef_ps(normal, fraction.polynomial([0.077_068, 0.227_644, 0.695_117, 1.0]).0, self.0))
        };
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
        fn swap_lanes(self, bit: usize) -> Self = Self(match bit {
            0 => _mm512_permute_ps::<0b10_11_00_01>(self.0),
            1 => _mm512_permute_ps::<0b01_00_11_10>(self.0),
            2 => _mm512_shuffle_f32x4::<0b10_11_00_01>(self.0, self.0),
            _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(self.0, self.0),
        });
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
        fn shift_i16(self, bits: i32) -> Self = Self::from_bits(_mm512_sll_epi16(self.bits(), _mm_cvtsi32_si128(bits)));
        fn xor(self, other: Self) -> Self = Self::from_bits(_mm512_xor_si512(self.bits(), other.bits()));
        fn to_i16(self, second: Self) -> Self = {
            let words = _mm512_packs_epi32(_mm512_cvtps_epi32(self.0), _mm512_cvtps_epi32(second.0));
            Self::from_bits(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), words))
        };
    }
}
