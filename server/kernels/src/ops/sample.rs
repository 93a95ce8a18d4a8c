//! Sampling one token from each row of logits.

use std::slice;

use super::{Kernel, Matrix};
use crate::arithmetic::{Arithmetic, padded};
use crate::ffi::c_struct;
use crate::pool::Worker;
use crate::vector::{Vector, max_of};

/// Scores that are taken together.
const CHUNK: usize = 256;
/// A filter nearly always cuts within this distance of the highest rank.
const USUAL_CUT: f32 = 64.0;

c_struct! {
    /// Zero switches a filter off.
    pub struct SamplingParams {
        /// Zero takes the likeliest token.
        temperature: f32,
        top_k: u32,
        top_p: f32,
        typical_p: f32,
        /// In `[0, 1)`: the point of the cumulative distribution, in order of ids, to take.
        uniform: f64,
    }
}

c_struct! {
    /// Leaves the logits as the scores that were drawn from: scaled, and minus infinity where filtered out.
    pub struct Sample {
        logits: Matrix,
        /// `[logits.rows]` each.
        params: *const SamplingParams,
        tokens: *mut u32,
        logprobs: *mut f32,
    }
}

impl Kernel for Sample {
    unsafe fn tasks(&self) -> usize {
        self.logits.count()
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, row: usize, worker: &mut Worker) {
        let scores = slice::from_raw_parts_mut(self.logits.start(row), padded(self.logits.width));
        scores[self.logits.width..].fill(f32::NEG_INFINITY);
        let [weights, ranks] = worker.scratch([scores.len(); 2]);
        let (token, logprob) = sample::<A::Vector>(&*self.params.add(row), scores, weights, ranks);
        // A row of NaN can point into the padding, and its token is looked up before anyone learns of the failure.
        (*self.tokens.add(row), *self.logprobs.add(row)) = (token.min(self.logits.width - 1) as u32, logprob);
    }
}

#[inline(always)]
unsafe fn sample<V: Vector>(
    params: &SamplingParams,
    scores: &mut [f32],
    weights: &mut [f32],
    ranks: &mut [f32],
) -> (usize, f32) {
    if params.temperature == 0.0 {
        let (mut max, mut start) = (f32::NEG_INFINITY, 0);
        for (index, chunk) in scores.chunks(CHUNK).enumerate() {
            let own = max_of::<V>(chunk);
            if own > max {
                (max, start) = (own, index * CHUNK);
            }
        }
        let total = sum_exp::<V>(max, scores, None);
        return (start + scores[start..].iter().position(|&score| score == max).unwrap_or(0), -total.ln());
    }

    // Shifted first, so that the lowest temperatures do not overflow.
    let max = max_of::<V>(scores);
    for score in scores.iter_mut() {
        *score = (*score - max) / params.temperature;
    }
    if params.top_k > 0 {
        weights.fill(1.0);
        ranks.copy_from_slice(scores);
        keep_top::<V>(scores, ranks, weights, params.top_k as f32);
    }
    if params.top_p > 0.0 {
        let (_, total) = exponentiate::<V>(scores, weights);
        ranks.copy_from_slice(scores);
        keep_top::<V>(scores, ranks, weights, params.top_p * total);
    }
    if params.typical_p > 0.0 {
        // A token is typical when its score is near the expected one.
        let (_, total) = exponentiate::<V>(scores, weights);
        let possible = scores.iter().zip(&*weights).filter(|(_, weight)| **weight > 0.0);
        let expected = possible.map(|(score, weight)| f64::from(score * weight)).sum::<f64>() as f32 / total;
        for (rank, score) in ranks.iter_mut().zip(&*scores) {
            *rank = -(score - expected).abs();
        }
        keep_top::<V>(scores, ranks, weights, params.typical_p * total);
    }

    let (max, total) = exponentiate::<V>(scores, weights);
    let token = inverse_cdf(weights, params.uniform * f64::from(total));
    (token, scores[token] - max - total.ln())
}

/// Sets `weights` to `exp(scores - max)`. Returns the maximum and the weights' sum.
#[inline(always)]
unsafe fn exponentiate<V: Vector>(scores: &[f32], weights: &mut [f32]) -> (f32, f32) {
    let max = max_of::<V>(scores);
    (max, sum_exp::<V>(max, scores, Some(weights)))
}

#[inline(always)]
unsafe fn sum_exp<V: Vector>(max: f32, scores: &[f32], mut weights: Option<&mut [f32]>) -> f32 {
    // In two levels, or one large weight would swallow all the small ones of its lane.
    let mut total = 0.0;
    for start in (0..scores.len()).step_by(CHUNK) {
        let mut part = V::splat(0.0);
        for at in (start..scores.len().min(start + CHUNK)).step_by(V::LANES) {
            let lanes = V::load(scores.as_ptr().add(at)).sub(V::splat(max)).exp();
            if let Some(weights) = &mut weights {
                lanes.store(weights.as_mut_ptr().add(at));
            }
            part = part.add(lanes);
        }
        total += f64::from(part.lane_sum());
    }
    total as f32
}

/// Keeps the fewest highest-ranked tokens whose weights reach `mass`, and all that tie with the last of them.
///
/// No rank is above zero, so their magnitudes' bits are ordered and the cut is found by bisection, not sorting.
#[inline(always)]
unsafe fn keep_top<V: Vector>(scores: &mut [f32], ranks: &[f32], weights: &[f32], mass: f32) {
    let zero = V::splat(0.0);
    let (mut low, mut high) = (0, f32::INFINITY.to_bits());
    // The pairs of vectors that may hold a kept token, with their highest ranks. The others would add only zeros.
    let mut candidates = Vec::with_capacity(ranks.len() / (2 * V::LANES));
    for (index, pair) in ranks.chunks_exact(2 * V::LANES).enumerate() {
        candidates.push((index * 2 * V::LANES, max_of::<V>(pair)));
    }
    while low < high {
        let mut middle = low + (high - low) / 2;
        if low < USUAL_CUT.to_bits() {
            // From the top down, since a cut that keeps few tokens is cheap to try.
            middle = middle.min((2.0 * f32::from_bits(low)).max(2.0).to_bits());
        }
        let (cut, mut kept) = (-f32::from_bits(middle), [zero; 2]);
        for &(start, _) in candidates.iter().filter(|&&(_, highest)| highest >= cut) {
            for (half, kept) in kept.iter_mut().enumerate() {
                let at = start + half * V::LANES;
                let (rank, weight) = (V::load(ranks.as_ptr().add(at)), V::load(weights.as_ptr().add(at)));
                *kept = kept.add(rank.select_at_least(V::splat(cut), weight, zero));
            }
        }
        if kept[0].add(kept[1]).lane_sum() >= mass {
            high = middle;
            candidates.retain(|&(_, highest)| highest >= cut);
        } else {
            low = middle + 1;
        }
    }
    for (score, &rank) in scores.iter_mut().zip(ranks) {
        *score = if rank < -f32::from_bits(low) { f32::NEG_INFINITY } else { *score };
    }
}

/// The first token at which the weights add up to more than `target`; the last possible one if they never do.
fn inverse_cdf(weights: &[f32], target: f64) -> usize {
    let (mut sum, mut last) = (0.0, 0);
    for (token, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
        (sum, last) = (sum + f64::from(weight), token);
        if sum > target {
            break;
        }
    }
    last
}
