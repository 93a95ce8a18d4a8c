//! Chunked prefill and fair sharing: how many tokens each running sequence computes in the next step.
//!
//! Each API key first asks for the step that it would get alone: a token for each decoding sequence, and as much of
//! its prompts as keeps the gap between those tokens. The keys that ask for the most are then cut to equal shares.

use std::collections::BTreeMap;

use super::config::SchedulerConfig;
use super::pace::Pace;
use super::running::RunningSequence;

/// Later prompts may get so many tokens for each one of a key's oldest prompt.
const OVERTAKING_RATIO: usize = 3;
/// A prompt that takes several steps anyway takes so many, since whoever arrives has to wait for one of them.
const LONG_PROMPT_CHUNKS: usize = 32;
/// Steps stay short for so long after a key's last token, since its next request tends to follow at once.
const LINGER_STEPS: u64 = 16;

/// What a key's earlier steps leave for its next.
#[derive(Default)]
struct KeyHistory {
    /// The last step that it asked for tokens in, and for how many.
    asked: Option<(u64, usize)>,
    /// Prompt tokens that it got beyond its share, for a span that cannot be split.
    debt: usize,
    /// Tokens that have gone to later prompts ahead of its oldest, and have not been made up for.
    overtaken: usize,
}

/// One key's part of a step. Sequences are indices of the running ones, in the order in which they are served.
#[derive(Default)]
struct Demand {
    key: usize,
    decoding: Vec<usize>,
    prompts: Vec<usize>,
    prefill_tokens: usize,
}

impl Demand {
    fn tokens(&self) -> usize {
        self.decoding.len() + self.prefill_tokens
    }

    /// Decoding and prefill shrink in proportion, and neither to nothing.
    fn limit_to(&mut self, share: usize) {
        let tokens = self.tokens();
        if tokens > share {
            self.decoding.truncate((self.decoding.len() * share / tokens).max(1));
            self.prefill_tokens = self.prefill_tokens.min((share - self.decoding.len()).max(1));
        }
    }
}

/// What the shard's buffers have left for the step's remaining rows. Decoded tokens take none of it.
struct Room {
    prefill_tokens: usize,
    /// For prompt logprobs, which need logits at more than one position of a row.
    extra_logits: usize,
}

impl Room {
    /// Up to `wanted` of the prompt's tokens, ending where a chunk can.
    fn take(&mut self, run: &RunningSequence, wanted: usize) -> usize {
        let needs_logits = run.sequence.needs_prompt_logprobs();
        let fitting = wanted.min(run.remaining()).min(self.prefill_tokens);
        let fitting = if needs_logits { fitting.min(self.extra_logits + 1) } else { fitting };
        let tokens = run.sequence.chunk_boundary(run.computed + fitting).saturating_sub(run.computed);
        self.prefill_tokens -= tokens;
        self.extra_logits -= if needs_logits { tokens.saturating_sub(1) } else { 0 };
        tokens
    }
}

pub struct StepPlanner {
    pub pace: Pace,
    keys: BTreeMap<usize, KeyHistory>,
}

impl StepPlanner {
    pub fn new(config: &SchedulerConfig) -> Self {
        Self { pace: Pace::new(config.token_gap, config.prefill_tokens), keys: BTreeMap::new() }
    }

    /// The tokens of each of the `running` sequences in the step with this number. Some get none, but not all if any
    /// is ready.
    pub fn plan(&mut self, running: &[RunningSequence], config: &SchedulerConfig, step: u64) -> Vec<usize> {
        let mut demands = self.demands(running, config);
        self.share(&mut demands, config, step);
        // A span that cannot be split may need all the room, so the keys take turns to go first.
        let first = step as usize % demands.len().max(1);
        demands.rotate_left(first);

        let mut tokens = vec![0; running.len()];
        let mut room = Room { prefill_tokens: config.prefill_tokens, extra_logits: config.extra_logits };
        demands.iter().flat_map(|demand| &demand.decoding).for_each(|&index| tokens[index] = 1);
        loop {
            let debts = self.debts();
            demands.iter().for_each(|demand| self.prefill(demand, running, &mut room, &mut tokens));
            // A debt holds a prompt back only for the sake of others.
            if tokens.iter().any(|&count| count > 0) {
                self.pace.step_planned(tokens.iter().sum());
                return tokens;
            } else if self.debts() == debts {
                return tokens;
            }
        }
    }

    fn debts(&self) -> usize {
        self.keys.values().map(|history| history.debt).sum()
    }

