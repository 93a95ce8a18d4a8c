//! The gated delta rule and Mamba-2's selective scan, token by token in `f32`.
//!
//! In both, a head's state `S` is a matrix, `[key_size, value_size]`, and each token does
//!
//! ```text
//! S = decay * S + key ⊗ update
//! out = query · S
//! ```
//!
//! They differ in the update. The columns of `S` never meet, so it lies in *panels* of two vectors' width, each
//! `[key_size][2]` vectors, and a panel stays in the L1 cache while a block of tokens goes through it.

use std::ops::Range;
use std::ptr::copy_nonoverlapping;

use super::{Kernel, Matrix, state::States};
use crate::arithmetic::{ALIGN, Arithmetic, padded};
use crate::ffi::c_struct;
use crate::pool::Worker;
use crate::vector::{Vector, prefetch};

/// Tokens whose queries and keys are prepared at once.
const BLOCK_TOKENS: usize = 64;
/// Tokens by which prefetches run ahead.
const AHEAD: usize = 3;
/// In values.
const CACHE_LINE: usize = 16;
/// A smaller decay counts as zero. It would leave subnormal numbers, which some CPUs are very slow with.
const LEAST_DECAY: f32 = 1e-20;
/// Added to the squared length of a query or key before it is normalized.
const LENGTH_EPS: f32 = 1e-6;

c_struct! {
    /// A state is `[heads, key_size * padded(value_size)]`. Consecutive heads share a query and a key.
    pub struct Recurrence {
        x: Matrix,
        /// Where the first head's query, key and value are in `x`.
        query_column: usize,
        key_column: usize,
        value_column: usize,
        gates: Matrix,
        /// Where the first head's time step is in `gates`, before its bias and the softplus.
        step_column: usize,
        /// `[heads]`
        step_bias: *const f32,
        /// `[heads]`: `decay = exp(rate * step)`
        rates: *const f32,
        heads: usize,
        key_heads: usize,
        key_size: usize,
        value_size: usize,
        states: States,
        out: Matrix,
    }
}

c_struct! {
    /// `update = beta * (value - decay * key · S)`, with queries and keys of unit length.
    pub struct GatedDelta {
        recurrence: Recurrence,
        /// Where the first head's beta is in `gates`, before the sigmoid.
        beta_column: usize,
    }
}

c_struct! {
    /// `update = step * value`, and `skip * value` is added to the result.
    pub struct SelectiveScan {
        recurrence: Recurrence,
        /// `[heads]`
        skip: *const f32,
        least_step: f32,
        most_step: f32,
    }
}

/// One token's scalars for one head.
#[derive(Clone, Copy, Default)]
struct Gates {
    decay: f32,
    /// Of the update.
    scale: f32,
    skip: f32,
}

trait Rule {
    /// Whether queries and keys are normalized, and the update takes away what the state holds for the key.
    const DELTA: bool;
    unsafe fn gates(&self, token: usize, head: usize) -> Gates;
}

impl Rule for GatedDelta {
    const DELTA: bool = true;

    unsafe fn gates(&self, token: usize, head: usize) -> Gates {
        let recurrence = &self.recurrence;
        let beta = (1.0 + (-recurrence.gates.row(token)[self.beta_column + head]).exp()).recip();
        Gates { decay: recurrence.decay(head, recurrence.step(token, head)), scale: beta, skip: 0.0 }
    }
}

impl Rule for SelectiveScan {
    const DELTA: bool = false;

    unsafe fn gates(&self, token: usize, head: usize) -> Gates {
        let step = self.recurrence.step(token, head).max(self.least_step).min(self.most_step);
        Gates { decay: self.recurrence.decay(head, step), scale: step, skip: *self.skip.add(head) }
    }
}

