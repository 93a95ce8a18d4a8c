//! Arm's Advanced SIMD, with Armv8.2's dot products.

use std::arch::aarch64::*;
use std::arch::asm;
use std::convert::identity;

use half::{bf16, f16};

use super::{FP8_BITS, Shuffles, Vector, methods};

/// Two registers. With one, a lone row would have too few sums to hide the latency of a multiply-add.
#[derive(Clone, Copy)]
pub struct Neon(pub [float32x4_t; 2]);

/// Evaluates `$body` for the operands' first registers and for their second, each converted by `$view`.
macro_rules! both {
    ($view:ident, $back:ident, $($name:ident = $operand:expr),* => $body:expr) => {
        Neon([
            { $(let $name = $view($operand.0[0]);)* $back($body) },
            { $(let $name = $view($operand.0[1]);)* $back($body) },
        ])
    };
}
macro_rules! floats {
    ($($rest:tt)*) => { both!(identity, identity, $($rest)*) };
}
macro_rules! words {
    ($($rest:tt)*) => { both!(vreinterpretq_u32_f32, vreinterpretq_f32_u32, $($rest)*) };
}
macro_rules! bytes {
    ($($rest:tt)*) => { both!(vreinterpretq_u8_f32, vreinterpretq_f32_u8, $($rest)*) };
}

impl Neon {
    methods! {
        pub fn flip_byte_signs(self) -> Self = bytes!(a = self => veorq_u8(a, vdupq_n_u8(0x80)));
        fn from_i16(values: int16x8_t) -> Self =
            Self([vreinterpretq_f32_s32(vmovl_s16(vget_low_s16(values))), vreinterpretq_f32_s32(vmovl_high_s16(values))]);
        // The intrinsics for these instructions need a newer Rust.
        fn from_f16(values: uint16x8_t) -> Self = {
            let (low, high): (float32x4_t, float32x4_t);
            asm!(
                "fcvtl {low:v}.4s, {values:v}.4h",
                "fcvtl2 {high:v}.4s, {values:v}.8h",
                low = out(vreg) low,
                high = lateout(vreg) high,
                values = in(vreg) values,
                options(pure, nomem, nostack),
            );
            Self([low, high])
        };
    }
}

impl Vector for Neon {
    const LANES: usize = 8;
    // With six, the compiler spills sums.
    const TILE_ROWS: usize = 5;

