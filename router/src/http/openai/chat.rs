//! `/v1/chat/completions`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::chat_prompt::ChatPrompt;
use super::fields::{CommonFields, Ids, TokenFormatter};
use super::serving::{Endpoint, OpenAiRequest, OpenAiResponse, finish_reason};
use crate::chat::{ChatParser, Delta, ToolCallDelta, ToolMode};
use crate::http::app::AppState;
use crate::http::body::Body;
use crate::http::response::{ErrorResponses, ServerEvent};
use crate::pipeline::{TokenOutput, TokenizedPrompt};
use crate::telemetry::reject;
use crate::types::{Error, Prompt};

/// Mistral's templates take no other length.
const CALL_ID_LENGTH: usize = 9;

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
    tool_mode: ToolMode,
    constrained: bool,
}

/// One choice's answer so far.
pub struct ChoiceState {
    prompt: Arc<TokenizedPrompt>,
    begun: bool,
    parser: ChatParser,
}

impl Chat {
    fn logprobs(&self, output: &TokenOutput) -> ChosenLogprob {
        let entry = |token: String, logprob| TokenLogprob { bytes: token.clone().into(), token, logprob };
        ChosenLogprob {
            chosen: entry(self.formatter.chosen(output), output.token.logprob),
            top_logprobs: output.token.top.iter().map(|top| entry(self.formatter.other(top.id), top.logprob)).collect(),
        }
    }

    fn message(&self, state: &mut ChoiceState, outputs: &[TokenOutput], streamed: bool) -> Message {
        let Delta { reasoning, content, tool_calls } = state.parser.push(outputs);
        let tool_call = |ToolCallDelta { index, name, arguments }| {
            let id = name.as_ref().map(|_| Alphanumeric.sample_string(&mut rand::rng(), CALL_ID_LENGTH));
            let function = FunctionCall { name, arguments };
            ToolCall { index: streamed.then_some(index), id: id.unwrap_or_default(), r#type: "function", function }
        };
        let tool_calls: Vec<_> = tool_calls.into_iter().map(tool_call).collect();
        let may_be_calls = !matches!(self.tool_mode, ToolMode::None) && (streamed || !tool_calls.is_empty());
        Message {
            role: if std::mem::replace(&mut state.begun, true) { "" } else { "assistant" },
            content: Some(content).filter(|content| !content.is_empty() || !may_be_calls),
            reasoning_content: Some(reasoning).filter(|reasoning| !reasoning.is_empty()),
            tool_calls: Some(tool_calls).filter(|calls| !calls.is_empty()),
        }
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
        let parser = ChatParser::new(self.tool_mode.clone(), prompt.reasoning, self.constrained);
        ChoiceState { prompt, begun: false, parser }
    }

    fn choice(&self, index: usize, state: &mut ChoiceState, outputs: &[TokenOutput], streamed: bool) -> ChatChoice {
        let ids = self.formatter.ids(Some(&*state.prompt).filter(|_| !state.begun), outputs);
        let message = Some(self.message(state, outputs, streamed));
        let (message, delta) = if streamed { (None, message) } else { (message, None) };
        let content = || outputs.iter().map(|output| self.logprobs(output)).collect();
        let reason = finish_reason(outputs);
        ChatChoice {
            index,
            message,
            delta,
            logprobs: self.logprobs.then(|| ChatLogprobs { content: content() }),
            finish_reason: if reason == Some("stop") && state.parser.has_tool_calls() {
                Some("tool_calls")
            } else {
                reason
            },
            prompt_text: ids.prompt_token_ids.as_ref().map(|_| state.prompt.text.clone()),
            text: ids.token_ids.as_ref().map(|_| outputs.iter().map(|output| output.text.as_str()).collect()),
            ids,
        }
    }
}

impl ChatRequest {
    pub fn translate(self, app: &AppState) -> Result<OpenAiRequest<Chat>, Error> {
        let Self { chat_prompt, logprobs, top_logprobs, mut common } = self;
        let mut parameters = common.parameters(app, top_logprobs)?;
        let (conversation, tool_mode, forced) = chat_prompt.translate(&app.settings.limits)?;
        if parameters.grammar.is_some() && !matches!(tool_mode, ToolMode::None) {
            return Err(Error::Tool("`tools` cannot be used with `response_format`".into()));
        }
        parameters.grammar = parameters.grammar.or(forced.map(Arc::new));
        let endpoint = Chat {
            formatter: common.formatter(app),
            logprobs: logprobs == Some(true) || top_logprobs.is_some_and(|count| count > 0),
            tool_mode,
            constrained: parameters.grammar.is_some(),
        };
        OpenAiRequest::new(app, common, endpoint, vec![Prompt::Chat(conversation)], parameters, None)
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
