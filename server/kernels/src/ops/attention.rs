//! Causal attention over the paged cache, the same for prefill and decode.
//!
//! Keys are folded into a running softmax in blocks at absolute positions, left to right. A key that a query
//! cannot see adds exactly zero. So a query's result is the same in whatever tile or chunk it comes.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::cache::{Paged, Span};
use super::{Kernel, Matrix, norm::NormWeights, rope::prepare_head};
use crate::arithmetic::{Arithmetic, padded};
use crate::pool::Worker;
use crate::tile::{Prefetch, Tile, tiles, with_height};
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

impl Queries<'_> {
    #[inline(always)]
    fn visible(&self, query: usize) -> Range<usize> {
        let end = self.span.position as usize + query / self.group + 1;
        end.saturating_sub(self.op.window)..end
    }

    /// Folds `keys`, whole slabs of one block, into the `ROWS` queries from `first` on.
    #[inline(always)]
    unsafe fn fold<A: Arithmetic, const ROWS: usize>(&mut self, first: usize, keys: Range<usize>) {
        let (paged, span, kv_head) = (&self.op.paged, self.span, self.kv_head);
        let depth = padded(paged.head_size);
        let last_key = (span.position + span.tokens) as usize - 1;

        let queries = self.staged.as_ptr().add(first * A::LINE);
        for key in keys.clone().step_by(A::WIDTH) {
            let slab = paged.keys::<A>(span, kv_head, key);
            let ahead = Prefetch::new::<A>(paged.keys::<A>(span, kv_head, last_key.min(key + 2 * A::WIDTH)), 1);
            let mut tile = Tile::<A, ROWS>::zero();
            tile.accumulate(queries, self.count * A::LINE, slab, depth / A::WIDTH, ahead);
            tile.store(self.scores.as_mut_ptr().add(key - keys.start), BLOCK_KEYS);
        }

        let mut shrinks = [0.0; ROWS];
        for (row, shrink) in shrinks.iter_mut().enumerate() {
            *shrink = self.soften::<A>(first + row, row, ROWS * A::LINE, &keys);
        }

        for column in (0..paged.head_size).step_by(A::WIDTH) {
            let sums = self.sums.as_mut_ptr().add(first * depth + column);
            let mut tile = Tile::<A, ROWS>::load(sums, depth, &shrinks);
            for (line, key) in keys.clone().step_by(A::WIDTH).enumerate() {
                let panel = paged.values::<A>(span, kv_head, key).add(column * A::WIDTH);
                let ahead = paged.values::<A>(span, kv_head, last_key.min(key + 2 * A::WIDTH)).add(column * A::WIDTH);
                let weights = self.weights.as_ptr().add(line * ROWS * A::LINE);
                tile.accumulate(weights, 0, panel, 1, Prefetch::new::<A>(ahead, 1));
            }
            tile.store(sums, depth);
        }
    }

    /// Turns the tile's `row` of scores into staged weights. Returns the factor by which earlier blocks shrink.
    #[inline(always)]
    unsafe fn soften<A: Arithmetic>(&mut self, query: usize, row: usize, stride: usize, keys: &Range<usize>) -> f32 {
        let lanes = A::Vector::LANES;
        let visible = self.visible(query);
        let scores = &mut self.scores[row * BLOCK_KEYS..][..keys.len()];
        if self.op.soft_cap > 0.0 {
            for vector in scores.chunks_exact_mut(lanes) {
                A::Vector::load(vector.as_ptr()).soft_cap(self.op.soft_cap * LOG2_E).store(vector.as_mut_ptr());
            }
        }
        if visible.start > keys.start || visible.end < keys.end {
            scores[..visible.start.clamp(keys.start, keys.end) - keys.start].fill(f32::NEG_INFINITY);
            scores[visible.end.clamp(keys.start, keys.end) - keys.start..].fill(f32::NEG_INFINITY);
        }

        let before = self.peaks[query];
        self.peaks[query] = before.max(largest::<A::Vector>(scores));
        let peak = A::Vector::splat(self.peaks[query]);
        let shrink = A::Vector::splat(before).sub(peak).exp2();
        let totals = self.totals.as_mut_ptr().add(query * lanes);
        let mut total = A::Vector::load(totals).mul(shrink);
        for (line, scores) in scores.chunks_exact(A::WIDTH).enumerate() {
            let low = A::Vector::load(scores.as_ptr()).sub(peak).exp2();
            let high = A::Vector::load(scores.as_ptr().add(lanes)).sub(peak).exp2();
            total = total.add(low.add(high));
            A::stage(self.weights.as_mut_ptr().add(line * stride + row * A::LINE), low, high);
        }
        total.store(totals);
        shrink.first()
    }
}

impl Kernel for Attend {
    unsafe fn tasks<A: Arithmetic>(&self) -> usize {
        self.paged.tasks()
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let paged = &self.paged;
        let (span, kv_head) = paged.task(task);
        let (size, depth, lanes) = (paged.head_size, padded(paged.head_size), A::Vector::LANES);
        let group = paged.heads / paged.kv_heads;
        let count = span.tokens as usize * group;
        let row_and_head = |query: usize| (span.row as usize + query / group, kv_head * group + query % group);

        let block = A::Vector::TILE_ROWS * BLOCK_KEYS;
        let [head, staged, peaks, totals, sums, scores, weights] =
            worker.scratch([size, count * depth, count, count * lanes, count * depth, block, block]);
        for query in 0..count {
            let (row, number) = row_and_head(query);
            prepare_head::<A::Vector>(paged.head(row, number), self.query_norm, paged.turns.row(row), head);
            for value in head.iter_mut() {
                *value *= self.scale * LOG2_E;
            }
            A::stage_row(staged.as_mut_ptr().add(query * A::LINE), count * A::LINE, head);
        }
        // Finite, so that a block with no visible key subtracts no infinity from another.
        peaks.fill(f32::MIN);
        totals.fill(0.0);
        sums.fill(0.0);
        let mut queries =
            Queries { op: self, span, kv_head, group, count, staged, peaks, totals, sums, scores, weights };

        let first_block = queries.visible(0).start / BLOCK_KEYS * BLOCK_KEYS;
        for block in (first_block..queries.visible(count - 1).end).step_by(BLOCK_KEYS) {
            for tile in tiles::<A>(0..count) {
                let start = block.max(queries.visible(tile.start).start / A::WIDTH * A::WIDTH);
                let end = (block + BLOCK_KEYS).min(queries.visible(tile.end - 1).end.next_multiple_of(A::WIDTH));
                if start < end {
                    with_height!(A, ROWS = tile.len(), queries.fold::<A, ROWS>(tile.start, start..end));
                }
            }
        }

        for query in 0..count {
            let (row, number) = row_and_head(query);
            let scale = A::Vector::load(queries.totals.as_ptr().add(query * lanes)).lane_sum().recip();
            let out = std::slice::from_raw_parts_mut(self.out.start(row).add(number * size), size);
            for (out, sum) in out.iter_mut().zip(&queries.sums[query * depth..]) {
                *out = sum * scale;
            }
        }
    }
}
