//! A validated, tokenized request, as the scheduler takes it.

use super::caller::Caller;
use super::proto::{PooledInput, SamplingParams, Span};

/// Rises with arrival.
pub type RequestId = u64;

/// A cryptographic hash, since users choose what is hashed.
pub type Digest = [u8; 32];

/// What the scheduler needs of a valid request.
#[derive(Clone, Default)]
pub struct Job {
    pub caller: Caller,
    /// Among the requests of its API key, the lowest goes first.
    pub priority: i64,
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    /// Tokens that end it.
    pub eos_ids: Vec<u32>,
    pub sampling: SamplingParams,
    /// Whether its prompt's logprobs are wanted.
    pub wants_prompt_logprobs: bool,
    /// Whether it samples only once a grammar's mask has come.
    pub constrained: bool,
    /// The shard's id for it.
    pub adapter: Option<u64>,
    /// Of all that every token's keys depend on, beside the tokens: the adapter, and images that all tokens see.
    pub cache_salt: Digest,
    pub images: Vec<JobImage>,
    /// Whether the tokens of an image's span have to be computed together.
    pub bidirectional_images: bool,
    /// Set if its result is a vector, which takes the place of its one new token.
    pub pooled: Option<PooledInput>,
    /// Whether all of its tokens have to be computed together.
    pub indivisible: bool,
}

#[derive(Clone)]
pub struct JobImage {
    pub id: u64,
    pub digest: Digest,
    pub spans: Vec<Span>,
}
