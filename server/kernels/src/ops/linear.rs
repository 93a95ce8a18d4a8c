//! Packed weight matrices: filling them, looking rows up in them, and multiplying by them.

use std::slice;

use super::{Kernel, Matrix, RowKernel};
use crate::arithmetic::{ALIGN, Arithmetic, Stored, padded};
use crate::format::{Product, Source, Weight, dense::STRETCH_BYTES, squeezed::Key};
use crate::pool::Worker;
use crate::tile::Tiling;

/// Staged rows that one pass over the weights serves are limited to about half of a small L2 cache.
const BLOCK_BYTES: usize = 256 << 10;
/// But a pass has to be long enough to hide the weights' journey from memory.
const MIN_BLOCK_ROWS: usize = 48;

impl Weight {
    #[inline(always)]
    unsafe fn order(&self) -> Option<&[i32]> {
        (!self.order.is_null()).then(|| slice::from_raw_parts(self.order, self.columns))
    }
}

/// Finds out how well `values`, `[strips * ALIGN, columns]` of `bf16`, can be squeezed.
#[repr(C)]
pub struct Survey {
    values: *const u16,
    strips: usize,
    columns: usize,
    /// `[strips]`
    keys: *mut Key,
}

impl Kernel for Survey {
    unsafe fn tasks(&self) -> usize {
        self.strips
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, strip: usize, _: &mut Worker) {
        let count = ALIGN * self.columns;
        (*self.keys.add(strip)).survey(slice::from_raw_parts(self.values.add(strip * count), count));
    }
}

/// A task is one strip.
#[repr(C)]
pub struct Pack {
    source: Source,
    weight: Weight,
}

impl Kernel for Pack {
    unsafe fn tasks(&self) -> usize {
        (self.source.first % ALIGN + self.source.rows).div_ceil(ALIGN)
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, _: &mut Worker) {
        let Source { first, rows, .. } = self.source;
        let start = (first / ALIGN + task) * ALIGN;
        self.weight.format().pack(&self.weight, &self.source, start.max(first)..(start + ALIGN).min(first + rows));
    }
}

/// Looks rows up in a packed matrix, so that a tied output head needs no second copy.
#[repr(C)]
pub struct Embed {
    table: Weight,
    /// The id of the table's first row. Rows whose ids it does not hold are left as they are.
    first: usize,
    /// `[out.rows]`, before `offset` is added.
    ids: *const u32,
    offset: usize,
    /// Where an adapter may have the address of another table: `[outputs, out.width]`, dense and not packed.
    site: usize,
    scale: f32,
    out: Matrix,
}

impl RowKernel for Embed {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, worker: &mut Worker) {
        let (id, out, table) = (*self.ids.add(row) as usize + self.offset, self.out.row_mut(row), &self.table);
        let Some(output) = id.checked_sub(self.first).filter(|&output| output < table.outputs) else { return };
        if let Some(own) = self.out.change::<*const A::Stored>(row, self.site) {
            for (input, out) in out.iter_mut().enumerate() {
                *out = (*own.add(id * self.out.width + input)).widen();
            }
        } else if let Some(order) = table.order() {
            let [columns] = worker.scratch([order.len()]);
            table.format().look_up(table, output, columns);
            out.fill(0.0);
            for (&input, &value) in order.iter().zip(&*columns).filter(|(input, _)| **input >= 0) {
                out[input as usize] = value;
            }
        } else {
            table.format().look_up(table, output, out);
        }
        for value in out {
            *value *= self.scale;
        }
    }
}

/// Lays `x` out as the left operand of a `Linear` by `weight`.
#[repr(C)]
pub struct Stage {
    x: Matrix,
    weight: Weight,
    /// For each row, twice `padded(weight.columns)` cells are always enough.
    staged: *mut f32,
}

impl RowKernel for Stage {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, worker: &mut Worker) {
        let (format, mut values) = (self.weight.format(), self.x.row(row));
        if let Some(order) = self.weight.order() {
            let [columns] = worker.scratch([order.len()]);
            for (column, &input) in columns.iter_mut().zip(order) {
                *column = values.get(input as usize).copied().unwrap_or(0.0);
            }
            values = columns;
        }
        let tile = Tiling::new(self.x.count(), format.tile_rows()).around(row);
        format.stage(
            &self.weight,
            values,
            self.staged.add(tile.start * format.row_cells(values.len())),
            tile.len(),
            row - tile.start,
        );
    }
}

/// `out = staged * weight' + bias`, for the outputs from `first` on. A task is one strip for one block of rows.
///
/// It may overwrite up to `ALIGN` outputs past its last, so the parts of one matrix run from left to right.
#[repr(C)]
pub struct Linear {
    staged: *const f32,
    weight: Weight,
    /// `[padded(out.width) + ALIGN]`, or null.
    bias: *const f32,
    first: usize,
    out: Matrix,
    /// The next product to run, whose first weights are fetched after this one's last; or null.
    next: *const Linear,
}

impl Linear {
    fn strips(&self) -> usize {
        self.weight.outputs.div_ceil(ALIGN)
    }

    unsafe fn blocks(&self) -> usize {
        match self.out.count() {
            rows @ ..=MIN_BLOCK_ROWS => rows.min(1),
            rows => {
                let row_bytes = self.weight.format().row_cells(self.weight.columns) * size_of::<f32>();
                rows.div_ceil(MIN_BLOCK_ROWS.max(BLOCK_BYTES / row_bytes))
            }
        }
    }

    unsafe fn multiply(&self, task: usize, worker: &mut Worker) {
        let (format, stride) = (self.weight.format(), padded(self.out.width));
        let tiling = Tiling::new(self.out.count(), format.tile_rows());
        // A strip can take as little as a thousand cycles, beside which divisions are slow.
        let (strip, tiles) = match self.blocks() {
            1 => (task, 0..tiling.count),
            blocks => {
                let block = task / self.strips();
                (task % self.strips(), tiling.count * block / blocks..tiling.count * (block + 1) / blocks)
            }
        };
        let output = self.first + strip * ALIGN;
        // The last strip of a part that starts off the grid would reach into the next row.
        let overhangs = output + ALIGN > stride;
        let [scratch, aside] = worker.scratch([STRETCH_BYTES / 4, usize::from(overhangs) * self.out.count() * ALIGN]);
        let product = Product {
            weight: &self.weight,
            strip,
            staged: self.staged,
            tiling,
            tiles,
            bias: if self.bias.is_null() { const { &[0.0; ALIGN] }.as_ptr() } else { self.bias.add(output) },
            out: self.out.start(0).add(output),
            stride,
            scratch: scratch.as_mut_ptr(),
        };
        if !overhangs {
            return format.multiply(&product);
        }
        let rows = tiling.rows(product.tiles.start).start..tiling.rows(product.tiles.end).start;
        format.multiply(&Product { out: aside.as_mut_ptr(), stride: ALIGN, ..product });
        for row in rows {
            self.out.start(row).add(output).copy_from_nonoverlapping(aside[row * ALIGN..].as_ptr(), stride - output);
        }
    }
}

impl Kernel for Linear {
    unsafe fn tasks(&self) -> usize {
        self.blocks() * self.strips()
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        self.multiply(task, worker);
        if let Some(next) = self.next.as_ref()
            && worker.ends_share()
        {
            next.weight.fetch(worker.share(next.tasks()).start % next.strips());
        }
    }
}
