//! How many tokens can join a step without slowing it too much, from the measured times of earlier steps.
//!
//! A step's time is taken to be a line: that of a light step, which mostly reads the weights, and a cost for each
//! further token. Both follow the latest steps, so the cost rises as a long prompt's attention does.

use super::average::Average;
use crate::config::TokenGap;

/// By default, prompts may make a step take so many times as long as its decoding alone would.
const PREFILL_SLOWDOWN: f64 = 3.4;
/// Likewise for what other keys add to the tokens of the key that asks for the fewest.
const KEY_SLOWDOWN: f64 = 2.1;
/// However small the gap, prompts advance by so many tokens a step.
const MIN_PREFILL_TOKENS: usize = 8;
/// A step of up to so many tokens is light.
const LIGHT_TOKENS: usize = 4;
/// After so many steps, the time of a light one is measured again if that costs little.
const LIGHT_STEP_PERIOD: usize = 32;
/// A step shows the cost of a token only if it takes this many times as long as a light one.
const HEAVY_FACTOR: f64 = 1.5;
/// Until both are measured, a light step counts as this share of a whole prefill chunk.
const ASSUMED_LIGHT_SHARE: f64 = 1.0 / 32.0;
/// The weight of the latest measurement.
const WEIGHT: f64 = 0.25;

pub struct Pace {
    gap: TokenGap,
    prefill_tokens: usize,
    light_tokens: Average,
    light_seconds: Average,
    token_seconds: Average,
    steps_since_light: usize,
}

impl Pace {
    pub fn new(gap: TokenGap, prefill_tokens: usize) -> Self {
        let [light_tokens, light_seconds, token_seconds] = [Average::new(WEIGHT); 3];
        Self { gap, prefill_tokens, light_tokens, light_seconds, token_seconds, steps_since_light: LIGHT_STEP_PERIOD }
    }

    pub fn step_planned(&mut self, tokens: usize) {
        self.steps_since_light = if tokens <= LIGHT_TOKENS { 0 } else { self.steps_since_light + 1 };
    }

    pub fn step_done(&mut self, tokens: usize, seconds: f64) {
        if !seconds.is_normal() {
            return;
        }
        if tokens <= LIGHT_TOKENS {
            self.light_tokens.add(tokens as f64);
            return self.light_seconds.add(seconds);
        }
        let Some((light_tokens, light)) = self.light_tokens.get().zip(self.light_seconds.get()) else { return };
        let further = tokens as f64 - light_tokens;
        let expected = light + further * self.token_seconds.get().unwrap_or(0.0);
        if seconds.max(expected) >= HEAVY_FACTOR * light {
            self.token_seconds.add((seconds - light).max(0.0) / further);
        }
    }

    /// Whether so many decoding tokens should have the next step to themselves, to measure it.
    pub fn wants_alone(&self, tokens: usize) -> bool {
        (1..=LIGHT_TOKENS).contains(&tokens) && self.steps_since_light >= LIGHT_STEP_PERIOD
    }

    /// The prompt tokens that may join `tokens` whose results are awaited.
    pub fn prefill_beside(&self, tokens: usize) -> usize {
        let further = match (self.gap, self.token_seconds.get()) {
            (TokenGap::Unlimited, _) => return usize::MAX,
            (TokenGap::Target(gap), Some(each)) => gap.as_secs_f64() / each - self.cost(tokens),
            _ => (PREFILL_SLOWDOWN - 1.0) * self.cost(tokens),
        };
        (further as usize).max(MIN_PREFILL_TOKENS)
    }

    /// The tokens of other keys that may join one key's.
    pub fn others_beside(&self, tokens: usize) -> usize {
        ((KEY_SLOWDOWN - 1.0) * self.cost(tokens)) as usize
    }

    /// The time of a step, in units of one further token's.
    fn cost(&self, tokens: usize) -> f64 {
        let light = match (self.light_seconds.get(), self.token_seconds.get()) {
            (Some(light), Some(each)) => light / each,
            _ => ASSUMED_LIGHT_SHARE * self.prefill_tokens as f64,
        };
        light + (tokens as f64 - self.light_tokens.get().unwrap_or(1.0)).max(0.0)
    }
}
