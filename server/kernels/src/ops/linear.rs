//! Packed weight matrices: filling them, looking rows up in them, and multiplying by them.

use std::ops::Range;

use super::{Kernel, Matrix, row_by_row};
use crate::arithmetic::{ALIGN, Arithmetic, Stored, padded};
use crate::pool::Worker;
use crate::tile::{Prefetch, Tile, tiles, with_height};
use crate::vector::Vector;

/// Staged rows that one pass over the weights serves are limited to about half of an L2 cache.
const BLOCK_BYTES: usize = 512 << 10;
/// But a pass has to be long enough to hide the weights' journey from memory.
const MIN_BLOCK_ROWS: usize = 48;
/// How far ahead of itself a single tile reads.
const STREAM_AHEAD_BYTES: usize = 4096;

/// A weight of `[outputs, inputs]`, as zero-padded panels of `padded(inputs)` depth.
#[repr(C)]
pub struct Panels {
    data: *mut u8,
    outputs: usize,
    inputs: usize,
}

impl Panels {
    #[inline(always)]
    unsafe fn at<A: Arithmetic>(&self, output: usize, input: usize) -> *mut A::Stored {
        self.data.cast::<A::Stored>().add(A::panel_index(padded(self.inputs), output, input))
    }

    fn count<A: Arithmetic>(&self) -> usize {
        self.outputs.div_ceil(A::WIDTH)
    }
}

/// Copies `source`, `[rows, inputs]` in the stored type, to the outputs from `first` on.
#[repr(C)]
pub struct Pack {
    source: *const u8,
    rows: usize,
    first: usize,
    panels: Panels,
}

impl Kernel for Pack {
    unsafe fn tasks<A: Arithmetic>(&self) -> usize {
        self.rows.div_ceil(ALIGN)
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, _: &mut Worker) {
        let inputs = self.panels.inputs;
        // In squares, so that the lines being written stay in the cache until they are full.
        for left in (0..inputs).step_by(ALIGN) {
            for row in task * ALIGN..self.rows.min((task + 1) * ALIGN) {
                let from = self.source.cast::<A::Stored>().add(row * inputs + left);
                let to = self.panels.at::<A>(self.first + row, left);
                for input in 0..ALIGN.min(inputs - left) {
                    *to.add(A::panel_index(ALIGN, 0, input)) = *from.add(input);
                }
            }
        }
    }
}

/// Looks rows up in a packed matrix, so that a tied output head needs no second copy.
#[repr(C)]
pub struct Embed {
    table: Panels,
    /// `[out.rows]`, each below `table.outputs - offset`.
    ids: *const u32,
    offset: usize,
    /// Where an adapter may have the address of another table: `[outputs, inputs]`, not packed.
    site: usize,
    scale: f32,
    out: Matrix,
}

impl Embed {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize) {
        let id = *self.ids.add(row) as usize + self.offset;
        let own = self.out.change::<*const A::Stored>(row, self.site);
        let packed = self.table.at::<A>(id, 0);
        for (input, out) in self.out.row_mut(row).iter_mut().enumerate() {
            let value = match own {
                Some(table) => *table.add(id * self.table.inputs + input),
                None => *packed.add(A::panel_index(0, 0, input)),
            };
            *out = value.widen() * self.scale;
        }
    }
}
row_by_row!(Embed, out);

/// Cells from one line of a staged row to its next. An odd row count spreads the lines over the cache's sets.
fn staged_stride<A: Arithmetic>(rows: usize) -> usize {
    (rows | 1) * A::LINE
}

/// Lays `x` out as the left operand of `Linear`.
#[repr(C)]
pub struct Stage {
    x: Matrix,
    /// `[x.rows + 1, padded(x.width)]`
    staged: *mut f32,
}

impl Stage {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize) {
        A::stage_row(self.staged.add(row * A::LINE), staged_stride::<A>(self.x.count()), self.x.row(row));
    }
}
row_by_row!(Stage, x);

/// `out = staged * weight' + bias`. A task is one panel for one block of rows.
#[repr(C)]
pub struct Linear {
    staged: *const f32,
    weight: Panels,
    /// `[padded(weight.outputs)]`, or null.
    bias: *const f32,
    out: Matrix,
    /// The next product to run, whose first weights are fetched during this one's last; or null.
    next: *const Linear,
}

impl Linear {
    unsafe fn blocks<A: Arithmetic>(&self) -> usize {
        let row_bytes = padded(self.weight.inputs) / A::DEPTH * size_of::<f32>();
        (self.out.count()).div_ceil(MIN_BLOCK_ROWS.max(BLOCK_BYTES / row_bytes))
    }

    #[inline(always)]
    unsafe fn panel<A: Arithmetic>(&self, task: usize) -> *const A::Stored {
        self.weight.at::<A>(task % self.weight.count::<A>() * A::WIDTH, 0)
    }

    /// The panel that this worker will most likely multiply after `task`'s.
    #[inline(always)]
    unsafe fn upcoming<A: Arithmetic>(&self, task: usize, worker: &Worker) -> *const A::Stored {
        match self.next.as_ref() {
            Some(next) if task + 1 == worker.share(self.tasks::<A>()).end => {
                next.panel::<A>(worker.share(next.tasks::<A>()).start)
            }
            _ => self.panel::<A>(task + 1),
        }
    }

    #[inline(always)]
    unsafe fn tile<A: Arithmetic, const ROWS: usize>(&self, row: usize, column: usize, ahead: Prefetch) {
        let mut tile = match self.bias.is_null() {
            true => Tile::<A, ROWS>::zero(),
            false => Tile::load(self.bias.add(column), 0, &[1.0; ROWS]),
        };
        let (stride, lines) = (staged_stride::<A>(self.out.count()), padded(self.weight.inputs) / A::WIDTH);
        tile.accumulate(self.staged.add(row * A::LINE), stride, self.weight.at::<A>(column, 0), lines, ahead);
        tile.store(self.out.start(row).add(column), padded(self.out.width));
    }
}

impl Kernel for Linear {
    unsafe fn tasks<A: Arithmetic>(&self) -> usize {
        self.blocks::<A>() * self.weight.count::<A>()
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let (panels, blocks) = (self.weight.count::<A>(), self.blocks::<A>());
        let (block, column) = (task / panels, task % panels * A::WIDTH);
        let tiles = tiles::<A>(self.out.count() * block / blocks..self.out.count() * (block + 1) / blocks);
        let count = tiles.len();
        // One tile is bound by memory and reads just ahead of itself. Several tiles reuse the panel from the
        // cache, and each fetches its part of the next one meanwhile.
        let ahead = match count {
            1 => self.panel::<A>(task).wrapping_byte_add(STREAM_AHEAD_BYTES),
            _ => self.upcoming::<A>(task, worker),
        };
        let part = padded(self.weight.inputs) * A::WIDTH / count;
        for (index, Range { start, end }) in tiles.enumerate() {
            let ahead = Prefetch::new::<A>(ahead.wrapping_add(index * part), count);
            with_height!(A, ROWS = end - start, self.tile::<A, ROWS>(start, column, ahead));
        }
    }
}
