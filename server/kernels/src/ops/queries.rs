//! The running softmax of one attention task.
//!
//! Keys are folded into it in blocks at absolute positions, left to right. A key that a query cannot see adds
//! exactly zero. So a query's result is the same in whatever tile, team or chunk it comes.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::attention::Attend;
use super::cache::{HeadPages, Span};
use crate::arithmetic::{Arithmetic, padded};
use crate::fixed;
use crate::pool::Worker;
use crate::tile::{Prefetch, Tile, Tiling, pairs, with_height};
use crate::vector::{Vector, largest, prefetch};

/// As in `abi.py`.
pub const BLOCK_KEYS: usize = 256;

pub struct Keys {
    pub pages: HeadPages,
    pub positions: Range<usize>,
}

/// One head of one token.
struct Query {
    out: *mut f32,
    visible: Range<usize>,
    /// If the arithmetic is `FIXED`.
    unit: f32,
    /// The largest score so far. It starts finite, so that a block with no visible key subtracts no infinities.
    peak: f32,
}

/// For each token of a team, every head that shares the key-value head.
pub struct Queries<'a> {
    op: &'a Attend,
    queries: Vec<Query>,
    /// Scaled so that scores are in powers of two.
    staged: &'a mut [f32],
    /// For each query: its weights' sum lane by lane, and its weighted values.
    totals: &'a mut [f32],
    sums: &'a mut [f32],
    /// For one tile and block: `[rows, BLOCK_KEYS]`, their staged exponentials, and the values' units.
    scores: &'a mut [f32],
    weights: &'a mut [f32],
    units: &'a mut [f32],
}

impl<'a> Queries<'a> {
    #[inline(always)]
    pub unsafe fn new<A: Arithmetic>(op: &'a Attend, team: &[Span], kv_head: usize, worker: &'a mut Worker) -> Self {
        let paged = &op.paged;
        let (depth, group) = (padded(paged.head_size), paged.heads / paged.kv_heads);
        let count = team.iter().map(|span| span.tokens as usize * group).sum::<usize>();
        let block = A::Vector::TILE_ROWS * BLOCK_KEYS;
        let [head, staged, totals, sums, scores, weights, units] = worker.scratch([
            paged.head_size,
            count * depth,
            count * A::Vector::LANES,
            count * depth,
            block,
            block,
            BLOCK_KEYS,
        ]);
        totals.fill(0.0);
        sums.fill(0.0);
        let mut queries = Vec::with_capacity(count);
        for span in team {
            for token in 0..span.tokens as usize {
                let (row, after) = (span.row as usize + token, span.position as usize + token + 1);
                let visible = after.saturating_sub(op.window)..after.max(span.end as usize);
                for number in kv_head * group..(kv_head + 1) * group {
                    paged.prepare::<A>(row, number, op.query_norm, head);
                    for value in head.iter_mut() {
                        *value *= op.scale * LOG2_E;
                    }
                    let unit = if A::FIXED { fixed::fit_length::<A::Vector>(head) } else { 1.0 };
                    A::stage_row(staged.as_mut_ptr().add(queries.len() * A::LINE), count * A::LINE, head);
                    let out = op.out.start(row).add(number * paged.head_size);
                    queries.push(Query { out, visible: visible.clone(), unit, peak: f32::MIN });
                }
            }
        }
        Self { op, queries, staged, totals, sums, scores, weights, units }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.queries.len()
    }

    /// Makes all queries see `positions`, whatever their own.
    #[inline(always)]
    pub fn see(&mut self, positions: &Range<usize>) {
        for query in &mut self.queries {
            query.visible = positions.clone();
        }
    }

    /// Folds in what the `members` see of `keys`, and fetches the start of the `upcoming` ones.
    #[inline(always)]
    pub unsafe fn attend<A: Arithmetic>(&mut self, members: Range<usize>, keys: &Keys, upcoming: &Keys) {
        let (tiling, end) = (Tiling::new(members.len(), A::Vector::TILE_ROWS), keys.positions.end);
        let start = self.seen_by(members.clone()).start.max(keys.positions.start);
        for block in (start / BLOCK_KEYS * BLOCK_KEYS..end).step_by(BLOCK_KEYS) {
            let following = Keys { pages: keys.pages, positions: block + BLOCK_KEYS..end };
            let mut next = Some(if following.positions.is_empty() { upcoming } else { &following });
            for tile in 0..tiling.count {
                let (first, rows) = (members.start + tiling.rows(tile).start, tiling.rows(tile).len());
                let seen = self.seen_by(first..first + rows);
                let positions = block.max(seen.start)..seen.end.min(block + BLOCK_KEYS);
                if !positions.is_empty() {
                    with_height!(A, A::Vector::TILE_ROWS, ROWS = rows, {
                        if const { pairs::<A>(ROWS) } {
                            self.fold::<A, ROWS, 2>(first, keys.pages, positions, next.take())
                        } else {
                            self.fold::<A, ROWS, 1>(first, keys.pages, positions, next.take())
                        }
                    });
                }
            }
        }
    }

