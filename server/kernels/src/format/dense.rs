//! Weights in the engine's dtype. A strip is `[lines][panels]`, each a panel of `WIDTH` depth.

use std::marker::PhantomData;
use std::ops::Range;

use super::{Format, Product, Source, Weight};
use crate::arithmetic::{ALIGN, Arithmetic, Stored, padded};
use crate::tile::{Tile, with_height};
use crate::vector::Vector;

pub struct Dense<A>(pub PhantomData<fn() -> A>);

/// Where element (`output`, `column`) lies in its strip.
#[inline(always)]
fn index<A: Arithmetic>(output: usize, column: usize) -> usize {
    column / A::WIDTH * A::WIDTH * ALIGN + A::panel_index(A::WIDTH, output % ALIGN, column % A::WIDTH)
}

impl<A: Arithmetic> Format for Dense<A> {
    fn tile_rows(&self) -> usize {
        A::Vector::TILE_ROWS
    }

    fn strip_bytes(&self, weight: &Weight) -> usize {
        ALIGN * padded(weight.columns) * size_of::<A::Stored>()
    }

    fn row_cells(&self, columns: usize) -> usize {
        padded(columns) / A::DEPTH
    }

    unsafe fn pack(&self, weight: &Weight, source: &Source, outputs: Range<usize>) {
        let strip = weight.strip(outputs.start).cast::<A::Stored>();
        // In squares, so that the lines being written stay in the cache until they are full.
        for left in (0..weight.columns).step_by(A::WIDTH) {
            for output in outputs.clone() {
                let from = source.values.cast::<A::Stored>().add((output - source.first) * weight.columns + left);
                let to = strip.add(index::<A>(output, left));
                for column in 0..A::WIDTH.min(weight.columns - left) {
                    *to.add(A::panel_index(0, 0, column)) = *from.add(column);
                }
            }
        }
    }

    unsafe fn look_up(&self, weight: &Weight, output: usize, columns: &mut [f32]) {
        let strip = weight.strip(output).cast::<A::Stored>();
        for (column, value) in columns.iter_mut().enumerate() {
            *value = (*strip.add(index::<A>(output, column))).widen();
        }
    }

    unsafe fn stage(&self, values: &[f32], tile: *mut f32, height: usize, row: usize) {
        A::enter(
            #[inline(always)]
            || A::stage_row(tile.add(row * A::LINE), height * A::LINE, values),
        );
    }

    unsafe fn multiply(&self, product: &Product) {
        // Few rows take two panels at once, or each sum would wait for itself.
        let paired = 2 * A::WIDTH <= ALIGN && 2 * product.tiling.rows(0).len() <= A::Vector::TILE_ROWS;
        for pass in 0..ALIGN / A::WIDTH / (1 + usize::from(paired)) {
            for tile in product.tiles.clone() {
                with_height!(A, A::Vector::TILE_ROWS, ROWS = product.tiling.rows(tile).len(), {
                    if const { 2 * A::WIDTH <= ALIGN && 2 * ROWS <= A::Vector::TILE_ROWS } && paired {
                        multiply::<A, ROWS, 2>(product, pass, tile)
                    } else {
                        multiply::<A, ROWS, 1>(product, pass, tile)
                    }
                });
            }
        }
    }
}

#[inline(always)]
unsafe fn multiply<A: Arithmetic, const ROWS: usize, const PANELS: usize>(product: &Product, pass: usize, tile: usize) {
    let (depth, row, output) =
        (padded(product.weight.columns), product.tiling.rows(tile).start, pass * PANELS * A::WIDTH);
    let lines = depth / A::WIDTH;
    let mut ahead = product.ahead(pass, ALIGN / A::WIDTH / PANELS, tile, lines * Tile::<A, ROWS, PANELS>::FETCHES);
    let mut sums = Tile::<A, ROWS, PANELS>::load(product.bias.add(output), 0, &[1.0; ROWS]);
    let (staged, panel) = (product.staged.add(row * depth / A::DEPTH), product.strip.cast::<A::Stored>());
    for line in 0..lines {
        sums.accumulate(staged.add(line * ROWS * A::LINE), panel.add(index::<A>(output, line * A::WIDTH)), &mut ahead);
    }
    sums.store(product.out.add(row * product.stride + output), product.stride);
}
