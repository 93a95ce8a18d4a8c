//! Weights in the engine's dtype. A unit is a strip's panels, `WIDTH` deep.

use std::marker::PhantomData;
use std::ops::Range;

use super::{Ahead, Format, Product, Source, Units, Weight};
use crate::arithmetic::{ALIGN, Arithmetic, Stored, padded};
use crate::tile::{FEW_ROWS, Tile, pairs, with_height};
use crate::vector::Vector;

/// Several tiles take a strip in stretches of at most so many bytes, which stay in the cache for all of them.
pub const STRETCH_BYTES: usize = 24 << 10;

/// How a strip's units are kept. A value reads them, in order.
pub trait Codec<A: Arithmetic>: Copy + 'static {
    /// Whether a unit is kept as it is.
    const PLAIN: bool;
    const UNIT_BYTES: usize;

    /// Copies `source`'s `outputs` to their strip.
    unsafe fn pack(weight: &Weight, source: &Source, outputs: Range<usize>);
    unsafe fn open(weight: &Weight, strip: usize) -> Self;
    /// Unit `number`, which lies at `from`. It may be written to `scratch`.
    unsafe fn read(&mut self, number: usize, from: *const u8, scratch: *mut A::Stored) -> *const A::Stored;
    /// Whether unit `number`, which is next, can do without `read`.
    fn is_direct(&self, number: usize) -> bool;
    /// As `A::load`, at `index` from the start of a panel of such a unit.
    unsafe fn load(&self, from: *const u8, index: usize) -> [A::Operand; 2];
}

#[derive(Clone, Copy)]
pub struct Plain;

impl<A: Arithmetic> Codec<A> for Plain {
    const PLAIN: bool = true;
    const UNIT_BYTES: usize = A::WIDTH * ALIGN * size_of::<A::Stored>();

