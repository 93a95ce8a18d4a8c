//! The vector trait that every kernel is written against, and the functions built on it.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

use std::f32::consts::{LN_2, LOG2_E};

use half::{bf16, f16};

use crate::ffi::c_enum;

c_enum! {
    /// An instruction set. Each includes those before it that are of its architecture.
    #[derive(Clone, Copy, PartialEq)]
    pub enum Level {
        Portable,
        Avx2,
        Avx512,
        Avx512Vnni,
        Avx512Bf16,
        Neon,
    }
}

impl Level {
    /// Whether this CPU has it.
    pub fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Self::Avx2.is_available() && has!("avx512f") && has!("avx512bw") && has!("avx512vl"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => Self::Avx512.is_available() && has!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => Self::Avx512Vnni.is_available() && has!("avx512bf16"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            _ => false,
        }
    }
}

/// A register of `f32` lanes. Its methods are only fast inside [`Vector::vectorize`].
pub trait Vector: Copy + 'static {
    const LANES: usize;
    /// The most rows of two accumulators that leave registers for the operands.
    const TILE_ROWS: usize;
    /// Whether rotated weights are best prefetched only a few cache lines ahead.
    const PREFETCHES_NEAR: bool = false;

    /// Calls `body`, which must be `#[inline(always)]`, with this level's instructions enabled.
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn load_f16(from: *const f16) -> Self;
    unsafe fn load_bf16(from: *const bf16) -> Self;
    /// As [`fp8_as_f16`].
    unsafe fn load_fp8(from: *const u8) -> Self;
    /// Each lane's bits are one byte, as an integer.
    unsafe fn load_u8(from: *const u8) -> Self;
    unsafe fn load_i8(from: *const i8) -> Self;
    unsafe fn store(self, to: *mut f32);

    /// The `bf16` in each lane's low half, and that in its high half.
    unsafe fn halves(self) -> [Self; 2];
    /// The low and the high four bits of each byte.
    unsafe fn nibbles(self) -> [Self; 2];
    /// `self | source.rotate_right(rotation) & mask`, on each lane's bits.
    unsafe fn insert_bits(self, source: Self, rotation: u32, mask: u32) -> Self;
    /// Of lanes whose bits are integers, as in `look_up`.
    unsafe fn to_float(self) -> Self;
    unsafe fn look_up(self, table: &[f32; 16]) -> Self;

    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    unsafe fn div(self, other: Self) -> Self;
    /// `other` if either is NaN.
    unsafe fn max(self, other: Self) -> Self;
    /// `other` if either is NaN.
    unsafe fn min(self, other: Self) -> Self;
    /// `self * factor + addend`
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `if self >= bound { then } else { otherwise }`
    unsafe fn select_at_least(self, bound: Self, then: Self, otherwise: Self) -> Self;
    /// Shifts each lane's bits left by 23, which makes the low nine its sign and exponent.
    unsafe fn shift_to_exponent(self) -> Self;

    unsafe fn first(self) -> f32;
    unsafe fn lane_sum(self) -> f32;
    unsafe fn lane_max(self) -> f32;

    /// Itself, but hidden from the compiler, which would reorder sums or repeat shuffles, for the worse.
    #[inline(always)]
    unsafe fn opaque(self) -> Self {
        self
    }

    /// Within 3e-7 of the result. Exactly 1 at 0, and exactly 0 from -127 down, so masked scores add nothing.
    #[inline(always)]
    unsafe fn exp2(self) -> Self {
        Self::splat(127.0).min(self).exp2_below_128()
    }

    #[inline(always)]
    unsafe fn exp2_below_128(self) -> Self {
        self.exp2_from([1.326_473e-3, 9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, LN_2 - 2.4e-7, 1.0])
    }

    /// With a `polynomial` that is close to `2^x` from -0.5 to 0.5.
    #[inline(always)]
    unsafe fn exp2_from<const N: usize>(self, coefficients: [f32; N]) -> Self {
        // Adding 1.5 * 2^23 rounds to a whole number and leaves it, with the exponent's bias, in the low bits.
        let rounder = Self::splat(12_582_912.0 + 127.0);
        let x = Self::splat(-127.0).max(self);
        let shifted = x.add(rounder);
        x.sub(shifted.sub(rounder)).polynomial(coefficients).mul(shifted.shift_to_exponent())
    }

    /// The highest power's coefficient is first.
    #[inline(always)]
    unsafe fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut sum = Self::splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            sum = sum.mul_add(self, Self::splat(coefficient));
        }
        sum
    }

    #[inline(always)]
    unsafe fn exp(self) -> Self {
        self.mul(Self::splat(LOG2_E)).exp2()
    }

    #[inline(always)]
    unsafe fn abs(self) -> Self {
        Self::splat(0.0).sub(self).max(self)
    }

    /// `self * sigmoid(gate)`
    #[inline(always)]
    unsafe fn gated_by(self, gate: Self) -> Self {
        self.div(gate.mul(Self::splat(-LOG2_E)).exp2().add(Self::splat(1.0)))
    }

    /// `cap * tanh(self / cap)`
    #[inline(always)]
    unsafe fn soft_cap(self, cap: f32) -> Self {
        Self::splat(2.0 * cap).gated_by(self.mul(Self::splat(2.0 / cap))).sub(Self::splat(cap))
    }
}