    #[target_feature(enable = "dotprod")]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    methods! {
        fn splat(value: f32) -> Self = Self([vdupq_n_f32(value); 2]);
        fn load(from: *const f32) -> Self = Self([vld1q_f32(from), vld1q_f32(from.add(4))]);
        fn load_f16(from: *const f16) -> Self = Self::from_f16(vld1q_u16(from.cast()));
        fn load_bf16(from: *const bf16) -> Self = {
            let values = vld1q_u16(from.cast());
            let (low, high) = (vshll_n_u16::<16>(vget_low_u16(values)), vshll_high_n_u16::<16>(values));
            Self([vreinterpretq_f32_u32(low), vreinterpretq_f32_u32(high)])
        };
        fn load_fp8(from: *const u8) -> Self = {
            let moved = vreinterpretq_u16_s16(vshll_n_s8::<7>(vld1_s8(from.cast())));
            Self::from_f16(vandq_u16(moved, vdupq_n_u16(FP8_BITS)))
        };
        fn load_u8(from: *const u8) -> Self = Self::from_i16(vreinterpretq_s16_u16(vmovl_u8(vld1_u8(from))));
        fn load_i8(from: *const i8) -> Self = Self::from_i16(vmovl_s8(vld1_s8(from)));
        fn store(self, to: *mut f32) = {
            vst1q_f32(to, self.0[0]);
            vst1q_f32(to.add(4), self.0[1]);
        };
        fn halves(self) -> [Self; 2] =
            [words!(a = self => vshlq_n_u32::<16>(a)), words!(a = self => vandq_u32(a, vdupq_n_u32(0xffff_0000)))];
        fn nibbles(self) -> [Self; 2] =
            [bytes!(a = self => vandq_u8(a, vdupq_n_u8(0x0f))), bytes!(a = self => vshrq_n_u8::<4>(a))];
        fn insert_bits(self, source: Self, rotation: u32, mask: u32) -> Self = words!(a = self, b = source => {
            // A negative count shifts right.
            let (right, left) = (vdupq_n_s32(-(rotation as i32)), vdupq_n_s32(32 - rotation as i32));
            vorrq_u32(a, vandq_u32(vorrq_u32(vshlq_u32(b, right), vshlq_u32(b, left)), vdupq_n_u32(mask)))
        });
        fn to_float(self) -> Self = floats!(a = self => vcvtq_f32_s32(vreinterpretq_s32_f32(a)));
        fn look_up(self, table: &[f32; 16]) -> Self = {
            // The places of an entry's four bytes.
            let places = words!(a = self => vmlaq_n_u32(vdupq_n_u32(0x0302_0100), a, 0x0404_0404));
            let table = table.as_ptr().cast::<uint8x16x4_t>().read_unaligned();
            bytes!(a = places => vqtbl4q_u8(table, a))
        };
        fn add(self, other: Self) -> Self = floats!(a = self, b = other => vaddq_f32(a, b));
        fn sub(self, other: Self) -> Self = floats!(a = self, b = other => vsubq_f32(a, b));
        fn mul(self, other: Self) -> Self = floats!(a = self, b = other => vmulq_f32(a, b));
        fn div(self, other: Self) -> Self = floats!(a = self, b = other => vdivq_f32(a, b));
        // Neither `fmax` nor `fmaxnm` treats NaN as the trait says.
        fn max(self, other: Self) -> Self = floats!(a = self, b = other => vbslq_f32(vcgtq_f32(a, b), a, b));
        fn min(self, other: Self) -> Self = floats!(a = self, b = other => vbslq_f32(vcltq_f32(a, b), a, b));
        fn mul_add(self, factor: Self, addend: Self) -> Self =
            floats!(a = self, b = factor, c = addend => vfmaq_f32(c, a, b));
        fn select_at_least(self, bound: Self, then: Self, otherwise: Self) -> Self =
            floats!(a = self, b = bound, c = then, d = otherwise => vbslq_f32(vcgeq_f32(a, b), c, d));
        fn shift_to_exponent(self) -> Self = words!(a = self => vshlq_n_u32::<23>(a));
        fn first(self) -> f32 = vgetq_lane_f32::<0>(self.0[0]);
        fn lane_sum(self) -> f32 = vaddvq_f32(vaddq_f32(self.0[0], self.0[1]));
        fn lane_max(self) -> f32 = vmaxnmvq_f32(vmaxnmq_f32(self.0[0], self.0[1]));
    }
}

impl Shuffles for Neon {
    methods! {
        fn swap_lanes(self, bit: usize) -> Self = match bit {
            0 => floats!(a = self => vrev64q_f32(a)),
            1 => floats!(a = self => vextq_f32::<2>(a, a)),
            _ => Self([self.0[1], self.0[0]]),
        };
        fn shuffle_bytes(self, indices: Self) -> Self = {
            let table = vreinterpretq_u8_f32(self.0[0]);
            bytes!(a = indices => vqtbl1q_u8(table, a))
        };
        fn interleave(self, high: Self) -> [Self; 2] =
            [bytes!(a = self, b = high => vzip1q_u8(a, b)), bytes!(a = self, b = high => vzip2q_u8(a, b))];
        fn deinterleave(self, second: Self) -> [Self; 2] =
            [bytes!(a = self, b = second => vuzp1q_u8(a, b)), bytes!(a = self, b = second => vuzp2q_u8(a, b))];
    }
}
