//! The online softmax of one attention task, as in FlashAttention.
//!
//! Keys come in blocks at absolute positions. Each block is summed by itself, against its own largest score, and the
//! blocks are folded left to right. A key that a query cannot see adds exactly zero. So a query's result is the same in
//! whatever tile, prefix group or chunk it comes, and whether or not its blocks are tasks of their own.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::kv_cache::{HeadPages, PagedKV, Span};
use super::{Matrix, norm::NormWeights};
use crate::arithmetic::{Arithmetic, padded};
use crate::ffi::c_struct;
use crate::int16;
use crate::pool::Worker;
use crate::tile::{Prefetch, Tile, Tiling, takes_two_panels, with_height};
use crate::vector::{Vector, max_of, prefetch};

pub const BLOCK_KEYS: usize = 256;

c_struct! {
    pub struct AttentionArgs {
        pub paged: PagedKV,
        /// Or null.
        pub query_norm: *const NormWeights,
        /// Keys that a query sees, its own included.
        pub window: usize,
        pub scale: f32,
        /// Zero for none.
        pub soft_cap: f32,
        /// `[heads]`: the score of one more key, whose value is zero. Or null.
        sinks: *const f32,
        /// A query at position `p` is multiplied by `1 + beta * ln(1 + p / length)`, unless `beta` is zero.
        scaling_beta: f32,
        scaling_length: usize,
        /// Divides the number of heads that share a KV head.
        pub heads_per_task: usize,
        /// `[tokens, heads * value size]`
        pub out: Matrix,
    }
}

impl AttentionArgs {
    pub unsafe fn tasks(&self) -> usize {
        self.paged.tasks(self.paged.heads / self.heads_per_task)
    }

    /// Its prefix group, its heads, and their KV head.
    pub unsafe fn task(&self, task: usize) -> (&[Span], Range<usize>, usize) {
        let (prefix_group, part) = self.paged.task(task);
        let first = part * self.heads_per_task;
        (prefix_group, first..first + self.heads_per_task, first * self.paged.kv_heads / self.paged.heads)
    }

    /// What makes the scores of a query at `position` powers of two.
    #[inline(always)]
    fn query_scale(&self, position: usize) -> f32 {
        match self.scaling_beta {
            0.0 => self.scale * LOG2_E,
            beta => self.scale * LOG2_E * (1.0 + beta * ((position / self.scaling_length) as f32).ln_1p()),
        }
    }

    /// The positions of the keys that a token of `span` sees.
    #[inline(always)]
    pub fn visible(&self, span: &Span, token: usize) -> Range<usize> {
        let after = span.position as usize + token + 1;
        after.saturating_sub(self.window).min(span.start as usize)..after.max(span.end as usize)
    }

    /// Divides a query's weighted values by the sum of its weights.
    #[inline(always)]
    pub unsafe fn write_output<V: Vector>(&self, row: usize, head: usize, max_score: f32, totals: V, sums: &[f32]) {
        let mut total = totals.lane_sum();
        if !self.sinks.is_null() {
            total += V::splat(*self.sinks.add(head) * LOG2_E - max_score).exp2().first();
        }
        let (scale, sums) = (total.recip(), &sums[self.paged.value_columns()]);
        let out = std::slice::from_raw_parts_mut(self.out.start(row).add(head * sums.len()), sums.len());
        for (out, sum) in out.iter_mut().zip(sums) {
            *out = sum * scale;
        }
    }
}

/// The factors with which a block's sums join those of the blocks before it.
#[derive(Clone, Copy)]
pub struct Fold {
    earlier: f32,
    block: f32,
}

impl Fold {
    /// Raises `max_score` to the block's.
    #[inline(always)]
    pub unsafe fn new<V: Vector>(max_score: &mut f32, block_max: f32) -> Self {
        let (rises, lesser) = (block_max > *max_score, V::splat(-(block_max - *max_score).abs()).exp2().first());
        *max_score = max_score.max(block_max);
        if rises { Self { earlier: lesser, block: 1.0 } } else { Self { earlier: 1.0, block: lesser } }
    }

    #[inline(always)]
    pub unsafe fn apply<V: Vector>(self, earlier: V, block: V) -> V {
        earlier.mul_add(V::splat(self.earlier), block.mul(V::splat(self.block)))
    }
}

pub struct Keys {
    pub pages: HeadPages,
    pub positions: Range<usize>,
}

impl Keys {
    /// Those in one of the blocks that they touch, counted from the first; or all.
    #[inline(always)]
    pub fn of_block(self, block: Option<usize>) -> Self {
        let Some(block) = block else { return self };
        let start = (self.positions.start / BLOCK_KEYS + block) * BLOCK_KEYS;
        Self { positions: self.positions.start.max(start)..self.positions.end.min(start + BLOCK_KEYS), ..self }
    }
}

