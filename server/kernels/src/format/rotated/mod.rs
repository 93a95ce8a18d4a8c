//! Weights that the kernels round themselves, after a Hadamard rotation, so that matmuls run in integers.
//!
//! Each *run* of `ALIGN` columns is rotated, in the weights and in the activations alike, which leaves their products
//! as they were. It spreads an outlier over its run. So a whole `GROUP` of columns can share a scale, and be summed in
//! integers before anything is scaled. Activations are rounded row by row, so no row depends on another.
//!
//! An N-block is `[panels][runs]` chunks of `[words][WIDTH]` four-byte words. The scales lie apart, as
//! `[N-blocks][groups][ALIGN]`. For each group, a tile of activations is `[rows]` of a scale and the value from which
//! sums start, and then `[runs][rows][STEPS]` words.

#[cfg(target_arch = "x86_64")]
pub mod int12;
pub mod int8;

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use half::bf16;

use super::{Format, Matmul, PrefetchPlan, SourceRows, Weight};
use crate::arithmetic::{ALIGN, padded};
use crate::int16::inverse;
use crate::tile::{Prefetch, with_height};
use crate::vector::{Shuffles, Vector, prefetch};

pub const GROUP: usize = 256;
const GROUP_RUNS: usize = GROUP / ALIGN;
const HEADER_WORDS: usize = 2;
/// How many groups ahead the scales are prefetched.
const SCALES_AHEAD: usize = 8;

pub type Run = [f32; ALIGN];

/// How rotated weights and activations are rounded, and how they are multiplied.
pub trait Precision: 'static {
    type Vector: Shuffles;
    /// The words that hold a run of one output.
    type Words: Default + AsRef<[u32]> + AsMut<[u32]>;
    /// The words that hold a run of activations. Each is one step of the multiplication.
    const STEPS: usize;
    const TILE_ROWS: usize;

    /// As [`Vector::vectorize`].
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T;
    /// The least by which a group of weights may be divided.
    unsafe fn weight_scale(group: &[f32]) -> f32;
    /// Takes weights that are divided by their scale, and `decode` gives them back, rounded.
    fn encode(run: &Run) -> Self::Words;
    fn decode(words: &Self::Words) -> Run;

    unsafe fn input_scale(group: &[f32]) -> f32;
    /// Writes a group of activations times `factor`, each run `stride` words after the last. Returns the value from
    /// which their sums start.
    unsafe fn pack_input(runs: &[Run], factor: f32, to: *mut f32, stride: usize) -> i32;

    unsafe fn load(chunk: *const Self::Vector, step: usize) -> [Self::Vector; 2];
    /// On lanes of `i32`.
    unsafe fn multiply_add(sum: Self::Vector, word: Self::Vector, weights: Self::Vector) -> Self::Vector;
}

/// The Walsh-Hadamard transform of up to a group of `values`, run by run. Doing it twice multiplies by `ALIGN`.
#[inline(always)]
unsafe fn rotate<'a, V: Shuffles>(values: &[f32], out: &'a mut [Run]) -> &'a mut [Run] {
    let (whole, rest) = values.as_chunks();
    for (run, out) in whole.iter().zip(&mut *out) {
        rotate_run::<V>(run, out);
    }
    if !rest.is_empty() {
        let mut tail = [0.0; ALIGN];
        tail[..rest.len()].copy_from_slice(rest);
        rotate_run::<V>(&tail, &mut out[whole.len()]);
    }
    &mut out[..values.len().div_ceil(ALIGN)]
}

#[inline(always)]
unsafe fn rotate_run<V: Shuffles>(run: &Run, out: &mut Run) {
    // Enough for eight lanes.
    let (mut vectors, count) = ([V::splat(0.0); 4], ALIGN / V::LANES);
    for (index, vector) in vectors[..count].iter_mut().enumerate() {
        *vector = V::load(run.as_ptr().add(index * V::LANES)).hadamard();
    }
    for (low, high) in [(0, 1), (2, 3), (0, 2), (1, 3)] {
        if high < count {
            (vectors[low], vectors[high]) = (vectors[low].add(vectors[high]), vectors[low].sub(vectors[high]));
        }
    }
    for (index, vector) in vectors[..count].iter().enumerate() {
        vector.store(out.as_mut_ptr().add(index * V::LANES));
    }
}

pub struct Rotated<P>(pub PhantomData<fn() -> P>);

