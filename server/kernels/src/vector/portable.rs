//! Plain Rust on four lanes, which the compiler maps to SSE2 or NEON.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Vector, fp8_as_f16, methods};

#[derive(Clone, Copy)]
pub struct Portable([f32; 4]);

impl Portable {
    #[inline(always)]
    fn zip(self, other: Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|lane| combine(self.0[lane], other.0[lane])))
    }

    #[inline(always)]
    fn map_bits(self, change: impl Fn(u32) -> u32) -> Self {
        Self(from_fn(|lane| f32::from_bits(change(self.0[lane].to_bits()))))
    }
}

/// `f16::to_f32` for finite values, without its branches: move the bits, then rescale the exponent.
#[inline(always)]
fn widen(value: f16) -> f32 {
    let bits = u32::from(value.to_bits());
    f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23)
}

impl Vector for Portable {
    const LANES: usize = 4;
    const TILE_ROWS: usize = 5;

    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    methods! {
        fn splat(value: f32) -> Self = Self([value; 4]);
        fn load(from: *const f32) -> Self = Self(*from.cast());
        fn load_f16(from: *const f16) -> Self = Self(from_fn(|lane| widen(*from.add(lane))));
        fn load_bf16(from: *const bf16) -> Self =
            Self(from_fn(|lane| f32::from_bits(u32::from((*from.add(lane)).to_bits()) << 16)));
        fn load_fp8(from: *const u8) -> Self = Self(from_fn(|lane| widen(fp8_as_f16(*from.add(lane)))));
        fn load_u8(from: *const u8) -> Self = Self(from_fn(|lane| f32::from_bits((*from.add(lane)).into())));
        fn load_i8(from: *const i8) -> Self = Self(from_fn(|lane| f32::from_bits(i32::from(*from.add(lane)) as u32)));
        fn store(self, to: *mut f32) = *to.cast() = self.0;
        fn halves(self) -> [Self; 2] = [self.map_bits(|bits| bits << 16), self.map_bits(|bits| bits & 0xffff_0000)];
        fn nibbles(self) -> [Self; 2] =
            [self.map_bits(|bits| bits & 0x0f0f_0f0f), self.map_bits(|bits| bits >> 4 & 0x0f0f_0f0f)];
        fn insert_bits(self, source: Self, rotation: u32, mask: u32) -> Self =
            self.zip(source, |a, b| f32::from_bits(a.to_bits() | b.to_bits().rotate_right(rotation) & mask));
        fn to_float(self) -> Self = self.map_bits(|bits| (bits as i32 as f32).to_bits());
        fn look_up(self, table: &[f32; 16]) -> Self = self.map_bits(|bits| table[bits as usize % 16].to_bits());
        fn add(self, other: Self) -> Self = self.zip(other, |a, b| a + b);
        fn sub(self, other: Self) -> Self = self.zip(other, |a, b| a - b);
        fn mul(self, other: Self) -> Self = self.zip(other, |a, b| a * b);
        fn div(self, other: Self) -> Self = self.zip(other, |a, b| a / b);
        fn max(self, other: Self) -> Self = self.zip(other, |a, b| if a > b { a } else { b });
        fn min(self, other: Self) -> Self = self.zip(other, |a, b| if a < b { a } else { b });
        fn mul_add(self, factor: Self, addend: Self) -> Self = self.mul(factor).add(addend);
        fn select_at_least(self, bound: Self, then: Self, otherwise: Self) -> Self =
            Self(from_fn(|lane| if self.0[lane] >= bound.0[lane] { then.0[lane] } else { otherwise.0[lane] }));
        fn shift_to_exponent(self) -> Self = self.map_bits(|bits| bits << 23);
        fn first(self) -> f32 = self.0[0];
        fn lane_sum(self) -> f32 = (self.0[0] + self.0[2]) + (self.0[1] + self.0[3]);
        fn lane_max(self) -> f32 = self.0[0].max(self.0[2]).max(self.0[1].max(self.0[3]));
    }
}
