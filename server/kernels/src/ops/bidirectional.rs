//! Attention in which the tokens of a sequence all see each other, as in an encoder. Nothing is cached.
//!
//! A vector's lanes are queries, and keys and values are broadcast. So neither of those is transposed or padded to a
//! panel, and the softmax never sums across lanes: both would dominate with an encoder's short inputs and small heads.
//! A sequence is cut into tasks and blocks by its own length alone, so no other sequence changes a bit of its result.

use std::f32::consts::LOG2_E;
use std::ops::Range;
use std::slice;

use super::{Kernel, Matrix, norm::NormWeights, rope::prepare_head};
use crate::arithmetic::{ALIGN, Arithmetic, padded};
use crate::ffi::c_struct;
use crate::pool::Worker;
use crate::vector::{Vector, prefetch};

/// Their scores for one panel of queries stay in the L1 cache. A multiple of every `tile_rows`.
const BLOCK_KEYS: usize = 96;
const MOST_TILE_ROWS: usize = 8;
/// A head's tokens lie too far apart for the hardware to prefetch them.
const TOKENS_AHEAD: usize = 12;

/// A panel of queries takes two vectors, unless it is the last and fits one.
type Sums<A, const VECTORS: usize> = [[<A as Arithmetic>::Vector; VECTORS]; MOST_TILE_ROWS];

/// Divides the usual head sizes.
const fn tile_rows<A: Arithmetic>() -> usize {
    if A::Vector::TILE_ROWS >= MOST_TILE_ROWS { MOST_TILE_ROWS } else { MOST_TILE_ROWS / 2 }
}

c_struct! {
    /// `[tokens, heads * head_size]`, with the tokens `stride` apart.
    pub struct Heads {
        data: *const f32,
        stride: usize,
        /// Of each head; or null.
        norm: *const NormWeights,
    }
}

impl Heads {
    /// Prefetches one head of a token, which need not exist.
    #[inline(always)]
    fn fetch(&self, (row, head): (usize, usize), size: usize) {
        let start = self.data.wrapping_add(row * self.stride + head * size);
        (0..size.div_ceil(16)).for_each(|line| prefetch(start.wrapping_add(16 * line).cast()));
    }
}

c_struct! {
    /// The queries `first..end` of the sequence that starts at `row`. They see its first `length` keys.
    pub struct QueryRun {
        row: u32,
        length: u32,
        first: u32,
        end: u32,
    }
}

c_struct! {
    /// A task is one head of one run.
    pub struct BidirectionalAttention {
        queries: Heads,
        keys: Heads,
        values: Heads,
        /// From `CosSin`; zero wide without rope.
        cos_sin: Matrix,
        runs: *const QueryRun,
        run_count: *const usize,
        heads: usize,
        kv_heads: usize,
        head_size: usize,
        /// Keys that a query sees on either side of its own.
        window: usize,
        scale: f32,
        /// `[tokens, heads * head_size]`
        out: Matrix,
    }
}

/// The online softmax of `WIDTH` queries. Each array is `[depth][WIDTH]`.
struct Panel {
    position: usize,
    /// Packed, and scaled so that scores are in powers of two.
    queries: *mut f32,
    /// The weighted values so far.
    sums: *mut f32,
    /// One deep: the largest score so far, and the sum of the weights.
    max_scores: *mut f32,
    totals: *mut f32,
}

/// Some keys of a sequence, as packed words.
struct Block {
    positions: Range<usize>,
    /// `[keys][stride / DEPTH]` and `[keys / DEPTH][stride]`: a word holds neighbours along the axis that is summed.
    keys: *mut f32,
    values: *mut f32,
    stride: usize,
    /// `[keys][WIDTH]`, and then their packed exponentials.
    scores: *mut f32,
    kv_head: usize,
    /// The next block's rows that are not prefetched yet.
    ahead: Range<usize>,
}