    /// What each key would get if it were alone.
    fn demands(&mut self, running: &[RunningSequence], config: &SchedulerConfig) -> Vec<Demand> {
        let has_suspect = running.iter().any(|run| run.sequence.is_suspect());
        let is_ready = |run: &RunningSequence| {
            // Past the switch it is recomputed, once its token in flight is back.
            let is_stale = run.sequence.crosses_rope_switch(run.expected_length(), config.rope_switch);
            run.remaining() > 0 && !is_stale && run.sequence.is_suspect() == has_suspect
        };
        let mut by_key = BTreeMap::new();
        for (index, run) in running.iter().enumerate().filter(|(_, run)| is_ready(run)) {
            let key = run.sequence.caller.key;
            let demand = by_key.entry(key).or_insert(Demand { key, ..Demand::default() });
            if run.is_decoding() { &mut demand.decoding } else { &mut demand.prompts }.push(index);
        }
        for demand in by_key.values_mut() {
            let history = self.keys.entry(demand.key).or_default();
            let is_overdue = history.overtaken >= OVERTAKING_RATIO * config.prefill_tokens;
            let oldest = demand.prompts.first().copied().filter(|_| is_overdue);
            let order =
                |&index: &usize| (Some(index) != oldest, running[index].sequence.priority, running[index].remaining());
            demand.prompts.sort_by_key(order);
            demand.decoding.sort_by_key(|&index| running[index].last_step);
            let lengths = demand.prompts.iter().map(|&index| running[index].remaining());
            let longest = demand.prompts.first().map_or(0, |&index| longest_chunk(&running[index], config));
            demand.prefill_tokens = self.paced_prefill(demand.decoding.len(), lengths).min(longest);
        }
        by_key.into_values().collect()
    }

    /// Prompts must not hold up the decoding, or else the shorter prompts that end in this step.
    fn paced_prefill(&self, decoding: usize, lengths: impl Iterator<Item = usize>) -> usize {
        if decoding > 0 {
            return lengths.sum::<usize>().min(self.pace.prefill_beside(decoding));
        }
        let mut tokens = 0;
        for length in lengths {
            let allowed = if tokens == 0 { length } else { self.pace.prefill_beside(tokens) };
            if length > allowed {
                return tokens + allowed;
            }
            tokens += length;
        }
        tokens
    }

    /// Keeps the step short for the key that asks for the least, and divides the rest of it evenly.
    fn share(&mut self, demands: &mut Vec<Demand>, config: &SchedulerConfig, step: u64) {
        for demand in demands.iter() {
            self.keys.entry(demand.key).or_default().asked = Some((step, demand.tokens()));
        }
        let recent =
            self.keys.values().filter_map(|history| history.asked).filter(|(last, _)| last + LINGER_STEPS >= step);
        let least = recent.map(|(_, tokens)| tokens).min().unwrap_or(0);
        let lightest = demands.iter().min_by_key(|demand| demand.tokens());
        let is_paced = demands.len() > 1 || config.token_gap.is_limited();
        if let Some(key) =
            lightest.filter(|own| is_paced && self.pace.wants_alone(own.decoding.len())).map(|own| own.key)
        {
            demands.retain(|demand| demand.key == key);
            return demands[0].prefill_tokens = 0;
        }
        let total = (least + self.pace.others_beside(least)).max(least * demands.len());
        let share = equal_share(demands.iter().map(Demand::tokens).collect(), total);
        demands.iter_mut().for_each(|demand| demand.limit_to(share));
        let share = equal_share(demands.iter().map(|demand| demand.prefill_tokens).collect(), config.prefill_tokens);
        demands.iter_mut().for_each(|demand| demand.prefill_tokens = demand.prefill_tokens.min(share));
    }

    /// Gives a key's prefill tokens to its prompts, in their order.
    fn prefill(&mut self, demand: &Demand, running: &[RunningSequence], room: &mut Room, tokens: &mut [usize]) {
        let history = self.keys.entry(demand.key).or_default();
        let repaid = history.debt.min(demand.prefill_tokens);
        history.debt -= repaid;
        let (mut left, oldest) = (demand.prefill_tokens - repaid, demand.prompts.iter().min());
        for index in &demand.prompts {
            let mut count = room.take(&running[*index], left);
            if count == 0 && left > 0 && *index == demand.prompts[0] {
                count = room.take(&running[*index], usize::MAX);
                history.debt += count.saturating_sub(left);
            }
            (tokens[*index], left) = (count, left.saturating_sub(count));
            history.overtaken = match Some(index) == oldest {
                true => history.overtaken.saturating_sub(OVERTAKING_RATIO * count),
                false => history.overtaken + count,
            };
        }
    }
}

/// Of a step that starts with this prompt.
fn longest_chunk(run: &RunningSequence, config: &SchedulerConfig) -> usize {
    match run.sequence.tokens.len() {
        length if length <= config.prefill_tokens || !config.token_gap.is_limited() => config.prefill_tokens,
        length => (length / LONG_PROMPT_CHUNKS).clamp(config.half_chunk(), config.prefill_tokens),
    }
}

/// The most that any one gets, if `total` is divided so that those who want less leave the rest to the others.
fn equal_share(mut wanted: Vec<usize>, mut total: usize) -> usize {
    wanted.sort_unstable();
    for (served, &own) in wanted.iter().enumerate() {
        let share = total / (wanted.len() - served);
        if own > share {
            return share.max(1);
        }
        total -= own;
    }
    usize::MAX
}
