//! Rotated weights and activations of eight bits.

use std::array::from_fn;
use std::marker::PhantomData;
use std::mem::transmute;

use super::{Precision, Run};
use crate::arithmetic::ALIGN;
use crate::format::dot::{self, Dot, Step};
use crate::vector::{Shuffles, Vector, absmax, methods, round};

/// The code of a weight of zero.
const ZERO: i32 = 128;
const LARGEST: f32 = i8::MAX as f32;

pub struct Int8<D>(PhantomData<D>);

impl<D: Dot<Vector: Shuffles, Codes = dot::Int8>> Precision for Int8<D> {
    type Vector = D::Vector;
    type Words = [u32; ALIGN / 4];
    const STEPS: usize = ALIGN / 4;
    const TILE_ROWS: usize = D::Vector::TILE_ROWS - D::RESERVED_ROWS;

    #[inline(always)]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        D::vectorize(body)
    }

    #[inline(always)]
    fn encode(run: &Run) -> Self::Words {
        let codes: [u8; ALIGN] = from_fn(|column| (round(run[column]) as u8).wrapping_add(ZERO as u8));
        // SAFETY: any bytes are words.
        unsafe { transmute(codes) }
    }

    #[inline(always)]
    fn decode(words: &Self::Words) -> Run {
        from_fn(|column| (i32::from(words[column / 4].to_ne_bytes()[column % 4]) - ZERO) as f32)
    }

    #[inline(always)]
    unsafe fn pack_input(runs: &[Run], factor: f32, to: *mut f32, stride: usize) -> i32 {
        let mut sums = [0i32; ALIGN];
        for (index, run) in runs.iter().enumerate() {
            let codes: [i32; ALIGN] = from_fn(|column| round(run[column] * factor));
            *to.add(index * stride).cast::<[i8; ALIGN]>() = from_fn(|column| codes[column] as i8);
            // They wrap only for a NaN, which the scale keeps.
            sums = from_fn(|column| sums[column].wrapping_add(codes[column]));
        }
        sums.into_iter().fold(0, i32::wrapping_add).wrapping_mul(-(ZERO + D::OFFSET))
    }

    methods! {
        fn weight_scale(group: &[f32]) -> f32 = absmax(group) / LARGEST;
        fn input_scale(group: &[f32]) -> f32 = D::range(group) / LARGEST;
        fn load(chunk: *const D::Vector, step: usize) -> [D::Vector; 2] =
            D::load(Step { codes: chunk.add(2 * step).cast(), high_bits: std::ptr::null(), shift: 0 });
        fn multiply_add(sum: D::Vector, word: D::Vector, codes: D::Vector) -> D::Vector = D::multiply_add(sum, word, codes);
    }
}