    #[inline(always)]
    pub unsafe fn finish<A: Arithmetic>(self) {
        let size = self.op.paged.head_size;
        for (index, query) in self.queries.iter().enumerate() {
            let scale = A::Vector::load(self.totals.as_ptr().add(index * A::Vector::LANES)).lane_sum().recip();
            for (out, sum) in
                std::slice::from_raw_parts_mut(query.out, size).iter_mut().zip(&self.sums[index * padded(size)..])
            {
                *out = sum * scale;
            }
        }
    }

    /// From the first position that any of the `members` sees to the last.
    #[inline(always)]
    fn seen_by(&self, members: Range<usize>) -> Range<usize> {
        let (mut start, mut end) = (usize::MAX, 0);
        for Query { visible, .. } in &self.queries[members] {
            (start, end) = (start.min(visible.start), end.max(visible.end));
        }
        start..end
    }

    /// Folds `keys`, of one block, into the `ROWS` queries from `first` on.
    ///
    /// A block's first tile waits for memory: while it reads keys it fetches their values, and while it reads those it
    /// fetches the `next` keys. The other tiles fetch just ahead of themselves.
    #[inline(always)]
    unsafe fn fold<A: Arithmetic, const ROWS: usize, const PANELS: usize>(
        &mut self,
        first: usize,
        pages: HeadPages,
        keys: Range<usize>,
        next: Option<&Keys>,
    ) {
        let (size, width, splat) = (self.op.paged.head_size, PANELS * A::WIDTH, A::Vector::splat);
        let (depth, keys) = (padded(size), keys.start / width * width..keys.end.next_multiple_of(width));

        let last = keys.end - 1;
        let (staged, stride) = (self.staged.as_ptr().add(first * A::LINE), self.count() * A::LINE);
        let of_queries: [f32; ROWS] = std::array::from_fn(|row| self.queries[first + row].unit);
        for key in keys.clone().step_by(width) {
            let ahead = if next.is_some() { pages.values::<A>(key) } else { pages.keys::<A>(last.min(key + width)) };
            let (slabs, mut ahead) = (pages.keys::<A>(key), Prefetch::new(ahead, 64));
            let mut tile = Tile::<A, ROWS, PANELS>::zero();
            for line in 0..depth / A::WIDTH {
                tile.accumulate(staged.add(line * stride), slabs.add(line * A::WIDTH * A::WIDTH), depth, &mut ahead);
            }
            if A::FIXED {
                let [of_keys, of_values] = pages.units::<A>(key);
                tile.map(
                    #[inline(always)]
                    |row, at, sums| sums.to_float().mul(A::Vector::load(of_keys.add(at))).mul(splat(of_queries[row])),
                );
                self.units.as_mut_ptr().add(key - keys.start).copy_from_nonoverlapping(of_values, width);
            }
            tile.store(self.scores.as_mut_ptr().add(key - keys.start), BLOCK_KEYS);
        }

        let shrinks = self.raise_peaks::<A, ROWS>(first, &keys);
        let units = self.weigh::<A, ROWS>(first, keys.len(), &shrinks);

        for column in (0..size).step_by(width) {
            let sums = self.sums.as_mut_ptr().add(first * depth + column);
            let mut tile = Tile::<A, ROWS, PANELS>::zero();
            for line in 0..keys.len() / A::WIDTH {
                let panels = pages.values::<A>(keys.start + line * A::WIDTH).add(column * A::WIDTH);
                let ahead = match next {
                    Some(Keys { pages, positions }) => {
                        let later = (positions.start + line * A::WIDTH).min(positions.end.saturating_sub(1));
                        if A::FIXED && column == 0 {
                            pages.units::<A>(later).into_iter().for_each(|units| prefetch(units.cast()));
                        }
                        pages.keys::<A>(later)
                    }
                    None => pages.values::<A>(last.min(keys.start + (line + 2) * A::WIDTH)),
                };
                let mut ahead = Prefetch::new(ahead.add(column * A::WIDTH), 64);
                tile.accumulate(self.weights.as_ptr().add(line * ROWS * A::LINE), panels, A::WIDTH, &mut ahead);
            }
            tile.map(
                #[inline(always)]
                |row, at, block| {
                    let block = if A::FIXED { block.to_float().mul(splat(units[row])) } else { block };
                    A::Vector::load(sums.add(row * depth + at)).mul_add(splat(shrinks[row]), block)
                },
            );
            tile.store(sums, depth);
        }
    }