/// One head of one token.
struct Query {
    row: usize,
    head: usize,
    visible: Range<usize>,
    /// If the arithmetic is `INT16`.
    scale: f32,
    /// The largest score so far. It starts finite, so that a block with no visible key subtracts no infinities.
    max_score: f32,
}

/// For each token of a prefix group, some heads that share a KV head.
pub struct OnlineSoftmax<'a> {
    args: &'a AttentionArgs,
    queries: Vec<Query>,
    /// Scaled so that scores are in powers of two.
    packed_queries: &'a mut [f32],
    /// For each query: its weights' sum lane by lane, and its weighted values.
    totals: &'a mut [f32],
    sums: &'a mut [f32],
    /// For one tile and block: `[rows, BLOCK_KEYS]`, their packed exponentials, and the values' scales.
    scores: &'a mut [f32],
    weights: &'a mut [f32],
    scales: &'a mut [f32],
    /// One block's values, if the cache has a latent.
    latents: &'a mut [f32],
}

impl<'a> OnlineSoftmax<'a> {
    #[inline(always)]
    pub unsafe fn new<A: Arithmetic>(
        args: &'a AttentionArgs,
        prefix_group: &[Span],
        heads: Range<usize>,
        worker: &'a mut Worker,
    ) -> Self {
        let paged = &args.paged;
        let (depth, value_depth) = (padded(paged.head_size), padded(paged.value_columns().end));
        let count = prefix_group.iter().map(|span| span.tokens as usize * heads.len()).sum::<usize>();
        let block = A::Vector::TILE_ROWS * BLOCK_KEYS;
        let [head, packed_queries, totals, sums, scores, weights, scales, latents] = worker.scratch([
            paged.head_size,
            count * depth,
            count * A::Vector::LANES,
            count * value_depth,
            block,
            block,
            BLOCK_KEYS,
            paged.latent_size.min(1) * BLOCK_KEYS * value_depth * size_of::<A::Stored>() / size_of::<f32>(),
        ]);
        totals.fill(0.0);
        sums.fill(0.0);
        let mut queries = Vec::with_capacity(count);
        for span in prefix_group {
            for token in 0..span.tokens as usize {
                let (row, visible) = (span.row as usize + token, args.visible(span, token));
                let factor = args.query_scale(span.position as usize + token);
                for number in heads.clone() {
                    paged.prepare::<A>(row, number, args.query_norm, head);
                    for value in head.iter_mut() {
                        *value *= factor;
                    }
                    let scale = if A::INT16 { int16::scale_by_norm::<A::Vector>(head) } else { 1.0 };
                    A::pack_row(packed_queries.as_mut_ptr().add(queries.len() * A::LINE), count * A::LINE, head);
                    queries.push(Query { row, head: number, visible: visible.clone(), scale, max_score: f32::MIN });
                }
            }
        }
        Self { args, queries, packed_queries, totals, sums, scores, weights, scales, latents }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.queries.len()
    }

    /// Makes all queries see `positions`, whatever their own.
    #[inline(always)]
    pub fn set_visible(&mut self, positions: &Range<usize>) {
        for query in &mut self.queries {
            query.visible = positions.clone();
        }
    }

    /// Accumulates what a `subset` of the queries sees of `keys`, and prefetches the start of the `upcoming` ones.
    #[inline(always)]
    pub unsafe fn attend<A: Arithmetic>(&mut self, subset: Range<usize>, keys: &Keys, upcoming: &Keys) {
        let (tiling, end) = (Tiling::new(subset.len(), A::Vector::TILE_ROWS), keys.positions.end);
        let start = self.visible_to(subset.clone()).start.max(keys.positions.start);
        for block in (start / BLOCK_KEYS * BLOCK_KEYS..end).step_by(BLOCK_KEYS) {
            let following = Keys { pages: keys.pages, positions: block + BLOCK_KEYS..end };
            let mut next = Some(if following.positions.is_empty() { upcoming } else { &following });
            let values = match self.args.paged.latent_size {
                0 => keys.pages,
                _ => keys.pages.transpose::<A>(
                    block.max(start)..end.min(block + BLOCK_KEYS),
                    padded(self.args.paged.value_columns().end),
                    self.latents.as_mut_ptr(),
                ),
            };
            for tile in 0..tiling.count {
                let (first, rows) = (subset.start + tiling.rows(tile).start, tiling.rows(tile).len());
                let visible = self.visible_to(first..first + rows);
                let positions = block.max(visible.start)..visible.end.min(block + BLOCK_KEYS);
                if !positions.is_empty() {
                    with_height!(A, A::Vector::TILE_ROWS, ROWS = rows, {
                        if const { takes_two_panels::<A>(ROWS) } {
                            self.attend_block::<A, ROWS, 2>(first, keys.pages, values, positions, next.take())
                        } else {
                            self.attend_block::<A, ROWS, 1>(first, keys.pages, values, positions, next.take())
                        }
                    });
                }
            }
        }
    }

