//! The one request that every HTTP dialect translates to.

use serde_json::{Map, Value};

use crate::proto::{Sampling, Span};

/// A cryptographic hash, since users choose what is hashed.
pub type Digest = [u8; 32];

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

impl Prompt {
    pub fn characters(&self) -> usize {
        match self {
            Self::Text(text) => text.chars().count(),
            Self::Tokens(_) => 0,
            Self::Chat(chat) => {
                chat.messages.iter().filter_map(|message| message["content"].as_str()).flat_map(str::chars).count()
            }
        }
    }
}

pub struct Conversation {
    /// Each has a `role`, and a `content` that is text or a list of parts.
    pub messages: Vec<Map<String, Value>>,
    /// More variables for the template.
    pub variables: Map<String, Value>,
}

/// As given: numbers are wide and signed, so that validation can quote a bad one.
#[derive(Clone, Default)]
pub struct Parameters {
    /// Otherwise greedy.
    pub sample: bool,
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub seed: Option<u64>,
    pub max_new_tokens: Option<i64>,
    pub truncate: Option<i64>,
    pub top_n_tokens: Option<i64>,
    pub adapter: Option<String>,
    pub ignore_eos: bool,
    pub stop: Vec<String>,
    /// Whether the text ends with the stop string, or before it.
    pub keep_stop: bool,
}

pub struct Request {
    pub prompt: Prompt,
    pub parameters: Parameters,
}

/// What the scheduler needs of a valid request.
#[derive(Clone, Default)]
pub struct Job {
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    /// Tokens that end it.
    pub eos_ids: Vec<u32>,
    pub sampling: Sampling,
    /// The shard's id for it.
    pub adapter: Option<u64>,
    /// Of all that every token's keys depend on, beside the tokens: the adapter, and images that all tokens see.
    pub salt: Digest,
    pub images: Vec<JobImage>,
    /// Whether the tokens of an image's span have to be computed together.
    pub indivisible_images: bool,
}

#[derive(Clone)]
pub struct JobImage {
    pub id: u64,
    pub digest: Digest,
    pub spans: Vec<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinishReason {
    Length,
    EosToken,
    StopSequence,
}
