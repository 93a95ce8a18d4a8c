//! Packed weight matrices: filling them, looking rows up in them, and multiplying by them.

use std::ops::Range;
use std::slice;

use super::{Kernel, Matrix, RowKernel};
use crate::arithmetic::{ALIGN, Arithmetic, Stored, padded};
use crate::ffi::c_struct;
use crate::format::{Matmul, SourceRows, Weight, dense::K_BLOCK_BYTES, packed_bf16::Codebook};
use crate::pool::Worker;
use crate::tile::Tiling;

/// Packed rows that one pass over the weights serves are limited to about half of a small L2 cache.
const BLOCK_BYTES: usize = 256 << 10;
/// But a pass has to be long enough to hide the weights' journey from memory.
const MIN_BLOCK_ROWS: usize = 48;

impl Weight {
    #[inline(always)]
    unsafe fn order(&self) -> Option<&[i32]> {
        (!self.order.is_null()).then(|| slice::from_raw_parts(self.order, self.columns))
    }

    /// Makes `values` that `row` of a left operand of `rows`.
    #[inline(always)]
    pub unsafe fn pack_row(&self, values: &[f32], to: *mut f32, rows: usize, row: usize, worker: &mut Worker) {
        let mut values = values;
        if let Some(order) = self.order() {
            let [columns] = worker.scratch([order.len()]);
            for (column, &input) in columns.iter_mut().zip(order) {
                *column = values.get(input as usize).copied().unwrap_or(0.0);
            }
            values = columns;
        }
        let tile = Tiling::new(rows, self.format().tile_rows()).around(row);
        self.format().pack_input(self, values, to.add(tile.start * self.row_words), tile.len(), row - tile.start);
    }
}

c_struct! {
    /// Builds the packed bfloat16 codebooks for `values`, which are `[n_blocks * ALIGN, columns]`.
    pub struct BuildCodebooks {
        values: *const u16,
        n_blocks: usize,
        columns: usize,
        /// `[n_blocks]`
        codebooks: *mut Codebook,
    }
}

impl Kernel for BuildCodebooks {
    unsafe fn tasks(&self) -> usize {
        self.n_blocks
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, n_block: usize, _: &mut Worker) {
        let count = ALIGN * self.columns;
        (*self.codebooks.add(n_block)).build(slice::from_raw_parts(self.values.add(n_block * count), count));
    }
}

c_struct! {
    /// A task is one N-block.
    pub struct PackWeight {
        source: SourceRows,
        weight: Weight,
    }
}

impl Kernel for PackWeight {
    unsafe fn tasks(&self) -> usize {
        (self.source.first % ALIGN + self.source.rows).div_ceil(ALIGN)
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, _: &mut Worker) {
        let SourceRows { first, rows, .. } = self.source;
        let start = (first / ALIGN + task) * ALIGN;
        self.weight.format().pack_weight(
            &self.weight,
            &self.source,
            start.max(first)..(start + ALIGN).min(first + rows),
        );
    }
}

c_struct! {
    /// Looks rows up in a packed matrix, so that a tied output head needs no second copy.
    pub struct Embed {
        table: Weight,
        /// The id of the table's first row. Rows whose ids it does not hold are left as they are.
        first: usize,
        /// `[out.rows]`, before `offset` is added.
        ids: *const u32,
        offset: usize,
        /// For this module an adapter may have the address of another table: `[outputs, out.width]`, not packed.
        module: usize,
        scale: f32,
        out: Matrix,
    }
}

