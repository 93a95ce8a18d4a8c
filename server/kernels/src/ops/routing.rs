//! A mixture of experts, before and after its matmuls: choosing each token's experts, and summing their results.

use std::slice;

use super::grouped::Assignment;
use super::{Matrix, RowKernel};
use crate::arithmetic::{Arithmetic, padded};
use crate::ffi::{c_enum, c_struct};
use crate::pool::Worker;
use crate::vector::{Vector, max_of};

c_enum! {
    #[derive(Clone, Copy)]
    enum Scoring {
        Softmax,
        Sigmoid,
    }
}

c_struct! {
    /// Fills the `chosen` of `assignment`, the best first. See Python's `Routing`.
    pub struct Route {
        /// `[tokens, experts]`
        logits: Matrix,
        scoring: Scoring,
        /// `[experts]`, or null.
        bias: *const f32,
        groups: usize,
        top_groups: usize,
        normalize: bool,
        eps: f32,
        scale: f32,
        /// `[experts]`, or null.
        expert_scales: *const f32,
        assignment: *const Assignment,
        /// `[tokens, top_k]`
        weights: Matrix,
    }
}

impl Route {
    /// `scores` is padded.
    #[inline(always)]
    unsafe fn score<V: Vector>(&self, logits: &[f32], scores: &mut [f32]) {
        scores[..logits.len()].copy_from_slice(logits);
        scores[logits.len()..].fill(f32::NEG_INFINITY);
        let (max, mut total) = (V::splat(max_of::<V>(scores)), V::splat(0.0));
        for lanes in scores.chunks_exact_mut(V::LANES) {
            let score = match self.scoring {
                Scoring::Softmax => V::load(lanes.as_ptr()).sub(max).exp(),
                Scoring::Sigmoid => V::splat(1.0).gated_by(V::load(lanes.as_ptr())),
            };
            total = total.add(score);
            score.store(lanes.as_mut_ptr());
        }
        if let Scoring::Softmax = self.scoring {
            let total = total.lane_sum();
            scores.iter_mut().for_each(|score| *score /= total);
        }
    }

    /// Takes the experts of all but the best groups out of the running.
    #[inline(always)]
    fn bar_groups(&self, ranks: &mut [f32], totals: &mut [f32]) {
        let size = ranks.len() / self.groups;
        for (total, group) in totals.iter_mut().zip(ranks.chunks_exact(size)) {
            let (mut best, mut second) = (f32::NEG_INFINITY, f32::NEG_INFINITY);
            for &rank in group {
                (best, second) = (best.max(rank), second.max(best.min(rank)));
            }
            *total = best + second;
        }
        let mut ranking = Ranking::new(totals);
        for place in 0..self.groups {
            let group = ranking.take_best();
            if place >= self.top_groups {
                ranks[group * size..][..size].fill(f32::NEG_INFINITY);
            }
        }
    }
}

impl RowKernel for Route {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, worker: &mut Worker) {
        let experts = self.logits.width;
        let [scores, ranks, totals] = worker.scratch([padded(experts), experts, self.groups]);
        self.score::<A::Vector>(self.logits.row(row), scores);
        ranks.copy_from_slice(&scores[..experts]);
        if !self.bias.is_null() {
            ranks.iter_mut().zip(slice::from_raw_parts(self.bias, experts)).for_each(|(rank, bias)| *rank += bias);
        }
        if self.top_groups < self.groups {
            self.bar_groups(ranks, totals);
        }
        let (mut ranking, weights) = (Ranking::new(ranks), self.weights.row_mut(row));
        for (expert, weight) in (*self.assignment).chosen_by(row).iter_mut().zip(&mut *weights) {
            let best = ranking.take_best();
            (*expert, *weight) = (best as u32, scores[best]);
        }
        let total = if self.normalize { weights.iter().sum::<f32>() + self.eps } else { 1.0 };
        weights.iter_mut().for_each(|weight| *weight = *weight / total * self.scale);
        if !self.expert_scales.is_null() {
            for (weight, &expert) in weights.iter_mut().zip(&*(*self.assignment).chosen_by(row)) {
                *weight *= *self.expert_scales.add(expert as usize);
            }
        }
    }
}

/// Numbers as integers of the same order, whose maximum is vectorized. NaN is the highest, so that it is not lost.
struct Ranking<'a>(&'a mut [i32]);

impl<'a> Ranking<'a> {
    /// Overwrites `values`.
    #[inline(always)]
    fn new(values: &'a mut [f32]) -> Self {
        // SAFETY: the two types have one size and alignment, and any bits are either.
        let keys = unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast::<i32>(), values.len()) };
        for key in &mut *keys {
            let magnitude = *key & i32::MAX;
            *key = if *key < 0 && magnitude <= f32::INFINITY.to_bits() as i32 { -magnitude } else { magnitude };
        }
        Self(keys)
    }

    /// The index of the highest that is left, and the first of equals.
    #[inline(always)]
    fn take_best(&mut self) -> usize {
        let highest = self.0.iter().copied().fold(i32::MIN, i32::max);
        let places = self.0.iter().enumerate().map(|(at, &key)| if key == highest { at as u32 } else { u32::MAX });
        let best = places.fold(u32::MAX, u32::min) as usize;
        self.0[best] = i32::MIN;
        best
    }
}

c_struct! {
    /// Each token's weighted sum of its experts' results, taken in the order of the routing.
    pub struct Combine {
        assignment: *const Assignment,
        /// `[slots, out.width]`
        results: Matrix,
        /// From `Route`.
        weights: Matrix,
        out: Matrix,
    }
}

impl RowKernel for Combine {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, _: &mut Worker) {
        let (slots, weights, out) = ((*self.assignment).slots_of(row), self.weights.row(row), self.out.start(row));
        if row + 1 < self.out.count() {
            (*self.assignment).slots_of(row + 1).iter().for_each(|&slot| self.results.fetch(slot as usize));
        }
        for at in (0..self.out.width).step_by(A::Vector::LANES) {
            let mut sum = A::Vector::splat(0.0);
            for (&slot, &weight) in slots.iter().zip(weights) {
                sum = A::Vector::load(self.results.start(slot as usize).add(at)).mul_add(A::Vector::splat(weight), sum);
            }
            sum.store(out.add(at));
        }
    }
}
