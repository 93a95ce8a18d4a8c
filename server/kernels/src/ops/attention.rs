//! Attention over the paged cache, the same for prefill and decode.
//!
//! Keys are folded into a running softmax in blocks at absolute positions, left to right. A key that a query
//! cannot see adds exactly zero. So a query's result is the same in whatever tile or chunk it comes.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::cache::{HeadPages, Paged, Span};
use super::{Kernel, Matrix, norm::NormWeights};
use crate::arithmetic::{Arithmetic, padded};
use crate::pool::Worker;
use crate::tile::{Prefetch, Tile, Tiling, pairs, with_height};
use crate::vector::{Vector, largest};

const BLOCK_KEYS: usize = 256;

#[repr(C)]
pub struct Attend {
    paged: Paged,
    /// Or null.
    query_norm: *const NormWeights,
    /// Keys that a query sees, its own included.
    window: usize,
    scale: f32,
    /// Zero for none.
    soft_cap: f32,
    /// `[tokens, heads * head_size]`
    out: Matrix,
}

/// One task's queries: for each token of the span, every head that shares the key-value head.
struct Queries<'a> {
    op: &'a Attend,
    span: &'a Span,
    kv_head: usize,
    /// The keys being folded in, and, if not zero, the position that all queries see them up to.
    pages: HeadPages,
    end: usize,
    /// The keys that the next task will most likely read.
    upcoming: Option<(HeadPages, Range<usize>)>,
    group: usize,
    count: usize,
    /// Scaled so that scores are in powers of two.
    staged: &'a mut [f32],
    /// For each query: the largest score so far, its weights' sum lane by lane, and its weighted values.
    peaks: &'a mut [f32],
    totals: &'a mut [f32],
    sums: &'a mut [f32],
    /// For one tile and block: `[rows, BLOCK_KEYS]`, and their staged exponentials.
    scores: &'a mut [f32],
    weights: &'a mut [f32],
}

impl<'a> Queries<'a> {
    #[inline(always)]
    unsafe fn new<A: Arithmetic>(op: &'a Attend, task: usize, worker: &'a mut Worker) -> Self {
        let paged = &op.paged;
        let (span, kv_head) = paged.task(task);
        let (depth, group) = (padded(paged.head_size), paged.heads / paged.kv_heads);
        let (count, block) = (span.tokens as usize * group, A::Vector::TILE_ROWS * BLOCK_KEYS);
        let [head, staged, peaks, totals, sums, scores, weights] = worker.scratch([
            paged.head_size,
            count * depth,
            count,
            count * A::Vector::LANES,
            count * depth,
            block,
            block,
        ]);
        // Finite, so that a block with no visible key subtracts no infinity from another.
        peaks.fill(f32::MIN);
        totals.fill(0.0);
        sums.fill(0.0);
        let pages = paged.pages_at(std::ptr::null_mut(), kv_head);
        let queries = Self {
            op,
            span,
            kv_head,
            pages,
            end: 0,
            upcoming: None,
            group,
            count,
            staged,
            peaks,
            totals,
            sums,
            scores,
            weights,
        };
        for query in 0..count {
            let (row, number) = queries.row_and_head(query);
            paged.prepare::<A>(row, number, op.query_norm, head);
            for value in head.iter_mut() {
                *value *= op.scale * LOG2_E;
            }
            A::stage_row(queries.staged.as_mut_ptr().add(query * A::LINE), count * A::LINE, head);
        }
        queries
    }

    #[inline(always)]
    fn row_and_head(&self, query: usize) -> (usize, usize) {
        (self.span.row as usize + query / self.group, self.kv_head * self.group + query % self.group)
    }