impl Kernel for BidirectionalAttention {
    unsafe fn tasks(&self) -> usize {
        *self.run_count * self.heads
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let (run, head) = (&*self.runs.add(task / self.heads), task % self.heads);
        let (row, queries, stride) = (run.row as usize, run.first as usize..run.end as usize, padded(self.head_size));
        let (panels, panel_words) = (queries.len().div_ceil(A::WIDTH), (2 * stride + 2) * A::WIDTH);
        let block_words = BLOCK_KEYS * stride;
        let [staged, states, keys, values, scores] =
            worker.scratch([2 * stride, panels * panel_words, block_words, block_words, BLOCK_KEYS * A::WIDTH]);
        staged.fill(0.0);
        states.fill(0.0);
        let (staged, states) = (staged.as_mut_ptr(), states.as_mut_ptr());
        let panel = |index: usize| {
            let at = |depth: usize| states.add(index * panel_words + depth * A::WIDTH);
            let position = queries.start + index * A::WIDTH;
            Panel { position, queries: at(0), sums: at(stride), max_scores: at(2 * stride), totals: at(2 * stride + 1) }
        };
        let members = |panel: &Panel| panel.position..queries.end.min(panel.position + A::WIDTH);

        for index in 0..panels {
            self.start::<A>(&panel(index), row, members(&panel(index)), head, staged);
        }
        let (keys, values, scores) = (keys.as_mut_ptr(), values.as_mut_ptr(), scores.as_mut_ptr());
        let seen = self.seen_by(&queries, &(0..run.length as usize));
        for first in seen.clone().step_by(BLOCK_KEYS) {
            let (end, kv_head) = (seen.end.min(first + BLOCK_KEYS), head * self.kv_heads / self.heads);
            let ahead = row + end..row + seen.end.min(end + BLOCK_KEYS);
            let mut block = Block { positions: first..end, keys, values, stride, scores, kv_head, ahead };
            self.pack::<A>(&block, row, staged);
            for index in 0..panels {
                let (panel, members) = (panel(index), members(&panel(index)));
                match self.seen_by(&members, &block.positions) {
                    seen if seen.is_empty() => {}
                    seen if members.len() > A::Vector::LANES => self.attend::<A, 2>(&panel, &mut block, seen),
                    seen => self.attend::<A, 1>(&panel, &mut block, seen),
                }
            }
        }
        for index in 0..panels {
            self.finish::<A>(&panel(index), row, members(&panel(index)), head);
        }
    }
}

impl BidirectionalAttention {
    /// Those of `keys` that any of `queries` sees.
    #[inline(always)]
    fn seen_by(&self, queries: &Range<usize>, keys: &Range<usize>) -> Range<usize> {
        queries.start.saturating_sub(self.window).max(keys.start)..(queries.end + self.window).min(keys.end)
    }

    /// One head of one token, normalized and perhaps `rotated`, and padded with zeros. It may be written to `staged`.
    #[inline(always)]
    unsafe fn head<A: Arithmetic>(
        &self,
        heads: &Heads,
        (row, head): (usize, usize),
        rotated: bool,
        staged: *mut f32,
    ) -> *const f32 {
        let (size, cos_sin) = (self.head_size, if rotated { self.cos_sin.row(row) } else { &[] });
        let from = heads.data.add(row * heads.stride + head * size);
        if heads.norm.is_null() && cos_sin.is_empty() && size.is_multiple_of(ALIGN) {
            return from;
        }
        let norm = heads.norm.as_ref().map(|norm| norm.for_row(&self.out, row));
        prepare_head::<A::Vector>(
            slice::from_raw_parts(from, size),
            norm,
            cos_sin,
            slice::from_raw_parts_mut(staged, size),
        );
        staged
    }

    /// Writes a head times `factor` as packed words.
    #[inline(always)]
    unsafe fn pack_head<A: Arithmetic>(&self, from: *const f32, factor: f32, to: *mut f32) {
        let (load, factor) = (A::Vector::load, A::Vector::splat(factor));
        for at in (0..self.head_size).step_by(A::WIDTH) {
            let (low, high) = (load(from.add(at)), load(from.add(at + A::Vector::LANES)));
            A::pack_line(to.add(at / A::DEPTH), low.mul(factor), high.mul(factor));
        }
    }

