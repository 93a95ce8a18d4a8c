//! Group-wise quantized weights. An N-block is `[panels][groups]` chunks, each its scales, its zeros if it
//! has any, and its blocks.
//!
//! A *block* is `BLOCK` columns. It is summed by itself, in integers where the [`Dot`] has them, and then scaled and
//! added to the blocks before it. Activations are rounded block by block, so no row depends on another.
//! They are packed as `[blocks][rows]` of the block's words, its scale, and minus the sum of its activations, by
//! which the zeros are taken off.
//!
//! In GGUF's *K-quants*, each block has a small integer by which its group's scale is multiplied. It may have another,
//! its *minimum*, which is subtracted from its values and has the group's second scale. That scale lies in place of
//! the zeros, and the integers follow as `[blocks][BLOCK_INTEGERS][WIDTH]`.

use std::marker::PhantomData;
use std::ops::Range;

use half::{bf16, f16};

use super::dot::{Codes, Dot, Step};
use super::{Format, Matmul, PrefetchPlan, SourceRows, Weight};
use crate::arithmetic::{ALIGN, Dtype};
use crate::int16::inverse;
use crate::tile::{Prefetch, with_height};
use crate::vector::{Vector, round};

/// The values of `BLOCK_INTEGERS` for K-quants.
pub const SCALES: usize = 1;
pub const SCALES_AND_MINIMUMS: usize = 2;

pub struct Quantized<D, const BLOCK: usize, const BLOCK_INTEGERS: usize = 0>(pub PhantomData<fn() -> D>);

impl<D: Dot, const BLOCK: usize, const BLOCK_INTEGERS: usize> Quantized<D, BLOCK, BLOCK_INTEGERS> {
    const HAS_MINIMUMS: bool = BLOCK_INTEGERS == SCALES_AND_MINIMUMS;
    const LANES: usize = D::Vector::LANES;
    const WIDTH: usize = 2 * Self::LANES;
    const STEPS: usize = BLOCK / D::DEPTH;
    /// What a code has above its nibble, unless it is a byte. In a block, those bits follow all steps.
    const HIGH_BITS: usize = D::Codes::BITS % 4;
    const LOW_BITS: usize = D::Codes::BITS - Self::HIGH_BITS;
    const STEP_BYTES: usize = Self::WIDTH * D::DEPTH * Self::LOW_BITS / 8;
    const BLOCK_BYTES: usize = Self::WIDTH * BLOCK * D::Codes::BITS / 8;
    const BLOCK_WORDS: usize = Self::STEPS + 2;
    /// A block's prefetches, with one for its part of the scales.
    const FETCHES: usize = Self::BLOCK_BYTES / 64 + 1;

    /// Those of a group's header that `FETCHES` leaves over.
    const HEADER_FETCHES: usize = if Self::HAS_MINIMUMS { Self::WIDTH * 2 * size_of::<f16>() / 64 } else { 0 };

    /// Zeros are `bf16`, which holds every byte and keeps the codes aligned.
    #[inline(always)]
    fn float_bytes(weight: &Weight) -> usize {
        Self::WIDTH
            * (weight.scales.bytes() + if Self::HAS_MINIMUMS || weight.zero < 0 { size_of::<bf16>() } else { 0 })
    }

    #[inline(always)]
    fn header_bytes(weight: &Weight) -> usize {
        Self::float_bytes(weight) + weight.group / BLOCK * BLOCK_INTEGERS * Self::WIDTH
    }

    /// The scales of a K-quant's `block` in its group. Its minimums lie `WIDTH` further on.
    #[inline(always)]
    unsafe fn block_scales(weight: &Weight, header: *mut u8, block: usize) -> *mut i8 {
        header.add(Self::float_bytes(weight) + block * BLOCK_INTEGERS * Self::WIDTH).cast()
    }

    #[inline(always)]
    unsafe fn times_integers([low, high]: [D::Vector; 2], integers: *const i8) -> [D::Vector; 2] {
        [
            low.mul(D::Vector::load_i8(integers).to_float()),
            high.mul(D::Vector::load_i8(integers.add(Self::LANES)).to_float()),
        ]
    }