    #[inline(always)]
    pub unsafe fn finish<A: Arithmetic>(self) {
        for (index, query) in self.queries.iter().enumerate() {
            let (totals, sums) = self.state::<A::Vector>(index);
            self.args.write_output(query.row, query.head, query.max_score, totals, sums);
        }
    }

    /// In place of `finish`: hands over each query's row, head and largest score, and its `state`.
    #[inline(always)]
    pub unsafe fn hand_over<V: Vector>(self, take: impl Fn(usize, usize, f32, V, &[f32])) {
        for (index, query) in self.queries.iter().enumerate() {
            let (totals, sums) = self.state(index);
            take(query.row, query.head, query.max_score, totals, sums);
        }
    }

    /// A query's part of `totals` and of `sums`.
    #[inline(always)]
    unsafe fn state<V: Vector>(&self, index: usize) -> (V, &[f32]) {
        let depth = padded(self.args.paged.value_columns().end);
        (V::load(self.totals.as_ptr().add(index * V::LANES)), &self.sums[index * depth..][..depth])
    }

    /// From the first position that any query of the `subset` sees to the last.
    #[inline(always)]
    fn visible_to(&self, subset: Range<usize>) -> Range<usize> {
        let (mut start, mut end) = (usize::MAX, 0);
        for Query { visible, .. } in &self.queries[subset] {
            (start, end) = (start.min(visible.start), end.max(visible.end));
        }
        start..end
    }

    /// Accumulates `keys`, of one block, for the `ROWS` queries from `first` on.
    ///
    /// A block's first tile waits for memory: while it reads keys it fetches their values, and while it reads those it
    /// fetches the `next` keys. The other tiles fetch just ahead of themselves.
    #[inline(always)]
    unsafe fn attend_block<A: Arithmetic, const ROWS: usize, const PANELS: usize>(
        &mut self,
        first: usize,
        pages: HeadPages,
        values: HeadPages,
        keys: Range<usize>,
        next: Option<&Keys>,
    ) {
        let (size, width, splat) = (self.args.paged.head_size, PANELS * A::WIDTH, A::Vector::splat);
        let (depth, end, keys) = (padded(size), keys.end, keys.start / width * width..keys.end.next_multiple_of(width));

        let last = keys.end - 1;
        let (packed_queries, stride) = (self.packed_queries.as_ptr().add(first * A::LINE), self.count() * A::LINE);
        let query_scales: [f32; ROWS] = std::array::from_fn(|row| self.queries[first + row].scale);
        for key in keys.clone().step_by(width) {
            let ahead = if next.is_some() { values.values::<A>(key) } else { pages.keys::<A>(last.min(key + width)) };
            let (key_panels, mut ahead) = (pages.keys::<A>(key), Prefetch::new(ahead, 64));
            let mut tile = Tile::<A, ROWS, PANELS>::zero();
            for line in 0..depth / A::WIDTH {
                tile.accumulate(
                    packed_queries.add(line * stride),
                    key_panels.add(line * A::WIDTH * A::WIDTH),
                    depth,
                    &mut ahead,
                );
            }
            if A::INT16 {
                let [key_scales, value_scales] = pages.scales::<A>(key);
                tile.map(
                    #[inline(always)]
                    |row, at, sums| {
                        sums.to_float().mul(A::Vector::load(key_scales.add(at))).mul(splat(query_scales[row]))
                    },
                );
                self.scales.as_mut_ptr().add(key - keys.start).copy_from_nonoverlapping(value_scales, width);
            }
            tile.store(self.scores.as_mut_ptr().add(key - keys.start), BLOCK_KEYS);
        }

        if A::INT16 {
            // A page that had another shape before has any bits there, and zero times NaN would be NaN.
            self.scales[end - keys.start..keys.len()].fill(0.0);
        }

        let (maxima, folds) = self.update_max::<A, ROWS>(first, &keys);
        let scales = self.exponentiate::<A, ROWS>(first, keys.len(), &maxima, &folds);

        let size = self.args.paged.value_columns().end;
        let depth = padded(size);
        for column in (0..size).step_by(width) {
            let sums = self.sums.as_mut_ptr().add(first * depth + column);
            let mut tile = Tile::<A, ROWS, PANELS>::zero();
            for line in 0..keys.len() / A::WIDTH {
                let panels = values.values::<A>(keys.start + line * A::WIDTH).add(column * A::WIDTH);
                let ahead = match next {
                    Some(Keys { pages, positions }) => {
                        let later = (positions.start + line * A::WIDTH).min(positions.end.saturating_sub(1));
                        if A::INT16 && column == 0 {
                            pages.scales::<A>(later).into_iter().for_each(|scales| prefetch(scales.cast()));
                        }
                        pages.keys::<A>(later)
                    }
                    None => values.values::<A>(last.min(keys.start + (line + 2) * A::WIDTH)),
                };
                let mut ahead = Prefetch::new(ahead.add(column * A::WIDTH), 64);
                tile.accumulate(self.weights.as_ptr().add(line * ROWS * A::LINE), panels, A::WIDTH, &mut ahead);
            }
            tile.map(
                #[inline(always)]
                |row, at, block| {
                    let block = if A::INT16 { block.to_float().mul(splat(scales[row])) } else { block };
                    folds[row].apply(A::Vector::load(sums.add(row * depth + at)), block)
                },
            );
            tile.store(sums, depth);
        }
    }