impl RowKernel for Embed {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, worker: &mut Worker) {
        let (id, out, table) = (*self.ids.add(row) as usize + self.offset, self.out.row_mut(row), &self.table);
        let Some(output) = id.checked_sub(self.first).filter(|&output| output < table.outputs) else { return };
        if let Some(own) = self.out.adapter_weights::<*const A::Stored>(row, self.module) {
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

c_struct! {
    /// Packs `x` as the left operand of a `Linear` by `weight`.
    pub struct PackInput {
        x: Matrix,
        weight: Weight,
        /// For each row, twice `padded(weight.columns)` words are always enough.
        packed_input: *mut f32,
    }
}

impl PackInput {
    /// Some `columns` of a row, from the start of a block on. The weight must have no order.
    #[inline(always)]
    pub unsafe fn columns(&self, row: usize, columns: Range<usize>) {
        let (weight, format) = (&self.weight, self.weight.format());
        let tile = Tiling::new(self.x.count(), format.tile_rows()).around(row);
        let to = self.packed_input.add(tile.start * weight.row_words + tile.len() * format.row_words(columns.start));
        let values = slice::from_raw_parts(self.x.start(row).add(columns.start), columns.len());
        format.pack_input(weight, values, to, tile.len(), row - tile.start);
    }
}

impl RowKernel for PackInput {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, worker: &mut Worker) {
        self.weight.pack_row(self.x.row(row), self.packed_input, self.x.count(), row, worker);
    }
}

c_struct! {
    /// Consecutive outputs of a matrix, of one format.
    pub struct Band {
        pub weight: Weight,
        /// The whole matrix's: `[padded(outputs) + ALIGN]`, or null.
        bias: *const f32,
        first: usize,
    }
}

impl Band {
    #[inline(always)]
    pub fn n_blocks(&self) -> usize {
        self.weight.outputs.div_ceil(ALIGN)
    }

    /// Writes an N-block of some `tiles` to `out`, which has the whole matrix's `width`. No other band's outputs change.
    #[inline(always)]
    pub unsafe fn multiply(
        &self,
        n_block: usize,
        packed_input: *const f32,
        tiling: Tiling,
        tiles: Range<usize>,
        (out, width): (*mut f32, usize),
        worker: &mut Worker,
    ) {
        let (output, stride, end) = (self.first + n_block * ALIGN, padded(width), self.first + self.weight.outputs);
        // The last N-block may reach into the next band or the next row.
        let overhangs = output + ALIGN > if end == width { stride } else { end };
        let rows = tiling.rows(tiles.start).start..tiling.rows(tiles.end).start;
        let [scratch, aside] = worker.scratch([K_BLOCK_BYTES / 4, usize::from(overhangs) * rows.end * ALIGN]);
        self.weight.format().multiply(&Matmul {
            weight: &self.weight,
            n_block,
            packed_input,
            tiling,
            tiles,
            bias: if self.bias.is_null() { const { &[0.0; ALIGN] }.as_ptr() } else { self.bias.add(output) },
            out: if overhangs { aside.as_mut_ptr() } else { out.add(output) },
            stride: if overhangs { ALIGN } else { stride },
            scratch: scratch.as_mut_ptr(),
        });
        if overhangs {
            for row in rows {
                out.add(row * stride + output).copy_from_nonoverlapping(aside[row * ALIGN..].as_ptr(), end - output);
            }
        }
    }
}

/// The most rows that one pass over the weights serves.
pub fn block_rows(row_words: usize) -> usize {
    MIN_BLOCK_ROWS.max(BLOCK_BYTES / (row_words * size_of::<f32>()))
}

c_struct! {
    /// `out = packed_input * weight' + bias`, for the outputs of one band. A task is one N-block of some rows.
    pub struct Linear {
        packed_input: *const f32,
        band: Band,
        out: Matrix,
        /// The next `Linear` to run, whose first weights a worker prefetches when it has no task left; or null.
        next: *const Linear,
    }
}

impl Linear {
    unsafe fn blocks(&self) -> usize {
        match self.out.count() {
            rows @ ..=MIN_BLOCK_ROWS => rows.min(1),
            rows => rows.div_ceil(block_rows(self.band.weight.row_words)),
        }
    }

    unsafe fn multiply(&self, task: usize, worker: &mut Worker) {
        let tiling = Tiling::new(self.out.count(), self.band.weight.format().tile_rows());
        // An N-block can take as little as a thousand cycles, beside which divisions are slow.
        let (n_block, tiles) = match self.blocks() {
            1 => (task, 0..tiling.count),
            blocks => {
                let block = task / self.band.n_blocks();
                (task % self.band.n_blocks(), tiling.count * block / blocks..tiling.count * (block + 1) / blocks)
            }
        };
        self.band.multiply(n_block, self.packed_input, tiling, tiles, (self.out.start(0), self.out.width), worker);
    }
}

impl Kernel for Linear {
    unsafe fn tasks(&self) -> usize {
        self.blocks() * self.band.n_blocks()
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        self.multiply(task, worker);
        if let Some(next) = self.next.as_ref()
            && worker.starts_partition()
        {
            let tasks = worker.partition(next.tasks());
            let first = tasks.start % next.band.n_blocks();
            worker.upcoming = next.band.weight.upcoming(first..first + tasks.len());
        }
    }
}
