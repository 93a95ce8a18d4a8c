//! Weights in the engine's dtype. A chunk is an N-block's panels, `WIDTH` deep.

use std::marker::PhantomData;
use std::ops::Range;

use super::{Chunks, Format, Matmul, PrefetchPlan, SourceRows, Weight};
use crate::arithmetic::{ALIGN, Arithmetic, Stored, padded};
use crate::tile::{Tile, takes_two_panels, with_height};
use crate::vector::Vector;

/// Several tiles take an N-block in K-blocks of at most so many bytes, which stay in the cache for all of them.
pub const K_BLOCK_BYTES: usize = 24 << 10;

/// Up to so many rows leave registers for decoding weights on the way.
const fn decoding_rows<A: Arithmetic>() -> usize {
    A::Vector::TILE_ROWS * 2 / 3
}

/// How an N-block's chunks are encoded. An instance decodes them, in order.
pub trait Codec<A: Arithmetic>: Copy + 'static {
    /// Whether a chunk is kept as it is.
    const PLAIN: bool;
    const CHUNK_BYTES: usize;

    /// Copies `source`'s `outputs` to their N-block.
    unsafe fn pack(weight: &Weight, source: &SourceRows, outputs: Range<usize>);
    unsafe fn open(weight: &Weight, n_block: usize) -> Self;
    /// Chunk `number`, which lies at `from`. It may be written to `scratch`.
    unsafe fn read(&mut self, number: usize, from: *const u8, scratch: *mut A::Stored) -> *const A::Stored;
    /// Whether chunk `number`, which is next, can do without `read`.
    fn is_direct(&self, number: usize) -> bool;
    /// As `A::load`, at `index` from the start of a panel of such a chunk.
    unsafe fn load(&self, from: *const u8, index: usize) -> [A::Operand; 2];
}

#[derive(Clone, Copy)]
pub struct Plain;

impl<A: Arithmetic> Codec<A> for Plain {
    const PLAIN: bool = true;
    const CHUNK_BYTES: usize = A::WIDTH * ALIGN * size_of::<A::Stored>();

    unsafe fn pack(weight: &Weight, source: &SourceRows, outputs: Range<usize>) {
        let mut chunks = weight.chunks(outputs.start / ALIGN, 0);
        for chunk in 0..weight.columns.div_ceil(A::WIDTH) {
            fill::<A>(chunks.take().cast(), chunk, weight, source, outputs.clone());
        }
    }

    unsafe fn open(_: &Weight, _: usize) -> Self {
        Self
    }

    #[inline(always)]
    unsafe fn read(&mut self, _: usize, from: *const u8, _: *mut A::Stored) -> *const A::Stored {
        from.cast()
    }

    #[inline(always)]
    fn is_direct(&self, _: usize) -> bool {
        true
    }

    #[inline(always)]
    unsafe fn load(&self, from: *const u8, index: usize) -> [A::Operand; 2] {
        A::load(from.cast::<A::Stored>().add(index))
    }
}

/// Writes what `source`'s `outputs` have of `chunk`.
#[inline(always)]
pub unsafe fn fill<A: Arithmetic>(
    to: *mut A::Stored,
    chunk: usize,
    weight: &Weight,
    source: &SourceRows,
    outputs: Range<usize>,
) {
    let left = chunk * A::WIDTH;
    for output in outputs {
        let from = source.values.cast::<A::Stored>().add((output - source.first) * weight.columns + left);
        let to = to.add(A::panel_index(A::WIDTH, output % ALIGN, 0));
        let copy = |count| (0..count).for_each(|column| *to.add(A::panel_index(0, 0, column)) = *from.add(column));
        // A constant count unrolls.
        if left + A::WIDTH <= weight.columns { copy(A::WIDTH) } else { copy(weight.columns - left) }
    }
}

pub struct Dense<A, C>(pub PhantomData<fn(A, C)>);

impl<A: Arithmetic, C: Codec<A>> Format for Dense<A, C> {
    fn tile_rows(&self) -> usize {
        A::Vector::TILE_ROWS
    }

    fn chunks(&self, weight: &Weight) -> (usize, usize) {
        (padded(weight.columns) / A::WIDTH, C::CHUNK_BYTES)
    }

    fn row_words(&self, columns: usize) -> usize {
        padded(columns) / A::DEPTH
    }

    unsafe fn pack_weight(&self, weight: &Weight, source: &SourceRows, outputs: Range<usize>) {
        C::pack(weight, source, outputs);
    }

    unsafe fn look_up(&self, weight: &Weight, output: usize, columns: &mut [f32]) {
        let (mut chunks, mut codec) = (weight.chunks(output / ALIGN, 0), C::open(weight, output / ALIGN));
        let mut scratch = [0.0f32; ALIGN * ALIGN];
        A::vectorize(
            #[inline(always)]
            || {
                for (chunk, values) in columns.chunks_mut(A::WIDTH).enumerate() {
                    let panels = codec.read(chunk, chunks.take(), scratch.as_mut_ptr().cast());
                    for (column, value) in values.iter_mut().enumerate() {
                        *value = (*panels.add(A::panel_index(A::WIDTH, output % ALIGN, column))).widen();
                    }
                }
            },
        );
    }

