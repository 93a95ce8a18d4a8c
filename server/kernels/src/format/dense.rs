//! Weights in the engine's dtype. A unit is a strip's panels, `WIDTH` deep.

use std::marker::PhantomData;
use std::ops::Range;

use super::{Ahead, Format, Product, Source, Weight};
use crate::arithmetic::{ALIGN, Arithmetic, Stored, padded};
use crate::tile::{Tile, pairs, with_height};
use crate::vector::Vector;

/// Several tiles take a strip in stretches of at most so many bytes, which stay in the cache for all of them.
pub const STRETCH_BYTES: usize = 48 << 10;

/// How a strip's units are kept. A value reads them, in order.
pub trait Codec<A: Arithmetic>: Sized + 'static {
    /// Whether a unit is kept as it is.
    const PLAIN: bool;
    const UNIT_BYTES: usize;

    /// Copies `source`'s `outputs` to their strip.
    unsafe fn pack(weight: &Weight, source: &Source, outputs: Range<usize>);
    unsafe fn open(weight: &Weight, strip: usize) -> Self;
    /// Unit `number`, which lies at `from`. It may be written to `scratch`.
    unsafe fn read(&mut self, number: usize, from: *const u8, scratch: *mut A::Stored) -> *const A::Stored;
}

pub struct Plain;

impl<A: Arithmetic> Codec<A> for Plain {
    const PLAIN: bool = true;
    const UNIT_BYTES: usize = A::WIDTH * ALIGN * size_of::<A::Stored>();

    unsafe fn pack(weight: &Weight, source: &Source, outputs: Range<usize>) {
        let strip = weight.strip(outputs.start / ALIGN);
        for unit in 0..weight.columns.div_ceil(A::WIDTH) {
            fill::<A>(strip.unit(unit).cast(), unit, weight, source, outputs.clone());
        }
    }

    unsafe fn open(_: &Weight, _: usize) -> Self {
        Self
    }

    #[inline(always)]
    unsafe fn read(&mut self, _: usize, from: *const u8, _: *mut A::Stored) -> *const A::Stored {
        from.cast()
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
        let (strip, mut codec) = (weight.strip(output / ALIGN), C::open(weight, output / ALIGN));
        let mut scratch = [0.0f32; ALIGN * ALIGN];
        A::enter(
            #[inline(always)]
            || {
                for (unit, values) in columns.chunks_mut(A::WIDTH).enumerate() {
                    let panels = codec.read(unit, strip.unit(unit), scratch.as_mut_ptr().cast());
                    for (column, value) in values.iter_mut().enumerate() {
                        *value = (*panels.add(A::panel_index(A::WIDTH, output % ALIGN, column))).widen();
                    }
                }
            },
        );
    }

    unsafe fn stage(&self, values: &[f32], tile: *mut f32, height: usize, row: usize) {
        A::enter(
            #[inline(always)]
            || A::stage_row(tile.add(row * A::LINE), height * A::LINE, values),
        );
    }

    unsafe fn multiply(&self, product: &Product) {
        let paired = pairs::<A>(product.tiling.rows(0).len());
        let (units, passes) = (product.weight.units, ALIGN / A::WIDTH / (1 + usize::from(paired)));
        let readers = passes * product.tiles.len();
        let stretches = if readers == 1 { 1 } else { units.div_ceil(STRETCH_BYTES / <Plain as Codec<A>>::UNIT_BYTES) };
        let (length, mut codec) = (units.div_ceil(stretches), C::open(product.weight, product.strip.number));
        let mut ahead = product.ahead(length, readers, Tile::<A, 1>::FETCHES * (1 + usize::from(paired)));
        for start in (0..units).step_by(length) {
            let units = start..units.min(start + length);
            for reader in 0..readers {
                let (rows, pass) = (product.tiling.rows(product.tiles.start + reader / passes), reader % passes);
                ahead.reader = reader;
                let work = Pass { product, units: units.clone(), row: rows.start, pass, ahead, keep: readers > 1 };
                with_height!(A, A::Vector::TILE_ROWS, ROWS = rows.len(), {
                    if const { pairs::<A>(ROWS) } && paired {
                        work.run::<A, C, ROWS, 2>(&mut codec)
                    } else {
                        work.run::<A, C, ROWS, 1>(&mut codec)
                    }
                });
            }
        }
    }
}

/// One tile times some panels of a stretch.
struct Pass<'a> {
    product: &'a Product<'a>,
    units: Range<usize>,
    row: usize,
    pass: usize,
    ahead: Ahead<'a>,
    /// Later passes take the units that the first one has decoded.
    keep: bool,
}

impl Pass<'_> {
    #[inline(always)]
    unsafe fn run<A: Arithmetic, C: Codec<A>, const ROWS: usize, const PANELS: usize>(&self, codec: &mut C) {
        let (product, output) = (self.product, self.pass * PANELS * A::WIDTH);
        let out = product.out.add(self.row * product.stride + output);
        let (from, stride) =
            if self.units.start == 0 { (product.bias.add(output), 0) } else { (out.cast_const(), product.stride) };
        let mut sums = Tile::<A, ROWS, PANELS>::load(from, stride);
        let mut staged = product.staged.add((self.row * product.weight.units + self.units.start * ROWS) * A::LINE);
        let mut scratch = product.scratch.cast::<A::Stored>();
        if C::PLAIN || self.ahead.reader == 0 {
            for unit in self.units.clone() {
                let panels = codec.read(unit, product.strip.unit(unit), scratch);
                sums.accumulate(staged, panels.add(output * A::WIDTH), A::WIDTH, &mut self.ahead.during(unit));
                (staged, scratch) =
                    (staged.add(ROWS * A::LINE), scratch.add(usize::from(self.keep) * ALIGN * A::WIDTH));
            }
        } else {
            for unit in self.units.clone() {
                sums.accumulate(staged, scratch.add(output * A::WIDTH), A::WIDTH, &mut self.ahead.during(unit));
                (staged, scratch) = (staged.add(ROWS * A::LINE), scratch.add(ALIGN * A::WIDTH));
            }
        }
        sums.store(out, product.stride);
    }
}