impl<P: Precision> Rotated<P> {
    const LANES: usize = P::Vector::LANES;
    const WIDTH: usize = 2 * Self::LANES;
    const CHUNK_BYTES: usize = Self::WIDTH * size_of::<P::Words>();
    const FETCHES: usize = Self::CHUNK_BYTES / 64;

    #[inline(always)]
    fn runs(weight: &Weight) -> usize {
        weight.chunks / (ALIGN / Self::WIDTH)
    }

    /// The chunks of the panel that holds `output`.
    #[inline(always)]
    fn panel(weight: &Weight, output: usize) -> super::Chunks {
        weight.chunks(output / ALIGN, output % ALIGN / Self::WIDTH * Self::runs(weight))
    }

    /// The scale of the first group of `output`. Those of the others follow, `ALIGN` apart.
    #[inline(always)]
    unsafe fn scales(weight: &Weight, output: usize) -> *mut bf16 {
        weight.group_scales.cast::<bf16>().add(output / ALIGN * weight.columns.div_ceil(GROUP) * ALIGN + output % ALIGN)
    }

    #[inline(always)]
    unsafe fn pack_output(weight: &Weight, output: usize, values: &[f32]) {
        let (mut chunks, mut rotated) = (Self::panel(weight, output), [[0.0; ALIGN]; GROUP_RUNS]);
        for (group, values) in values.chunks(GROUP).enumerate() {
            let runs = rotate::<P::Vector>(values, &mut rotated);
            // The stored scale also undoes the rotations' growth. It is rounded up, so that no weight is clipped.
            let least = P::weight_scale(runs.as_flattened()) / ALIGN as f32;
            let scale = bf16::from_bits(least.abs().to_bits().div_ceil(1 << 16).min(0x7fff) as u16);
            *Self::scales(weight, output).add(group * ALIGN) = scale;
            let factor = inverse(scale.to_f32() * ALIGN as f32);
            for run in runs {
                run.iter_mut().for_each(|value| *value *= factor);
                let to = chunks.take().cast::<u32>().add(output % Self::WIDTH);
                for (index, &word) in P::encode(run).as_ref().iter().enumerate() {
                    *to.add(index * Self::WIDTH) = word;
                }
            }
        }
    }

    /// Adds a run of packed rows times a chunk.
    #[inline(always)]
    unsafe fn add_run<const ROWS: usize>(
        sums: &mut [[P::Vector; 2]; ROWS],
        input: *const f32,
        chunk: *const u8,
        mut ahead: Prefetch,
    ) {
        // Written out, because the compiler would leave a loop that works out how each step loads.
        macro_rules! steps {
            ($($step:literal)*) => {$(
                let step: usize = $step;
                if step < P::STEPS {
                    for _ in step * Self::FETCHES / P::STEPS..(step + 1) * Self::FETCHES / P::STEPS {
                        ahead.fetch();
                    }
                    let [low, high] = P::load(chunk.cast(), step);
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let word = P::Vector::splat(*input.add(row * P::STEPS + step));
                        *sums = [P::multiply_add(sums[0], word, low), P::multiply_add(sums[1], word, high)];
                    }
                }
            )*};
        }
        steps!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }

    #[inline(always)]
    unsafe fn tile<const ROWS: usize>(matmul: &Matmul, panel: usize, row: usize, ahead: PrefetchPlan) {
        let (weight, column, splat) = (matmul.weight, panel * Self::WIDTH, P::Vector::splat);
        let (mut input, output) = (matmul.packed_input.add(row * weight.row_words), matmul.n_block * ALIGN + column);
        let (mut chunks, mut scales) = (Self::panel(weight, output), Self::scales(weight, output));
        // The totals wait in memory, which leaves all registers to the sums. Each is a start and a stride.
        let (mut totals, mut left) = ((matmul.bias.add(column), 0), Self::runs(weight));
        while left > 0 {
            let (headers, runs) = (input.cast::<[f32; HEADER_WORDS]>(), left.min(GROUP_RUNS));
            (input, left) = (input.add(ROWS * HEADER_WORDS), left - runs);
            prefetch(scales.wrapping_add(SCALES_AHEAD * ALIGN).cast());

            let mut sums = [[splat(0.0); 2]; ROWS];
            for (row, sums) in sums.iter_mut().enumerate() {
                *sums = [splat((*headers.add(row))[1]); 2];
            }
            for _ in 0..runs {
                let chunk = chunks.take();
                Self::add_run(&mut sums, input, chunk, ahead.during(chunk));
                input = input.add(ROWS * P::STEPS);
            }

            let (to, stride) = match left {
                0 => (matmul.out.add(row * matmul.stride + column), matmul.stride),
                _ => (matmul.scratch, Self::WIDTH),
            };
            for half in 0..2 {
                let (at, weight_scales) = (half * Self::LANES, P::Vector::load_bf16(scales.add(half * Self::LANES)));
                for (row, sums) in sums.iter().enumerate() {
                    let scale = weight_scales.mul(splat((*headers.add(row))[0]));
                    let total = P::Vector::load(totals.0.add(row * totals.1 + at));
                    sums[half].to_float().mul_add(scale, total).store(to.add(row * stride + at));
                }
            }
            (totals, scales) = ((to.cast_const(), stride), scales.add(ALIGN));
        }
    }
}