    unsafe fn pack(weight: &Weight, source: &Source, outputs: Range<usize>) {
        let mut units = weight.units(outputs.start / ALIGN, 0);
        for unit in 0..weight.columns.div_ceil(A::WIDTH) {
            fill::<A>(units.take().cast(), unit, weight, source, outputs.clone());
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

/// Writes what `source`'s `outputs` have of `unit`.
#[inline(always)]
pub unsafe fn fill<A: Arithmetic>(
    to: *mut A::Stored,
    unit: usize,
    weight: &Weight,
    source: &Source,
    outputs: Range<usize>,
) {
    let left = unit * A::WIDTH;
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

    fn units(&self, weight: &Weight) -> (usize, usize) {
        (padded(weight.columns) / A::WIDTH, C::UNIT_BYTES)
    }

    fn row_cells(&self, columns: usize) -> usize {
        padded(columns) / A::DEPTH
    }

    unsafe fn pack(&self, weight: &Weight, source: &Source, outputs: Range<usize>) {
        C::pack(weight, source, outputs);
    }

    unsafe fn look_up(&self, weight: &Weight, output: usize, columns: &mut [f32]) {
        let (mut units, mut codec) = (weight.units(output / ALIGN, 0), C::open(weight, output / ALIGN));
        let mut scratch = [0.0f32; ALIGN * ALIGN];
        A::enter(
            #[inline(always)]
            || {
                for (unit, values) in columns.chunks_mut(A::WIDTH).enumerate() {
                    let panels = codec.read(unit, units.take(), scratch.as_mut_ptr().cast());
                    for (column, value) in values.iter_mut().enumerate() {
                        *value = (*panels.add(A::panel_index(A::WIDTH, output % ALIGN, column))).widen();
                    }
                }
            },
        );
    }

    unsafe fn stage(&self, _: &Weight, values: &[f32], tile: *mut f32, height: usize, row: usize) {
        A::enter(
            #[inline(always)]
            || A::stage_row(tile.add(row * A::LINE), height * A::LINE, values),
        );
    }

    unsafe fn multiply(&self, product: &Product) {
        let (weight, height, unit_bytes) =
            (product.weight, product.tiling.rows(0).len(), <Plain as Codec<A>>::UNIT_BYTES);
        let panels = 1 + usize::from(pairs::<A>(height));
        let passes = ALIGN / A::WIDTH / panels;
        let readers = passes * product.tiles.len();
        let direct = C::PLAIN || (product.tiles.len() == 1 && height <= FEW_ROWS);
        let streams = direct && readers == 1;
        let length = match streams {
            true => weight.units,
            false => weight.units.div_ceil(weight.units.div_ceil(STRETCH_BYTES / unit_bytes)),
        };
        let ahead = if streams {
            Ahead::streaming(weight)
        } else {
            Ahead::shared(weight, length, readers, Tile::<A, 1>::FETCHES * panels)
        };
        let mut codec = C::open(weight, product.strip);
        for start in (0..weight.units).step_by(length) {
            let (numbers, stored) = (start..weight.units.min(start + length), weight.units(product.strip, start));
            let mut pass = Pass { product, numbers, stored, source: stored, row: 0, output: 0, ahead };
            if !direct {
                A::enter(
                    #[inline(always)]
                    || {
                        for number in pass.numbers.clone() {
                            codec.read(
                                number,
                                pass.source.take(),
                                product.scratch.byte_add((number - start) * unit_bytes).cast(),
                            );
                        }
                    },
                );
                pass.source = Units::in_order(product.scratch.cast(), unit_bytes);
            }
            let before = codec;
            for reader in 0..readers {
                codec = before;
                let rows = product.tiling.rows(product.tiles.start + reader / passes);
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

/// One tile times some panels of a stretch.
struct Pass<'a> {
    product: &'a Product<'a>,
    numbers: Range<usize>,
    /// The stretch's units: where they are kept, and where they are read.
    stored: Units,
    source: Units,
    row: usize,
    output: usize,
    ahead: Ahead,
}

impl Pass<'_> {
    #[inline(always)]
    unsafe fn run<A: Arithmetic, C: Codec<A>>(&self, rows: usize, panels: usize, codec: &mut C) {
        if panels == 2 {
            with_height!(
                A,
                if pairs::<A>(1) { A::Vector::TILE_ROWS / 2 } else { 0 },
                ROWS = rows,
                self.tile::<A, C, ROWS, 2>(codec)
            );
        } else {
            with_height!(
                A,
                if C::PLAIN { A::Vector::TILE_ROWS } else { FEW_ROWS },
                ROWS = rows,
                self.tile::<A, C, ROWS, 1>(codec)
            );
        }
    }

    #[inline(always)]
    unsafe fn tile<A: Arithmetic, C: Codec<A>, const ROWS: usize, const PANELS: usize>(&self, codec: &mut C) {
        let Self { product, mut stored, mut source, row, output, ahead, .. } = *self;
        let out = product.out.add(row * product.stride + output);
        let (from, stride) = match self.numbers.start {
            0 => (product.bias.add(output), 0),
            _ => (out.cast_const(), product.stride),
        };
        let mut sums = Tile::<A, ROWS, PANELS>::load(from, stride);
        let mut staged = product.staged.add((row * product.weight.units + self.numbers.start * ROWS) * A::LINE);
        for number in self.numbers.clone() {
            let (unit, ahead) = (source.take(), &mut ahead.during(stored.take()));
            if codec.is_direct(number) {
                let panels = unit.add(output * C::UNIT_BYTES / ALIGN);
                sums.accumulate_from(
                    staged,
                    ahead,
                    #[inline(always)]
                    |panel, k| codec.load(panels, A::panel_index(A::WIDTH, panel * A::WIDTH, k)),
                );
            } else {
                sums.accumulate(
                    staged,
                    codec.read(number, unit, product.scratch.cast()).add(output * A::WIDTH),
                    A::WIDTH,
                    ahead,
                );
            }
            staged = staged.add(ROWS * A::LINE);
        }
        sums.store(out, product.stride);
    }
}
