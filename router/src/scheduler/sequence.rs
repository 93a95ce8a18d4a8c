//! A request's tokens, which outlive any pages.

use super::ngram::NgramProposer;
use super::page_pool::PagePool;
use super::page_tables::PageTables;
use super::state_pool::StatePool;
use crate::types::proto::{CacheLayout, NewSequence, PlacedImage, PooledInput, RopeSwitch, SamplingParams};
use crate::types::{Caller, Digest, FinishReason, Job, JobImage, RequestId};

pub struct Sequence {
    pub id: RequestId,
    pub caller: Caller,
    pub priority: i64,
    /// The prompt, and the generated tokens that have come back.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    pub max_length: usize,
    eos_ids: Vec<u32>,
    sampling: SamplingParams,
    adapter: Option<u64>,
    cache_salt: Digest,
    images: Vec<JobImage>,
    bidirectional_images: bool,
    pooled: Option<PooledInput>,
    indivisible: bool,
    rope_length: u32,
    /// Of the leading whole pages of `tokens`, each chained to the one before.
    page_hashes: Vec<Digest>,
    pub wants_prompt_logprobs: bool,
    pub constrained: bool,
    proposer: Option<NgramProposer>,
    /// The tokens that it still has to generate alone, because the shard has died under it.
    pub isolated_tokens: usize,
    /// Rises with each crash that nothing else can have caused, and falls with each token.
    pub crash_score: usize,
}

impl Sequence {
    pub fn new(id: RequestId, job: Job) -> Self {
        Self {
            id,
            caller: job.caller,
            priority: job.priority,
            prompt_length: job.prompt.len(),
            max_length: job.prompt.len() + job.max_new_tokens,
            tokens: job.prompt,
            eos_ids: job.eos_ids,
            sampling: job.sampling,
            adapter: job.adapter,
            cache_salt: job.cache_salt,
            images: job.images,
            bidirectional_images: job.bidirectional_images,
            pooled: job.pooled,
            indivisible: job.indivisible,
            rope_length: 0,
            page_hashes: Vec::new(),
            wants_prompt_logprobs: job.wants_prompt_logprobs,
            constrained: job.constrained,
            proposer: None,
            isolated_tokens: 0,
            crash_score: 0,
        }
    }

    pub fn push(&mut self, token: u32) -> Option<FinishReason> {
        self.tokens.push(token);
        self.wants_prompt_logprobs = false;
        (self.isolated_tokens, self.crash_score) =
            (self.isolated_tokens.saturating_sub(1), self.crash_score.saturating_sub(1));
        self.proposer.iter_mut().for_each(|proposer| proposer.update(&self.tokens));
        if self.tokens.len() == self.max_length {
            return Some(FinishReason::Length);
        }
        self.eos_ids.contains(&token).then_some(FinishReason::EosToken)
    }

    /// Whether it has generated a token.
    pub fn has_begun(&self) -> bool {
        self.tokens.len() > self.prompt_length
    }

    pub fn is_suspect(&self) -> bool {
        self.isolated_tokens > 0
    }

    /// Whether its prompt's logprobs are still to be computed.
    pub fn needs_prompt_logprobs(&self) -> bool {
        self.wants_prompt_logprobs
    }

    /// How long a draft can be: up to `max`, and short of its last token and of a change of rope.
    pub fn draft_room(&self, max: usize, switch: Option<RopeSwitch>) -> usize {
        let max = max.min(self.max_length - 1 - self.tokens.len());
        if self.crosses_rope_switch(self.tokens.len() + max, switch) { 0 } else { max }
    }

    /// Until then it has no n-gram drafts.
    pub fn start_proposer(&mut self) {
        if self.proposer.is_none() {
            self.proposer.insert(NgramProposer::default()).update(&self.tokens);
        }
    }

    /// Up to `max` guesses at its next tokens, from its own text.
    pub fn draft(&self, max: usize, switch: Option<RopeSwitch>) -> &[u32] {
        self.proposer.as_ref().map_or(&[], |proposer| proposer.draft(&self.tokens, self.draft_room(max, switch)))
    }

