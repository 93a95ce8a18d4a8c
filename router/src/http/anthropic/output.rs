//! Writes an answer as a message, and as the events that build it.

use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::chat::{self, Block, Finish, StopReason, ToolCall};
use crate::http::api::Api;
use crate::http::app::AppState;
use crate::http::dialect::{Events, Writer, encode_reasoning, is_whole};
use crate::http::errors::ApiError;
use crate::telemetry::request_id;
use crate::types::Error;

#[derive(Serialize, ToSchema)]
pub struct MessageObject {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    /// In the order that the model wrote them.
    content: Vec<ContentBlock>,
    /// `end_turn`, `tool_use`, `stop_sequence`, `max_tokens` or `model_context_window_exceeded`.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    usage: MessageUsage,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentBlock {
    Thinking {
        thinking: String,
        signature: String,
    },
    Text {
        text: String,
    },
    ToolUse {
        id: String,
        name: String,
        /// As the model wrote it. Empty if the answer ends inside it.
        #[schema(value_type = Object)]
        input: Box<RawValue>,
    },
}

#[derive(Serialize, ToSchema)]
struct MessageUsage {
    /// Without those from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// Always 0: filling the prefix cache costs nothing extra.
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: ThinkingTokens,
}

#[derive(Serialize, ToSchema)]
struct ThinkingTokens {
    thinking_tokens: usize,
}

impl From<chat::Usage> for MessageUsage {
    fn from(usage: chat::Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens.saturating_sub(usage.cached_tokens),
            cache_read_input_tokens: usage.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: usage.completion_tokens,
            output_tokens_details: ThinkingTokens { thinking_tokens: usage.reasoning_tokens },
        }
    }
}

pub struct MessageWriter {
    app: Arc<AppState>,
    message: MessageObject,
    max_tokens: Option<i64>,
    omits_thinking: bool,
    has_cut_call: bool,
}

impl MessageWriter {
    pub fn new(app: Arc<AppState>, model: String, max_tokens: Option<i64>, omits_thinking: bool) -> Self {
        let message = MessageObject {
            id: format!("msg_{}", request_id::current()),
            r#type: "message",
            role: "assistant",
            model,
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: chat::Usage::default().into(),
        };
        Self { app, message, max_tokens, omits_thinking, has_cut_call: false }
    }
}

impl Writer for MessageWriter {
    const ROUTE: &str = "/v1/messages";
    const NUMBERS_EVENTS: bool = false;

    /// The cached share of the prompt is not known yet. `message_delta` has it.
    fn begin(&mut self, prompt_tokens: usize, events: &mut Events) {
        self.message.usage.input_tokens = prompt_tokens;
        events.push("message_start", || json!({"message": self.message}));
    }

    fn open(&mut self, index: usize, block: &Block, events: &mut Events) {
        let empty = || match block {
            Block::Reasoning(_) => json!({"type": "thinking", "thinking": "", "signature": ""}),
            Block::Text(_) => json!({"type": "text", "text": ""}),
            Block::Call(ToolCall { id, name, .. }) => json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
        };
        events.push("content_block_start", || json!({"index": index, "content_block": empty()}));
    }

    fn extend(&mut self, index: usize, block: &Block, text: &str, events: &mut Events) {
        let (kind, key) = match block {
            Block::Reasoning(_) if self.omits_thinking => return,
            Block::Reasoning(_) => ("thinking_delta", "thinking"),
            Block::Text(_) => ("text_delta", "text"),
            Block::Call(_) => ("input_json_delta", "partial_json"),
        };
        events.push("content_block_delta", || json!({"index": index, "delta": {"type": kind, key: text}}));
    }

    fn close(&mut self, index: usize, block: Block, _finish: Option<&Finish>, events: &mut Events) {
        self.message.content.push(match block {
            Block::Reasoning(text) => {
                // Clients drop a block without a signature. It carries the reasoning only if `thinking` does not.
                let (thinking, omitted) =
                    if self.omits_thinking { (String::new(), text) } else { (text, String::new()) };
                let signature = encode_reasoning(&omitted);
                let delta = || json!({"index": index, "delta": {"type": "signature_delta", "signature": signature}});
                events.push("content_block_delta", delta);
                ContentBlock::Thinking { thinking, signature }
            }
            Block::Text(text) => ContentBlock::Text { text },
            Block::Call(call) => {
                let arguments = if is_whole(&call) {
                    call.arguments
                } else {
                    self.has_cut_call = true;
                    "{}".into()
                };
                ContentBlock::ToolUse {
                    id: call.id,
                    name: call.name,
                    input: RawValue::from_string(arguments).unwrap_or_default(),
                }
            }
        });
        events.push("content_block_stop", || json!({"index": index}));
    }

    fn finish(&mut self, Finish { reason, usage, .. }: &Finish, events: &mut Events) {
        let message = &mut self.message;
        message.usage = (*usage).into();
        message.stop_reason = Some(match reason {
            StopReason::ToolCalls if !self.has_cut_call => "tool_use",
            StopReason::ToolCalls | StopReason::EndOfTurn => "end_turn",
            StopReason::StopSequence(stop) => {
                message.stop_sequence = Some(stop.clone());
                "stop_sequence"
            }
            StopReason::Length if self.max_tokens == Some(usage.completion_tokens as i64) => "max_tokens",
            StopReason::Length => "model_context_window_exceeded",
        });
        let delta = || json!({"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence});
        events.push("message_delta", || json!({"delta": delta(), "usage": message.usage}));
        events.push("message_stop", || json!({}));
    }

    fn fail(&mut self, error: &Error, events: &mut Events) {
        events.push("error", || json!(ApiError::new(&self.app, Api::Messages, error).anthropic()));
    }

    fn body(&self) -> impl Serialize {
        &self.message
    }
}