    #[inline(always)]
    unsafe fn start<A: Arithmetic>(
        &self,
        panel: &Panel,
        row: usize,
        members: Range<usize>,
        head: usize,
        staged: *mut f32,
    ) {
        // The sums are not in use yet.
        let (packed, words) = (panel.sums, self.head_size.div_ceil(A::DEPTH));
        for (lane, position) in members.enumerate() {
            self.queries.fetch((row + position + TOKENS_AHEAD, head), self.head_size);
            let query = self.head::<A>(&self.queries, (row + position, head), true, staged);
            self.pack_head::<A>(query, self.scale * LOG2_E, packed);
            for word in 0..words {
                *panel.queries.add(word * A::WIDTH + lane) = *packed.add(word);
            }
        }
        slice::from_raw_parts_mut(packed, padded(self.head_size)).fill(0.0);
        // Finite, so that a block in which a query sees nothing subtracts no infinities.
        slice::from_raw_parts_mut(panel.max_scores, A::WIDTH).fill(f32::MIN);
    }

    #[inline(always)]
    unsafe fn pack<A: Arithmetic>(&self, block: &Block, row: usize, staged: *mut f32) {
        let kv_head = block.kv_head;
        let (row, count, load) = (row + block.positions.start, block.positions.len(), A::Vector::load);
        for key in 0..count {
            let from = self.head::<A>(&self.keys, (row + key, kv_head), true, staged);
            self.pack_head::<A>(from, 1.0, block.keys.add(key * block.stride / A::DEPTH));
        }
        for key in (0..count).step_by(A::DEPTH) {
            let even = self.head::<A>(&self.values, (row + key, kv_head), false, staged);
            // A last value without a partner is repeated, with a weight of zero.
            let odd = match A::DEPTH > 1 && key + 1 < count {
                true => self.head::<A>(&self.values, (row + key + 1, kv_head), false, staged.add(block.stride)),
                false => even,
            };
            let to = block.values.add(key / A::DEPTH * block.stride);
            for at in (0..block.stride).step_by(A::Vector::LANES) {
                A::pack_pair(load(even.add(at)), load(odd.add(at))).store(to.add(at));
            }
        }
    }

    /// Accumulates the keys of `block` at the positions `seen`.
    #[inline(always)]
    unsafe fn attend<A: Arithmetic, const VECTORS: usize>(&self, panel: &Panel, block: &mut Block, seen: Range<usize>) {
        let (lanes, rows, splat, load) = (A::Vector::LANES, tile_rows::<A>(), A::Vector::splat, A::Vector::load);
        let keys = (seen.start - block.positions.start) / rows * rows..seen.end - block.positions.start;
        let (words, key_stride) = (self.head_size.div_ceil(A::DEPTH), block.stride / A::DEPTH);

        let mut max_scores = [splat(0.0); VECTORS];
        for (vector, max_score) in max_scores.iter_mut().enumerate() {
            *max_score = load(panel.max_scores.add(vector * lanes));
        }
        for first in keys.clone().step_by(rows) {
            if let Some(row) = block.ahead.next() {
                self.keys.fetch((row, block.kv_head), self.head_size);
                self.values.fetch((row, block.kv_head), self.head_size);
            }
            let mut tile = [[splat(0.0); VECTORS]; MOST_TILE_ROWS];
            multiply::<A, VECTORS>(
                &mut tile,
                block.keys.add(first * key_stride),
                [key_stride, 1],
                panel.queries,
                words,
            );
            let position = block.positions.start + first;
            if position + rows > seen.end || position.abs_diff(panel.position) + A::WIDTH > self.window {
                self.mask::<A, VECTORS>(&mut tile, panel.position, position..seen.end);
            }
            for (row, scores) in tile[..rows].iter().enumerate() {
                for (vector, (score, max_score)) in scores.iter().zip(&mut max_scores).enumerate() {
                    *max_score = score.max(*max_score);
                    score.store(block.scores.add((first + row) * A::WIDTH + vector * lanes));
                }
            }
        }

        let mut rescales = [splat(0.0); VECTORS];
        for (vector, (rescale, max_score)) in rescales.iter_mut().zip(max_scores).enumerate() {
            let (before, totals) = (panel.max_scores.add(vector * lanes), panel.totals.add(vector * lanes));
            *rescale = load(before).sub(max_score).exp2_below_128();
            max_score.store(before);
            let (mut total, scores) = (load(totals).mul(*rescale), block.scores.add(vector * lanes));
            for pair in keys.start / 2..keys.end.div_ceil(2) {
                let key = 2 * pair;
                let even = A::exp2_operand(load(scores.add(key * A::WIDTH)).sub(max_score));
                let odd = A::exp2_operand(load(scores.add((key + 1) * A::WIDTH)).sub(max_score));
                total = total.add(even.add(odd));
                A::pack_pair(even, odd).store(scores.add(key / A::DEPTH * A::WIDTH));
                if A::DEPTH == 1 {
                    odd.store(scores.add((key + 1) * A::WIDTH));
                }
            }
            total.store(totals);
        }

        let (skipped, depth) = (keys.start / A::DEPTH, keys.len().div_ceil(A::DEPTH));
        let (values, weights) = (block.values.add(skipped * block.stride), block.scores.add(skipped * A::WIDTH));
        for column in (0..self.head_size).step_by(rows) {
            let mut tile = [[splat(0.0); VECTORS]; MOST_TILE_ROWS];
            multiply::<A, VECTORS>(&mut tile, values.add(column), [1, block.stride], weights, depth);
            for (row, added) in tile[..rows].iter().enumerate() {
                for (vector, (&added, rescale)) in added.iter().zip(rescales).enumerate() {
                    let sums = panel.sums.add((column + row) * A::WIDTH + vector * lanes);
                    load(sums).mul_add(rescale, added).store(sums);
                }
            }
        }
    }