    /// Finishes a tile's scores, and takes in their largest. Returns the factors by which the earlier blocks shrink.
    #[inline(always)]
    unsafe fn raise_peaks<A: Arithmetic, const ROWS: usize>(
        &mut self,
        first: usize,
        keys: &Range<usize>,
    ) -> [f32; ROWS] {
        let mut shrinks = [0.0; ROWS];
        for (row, (shrink, query)) in shrinks.iter_mut().zip(&mut self.queries[first..]).enumerate() {
            let scores = &mut self.scores[row * BLOCK_KEYS..][..keys.len()];
            if self.op.soft_cap > 0.0 {
                for vector in scores.chunks_exact_mut(A::Vector::LANES) {
                    A::Vector::load(vector.as_ptr()).soft_cap(self.op.soft_cap * LOG2_E).store(vector.as_mut_ptr());
                }
            }
            if query.visible.start > keys.start || query.visible.end < keys.end {
                scores[..query.visible.start.clamp(keys.start, keys.end) - keys.start].fill(f32::NEG_INFINITY);
                scores[query.visible.end.clamp(keys.start, keys.end) - keys.start..].fill(f32::NEG_INFINITY);
            }
            let before = query.peak;
            query.peak = before.max(largest::<A::Vector>(scores));
            *shrink = A::Vector::splat(before - query.peak).exp2().first();
        }
        shrinks
    }

    /// Turns `count` scores a row into staged weights. If they are `FIXED`, they take in the values' units and
    /// return their own.
    #[inline(always)]
    unsafe fn weigh<A: Arithmetic, const ROWS: usize>(
        &mut self,
        first: usize,
        count: usize,
        shrinks: &[f32; ROWS],
    ) -> [f32; ROWS] {
        let (lanes, splat, load) = (A::Vector::LANES, A::Vector::splat, A::Vector::load);
        let (scores, weights) = (self.scores.as_mut_ptr(), self.weights.as_mut_ptr());
        let mut units = [1.0; ROWS];
        for (row, unit) in units.iter_mut().enumerate() {
            let (peak, totals) =
                (splat(self.queries[first + row].peak), self.totals.as_mut_ptr().add((first + row) * lanes));
            let (mut total, mut most, mut sum) = (load(totals).mul(splat(shrinks[row])), splat(0.0), splat(0.0));
            for line in 0..count / A::WIDTH {
                let (at, of_values) =
                    (scores.add(row * BLOCK_KEYS + line * A::WIDTH), self.units.as_ptr().add(line * A::WIDTH));
                let low = load(at).sub(peak).exp2_below_128();
                let high = load(at.add(lanes)).sub(peak).exp2_below_128();
                total = total.add(low.add(high));
                if A::FIXED {
                    let (low, high) = (low.mul(load(of_values)), high.mul(load(of_values.add(lanes))));
                    (most, sum) = (most.max(low.max(high)), sum.add(low.add(high)));
                    low.store(at);
                    high.store(at.add(lanes));
                } else {
                    A::stage(weights.add((line * ROWS + row) * A::LINE), low, high);
                }
            }
            total.store(totals);
            if A::FIXED {
                *unit = fixed::weights_unit(most.lane_max(), sum.lane_sum(), BLOCK_KEYS);
            }
        }
        for (row, &unit) in units.iter().enumerate().filter(|_| A::FIXED) {
            let inverse = splat(fixed::inverse(unit));
            for line in 0..count / A::WIDTH {
                let at = scores.add(row * BLOCK_KEYS + line * A::WIDTH);
                A::stage(
                    weights.add((line * ROWS + row) * A::LINE),
                    load(at).mul(inverse),
                    load(at.add(lanes)).mul(inverse),
                );
            }
        }
        units
    }
}