macro_rules! kernel {
    ($($rule:ty),*) => {$(
        impl Kernel for $rule {
            unsafe fn tasks(&self) -> usize {
                self.recurrence.states.row_count() * self.recurrence.heads
            }

            #[inline(always)]
            unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
                self.recurrence.run::<A::Vector, Self>(self, task, worker);
            }
        }
    )*};
}
kernel!(GatedDelta, SelectiveScan);

/// Some tokens of one row, for one head.
struct Block {
    tokens: Range<usize>,
    head: usize,
    gates: [Gates; BLOCK_TOKENS],
    /// `[tokens, key_size]` each.
    queries: *mut f32,
    keys: *mut f32,
    /// The head's state before the first token, and then where that after each token goes.
    states: [*mut f32; BLOCK_TOKENS + 1],
}

impl Recurrence {
    unsafe fn step(&self, token: usize, head: usize) -> f32 {
        let x = self.gates.row(token)[self.step_column + head] + *self.step_bias.add(head);
        if x > 20.0 { x } else { x.exp().ln_1p() }
    }

    unsafe fn decay(&self, head: usize, step: f32) -> f32 {
        let decay = (*self.rates.add(head) * step).exp();
        if decay < LEAST_DECAY { 0.0 } else { decay }
    }

    /// A head's parts of consecutive rows lie too far apart for the hardware to foresee them.
    #[inline(always)]
    unsafe fn prefetch_token(&self, token: usize, head: usize, shared: usize) {
        let (x, own) = (self.x.start(token), head * self.value_size);
        for (start, count) in [
            (x.add(self.query_column + shared), self.key_size),
            (x.add(self.key_column + shared), self.key_size),
            (x.add(self.value_column + own), self.value_size),
            (self.out.start(token).add(own), self.value_size),
            (self.gates.start(token).add(self.step_column + head), 1),
        ] {
            (0..count).step_by(CACHE_LINE).for_each(|at| prefetch(start.add(at).cast()));
        }
    }

    /// Takes one head through one row.
    #[inline(always)]
    unsafe fn run<V: Vector, R: Rule>(&self, rule: &R, task: usize, worker: &mut Worker) {
        let (row, head) = (task / self.heads, task % self.heads);
        let (size, head_values) = (self.key_size, self.key_size * padded(self.value_size));
        let [unsaved, queries, keys] = worker.scratch([head_values, BLOCK_TOKENS * size, BLOCK_TOKENS * size]);
        let source = self.states.source(row);
        if source.is_none() {
            unsaved.fill(0.0);
        }
        let unsaved = unsaved.as_mut_ptr();
        let place = |slot: Option<*mut f32>| slot.map_or(unsaved, |slot| slot.add(head * head_values));

        let (tokens, shared) = (self.states.tokens(row), head / (self.heads / self.key_heads) * size);
        let mut block = Block {
            tokens: 0..0,
            head,
            gates: [Gates::default(); BLOCK_TOKENS],
            queries: queries.as_mut_ptr(),
            keys: keys.as_mut_ptr(),
            states: [place(source); BLOCK_TOKENS + 1],
        };
        for first in tokens.clone().step_by(BLOCK_TOKENS) {
            block.states[0] = block.states[block.tokens.len()];
            block.tokens = first..tokens.end.min(first + BLOCK_TOKENS);
            for (index, token) in block.tokens.clone().enumerate() {
                if token + AHEAD < tokens.end {
                    self.prefetch_token(token + AHEAD, head, shared);
                }
                let x = &self.x.row(token)[shared..];
                for (column, to, length) in [
                    (self.query_column, block.queries, (size as f32).sqrt().recip()),
                    (self.key_column, block.keys, 1.0),
                ] {
                    let from = &x[column..column + size];
                    let scale = if R::DELTA { length / (squares::<V>(from) + LENGTH_EPS).sqrt() } else { 1.0 };
                    for (at, value) in from.iter().enumerate() {
                        *to.add(index * size + at) = value * scale;
                    }
                }
                block.gates[index] = rule.gates(token, head);
                block.states[index + 1] = place(self.states.save(token));
            }
            for column in (0..self.value_size).step_by(2 * V::LANES) {
                self.run_panel::<V, R>(&block, column);
            }
        }
    }

