//! `/v1/chat/completions`

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::chat_prompt::ChatPrompt;
use super::fields::{CommonFields, Ids, PromptLogprobs, TokenFormatter};
use super::serving::{Endpoint, OpenAiRequest, OpenAiResponse};
use crate::chat::{self, ChatParser, Event, ParserConfig, StopReason};
use crate::http::app::AppState;
use crate::http::body::{Body, with_path};
use crate::http::other_fields::OtherFields;
use crate::http::response::{ErrorResponses, ServerEvent};
use crate::pipeline::{GenerationOutput, TokenOutput, TokenizedPrompt};
use crate::telemetry::reject;
use crate::types::Error;

#[derive(Deserialize, ToSchema)]
pub struct ChatRequest {
    #[serde(flatten, deserialize_with = "with_path")]
    chat_prompt: ChatPrompt,
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
    /// With `false`, the reasoning is left out of the response.
    include_reasoning: Option<bool>,
    #[serde(flatten, deserialize_with = "with_path")]
    common: CommonFields,
    /// Last, so that it gets only what the others leave.
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    other: OtherFields,
}

#[derive(Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Message>,
    /// In a stream, in the place of `message`.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message>,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
    #[serde(flatten)]
    ids: Ids,
    /// With `return_token_ids`: the prompt, and the answer before reasoning and calls are taken out of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Message {
    /// In every delta, as in TGI. OpenAI's own clients join the deltas, and get it only in the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    pub content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    pub tool_calls: Option<Vec<ToolCall>>,
}

#[derive(Serialize, ToSchema)]
pub struct ToolCall {
    /// Only in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    /// Repeated or not, like the role.
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    r#type: &'static str,
    function: FunctionCall,
}

#[derive(Serialize, ToSchema)]
struct FunctionCall {
    /// Null after a call's first delta.
    name: Option<String>,
    arguments: String,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    content: Vec<ChosenLogprob>,
}

#[derive(Serialize, ToSchema)]
struct ChosenLogprob {
    #[serde(flatten)]
    chosen: TokenLogprob,
    top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize, ToSchema)]
struct TokenLogprob {
    token: String,
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

pub struct Chat {
    formatter: TokenFormatter,
    logprobs: bool,
    config: ParserConfig,
    include_reasoning: bool,
    /// Whether the client adds each delta's strings to those before.
    joins_deltas: bool,
}

/// One choice's answer so far.
pub struct ChoiceState {
    prompt: Arc<TokenizedPrompt>,
    begun: bool,
    parser: ChatParser,
    /// Of the last call.
    call_id: String,
}

impl Chat {
    fn logprob(&self, chat::TokenLogprob { id, text, bytes, logprob }: chat::TokenLogprob) -> TokenLogprob {
        TokenLogprob { token: self.formatter.spell(id, text), logprob, bytes }
    }
}

impl Endpoint for Chat {
    const ROUTE: &str = "/v1/chat/completions";
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const USAGE_ON_LAST_CHUNK: bool = false;
    type Choice = ChatChoice;
    type ChoiceState = ChoiceState;

    fn begin(&self, prompt: Arc<TokenizedPrompt>) -> ChoiceState {
        ChoiceState { parser: self.config.parser(&prompt), prompt, begun: false, call_id: String::new() }
    }

    fn shared_prompt_ids(&self, prompt: &TokenizedPrompt) -> Option<Vec<u32>> {
        self.formatter.ids(Some(prompt), &[]).prompt_token_ids
    }

    fn shared_prompt_logprobs(&self, answer: &GenerationOutput) -> Option<PromptLogprobs> {
        self.formatter.prompt_logprobs(&answer.outputs[0], &answer.prompt.tokenizer)
    }