impl<P: Precision> Format for Rotated<P> {
    fn tile_rows(&self) -> usize {
        P::TILE_ROWS
    }

    fn chunks(&self, weight: &Weight) -> (usize, usize) {
        (padded(weight.columns) / Self::WIDTH, Self::CHUNK_BYTES)
    }

    fn row_words(&self, columns: usize) -> usize {
        columns.div_ceil(ALIGN) * P::STEPS + columns.div_ceil(GROUP) * HEADER_WORDS
    }

    unsafe fn pack_weight(&self, weight: &Weight, source: &SourceRows, outputs: Range<usize>) {
        for output in outputs {
            let values = source.values.cast::<f32>().add((output - source.first) * weight.columns);
            P::vectorize(
                #[inline(always)]
                || Self::pack_output(weight, output, slice::from_raw_parts(values, weight.columns)),
            );
        }
    }

    unsafe fn look_up(&self, weight: &Weight, output: usize, columns: &mut [f32]) {
        let (mut chunks, mut words, mut run) = (Self::panel(weight, output), P::Words::default(), [0.0; ALIGN]);
        P::vectorize(
            #[inline(always)]
            || {
                for (index, values) in columns.chunks_mut(ALIGN).enumerate() {
                    let from = chunks.take().cast::<u32>().add(output % Self::WIDTH);
                    for (index, word) in words.as_mut().iter_mut().enumerate() {
                        *word = *from.add(index * Self::WIDTH);
                    }
                    rotate_run::<P::Vector>(&P::decode(&words), &mut run);
                    let scale = (*Self::scales(weight, output).add(index / GROUP_RUNS * ALIGN)).to_f32();
                    for (value, sum) in values.iter_mut().zip(run) {
                        *value = sum * scale;
                    }
                }
            },
        );
    }

    unsafe fn pack_input(&self, _: &Weight, values: &[f32], mut tile: *mut f32, height: usize, row: usize) {
        P::vectorize(
            #[inline(always)]
            || {
                let mut rotated = [[0.0; ALIGN]; GROUP_RUNS];
                for values in values.chunks(GROUP) {
                    let (header, runs) = (tile.add(row * HEADER_WORDS), rotate::<P::Vector>(values, &mut rotated));
                    let scale = P::input_scale(runs.as_flattened());
                    let (words, stride) = (tile.add(height * HEADER_WORDS), height * P::STEPS);
                    let start = P::pack_input(runs, inverse(scale), words.add(row * P::STEPS), stride);
                    tile = words.add(runs.len() * stride);
                    *header.cast() = [scale, f32::from_bits(start as u32)];
                }
            },
        );
    }

    unsafe fn multiply(&self, matmul: &Matmul) {
        let ahead = match matmul.tiles.len() {
            _ if P::Vector::PREFETCHES_NEAR => PrefetchPlan::NEAR,
            1 => PrefetchPlan::streaming(matmul.weight),
            readers => PrefetchPlan::shared(matmul.weight, Self::runs(matmul.weight), readers, Self::FETCHES),
        };
        for panel in 0..ALIGN / Self::WIDTH {
            for (reader, tile) in matmul.tiles.clone().enumerate() {
                let (rows, ahead) = (matmul.tiling.rows(tile), ahead.of(reader));
                if panel == 0 && matmul.tiles.len() > 1 {
                    matmul.fetch_outputs(rows.clone());
                }
                with_height!(P, P::TILE_ROWS, ROWS = rows.len(), Self::tile::<ROWS>(matmul, panel, rows.start, ahead));
            }
        }
    }
}