    /// Columns past `value_size` hold anything.
    #[inline(always)]
    unsafe fn run_panel<V: Vector, R: Rule>(&self, block: &Block, column: usize) {
        let (size, width, last) = (self.key_size, 2 * V::LANES, block.tokens.len() - 1);
        let (panel, output) = (column * size, block.head * self.value_size + column);
        // While decoding, the time goes to reading states from memory. Both passes fetch half of the next panel.
        let next_panel = block.states[0].wrapping_add(panel + size * width);
        let mut recalled = [V::splat(0.0); 2];
        if R::DELTA {
            for at in 0..size {
                prefetch(next_panel.wrapping_add(at * V::LANES).cast());
                let (key, state) =
                    (V::splat(*block.keys.add(at)), load_pair::<V>(block.states[0].add(panel + at * width)));
                recalled = [key.mul_add(state[0], recalled[0]), key.mul_add(state[1], recalled[1])];
            }
        }
        for (index, token) in block.tokens.clone().enumerate() {
            let Gates { decay, scale, skip } = block.gates[index];
            let (decay, scale) = (V::splat(decay), V::splat(scale));
            let values = load_pair::<V>(self.x.start(token).add(self.value_column + output));
            let (mut updates, mut sums) = (values, [V::splat(0.0); 2]);
            for half in 0..2 {
                if R::DELTA {
                    updates[half] = values[half].sub(recalled[half].mul(decay));
                } else {
                    sums[half] = values[half].mul(V::splat(skip));
                }
                updates[half] = updates[half].mul(scale);
            }

            // The same pass recalls the next key, summing as the pass above does, so that no bit depends on the block.
            let (from, to) = (block.states[index].add(panel), block.states[index + 1].add(panel));
            let (query, key) = (block.queries.add(index * size), block.keys.add(index * size));
            let next_key = block.keys.add(last.min(index + 1) * size);
            recalled = [V::splat(0.0); 2];
            for at in 0..size {
                prefetch(next_panel.wrapping_add((size + at) * V::LANES).cast());
                let state = load_pair::<V>(from.add(at * width));
                for half in 0..2 {
                    let state = V::splat(*key.add(at)).mul_add(updates[half], state[half].mul(decay));
                    state.store(to.add(at * width + half * V::LANES));
                    sums[half] = V::splat(*query.add(at)).mul_add(state, sums[half]);
                    if R::DELTA {
                        recalled[half] = V::splat(*next_key.add(at)).mul_add(state, recalled[half]);
                    }
                }
            }
            store_pair(sums, self.out.start(token).add(output), self.value_size - column);
        }
    }
}

/// The sum of the squares.
#[inline(always)]
pub unsafe fn squares<V: Vector>(x: &[f32]) -> f32 {
    let vectors = x.chunks_exact(V::LANES);
    let (mut sums, tail) = (V::splat(0.0), vectors.remainder());
    for lanes in vectors {
        let lanes = V::load(lanes.as_ptr());
        sums = lanes.mul_add(lanes, sums);
    }
    tail.iter().fold(sums.lane_sum(), |sum, value| sum + value * value)
}

#[inline(always)]
unsafe fn load_pair<V: Vector>(from: *const f32) -> [V; 2] {
    [V::load(from), V::load(from.add(V::LANES))]
}

/// Writes no more than `room` values, since the next head's belong to another task.
#[inline(always)]
unsafe fn store_pair<V: Vector>(pair: [V; 2], to: *mut f32, room: usize) {
    let mut partial = [0.0; ALIGN];
    let target = if room < 2 * V::LANES { partial.as_mut_ptr() } else { to };
    pair[0].store(target);
    pair[1].store(target.add(V::LANES));
    if target != to {
        copy_nonoverlapping(target, to, room);
    }
}
