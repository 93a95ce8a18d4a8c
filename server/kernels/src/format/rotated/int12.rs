//! Rotated weights of twelve bits, times activations of sixteen.
//!
//! In a trained model they err less than `bf16` activations would. Their error is relative to a group's norm, though, so
//! it is larger where a huge input meets weights near zero.
//!
//! A run's first three quarters are stored as `i16`, and multiplied as they are. Their low four bits also spell out the
//! last quarter. Each is the nearest number with the low bits that this needs, so all have a step of sixteen.

use std::array::from_fn;
use std::marker::PhantomData;
use std::mem::transmute;

use super::{Precision, Run};
use crate::arithmetic::{ALIGN, Arithmetic};
use crate::int16::norm;
use crate::vector::{Integers, Vector, absmax, methods, round};

const QUARTER: usize = ALIGN / 4;
const STEP: f32 = 16.0;
const LARGEST_WEIGHT: f32 = i16::MAX as f32 - STEP;
/// The L2 norms of a group. Their product bounds its sum, and fits an `i32` also after rounding.
const WEIGHT_NORM: f32 = 180_000.0;
const INPUT_NORM: f32 = 11_900.0;

/// `A` multiplies pairs of `i16`.
pub struct Int12<A>(PhantomData<A>);

/// The weight in the last quarter, from those at its place in the others.
#[inline(always)]
fn fourth(first: i16, second: i16, third: i16) -> i16 {
    first << 12 ^ second << 8 ^ third << 4
}

/// The nearest to `value` of the numbers that end in the low four of `bits`.
#[inline(always)]
fn nearest(value: f32, bits: i16) -> i16 {
    (round((value - f32::from(bits & 15)) / STEP) << 4) as i16 | bits & 15
}

impl<A: Arithmetic<Stored = i16, Vector: Integers, Operand = <A as Arithmetic>::Vector>> Precision for Int12<A> {
    type Vector = A::Vector;
    type Words = [u32; 3 * QUARTER / 2];
    const STEPS: usize = ALIGN / 2;
    const TILE_ROWS: usize = A::Vector::TILE_ROWS;

    #[inline(always)]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        A::vectorize(body)
    }

    #[inline(always)]
    fn encode(run: &Run) -> Self::Words {
        let mut quarters = [[0; QUARTER]; 3];
        for at in 0..QUARTER {
            let wanted = nearest(run[3 * QUARTER + at], 0);
            let third = nearest(run[2 * QUARTER + at], wanted >> 4);
            let second = nearest(run[QUARTER + at], (wanted ^ fourth(0, 0, third)) >> 8);
            let first = nearest(run[at], (wanted ^ fourth(0, second, third)) >> 12);
            (quarters[0][at], quarters[1][at], quarters[2][at]) = (first, second, third);
        }
        // SAFETY: any bytes are words.
        unsafe { transmute(quarters) }
    }

    #[inline(always)]
    fn decode(words: &Self::Words) -> Run {
        // SAFETY: any bytes are numbers.
        let [first, second, third] = unsafe { transmute::<Self::Words, [[i16; QUARTER]; 3]>(*words) };
        let quarters = [first, second, third, from_fn(|at| fourth(first[at], second[at], third[at]))];
        from_fn(|column| quarters.as_flattened()[column].into())
    }

    #[inline(always)]
    unsafe fn pack_input(runs: &[Run], factor: f32, to: *mut f32, stride: usize) -> i32 {
        let (lanes, factor) = (A::Vector::LANES, A::Vector::splat(factor));
        for (index, run) in runs.iter().enumerate() {
            for line in 0..ALIGN / A::WIDTH {
                let from = run.as_ptr().add(line * A::WIDTH);
                let (low, high) = (A::Vector::load(from), A::Vector::load(from.add(lanes)));
                A::pack_line(to.add(index * stride + line * A::LINE), low.mul(factor), high.mul(factor));
            }
        }
        0
    }

    #[inline(always)]
    unsafe fn load(chunk: *const A::Vector, step: usize) -> [A::Vector; 2] {
        let vectors = QUARTER; // of a quarter: two for each pair of columns
        if 2 * step < 3 * vectors {
            return A::load(chunk.add(2 * step).cast());
        }
        // Volatile, or the compiler would keep them from the earlier steps, in registers that the sums need.
        let from = chunk.add(2 * step - 3 * vectors);
        let mut both = [A::Vector::splat(0.0); 2];
        for (half, weights) in both.iter_mut().enumerate() {
            for quarter in 0..3 {
                let shift = 12 - 4 * quarter as i32;
                *weights = weights.xor(from.add(quarter * vectors + half).read_volatile().shift_i16(shift));
            }
        }
        both
    }

    methods! {
        fn weight_scale(group: &[f32]) -> f32 = absmax(&[absmax(group) / LARGEST_WEIGHT, norm::<A::Vector>(group) / WEIGHT_NORM]);
        fn input_scale(group: &[f32]) -> f32 = norm::<A::Vector>(group) / INPUT_NORM;
        fn multiply_add(sum: A::Vector, word: A::Vector, weights: A::Vector) -> A::Vector = A::multiply_add(sum, word, weights);
    }
}
