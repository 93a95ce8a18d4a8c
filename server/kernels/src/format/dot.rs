//! The ways to sum a block of codes times activations.

use std::marker::PhantomData;

use crate::vector::{Vector, absmax, methods};

/// The codes of `DEPTH` columns for a panel's two vectors of outputs.
#[derive(Clone, Copy)]
pub struct Step {
    /// `[2 * LANES][DEPTH]` bytes, or `[LANES][DEPTH]` with the second vector in the high nibbles.
    pub codes: *const u8,
    /// Where codes have five or six bits: `[LANES][DEPTH]` bytes, which several steps share. From bit `shift` on they
    /// hold what the first vector has above its nibbles, and then what the second has.
    pub high_bits: *const u8,
    pub shift: u32,
}

impl Step {
    /// Codes of five or six `bits`, from the vectors at `codes` and at `high_bits`.
    #[inline(always)]
    pub unsafe fn join<V: Vector>(self, bits: usize, codes: V, high_bits: V) -> [V; 2] {
        let (extra, [low, high]) = (bits as u32 - 4, codes.nibbles());
        let mask = ((1 << extra) - 1) * 0x1010_1010;
        [
            low.insert_bits(high_bits, (self.shift + 28) % 32, mask),
            high.insert_bits(high_bits, (self.shift + extra + 28) % 32, mask),
        ]
    }
}

/// A four-byte word holds `DEPTH` activations.
pub trait Dot: 'static {
    type Vector: Vector;
    type Codes: Codes;
    /// 1 keeps activations as they are. 4 rounds each block of them to bytes.
    const DEPTH: usize;
    /// The rows of a tile whose registers `multiply_add` takes for itself.
    const RESERVED_ROWS: usize = 0;
    /// With a total beside each sum.
    const TILE_ROWS: usize = Self::Vector::TILE_ROWS - Self::RESERVED_ROWS;
    /// Whether a sum is an `i32`, which may start from any value.
    const WIDE_SUMS: bool = false;
    /// Whether a block's steps are written out, because the compiler would leave a loop that works out their shifts.
    const UNROLLS: bool = false;
    /// `load` gives `value / UNIT + OFFSET`, if that is how codes become bytes. Only those with a factor have a unit.
    const UNIT: f32 = 1.0;
    const OFFSET: i32 = 0;

    /// What is rounded to 127 in a block of activations.
    #[inline(always)]
    fn range(block: &[f32]) -> f32 {
        absmax(block)
    }

    /// As [`Vector::vectorize`].
    #[inline(always)]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        Self::Vector::vectorize(body)
    }
    unsafe fn load(step: Step) -> [Self::Vector; 2];
    /// A sum takes one block, and starts with no bits set unless it is wide.
    unsafe fn multiply_add(sum: Self::Vector, word: Self::Vector, codes: Self::Vector) -> Self::Vector;
    unsafe fn total(sum: Self::Vector) -> Self::Vector;
}

pub trait Codes: 'static {
    const BITS: usize;
    /// What `widen`'s results are to be multiplied by.
    const SCALE: f32 = 1.0;
    /// Whether `Weight::factor` applies.
    const HAS_FACTOR: bool = false;
    fn value(code: u8) -> f32;
    /// A step of one column.
    unsafe fn widen<V: Vector>(step: Step) -> [V; 2];
}

pub struct Int4;
/// Integers of five or six bits.
pub struct Int<const BITS: usize>;
pub struct Int8;
pub struct Nf4;
pub struct Fp4;
pub struct Fp8;

impl Codes for Int4 {
    const BITS: usize = 4;

    fn value(code: u8) -> f32 {
        code.into()
    }

    #[inline(always)]
    unsafe fn widen<V: Vector>(step: Step) -> [V; 2] {
        let [low, high] = V::load_u8(step.codes).nibbles();
        [low.to_float(), high.to_float()]
    }
}

impl<const BITS: usize> Codes for Int<BITS> {
    const BITS: usize = BITS;

    fn value(code: u8) -> f32 {
        code.into()
    }

    #[inline(always)]
    unsafe fn widen<V: Vector>(step: Step) -> [V; 2] {
        let [low, high] = step.join(BITS, V::load_u8(step.codes), V::load_u8(step.high_bits));
        [low.to_float(), high.to_float()]
    }
}

impl Codes for Int8 {
    const BITS: usize = 8;

    fn value(code: u8) -> f32 {
        code.into()
    }

    #[inline(always)]
    unsafe fn widen<V: Vector>(step: Step) -> [V; 2] {
        [V::load_u8(step.codes).to_float(), V::load_u8(step.codes.add(V::LANES)).to_float()]
    }
}

/// As Python's `NF4`.
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

impl Codes for Nf4 {
    const BITS: usize = 4;

    fn value(code: u8) -> f32 {
        NF4[usize::from(code)]
    }

    #[inline(always)]
    unsafe fn widen<V: Vector>(step: Step) -> [V; 2] {
        let [low, high] = V::load_u8(step.codes).nibbles();
        [low.look_up(&NF4), high.look_up(&NF4)]
    }
}

/// E2M1, as Python's `FP4`.
pub const FP4: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

impl Codes for Fp4 {
    const BITS: usize = 4;
    const HAS_FACTOR: bool = true;

    fn value(code: u8) -> f32 {
        FP4[usize::from(code)]
    }

    #[inline(always)]
    unsafe fn widen<V: Vector>(step: Step) -> [V; 2] {
        let [low, high] = V::load_u8(step.codes).nibbles();
        [low.look_up(&FP4), high.look_up(&FP4)]
    }
}

impl Codes for Fp8 {
    const BITS: usize = 8;
    const SCALE: f32 = 256.0;

    fn value(code: u8) -> f32 {
        crate::vector::fp8_as_f16(code).to_f32() * Self::SCALE
    }

    #[inline(always)]
    unsafe fn widen<V: Vector>(step: Step) -> [V; 2] {
        [V::load_fp8(step.codes), V::load_fp8(step.codes.add(V::LANES))]
    }
}

/// Any codes, widened to `f32`. Nothing is rounded.
pub struct Floats<V, C>(PhantomData<(V, C)>);

impl<V: Vector, C: Codes> Dot for Floats<V, C> {
    type Vector = V;
    type Codes = C;
    const DEPTH: usize = 1;
    // Widening needs registers too.
    const RESERVED_ROWS: usize = 1;

    methods! {
        fn load(step: Step) -> [V; 2] = C::widen(step);
        fn multiply_add(sum: V, word: V, codes: V) -> V = word.mul_add(codes, sum);
        fn total(sum: V) -> V = sum.mul(V::splat(C::SCALE));
    }
}