    unsafe fn pack_input(&self, _: &Weight, values: &[f32], tile: *mut f32, height: usize, row: usize) {
        A::vectorize(
            #[inline(always)]
            || A::pack_row(tile.add(row * A::LINE), height * A::LINE, values),
        );
    }

    unsafe fn multiply(&self, matmul: &Matmul) {
        let (weight, height, chunk_bytes) =
            (matmul.weight, matmul.tiling.rows(0).len(), <Plain as Codec<A>>::CHUNK_BYTES);
        let panels = 1 + usize::from(takes_two_panels::<A>(height));
        let passes = ALIGN / A::WIDTH / panels;
        let readers = passes * matmul.tiles.len();
        let direct = C::PLAIN || (matmul.tiles.len() == 1 && height <= decoding_rows::<A>());
        let streams = direct && readers == 1;
        let length = match streams {
            true => weight.chunks,
            false => weight.chunks.div_ceil(weight.chunks.div_ceil(K_BLOCK_BYTES / chunk_bytes)),
        };
        let ahead = if streams {
            PrefetchPlan::streaming(weight)
        } else {
            PrefetchPlan::shared(weight, length, readers, Tile::<A, 1>::FETCHES * panels)
        };
        let mut codec = C::open(weight, matmul.n_block);
        for start in (0..weight.chunks).step_by(length) {
            let (chunk_range, stored) =
                (start..weight.chunks.min(start + length), weight.chunks(matmul.n_block, start));
            let mut pass = Pass { matmul, chunk_range, stored, source: stored, row: 0, output: 0, ahead };
            if !direct {
                A::vectorize(
                    #[inline(always)]
                    || {
                        for number in pass.chunk_range.clone() {
                            codec.read(
                                number,
                                pass.source.take(),
                                matmul.scratch.byte_add((number - start) * chunk_bytes).cast(),
                            );
                        }
                    },
                );
                pass.source = Chunks::in_order(matmul.scratch.cast(), chunk_bytes);
            }
            let before = codec;
            for reader in 0..readers {
                codec = before;
                let rows = matmul.tiling.rows(matmul.tiles.start + reader / passes);
                if start == 0 && reader % passes == 0 && matmul.tiles.len() > 1 {
                    matmul.fetch_outputs(rows.clone());
                }
                (pass.row, pass.output, pass.ahead) =
                    (rows.start, reader % passes * panels * A::WIDTH, ahead.of(reader));
                match direct && !C::PLAIN {
                    true => pass.run::<A, C>(rows.len(), panels, &mut codec),
                    false => pass.run::<A, Plain>(rows.len(), panels, &mut Plain),
                }
            }
        }
    }
}

/// One tile times some panels of a K-block.
struct Pass<'a> {
    matmul: &'a Matmul<'a>,
    chunk_range: Range<usize>,
    /// The K-block's chunks: where they are kept, and where they are read.
    stored: Chunks,
    source: Chunks,
    row: usize,
    output: usize,
    ahead: PrefetchPlan,
}

impl Pass<'_> {
    #[inline(always)]
    unsafe fn run<A: Arithmetic, C: Codec<A>>(&self, rows: usize, panels: usize, codec: &mut C) {
        if panels == 2 {
            with_height!(
                A,
                if takes_two_panels::<A>(1) { A::Vector::TILE_ROWS / 2 } else { 0 },
                ROWS = rows,
                self.tile::<A, C, ROWS, 2>(codec)
            );
        } else {
            with_height!(
                A,
                if C::PLAIN { A::Vector::TILE_ROWS } else { decoding_rows::<A>() },
                ROWS = rows,
                self.tile::<A, C, ROWS, 1>(codec)
            );
        }
    }

    #[inline(always)]
    unsafe fn tile<A: Arithmetic, C: Codec<A>, const ROWS: usize, const PANELS: usize>(&self, codec: &mut C) {
        let Self { matmul, mut stored, mut source, row, output, ahead, .. } = *self;
        let out = matmul.out.add(row * matmul.stride + output);
        let (from, stride) = match self.chunk_range.start {
            0 => (matmul.bias.add(output), 0),
            _ => (out.cast_const(), matmul.stride),
        };
        let mut sums = Tile::<A, ROWS, PANELS>::load(from, stride);
        let mut packed_input =
            matmul.packed_input.add((row * matmul.weight.chunks + self.chunk_range.start * ROWS) * A::LINE);
        for number in self.chunk_range.clone() {
            let (chunk, ahead) = (source.take(), &mut ahead.during(stored.take()));
            if codec.is_direct(number) {
                let panels = chunk.add(output * C::CHUNK_BYTES / ALIGN);
                match C::PLAIN {
                    true => sums.accumulate(packed_input, panels.cast(), A::WIDTH, ahead),
                    false => sums.accumulate_from::<true>(
                        packed_input,
                        ahead,
                        #[inline(always)]
                        |panel, k| codec.load(panels, A::panel_index(A::WIDTH, panel * A::WIDTH, k)),
                    ),
                }
            } else {
                sums.accumulate(
                    packed_input,
                    codec.read(number, chunk, matmul.scratch.cast()).add(output * A::WIDTH),
                    A::WIDTH,
                    ahead,
                );
            }
            packed_input = packed_input.add(ROWS * A::LINE);
        }
        sums.store(out, matmul.stride);
    }
}
