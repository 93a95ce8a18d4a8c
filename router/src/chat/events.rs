//! What an answer is made of: a stream of events, or the blocks that they join to.

use super::messages::ToolCall;
use crate::types::RequestStats;

/// No text is empty. Between a `CallStart` and its `CallEnd` come only `CallArguments` and `Token`.
#[derive(Clone)]
pub enum Event {
    /// With `logprobs`: a token, before the events that it causes. `top` is as long as `top_n_tokens` asks.
    Token {
        chosen: TokenLogprob,
        top: Vec<TokenLogprob>,
    },
    Reasoning(String),
    Text(String),
    /// `index` counts the answer's calls from 0.
    CallStart {
        index: usize,
        id: String,
        name: String,
    },
    /// The pieces of a call join to a JSON object, unless the answer ends inside it.
    CallArguments {
        index: usize,
        text: String,
    },
    CallEnd,
    /// The last event.
    Finish(Finish),
}

#[derive(Clone)]
pub struct TokenLogprob {
    pub id: u32,
    pub text: String,
    /// The token's own, which may be part of a character.
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Clone)]
pub struct Finish {
    pub reason: StopReason,
    pub usage: Usage,
    /// With the times, for response headers.
    pub stats: RequestStats,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StopReason {
    /// The model ended its turn without a call.
    EndOfTurn,
    /// The model ended its turn, and it holds calls.
    ToolCalls,
    /// With the request's stop string that came. After whole calls, the reason is `ToolCalls`.
    StopSequence(String),
    Length,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// Those of `prompt_tokens` that came from the prefix cache.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of `completion_tokens` that are reasoning.
    pub reasoning_tokens: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Block {
    Reasoning(String),
    Text(String),
    Call(ToolCall),
}