    fn choice(&self, index: usize, state: &mut ChoiceState, outputs: &[TokenOutput], streamed: bool) -> ChatChoice {
        let ids = self.formatter.ids(Some(&*state.prompt).filter(|_| !state.begun), outputs);
        let (mut content, mut reasoning, mut calls) = (String::new(), String::new(), Vec::<ToolCall>::new());
        let (mut logprobs, mut finish_reason) = (Vec::new(), None);
        let call = |index, id, name, arguments| ToolCall {
            index: streamed.then_some(index),
            id,
            r#type: "function",
            function: FunctionCall { name, arguments },
        };
        for event in outputs.iter().flat_map(|output| state.parser.push(output)) {
            match event {
                Event::Token { chosen, top } => logprobs.push(ChosenLogprob {
                    chosen: self.logprob(chosen),
                    top_logprobs: top.into_iter().map(|top| self.logprob(top)).collect(),
                }),
                Event::Reasoning(text) => reasoning += &text,
                Event::Text(text) => content += &text,
                Event::CallStart { index, id, name } => {
                    state.call_id.clone_from(&id);
                    calls.push(call(index, Some(id), Some(name), String::new()));
                }
                Event::CallArguments { index, text } => match calls.last_mut() {
                    Some(open) => open.function.arguments += &text,
                    None => calls.push(call(index, (!self.joins_deltas).then(|| state.call_id.clone()), None, text)),
                },
                Event::CallEnd => {}
                Event::Finish(finish) => {
                    finish_reason = Some(match finish.reason {
                        StopReason::EndOfTurn | StopReason::StopSequence(_) => "stop",
                        StopReason::ToolCalls => "tool_calls",
                        StopReason::Length => "length",
                    });
                }
            }
        }
        let may_be_calls = self.config.may_call() && (streamed || !calls.is_empty());
        let message = Some(Message {
            role: (!std::mem::replace(&mut state.begun, true) || !self.joins_deltas).then_some("assistant"),
            content: Some(content).filter(|content| !content.is_empty() || !may_be_calls),
            reasoning_content: Some(reasoning).filter(|reasoning| !reasoning.is_empty() && self.include_reasoning),
            tool_calls: Some(calls).filter(|calls| !calls.is_empty()),
        });
        let (message, delta) = if streamed { (None, message) } else { (message, None) };
        ChatChoice {
            index,
            message,
            delta,
            logprobs: self.logprobs.then_some(ChatLogprobs { content: logprobs }),
            finish_reason,
            prompt_text: ids.prompt_token_ids.as_ref().map(|_| state.prompt.text.clone()),
            text: ids.token_ids.as_ref().map(|_| outputs.iter().map(|output| output.text.as_str()).collect()),
            ids,
        }
    }
}

impl ChatRequest {
    pub fn translate(self, app: &AppState, joins_deltas: bool) -> Result<OpenAiRequest<Chat>, Error> {
        let Self { chat_prompt, logprobs, top_logprobs, include_reasoning, mut common, other } = self;
        other.check(false, &app.logged_fields)?;
        let logprobs = logprobs == Some(true) || top_logprobs.is_some_and(|count| count > 0);
        let include_reasoning = include_reasoning != Some(false) && !chat_prompt.excludes_reasoning();
        let parameters = common.parameters(app, top_logprobs)?;
        let request = chat::ChatRequest { parameters, logprobs, ..chat_prompt.translate()? };
        let (request, config) = request.prepare(&app.generator)?;
        let endpoint = Chat { formatter: common.formatter(), logprobs, config, include_reasoning, joins_deltas };
        OpenAiRequest::new(app, common, endpoint, vec![request.prompt], request.parameters, None)
    }
}

/// OpenAI's chat completions
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest, responses(
    (status = 200, content((OpenAiResponse<ChatChoice> = "application/json"), (ServerEvent = "text/event-stream"))),
    ErrorResponses,
))]
pub async fn chat(
    State(app): State<Arc<AppState>>,
    headers: HeaderMap,
    Body(body): Body<ChatRequest>,
) -> Result<Response, Error> {
    // The header of OpenAI's own clients.
    body.translate(&app, headers.contains_key("x-stainless-lang"))
        .map_err(|error| reject(Chat::ROUTE, error))?
        .respond(&app)
        .await
}