    /// Folds in all that the queries see of `pages`.
    #[inline(always)]
    unsafe fn attend<A: Arithmetic>(&mut self, pages: HeadPages, end: usize) {
        (self.pages, self.end) = (pages, end);
        let tiling = Tiling::new(self.count, A::Vector::TILE_ROWS);
        let first_block = self.visible(0).start / BLOCK_KEYS * BLOCK_KEYS;
        for block in (first_block..self.visible(self.count - 1).end).step_by(BLOCK_KEYS) {
            for tile in 0..tiling.count {
                let tile = tiling.rows(tile);
                let start = block.max(self.visible(tile.start).start);
                let end = (block + BLOCK_KEYS).min(self.visible(tile.end - 1).end);
                if start < end {
                    with_height!(A, A::Vector::TILE_ROWS, ROWS = tile.len(), {
                        if const { pairs::<A>(ROWS) } {
                            self.fold::<A, ROWS, 2>(tile.start, start..end)
                        } else {
                            self.fold::<A, ROWS, 1>(tile.start, start..end)
                        }
                    });
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<A: Arithmetic>(self) {
        let size = self.op.paged.head_size;
        for query in 0..self.count {
            let (row, number) = self.row_and_head(query);
            let scale = A::Vector::load(self.totals.as_ptr().add(query * A::Vector::LANES)).lane_sum().recip();
            let out = std::slice::from_raw_parts_mut(self.op.out.start(row).add(number * size), size);
            for (out, sum) in out.iter_mut().zip(&self.sums[query * padded(size)..]) {
                *out = sum * scale;
            }
        }
    }

    #[inline(always)]
    fn visible(&self, query: usize) -> Range<usize> {
        let after = self.span.position as usize + query / self.group + 1;
        after.saturating_sub(self.op.window)..if self.end > 0 { self.end } else { after }
    }

    /// Folds `keys`, of one block, into the `ROWS` queries from `first` on.
    ///
    /// While it reads keys it fetches their values, and while it reads those it fetches the next block's keys.
    #[inline(always)]
    unsafe fn fold<A: Arithmetic, const ROWS: usize, const PANELS: usize>(&mut self, first: usize, keys: Range<usize>) {
        let (paged, pages, width) = (&self.op.paged, self.pages, PANELS * A::WIDTH);
        let (depth, keys) = (padded(paged.head_size), keys.start / width * width..keys.end.next_multiple_of(width));

        let queries = self.staged.as_ptr().add(first * A::LINE);
        for key in keys.clone().step_by(width) {
            let (slabs, mut ahead) = (pages.keys::<A>(key), Prefetch::new(pages.values::<A>(key), 64));
            let mut tile = Tile::<A, ROWS, PANELS>::zero();
            for line in 0..depth / A::WIDTH {
                let (staged, panels) =
                    (queries.add(line * self.count * A::LINE), slabs.add(line * A::WIDTH * A::WIDTH));
                tile.accumulate(staged, panels, depth, &mut ahead);
            }
            tile.store(self.scores.as_mut_ptr().add(key - keys.start), BLOCK_KEYS);
        }

        let shrinks = self.soften::<A, ROWS>(first, &keys);

        let end = self.visible(self.count - 1).end;
        let (next_pages, next_keys) = match keys.start / BLOCK_KEYS * BLOCK_KEYS + BLOCK_KEYS {
            next if next < end => (pages, next..end),
            _ => self.upcoming.clone().unwrap_or((pages, keys.clone())),
        };
        for column in (0..paged.head_size).step_by(width) {
            let sums = self.sums.as_mut_ptr().add(first * depth + column);
            let mut tile = Tile::<A, ROWS, PANELS>::load(sums, depth);
            tile.scale(&shrinks);
            for line in 0..keys.len() / A::WIDTH {
                let panels = pages.values::<A>(keys.start + line * A::WIDTH).add(column * A::WIDTH);
                let ahead = next_pages.keys::<A>((next_keys.start + line * A::WIDTH).min(next_keys.end - 1));
                let weights = self.weights.as_ptr().add(line * ROWS * A::LINE);
                tile.accumulate(weights, panels, A::WIDTH, &mut Prefetch::new(ahead.add(column * A::WIDTH), 64));
            }
            tile.store(sums, depth);
        }
    }

    /// Turns a tile's scores into staged weights. Returns the factors by which the earlier blocks shrink.
    #[inline(always)]
    unsafe fn soften<A: Arithmetic, const ROWS: usize>(&mut self, first: usize, keys: &Range<usize>) -> [f32; ROWS] {
        let lanes = A::Vector::LANES;
        let masked = self.visible(first + ROWS - 1).start > keys.start || self.visible(first).end < keys.end;
        // The peaks of all rows first, so that no row waits for its own.
        let mut shrinks = [0.0; ROWS];
        for (row, shrink) in shrinks.iter_mut().enumerate() {
            let visible = if masked { self.visible(first + row) } else { keys.clone() };
            let scores = &mut self.scores[row * BLOCK_KEYS..][..keys.len()];
            if self.op.soft_cap > 0.0 {
                for vector in scores.chunks_exact_mut(lanes) {
                    A::Vector::load(vector.as_ptr()).soft_cap(self.op.soft_cap * LOG2_E).store(vector.as_mut_ptr());
                }
            }
            if masked {
                scores[..visible.start.clamp(keys.start, keys.end) - keys.start].fill(f32::NEG_INFINITY);
                scores[visible.end.clamp(keys.start, keys.end) - keys.start..].fill(f32::NEG_INFINITY);
            }
            let before = self.peaks[first + row];
            self.peaks[first + row] = before.max(largest::<A::Vector>(scores));
            *shrink = A::Vector::splat(before - self.peaks[first + row]).exp2().first();
        }
        for (row, &shrink) in shrinks.iter().enumerate() {
            let (peak, totals) =
                (A::Vector::splat(self.peaks[first + row]), self.totals.as_mut_ptr().add((first + row) * lanes));
            let mut total = A::Vector::load(totals).mul(A::Vector::splat(shrink));
            let weights = self.weights.as_mut_ptr().add(row * A::LINE);
            for (line, scores) in self.scores[row * BLOCK_KEYS..][..keys.len()].chunks_exact(A::WIDTH).enumerate() {
                let low = A::Vector::load(scores.as_ptr()).sub(peak).exp2_below_128();
                let high = A::Vector::load(scores.as_ptr().add(lanes)).sub(peak).exp2_below_128();
                total = total.add(low.add(high));
                A::stage(weights.add(line * ROWS * A::LINE), low, high);
            }
            total.store(totals);
        }
        shrinks
    }
}

impl Kernel for Attend {
    unsafe fn tasks(&self) -> usize {
        self.paged.tasks()
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let mut queries = Queries::new::<A>(self, task, worker);
        if task + 1 < self.tasks() {
            let (span, kv_head) = self.paged.task(task + 1);
            let after = span.position as usize + 1;
            queries.upcoming = Some((self.paged.pages_of(span, kv_head), after.saturating_sub(self.window)..after));
        }
        queries.attend::<A>(self.paged.pages_of(queries.span, queries.kv_head), queries.span.end as usize);
        queries.finish::<A>();
    }
}

/// The leading `keys` keys and values of an image, in pages that lie in order.
#[repr(C)]
struct View {
    pages: *mut u8,
    keys: usize,
}

/// Attention to images rather than to the cache. A span's `table..end` are the `views` that it sees, and `qkv`
/// holds only queries. Rows in no span get no result.
#[repr(C)]
pub struct CrossAttend {
    attend: Attend,
    views: *const View,
    /// Of this layer in a page, in bytes.
    offset: usize,
}

impl Kernel for CrossAttend {
    unsafe fn tasks(&self) -> usize {
        self.attend.paged.tasks()
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let mut queries = Queries::new::<A>(&self.attend, task, worker);
        for view in queries.span.table..queries.span.end {
            let view = &*self.views.add(view as usize);
            queries.attend::<A>(self.attend.paged.pages_at(view.pages.add(self.offset), queries.kv_head), view.keys);
        }
        queries.finish::<A>();
    }
}