    /// Hides the tile's rows that come after `keys`, and the keys outside each query's window.
    #[inline(always)]
    unsafe fn mask<A: Arithmetic, const VECTORS: usize>(
        &self,
        tile: &mut Sums<A, VECTORS>,
        first_query: usize,
        keys: Range<usize>,
    ) {
        const LANE_NUMBERS: [f32; ALIGN] = {
            let (mut numbers, mut lane) = ([0.0; ALIGN], 0);
            while lane < ALIGN {
                numbers[lane] = lane as f32;
                lane += 1;
            }
            numbers
        };
        let splat = A::Vector::splat;
        for (row, scores) in tile[..tile_rows::<A>()].iter_mut().enumerate() {
            let window = splat(if row < keys.len() { self.window as f32 } else { -1.0 });
            let key = splat(((keys.start + row) as isize - first_query as isize) as f32);
            for (vector, score) in scores.iter_mut().enumerate() {
                let queries = A::Vector::load(const { &LANE_NUMBERS }.as_ptr().add(vector * A::Vector::LANES));
                *score = window.select_at_least(queries.sub(key).abs(), *score, splat(f32::NEG_INFINITY));
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<A: Arithmetic>(&self, panel: &Panel, row: usize, members: Range<usize>, head: usize) {
        for first in (0..members.len()).step_by(A::Vector::LANES) {
            let scale = A::Vector::splat(1.0).div(A::Vector::load(panel.totals.add(first)));
            for column in 0..self.head_size {
                let sums = panel.sums.add(column * A::WIDTH + first);
                A::Vector::load(sums).mul(scale).store(sums);
            }
        }
        for (lane, position) in members.enumerate() {
            let out = self.out.start(row + position).add(head * self.head_size);
            let ahead = Heads { data: out, stride: padded(self.out.width), norm: std::ptr::null() };
            ahead.fetch((TOKENS_AHEAD, 0), self.head_size);
            for column in 0..self.head_size {
                // Or the compiler would gather, which is slower.
                *out.add(column) = panel.sums.add(column * A::WIDTH + lane).read_volatile();
            }
        }
    }
}

/// Adds `left`, whose rows and depth have those strides, times `depth` of a panel.
#[inline(always)]
unsafe fn multiply<A: Arithmetic, const VECTORS: usize>(
    tile: &mut Sums<A, VECTORS>,
    left: *const f32,
    [row_stride, depth_stride]: [usize; 2],
    panel: *const f32,
    depth: usize,
) {
    for step in 0..depth {
        let (left, right) = (left.add(step * depth_stride), panel.add(step * A::WIDTH));
        for (row, sums) in tile[..tile_rows::<A>()].iter_mut().enumerate() {
            let word = left.add(row * row_stride);
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = match A::DEPTH {
                    // The words are `f32` whatever the weights' dtype.
                    1 => A::Vector::splat(*word).mul_add(A::Vector::load(right.add(vector * A::Vector::LANES)), *sum),
                    _ => A::multiply_add(*sum, A::broadcast(word), A::load(right.cast())[vector]),
                };
            }
        }
    }
}