    /// Whether a sequence of `length` needs other rope frequencies than this one's keys were computed with.
    pub fn crosses_rope_switch(&self, length: usize, switch: Option<RopeSwitch>) -> bool {
        self.rope_length == 0 && switch.is_some_and(|switch| length > switch.length as usize)
    }

    /// Only between runs: all keys have to be computed again afterwards.
    pub fn update_rope_length(&mut self, switch: Option<RopeSwitch>) {
        if let Some(switch) = switch.filter(|_| self.crosses_rope_switch(self.tokens.len(), switch)) {
            self.rope_length = if switch.is_dynamic { self.max_length as u32 - 1 } else { switch.length + 1 };
            self.page_hashes.clear();
        }
    }

    /// Of the whole pages among the first `tokens` tokens.
    pub fn page_hashes(&mut self, tokens: usize, page_tokens: usize) -> &[Digest] {
        let count = tokens.min(self.tokens.len()) / page_tokens;
        for page in self.tokens.chunks_exact(page_tokens).take(count).skip(self.page_hashes.len()) {
            let mut hasher = blake3::Hasher::new_keyed(self.page_hashes.last().unwrap_or(&self.cache_salt));
            for word in [self.rope_length].iter().chain(page) {
                hasher.update(&word.to_le_bytes());
            }
            // All images have the same tokens. One counts from the page where it starts; the chain does the rest.
            let starts_here = |image: &&JobImage| {
                image.spans.iter().any(|span| span.start as usize / page_tokens == self.page_hashes.len())
            };
            for image in self.images.iter().filter(starts_here) {
                hasher.update(&image.digest);
            }
            self.page_hashes.push(hasher.finalize().into());
        }
        &self.page_hashes[..count]
    }

    /// Of the page that ends at `position`, if its tokens are known.
    pub fn hash_at(&mut self, position: usize, page_tokens: usize) -> Option<Digest> {
        self.page_hashes(position, page_tokens).get(position / page_tokens - 1).copied()
    }

    /// Of the pages that may come from the cache. Tokens whose logits are needed, as the last one's are, never do.
    pub fn reusable_hashes(&mut self, page_tokens: usize) -> &[Digest] {
        let computes_all = self.wants_prompt_logprobs || self.indivisible;
        self.page_hashes(if computes_all { 0 } else { self.tokens.len() - 1 }, page_tokens)
    }

    /// The last position up to `position` where a chunk can end.
    pub fn chunk_boundary(&self, position: usize) -> usize {
        if self.indivisible && position < self.tokens.len() {
            return 0;
        }
        let mut spans = self.images.iter().filter(|_| self.bidirectional_images).flat_map(|image| &image.spans);
        let inside = spans.find(|span| (span.start as usize..span.end as usize).contains(&position));
        inside.map_or(position, |span| span.start as usize)
    }

    /// Its longest cached prefix. For a model with `states`, that ends at a checkpoint.
    pub fn find_prefix(&mut self, layout: &CacheLayout, pool: &PagePool, states: Option<&StatePool>) -> PageTables {
        let page_tokens = layout.page_tokens as usize;
        let count = self.reusable_hashes(page_tokens).len();
        let may_end = |length: usize| {
            let hash = &self.page_hashes[length / page_tokens - 1];
            self.chunk_boundary(length) == length && states.is_none_or(|states| states.find(hash).is_some())
        };
        PageTables::find_prefix(layout, &self.page_hashes[..count], may_end, pool)
    }

    pub fn to_new_sequence(&self) -> NewSequence {
        let SamplingParams { repetition_penalty, frequency_penalty, presence_penalty, .. } = self.sampling;
        let penalized = [repetition_penalty, frequency_penalty, presence_penalty] != [0.0; 3];
        NewSequence {
            sampling: Some(self.sampling.clone()),
            history: if penalized { self.tokens.clone() } else { Vec::new() },
            prompt_length: self.prompt_length as u32,
            rope_length: self.rope_length,
            adapter: self.adapter,
            pooled: self.pooled.clone(),
            images: self.images.iter().map(|image| PlacedImage { id: image.id, spans: image.spans.clone() }).collect(),
        }
    }
}