/// A register whose lanes and bytes can be moved. It has eight lanes or sixteen.
pub trait Shuffles: Vector {
    /// Exchanges the lanes whose indices differ in `bit` alone.
    unsafe fn swap_lanes(self, bit: usize) -> Self;
    /// For each of `indices`, that one of the sixteen bytes that `self` repeats.
    unsafe fn shuffle_bytes(self, indices: Self) -> Self;
    /// Pairs of a byte and one of `high`: from the first eight of every sixteen, and from the last eight.
    unsafe fn interleave(self, high: Self) -> [Self; 2];
    /// Undoes that.
    unsafe fn deinterleave(self, second: Self) -> [Self; 2];

    /// The Walsh-Hadamard transform of the lanes, without its normalization.
    #[inline(always)]
    unsafe fn hadamard(self) -> Self {
        let eight = self.butterflies::<0>().butterflies::<1>().butterflies::<2>();
        if Self::LANES > 8 { eight.butterflies::<3>() } else { eight }
    }

    /// Replaces each pair of lanes that `swap_lanes` would exchange by their sum and their difference.
    #[inline(always)]
    unsafe fn butterflies<const BIT: usize>(self) -> Self {
        let signs = const {
            let (mut signs, mut lane) = ([1.0; 16], 0);
            while lane < signs.len() {
                signs[lane] -= (2 * (lane >> BIT & 1)) as f32;
                lane += 1;
            }
            signs
        };
        self.mul_add(Self::load(signs.as_ptr()), self.swap_lanes(BIT))
    }
}

/// A register taken as integers, with x86's instructions for them.
#[cfg(target_arch = "x86_64")]
pub trait Integers: Shuffles {
    /// Products of `i16`, summed in pairs to `i32`.
    unsafe fn dot_i16(self, other: Self) -> Self;
    /// Products of `u8` and `i8`, summed in pairs to `i16`. It saturates.
    unsafe fn dot_u8(self, signed: Self) -> Self;
    unsafe fn add_i16(self, other: Self) -> Self;
    unsafe fn add_i32(self, other: Self) -> Self;
    /// To the left.
    unsafe fn shift_i16(self, bits: i32) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    /// The lanes of both, in order, each rounded to the nearest `i16`.
    unsafe fn to_i16(self, second: Self) -> Self;
}

/// The value of a `float8_e4m3fn` over 256: its bits, moved. Its NaN becomes a number.
#[inline(always)]
pub fn fp8_as_f16(code: u8) -> f16 {
    f16::from_bits((i16::from(code as i8) << 7) as u16 & FP8_BITS)
}
const FP8_BITS: u16 = 0xbf80;

/// The largest of `values`, which are a whole number of pairs of vectors.
#[inline(always)]
pub unsafe fn max_of<V: Vector>(values: &[f32]) -> f32 {
    let [mut low, mut high] = [V::splat(f32::NEG_INFINITY); 2];
    for lanes in values.chunks_exact(2 * V::LANES) {
        [low, high] = [V::load(lanes.as_ptr()).max(low), V::load(lanes.as_ptr().add(V::LANES)).max(high)];
    }
    low.max(high).lane_max()
}

/// The largest absolute value. They are compared as bits, so that a NaN is not lost.
#[inline(always)]
pub fn absmax(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
}

/// The nearest whole number to a `value` below 2^22. Adding 1.5 * 2^23 leaves it in the low bits, and vectorizes well.
#[inline(always)]
pub fn round(value: f32) -> i32 {
    const ROUNDER: f32 = 12_582_912.0;
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Writes `Vector` methods from `fn name(arguments) -> type = expression;` lines.
macro_rules! methods {
    ($($vis:vis fn $name:ident($($arguments:tt)*) $(-> $result:ty)? = $body:expr;)*) => {
        $(#[inline(always)] $vis unsafe fn $name($($arguments)*) $(-> $result)? { $body })*
    };
}
pub(crate) use methods;

#[cfg(test)]
mod tests {
    use super::{Vector, portable::Portable};

    fn exp2(x: f32) -> f32 {
        // SAFETY: the portable level runs anywhere.
        unsafe { Portable::splat(x).exp2().lane_max() }
    }

    #[test]
    fn exp2_is_accurate_and_exact_where_masking_needs_it() {
        for step in -12_000..12_000 {
            let x = step as f32 / 100.3;
            let error = (f64::from(exp2(x)) / f64::from(x).exp2() - 1.0).abs();
            assert!(error < 3e-7, "2^{x} is off by {error}");
        }
        assert_eq!([exp2(0.0), exp2(-127.0), exp2(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
    }
}
