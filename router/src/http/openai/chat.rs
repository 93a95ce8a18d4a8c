//! `/v1/chat/completions`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::chat_prompt::ChatPrompt;
use super::fields::{CommonFields, Ids, TokenFormatter};
use super::serving::{Endpoint, OpenAiRequest, OpenAiResponse};
use crate::chat::{self, ChatParser, Event, ParserConfig, StopReason};
use crate::http::app::AppState;
use crate::http::body::Body;
use crate::http::response::{ErrorResponses, ServerEvent};
use crate::pipeline::{TokenOutput, TokenizedPrompt};
use crate::telemetry::reject;
use crate::types::Error;

#[derive(Deserialize, ToSchema)]
pub struct ChatRequest {
    #[serde(flatten)]
    chat_prompt: ChatPrompt,
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
    #[serde(flatten)]
    common: CommonFields,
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
    /// Some clients need a role in every delta and others join them all, so after the first it is empty.
    role: &'static str,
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
    /// Empty after a call's first delta, like the role.
    id: String,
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
}

/// One choice's answer so far.
pub struct ChoiceState {
    prompt: Arc<TokenizedPrompt>,
    begun: bool,
    parser: ChatParser,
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
        ChoiceState { parser: self.config.parser(&prompt), prompt, begun: false }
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
                Event::CallStart { index, id, name } => calls.push(call(index, id, Some(name), String::new())),
                Event::CallArguments { index, text } => match calls.last_mut() {
                    Some(open) => open.function.arguments += &text,
                    None => calls.push(call(index, String::new(), None, text)),
                },
                Event::CallEnd { .. } => {}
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
            role: if std::mem::replace(&mut state.begun, true) { "" } else { "assistant" },
            content: Some(content).filter(|content| !content.is_empty() || !may_be_calls),
            reasoning_content: Some(reasoning).filter(|reasoning| !reasoning.is_empty()),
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
    pub fn translate(self, app: &AppState) -> Result<OpenAiRequest<Chat>, Error> {
        let Self { chat_prompt, logprobs, top_logprobs, mut common } = self;
        let logprobs = logprobs == Some(true) || top_logprobs.is_some_and(|count| count > 0);
        let parameters = common.parameters(app, top_logprobs)?;
        let request = chat::ChatRequest { parameters, logprobs, ..chat_prompt.translate()? };
        let (request, config) = request.prepare(&app.generator)?;
        let endpoint = Chat { formatter: common.formatter(app), logprobs, config };
        OpenAiRequest::new(app, common, endpoint, vec![request.prompt], request.parameters, None)
    }
}

/// OpenAI's chat completions
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest, responses(
    (status = 200, content((OpenAiResponse<ChatChoice> = "application/json"), (ServerEvent = "text/event-stream"))),
    ErrorResponses,
))]
pub async fn chat(State(app): State<Arc<AppState>>, Body(body): Body<ChatRequest>) -> Result<Response, Error> {
    body.translate(&app).map_err(|error| reject(Chat::ROUTE, error))?.respond(&app).await
}