    #[inline(always)]
    fn groups(weight: &Weight) -> usize {
        weight.chunks / (ALIGN / Self::WIDTH)
    }

    /// The header of the group that holds (`output`, `column`), and its block.
    #[inline(always)]
    unsafe fn locate(weight: &Weight, output: usize, column: usize) -> (*mut u8, *mut u8) {
        let chunk = output % ALIGN / Self::WIDTH * Self::groups(weight) + column / weight.group;
        let header = weight.chunks(output / ALIGN, chunk).take();
        (header, header.add(Self::header_bytes(weight) + column % weight.group / BLOCK * Self::BLOCK_BYTES))
    }

    /// The byte of a block that holds (`output`, `column`), and the code's shift in it.
    #[inline(always)]
    fn place(output: usize, column: usize) -> (usize, usize) {
        let (output, across) = (output % Self::WIDTH, Self::STEP_BYTES / D::DEPTH);
        (column / D::DEPTH * Self::STEP_BYTES + output % across * D::DEPTH + column % D::DEPTH, output / across * 4)
    }

    /// The same for the code's `HIGH_BITS`.
    #[inline(always)]
    fn high_place(output: usize, column: usize) -> (usize, usize) {
        let bit = (column / D::DEPTH * 2 + output % Self::WIDTH / Self::LANES) * Self::HIGH_BITS;
        ((Self::STEPS + bit / 8) * Self::STEP_BYTES + output % Self::LANES * D::DEPTH + column % D::DEPTH, bit % 8)
    }

    /// An output's zero, or the scale of its minimums.
    #[inline(always)]
    unsafe fn second_float<T>(weight: &Weight, header: *mut u8, output: usize) -> *mut T {
        header.add(Self::WIDTH * weight.scales.bytes()).cast::<T>().add(output % Self::WIDTH)
    }

    #[inline(always)]
    unsafe fn scales(dtype: Dtype, header: *const u8) -> [D::Vector; 2] {
        let (low, high) = (header, header.add(Self::LANES * dtype.bytes()));
        match dtype {
            Dtype::Float32 => [D::Vector::load(low.cast()), D::Vector::load(high.cast())],
            Dtype::Float16 => [D::Vector::load_f16(low.cast()), D::Vector::load_f16(high.cast())],
            Dtype::Bfloat16 => [D::Vector::load_bf16(low.cast()), D::Vector::load_bf16(high.cast())],
        }
    }

    /// Whether the one zero of all groups is taken off in advance, as the value from which a block's sums start.
    #[inline(always)]
    fn presubtracts_zero(weight: &Weight) -> bool {
        D::WIDE_SUMS && !Self::HAS_MINIMUMS && (D::OFFSET > 0 || Self::HIGH_BITS > 0 || weight.zero >= 0)
    }

    #[inline(always)]
    unsafe fn pack_block(weight: &Weight, values: &[f32; BLOCK], to: *mut f32) {
        let (mut scale, mut sums) = (1.0, D::Vector::splat(0.0));
        let mut values = *values;
        if D::DEPTH > 1 {
            scale = D::range(&values) / f32::from(i8::MAX);
            let inverse = inverse(scale);
            for (column, value) in values.iter_mut().enumerate() {
                let code = round(*value * inverse);
                (*value, *to.cast::<i8>().add(column)) = (code as f32, code as i8);
            }
        } else {
            *to.cast() = values;
        }
        for lanes in values.chunks_exact(Self::LANES) {
            sums = sums.add(D::Vector::load(lanes.as_ptr()));
        }
        let shift = -sums.lane_sum();
        let shift = if Self::presubtracts_zero(weight) {
            f32::from_bits(((weight.zero + D::OFFSET) * shift as i32) as u32)
        } else {
            shift
        };
        *to.add(Self::STEPS).cast() = [scale, shift];
    }