    /// Caps and masks a tile's scores, and updates each row's maximum. Returns the block's own, and its folds.
    #[inline(always)]
    unsafe fn update_max<A: Arithmetic, const ROWS: usize>(
        &mut self,
        first: usize,
        keys: &Range<usize>,
    ) -> ([f32; ROWS], [Fold; ROWS]) {
        let (mut maxima, mut folds) = ([0.0; ROWS], [Fold { earlier: 1.0, block: 0.0 }; ROWS]);
        for (row, query) in self.queries[first..][..ROWS].iter_mut().enumerate() {
            let scores = &mut self.scores[row * BLOCK_KEYS..][..keys.len()];
            if self.args.soft_cap > 0.0 {
                for vector in scores.chunks_exact_mut(A::Vector::LANES) {
                    A::Vector::load(vector.as_ptr()).soft_cap(self.args.soft_cap * LOG2_E).store(vector.as_mut_ptr());
                }
            }
            if query.visible.start > keys.start || query.visible.end < keys.end {
                scores[..query.visible.start.clamp(keys.start, keys.end) - keys.start].fill(f32::NEG_INFINITY);
                scores[query.visible.end.clamp(keys.start, keys.end) - keys.start..].fill(f32::NEG_INFINITY);
            }
            maxima[row] = f32::MIN.max(max_of::<A::Vector>(scores));
            folds[row] = Fold::new::<A::Vector>(&mut query.max_score, maxima[row]);
        }
        (maxima, folds)
    }

    /// Turns `count` scores a row into packed weights. If they are `INT16`, they take in the values' scales and
    /// return their own.
    #[inline(always)]
    unsafe fn exponentiate<A: Arithmetic, const ROWS: usize>(
        &mut self,
        first: usize,
        count: usize,
        maxima: &[f32; ROWS],
        folds: &[Fold; ROWS],
    ) -> [f32; ROWS] {
        let (lanes, splat, load) = (A::Vector::LANES, A::Vector::splat, A::Vector::load);
        let (scores, weights) = (self.scores.as_mut_ptr(), self.weights.as_mut_ptr());
        let mut scales = [1.0; ROWS];
        for (row, scale) in scales.iter_mut().enumerate() {
            let (max_score, totals) = (splat(maxima[row]), self.totals.as_mut_ptr().add((first + row) * lanes));
            let (mut total, mut most, mut sum) = (splat(0.0), splat(0.0), splat(0.0));
            for line in 0..count / A::WIDTH {
                let (at, value_scales) =
                    (scores.add(row * BLOCK_KEYS + line * A::WIDTH), self.scales.as_ptr().add(line * A::WIDTH));
                let low = A::exp2_operand(load(at).sub(max_score));
                let high = A::exp2_operand(load(at.add(lanes)).sub(max_score));
                total = total.add(low.add(high));
                if A::INT16 {
                    let (low, high) = (low.mul(load(value_scales)), high.mul(load(value_scales.add(lanes))));
                    (most, sum) = (most.max(low.max(high)), sum.add(low.add(high)));
                    low.store(at);
                    high.store(at.add(lanes));
                } else {
                    A::pack_line(weights.add((line * ROWS + row) * A::LINE), low, high);
                }
            }
            folds[row].apply(load(totals), total).store(totals);
            if A::INT16 {
                *scale = int16::weights_scale(most.lane_max(), sum.lane_sum(), BLOCK_KEYS);
            }
        }
        for (row, &scale) in scales.iter().enumerate().filter(|_| A::INT16) {
            let inverse = splat(int16::inverse(scale));
            for line in 0..count / A::WIDTH {
                let at = scores.add(row * BLOCK_KEYS + line * A::WIDTH);
                A::pack_line(
                    weights.add((line * ROWS + row) * A::LINE),
                    load(at).mul(inverse),
                    load(at.add(lanes)).mul(inverse),
                );
            }
        }
        scales
    }
}
