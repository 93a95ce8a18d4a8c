//! Writes an answer as a response object, and as the events that build it.

use std::mem::take;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::chat::{self, Block, Finish, Message, StopReason, TokenLogprob};
use crate::http::api::Api;
use crate::http::app::AppState;
use crate::http::dialect::{Events, Writer, assistant_message, encode_reasoning, is_whole};
use crate::http::errors::ApiError;
use crate::http::response_store::{Turn, item_id};
use crate::telemetry::request_id;
use crate::types::Error;

#[derive(Serialize, ToSchema)]
pub struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: u64,
    completed_at: Option<u64>,
    status: Status,
    /// In the order that the model wrote them.
    output: Vec<OutputItem>,
    /// Only in a stream's `response.failed` event.
    #[schema(value_type = Option<Object>)]
    error: Option<Value>,
    #[schema(value_type = Option<Object>)]
    incomplete_details: Option<Value>,
    usage: Option<ResponseUsage>,
    #[serde(flatten)]
    echo: Echo,
}

/// The request's settings, which a response repeats.
#[derive(Serialize, ToSchema)]
#[schema(as = ResponseSettings)]
pub struct Echo {
    pub model: String,
    pub instructions: Option<String>,
    pub previous_response_id: Option<String>,
    /// False also if the conversation is too large for the store.
    pub store: bool,
    pub max_output_tokens: Option<i64>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_logprobs: Option<i64>,
    pub tools: Vec<Value>,
    pub tool_choice: Value,
    pub parallel_tool_calls: bool,
    #[schema(value_type = Object)]
    pub text: Map<String, Value>,
    #[schema(value_type = Option<Object>)]
    pub reasoning: Option<Map<String, Value>>,
    pub truncation: &'static str,
    #[schema(value_type = Object)]
    pub metadata: Map<String, Value>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponseStatus)]
enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputItem {
    Reasoning {
        id: String,
        status: Status,
        /// Always empty: `content` has the reasoning itself.
        summary: Vec<Value>,
        content: Vec<OutputPart>,
        #[serde(skip_serializing_if = "Option::is_none")]
        encrypted_content: Option<String>,
    },
    Message {
        id: String,
        status: Status,
        role: &'static str,
        content: Vec<OutputPart>,
    },
    FunctionCall {
        id: String,
        status: Status,
        call_id: String,
        name: String,
        arguments: String,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputPart {
    ReasoningText { text: String },
    OutputText { text: String, annotations: Vec<Value>, logprobs: Vec<Value> },
}

#[derive(Serialize, ToSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputTokensDetails,
    output_tokens: usize,
    output_tokens_details: OutputTokensDetails,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct InputTokensDetails {
    cached_tokens: usize,
    /// Always 0: filling the prefix cache costs nothing extra.
    cache_write_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct OutputTokensDetails {
    reasoning_tokens: usize,
}

impl From<chat::Usage> for ResponseUsage {
    fn from(usage: chat::Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputTokensDetails { cached_tokens: usage.cached_tokens, cache_write_tokens: 0 },
            output_tokens: usage.completion_tokens,
            output_tokens_details: OutputTokensDetails { reasoning_tokens: usage.reasoning_tokens },
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
        }
    }
}

/// What the request's `include` asks for.
pub struct Included {
    pub logprobs: bool,
    pub encoded_reasoning: bool,
}

pub struct ResponseWriter {
    app: Arc<AppState>,
    response: ResponseObject,
    included: Included,
    /// Of the tokens whose text has not come yet, and of the open message.
    pending_logprobs: Vec<Value>,
    logprobs: Vec<Value>,
    /// For the store.
    earlier: Vec<Arc<Turn>>,
    input: Vec<Message>,
    output: Vec<Message>,
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// How many of the tokens end before `text` begins, and so are markup such as `</think>`.
fn tokens_before(text: &str, logprobs: &[Value]) -> usize {
    let tokens: Vec<_> = logprobs.iter().map(|entry| entry["token"].as_str().unwrap_or_default()).collect();
    let (start, mut end) = (tokens.concat().rfind(text).unwrap_or(0), 0);
    let before = tokens.iter().take_while(|token| {
        end += token.len();
        end <= start
    });
    // A token without text is part of the next character.
    tokens[..before.count()].iter().rposition(|token| !token.is_empty()).map_or(0, |last| last + 1)
}

impl ResponseWriter {
    pub fn new(
        app: Arc<AppState>,
        echo: Echo,
        included: Included,
        earlier: Vec<Arc<Turn>>,
        input: Vec<Message>,
    ) -> Self {
        let response = ResponseObject {
            id: format!("resp_{}", request_id::current()),
            object: "response",
            created_at: now(),
            completed_at: None,
            status: Status::InProgress,
            output: Vec::new(),
            error: None,
            incomplete_details: None,
            usage: None,
            echo,
        };
        let (pending_logprobs, logprobs, output) = Default::default();
        Self { app, response, included, pending_logprobs, logprobs, earlier, input, output }
    }

    fn item_id(&self, index: usize, block: &Block) -> String {
        let prefix = match block {
            Block::Reasoning(_) => "rs",
            Block::Text(_) => "msg",
            Block::Call(_) => "fc",
        };
        item_id(prefix, &self.response.id, index)
    }

    /// A call has none.
    fn part(&self, block: &Block) -> Option<OutputPart> {
        match block.clone() {
            Block::Reasoning(text) => Some(OutputPart::ReasoningText { text }),
            Block::Text(text) => {
                Some(OutputPart::OutputText { text, annotations: Vec::new(), logprobs: self.logprobs.clone() })
            }
            Block::Call(_) => None,
        }
    }

    fn item(&self, index: usize, block: &Block, status: Status) -> OutputItem {
        let (id, has_ended) = (self.item_id(index, block), !matches!(status, Status::InProgress));
        let content = self.part(block).filter(|_| has_ended).into_iter().collect();
        match block {
            Block::Reasoning(text) => {
                let encrypted_content = (has_ended && self.included.encoded_reasoning).then(|| encode_reasoning(text));
                OutputItem::Reasoning { id, status, summary: Vec::new(), content, encrypted_content }
            }
            Block::Text(_) => OutputItem::Message { id, status, role: "assistant", content },
            Block::Call(call) => {
                let chat::ToolCall { id: call_id, name, arguments } = call.clone();
                OutputItem::FunctionCall { id, status, call_id, name, arguments }
            }
        }
    }

    /// An event about an item's content.
    fn push(&self, kind: &str, index: usize, block: &Block, events: &mut Events, fields: impl FnOnce() -> Value) {
        events.push(kind, || {
            let mut event = fields();
            (event["item_id"], event["output_index"]) = (self.item_id(index, block).into(), index.into());
            if !matches!(block, Block::Call(_)) {
                event["content_index"] = 0.into();
            }
            event
        });
    }

    fn push_response(&self, kind: &str, events: &mut Events) {
        events.push(kind, || json!({"response": self.response}));
    }
}

impl Writer for ResponseWriter {
    const ROUTE: &str = "/v1/responses";
    const NUMBERS_EVENTS: bool = true;

    fn begin(&mut self, _prompt_tokens: usize, events: &mut Events) {
        self.push_response("response.created", events);
        self.push_response("response.in_progress", events);
    }

    fn token(&mut self, chosen: TokenLogprob, top: Vec<TokenLogprob>) {
        // JSON has no infinity, and clients require a number.
        let entry = |token: TokenLogprob| json!({"token": token.text, "bytes": token.bytes, "logprob": token.logprob.max(f32::MIN)});
        let mut chosen = entry(chosen);
        chosen["top_logprobs"] = top.into_iter().map(entry).collect();
        self.pending_logprobs.push(chosen);
    }

    fn open(&mut self, index: usize, block: &Block, events: &mut Events) {
        let item = || json!({"output_index": index, "item": self.item(index, block, Status::InProgress)});
        events.push("response.output_item.added", item);
        if let Some(part) = self.part(block) {
            self.push("response.content_part.added", index, block, events, || json!({"part": part}));
        }
    }

    fn extend(&mut self, index: usize, block: &Block, text: &str, events: &mut Events) {
        let mut logprobs = take(&mut self.pending_logprobs);
        let delta = || json!({"delta": text});
        match block {
            Block::Reasoning(_) => self.push("response.reasoning_text.delta", index, block, events, delta),
            Block::Call(_) => self.push("response.function_call_arguments.delta", index, block, events, delta),
            Block::Text(before) => {
                if before.is_empty() {
                    logprobs.drain(..tokens_before(text, &logprobs));
                }
                let delta = || json!({"delta": text, "logprobs": logprobs});
                self.push("response.output_text.delta", index, block, events, delta);
                self.logprobs.extend(logprobs);
            }
        }
    }

    fn close(&mut self, index: usize, block: Block, finish: Option<&Finish>, events: &mut Events) {
        let push =
            |kind, events: &mut Events, fields: &dyn Fn() -> Value| self.push(kind, index, &block, events, fields);
        match &block {
            Block::Reasoning(text) => push("response.reasoning_text.done", events, &|| json!({"text": text})),
            Block::Text(text) => {
                push("response.output_text.done", events, &|| json!({"text": text, "logprobs": self.logprobs}));
            }
            Block::Call(call) => {
                let done = || json!({"name": call.name, "arguments": call.arguments});
                push("response.function_call_arguments.done", events, &done);
            }
        }
        if let Some(part) = self.part(&block) {
            push("response.content_part.done", events, &|| json!({"part": part}));
        }
        let is_cut = match &block {
            Block::Call(call) => !is_whole(call),
            _ => finish.is_some_and(|finish| finish.reason == StopReason::Length),
        };
        let item = self.item(index, &block, if is_cut { Status::Incomplete } else { Status::Completed });
        events.push("response.output_item.done", || json!({"output_index": index, "item": item}));
        self.response.output.push(item);
        self.logprobs.clear();
        self.output.push(assistant_message(block));
    }

    fn finish(&mut self, finish: &Finish, events: &mut Events) {
        let response = &mut self.response;
        response.usage = Some(finish.usage.into());
        // Before the last event, on which a client may send its next request.
        if response.echo.store {
            let (earlier, input, output) = (take(&mut self.earlier), take(&mut self.input), take(&mut self.output));
            response.echo.store = self.app.responses.insert(response.id.clone(), earlier, input, output);
        }
        if finish.reason == StopReason::Length {
            response.status = Status::Incomplete;
            response.incomplete_details = Some(json!({"reason": "max_output_tokens"}));
            self.push_response("response.incomplete", events);
        } else {
            (response.status, response.completed_at) = (Status::Completed, Some(now()));
            self.push_response("response.completed", events);
        }
    }

    fn fail(&mut self, error: &Error, events: &mut Events) {
        let error = ApiError::new(&self.app, Api::Responses, error);
        let failure = json!({"code": "server_error", "message": error.message});
        // The event's type has its fields at the top, and the `openai` package raises only on an `error` object.
        let mut event = failure.clone();
        (event["param"], event["error"]) = (Value::Null, json!(error.openai(Api::Responses)));
        events.push("error", || event);
        (self.response.status, self.response.error, self.response.echo.store) = (Status::Failed, Some(failure), false);
        self.push_response("response.failed", events);
    }

    fn body(&self) -> impl Serialize {
        &self.response
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn the_logprobs_of_a_text_begin_after_the_markup() {
        for (tokens, text, expected) in [
            (&["</think>", "\n\n", "think"][..], "think", 2),
            (&["</", "think", ">Hi"], "Hi", 2),
            (&["</think>", "", "é"], "é", 1),
            (&["<", "b>"], "<b>", 0),
        ] {
            let logprobs: Vec<_> = tokens.iter().map(|token| json!({"token": token})).collect();
            assert_eq!(super::tokens_before(text, &logprobs), expected, "{tokens:?}");
        }
    }
}