    #[inline(always)]
    unsafe fn sum_block<const ROWS: usize, const PRESUBTRACTED: bool>(
        codes: *const u8,
        packed_input: *const f32,
        ahead: &mut Prefetch,
    ) -> [[D::Vector; 2]; ROWS] {
        let mut sums = [[D::Vector::splat(0.0); 2]; ROWS];
        for (row, sums) in sums.iter_mut().enumerate().filter(|_| PRESUBTRACTED) {
            *sums = [D::Vector::splat(*packed_input.add(row * Self::BLOCK_WORDS + Self::STEPS + 1)); 2];
        }
        ahead.fetch();
        if D::UNROLLS {
            for first in (0..Self::STEPS).step_by(8) {
                macro_rules! steps {
                    ($($step:literal)*) => {$(
                        let step: usize = $step;
                        if first + step < Self::STEPS {
                            Self::add_step(first + step, &mut sums, codes, packed_input, ahead);
                        }
                    )*};
                }
                steps!(0 1 2 3 4 5 6 7);
            }
        } else {
            for step in 0..Self::STEPS {
                Self::add_step(step, &mut sums, codes, packed_input, ahead);
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn add_step<const ROWS: usize>(
        step: usize,
        sums: &mut [[D::Vector; 2]; ROWS],
        codes: *const u8,
        packed_input: *const f32,
        ahead: &mut Prefetch,
    ) {
        for _ in step * Self::BLOCK_BYTES / Self::STEPS / 64..(step + 1) * Self::BLOCK_BYTES / Self::STEPS / 64 {
            ahead.fetch();
        }
        let (high_bits, shift) = Self::high_place(0, step * D::DEPTH);
        let [low, high] = D::load(Step {
            codes: codes.add(step * Self::STEP_BYTES),
            high_bits: codes.add(high_bits),
            shift: shift as u32,
        });
        for (row, sums) in sums.iter_mut().enumerate() {
            let word = D::Vector::splat(*packed_input.add(row * Self::BLOCK_WORDS + step));
            *sums = [D::multiply_add(sums[0], word, low), D::multiply_add(sums[1], word, high)];
        }
    }

    /// `PRESUBTRACTED` is [`Self::presubtracts_zero`].
    #[inline(always)]
    unsafe fn tile<const ROWS: usize, const PRESUBTRACTED: bool>(
        matmul: &Matmul,
        panel: usize,
        row: usize,
        ahead: PrefetchPlan,
    ) {
        let weight = matmul.weight;
        let (blocks, group_blocks) = (weight.columns.div_ceil(BLOCK), weight.group / BLOCK);
        let (header, own_zeros) = (Self::header_bytes(weight), weight.zero < 0);
        let dtype = if BLOCK_INTEGERS > 0 { Dtype::Float16 } else { weight.scales };
        let mut packed_input = matmul.packed_input.add(row * blocks * Self::BLOCK_WORDS);
        let mut chunks = weight.chunks(matmul.n_block, panel * Self::groups(weight));

        let bias = matmul.bias.add(panel * Self::WIDTH);
        let mut totals = [[D::Vector::load(bias), D::Vector::load(bias.add(Self::LANES))]; ROWS];
        let mut zeros = [D::Vector::splat(weight.zero as f32); 2];
        let mut left = blocks;
        while left > 0 {
            let (chunk, count) = (chunks.take(), group_blocks.min(left));
            let (mut scales, mut ahead) = (Self::scales(dtype, chunk), ahead.during(chunk));
            if D::Codes::HAS_FACTOR {
                let factor = D::Vector::splat(weight.factor * D::UNIT);
                scales = [scales[0].mul(factor), scales[1].mul(factor)];
            }
            if Self::HAS_MINIMUMS {
                zeros = Self::scales(Dtype::Float16, Self::second_float(weight, chunk, 0));
                (0..Self::HEADER_FETCHES).for_each(|_| ahead.fetch());
            } else if !PRESUBTRACTED && own_zeros {
                zeros = Self::scales(Dtype::Bfloat16, Self::second_float(weight, chunk, 0));
                if D::OFFSET != 0 {
                    let offset = D::Vector::splat(D::OFFSET as f32);
                    zeros = [zeros[0].add(offset), zeros[1].add(offset)];
                }
            }
            for block in 0..count {
                let codes = chunk.add(header + block * Self::BLOCK_BYTES);
                let sums = Self::sum_block::<ROWS, PRESUBTRACTED>(codes, packed_input, &mut ahead);
                let integers = Self::block_scales(weight, chunk, block);
                let scales = if BLOCK_INTEGERS > 0 { Self::times_integers(scales, integers) } else { scales };
                let zeros =
                    if Self::HAS_MINIMUMS { Self::times_integers(zeros, integers.add(Self::WIDTH)) } else { zeros };
                for (totals, sums) in totals.iter_mut().zip(sums) {
                    let [scale, shift] = *packed_input.add(Self::STEPS).cast::<[f32; 2]>();
                    for half in 0..2 {
                        let mut sum = D::total(sums[half]);
                        if Self::HAS_MINIMUMS {
                            sum = sum.mul_add(scales[half], zeros[half].mul(D::Vector::splat(shift)));
                            totals[half] = sum.mul_add(D::Vector::splat(scale), totals[half]);
                            continue;
                        }
                        if !PRESUBTRACTED {
                            sum = zeros[half].mul_add(D::Vector::splat(shift), sum);
                        }
                        totals[half] = sum.mul_add(scales[half].mul(D::Vector::splat(scale)), totals[half]);
                    }
                    packed_input = packed_input.add(Self::BLOCK_WORDS);
                }
            }
            left -= count;
        }
        for (index, [low, high]) in totals.iter().enumerate() {
            let out = matmul.out.add((row + index) * matmul.stride + panel * Self::WIDTH);
            low.store(out);
            high.store(out.add(Self::LANES));
        }
    }
}

impl<D: Dot, const BLOCK: usize, const BLOCK_INTEGERS: usize> Format for Quantized<D, BLOCK, BLOCK_INTEGERS> {
    fn tile_rows(&self) -> usize {
        D::TILE_ROWS
    }

    fn chunks(&self, weight: &Weight) -> (usize, usize) {
        let bytes = Self::header_bytes(weight) + weight.group / BLOCK * Self::BLOCK_BYTES;
        (ALIGN / Self::WIDTH * weight.columns.div_ceil(weight.group), bytes)
    }

    fn row_words(&self, columns: usize) -> usize {
        columns.div_ceil(BLOCK) * Self::BLOCK_WORDS
    }

    unsafe fn pack_weight(&self, weight: &Weight, source: &SourceRows, outputs: Range<usize>) {
        let (groups, bytes) = (Self::groups(weight), weight.scales.bytes());
        for output in outputs {
            let row = output - source.first;
            for (group, first) in (0..weight.columns).step_by(weight.group).enumerate() {
                let (header, mut block) = Self::locate(weight, output, first);
                let scale = source.scales.add((row * groups + group) * bytes);
                header.add(output % Self::WIDTH * bytes).copy_from_nonoverlapping(scale, bytes);
                if Self::HAS_MINIMUMS {
                    *Self::second_float(weight, header, output) = *source.minimum_scales.add(row * groups + group);
                } else if weight.zero < 0 {
                    *Self::second_float(weight, header, output) = bf16::from(*source.zeros.add(row * groups + group));
                }
                for left in (first..weight.columns.min(first + weight.group)).step_by(BLOCK) {
                    let integers = Self::block_scales(weight, header, (left - first) / BLOCK).add(output % Self::WIDTH);
                    for (index, from) in [source.block_scales, source.minimums][..BLOCK_INTEGERS].iter().enumerate() {
                        *integers.add(index * Self::WIDTH) =
                            *from.cast::<i8>().add(row * weight.columns.div_ceil(BLOCK) + left / BLOCK);
                    }
                    let (from, mut codes) = (source.values.add(row * weight.columns + left), [0; BLOCK]);
                    match weight.columns - left {
                        count if count >= BLOCK => codes = *from.cast(),
                        count => codes.as_mut_ptr().copy_from_nonoverlapping(from, count),
                    }
                    for (column, code) in codes.into_iter().enumerate() {
                        let (byte, shift) = Self::place(output, column);
                        *block.add(byte) |= (code & u8::MAX >> (8 - Self::LOW_BITS)) << shift;
                        if Self::HIGH_BITS > 0 {
                            let (byte, shift) = Self::high_place(output, column);
                            *block.add(byte) |= code >> 4 << shift;
                        }
                    }
                    block = block.add(Self::BLOCK_BYTES);
                }
            }
        }
    }

    unsafe fn look_up(&self, weight: &Weight, output: usize, columns: &mut [f32]) {
        let factor = if D::Codes::HAS_FACTOR { weight.factor } else { 1.0 };
        for (index, values) in columns.chunks_mut(BLOCK).enumerate() {
            let (header, block) = Self::locate(weight, output, index * BLOCK);
            let mut scale: f32 = match weight.scales {
                Dtype::Float32 => *header.cast::<f32>().add(output % Self::WIDTH),
                Dtype::Float16 => (*header.cast::<f16>().add(output % Self::WIDTH)).into(),
                Dtype::Bfloat16 => (*header.cast::<bf16>().add(output % Self::WIDTH)).into(),
            };
            let zero = if weight.zero < 0 {
                (*Self::second_float::<bf16>(weight, header, output)).into()
            } else {
                weight.zero as f32
            };
            let mut minimum = 0.0;
            if BLOCK_INTEGERS > 0 {
                let integers =
                    Self::block_scales(weight, header, index % (weight.group / BLOCK)).add(output % Self::WIDTH);
                scale *= f32::from(*integers);
                if Self::HAS_MINIMUMS {
                    minimum = f32::from(*Self::second_float::<f16>(weight, header, output))
                        * f32::from(*integers.add(Self::WIDTH));
                }
            }
            for (column, value) in values.iter_mut().enumerate() {
                let (byte, shift) = Self::place(output, column);
                let mut code = *block.add(byte) >> shift & u8::MAX >> (8 - Self::LOW_BITS);
                if Self::HIGH_BITS > 0 {
                    let (byte, shift) = Self::high_place(output, column);
                    code |= (*block.add(byte) >> shift & ((1 << Self::HIGH_BITS) - 1)) << 4;
                }
                *value = (D::Codes::value(code) - zero) * scale * factor - minimum;
            }
        }
    }

    unsafe fn pack_input(&self, weight: &Weight, values: &[f32], tile: *mut f32, height: usize, row: usize) {
        let ((whole, rest), mut tail) = (values.as_chunks(), [0.0; BLOCK]);
        tail[..rest.len()].copy_from_slice(rest);
        D::vectorize(
            #[inline(always)]
            || {
                for block in 0..values.len().div_ceil(BLOCK) {
                    let to = tile.add((block * height + row) * Self::BLOCK_WORDS);
                    Self::pack_block(weight, whole.get(block).unwrap_or(&tail), to);
                }
            },
        );
    }

    unsafe fn multiply(&self, matmul: &Matmul) {
        let weight = matmul.weight;
        let ahead = match matmul.tiles.len() {
            1 => PrefetchPlan::streaming(weight),
            readers => PrefetchPlan::shared(
                weight,
                Self::groups(weight),
                readers,
                weight.group / BLOCK * Self::FETCHES + Self::HEADER_FETCHES,
            ),
        };
        for panel in 0..ALIGN / Self::WIDTH {
            for (reader, tile) in matmul.tiles.clone().enumerate() {
                let (rows, ahead) = (matmul.tiling.rows(tile), ahead.of(reader));
                if panel == 0 && matmul.tiles.len() > 1 {
                    matmul.fetch_outputs(rows.clone());
                }
                with_height!(D, D::TILE_ROWS, ROWS = rows.len(), {
                    if Self::presubtracts_zero(weight) {
                        Self::tile::<ROWS, true>(matmul, panel, rows.start, ahead)
                    } else {
                        Self::tile::<ROWS, false>(matmul, panel, rows.start, ahead)
                    }
                });
            }
        }
    }
}
