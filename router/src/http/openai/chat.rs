//! `/v1/chat/completions`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::chat_prompt::Talk;
use super::fields::{Common, Ids, Speller};
use super::serving::{Ask, Dialect, Envelope, finish_reason};
use crate::chat::{Calling, ChatParser, Delta, ToolCallDelta};
use crate::http::app::App;
use crate::http::body::Body;
use crate::http::response::{Refusals, ServerEvent};
use crate::pipeline::{Opening, Piece};
use crate::telemetry::refuse;
use crate::types::{Error, Prompt};

/// Mistral's templates take no other length.
const CALL_ID_LENGTH: usize = 9;

#[derive(Deserialize, ToSchema)]
pub struct ChatRequest {
    #[serde(flatten)]
    talk: Talk,
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
    #[serde(flatten)]
    common: Common,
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
    speller: Speller,
    logprobs: bool,
    calling: Calling,
    constrained: bool,
}

/// One choice's answer so far.
pub struct Progress {
    opening: Arc<Opening>,
    begun: bool,
    parser: ChatParser,
}

impl Chat {
    fn logprobs(&self, piece: &Piece) -> ChosenLogprob {
        let entry = |token: String, logprob| TokenLogprob { bytes: token.clone().into(), token, logprob };
        ChosenLogprob {
            chosen: entry(self.speller.chosen(piece), piece.token.logprob),
            top_logprobs: piece.token.top.iter().map(|top| entry(self.speller.other(top.id), top.logprob)).collect(),
        }
    }

    fn message(&self, progress: &mut Progress, pieces: &[Piece], streamed: bool) -> Message {
        let Delta { reasoning, content, tool_calls } = progress.parser.push(pieces);
        let tool_call = |ToolCallDelta { index, name, arguments }| {
            let id = name.as_ref().map(|_| Alphanumeric.sample_string(&mut rand::rng(), CALL_ID_LENGTH));
            let function = FunctionCall { name, arguments };
            ToolCall { index: streamed.then_some(index), id: id.unwrap_or_default(), r#type: "function", function }
        };
        let tool_calls: Vec<_> = tool_calls.into_iter().map(tool_call).collect();
        let may_be_calls = !matches!(self.calling, Calling::None) && (streamed || !tool_calls.is_empty());
        Message {
            role: if std::mem::replace(&mut progress.begun, true) { "" } else { "assistant" },
            content: Some(content).filter(|content| !content.is_empty() || !may_be_calls),
            reasoning_content: Some(reasoning).filter(|reasoning| !reasoning.is_empty()),
            tool_calls: Some(tool_calls).filter(|calls| !calls.is_empty()),
        }
    }
}

impl Dialect for Chat {
    const ROUTE: &str = "/v1/chat/completions";
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const USAGE_ON_LAST_CHUNK: bool = false;
    type Choice = ChatChoice;
    type Progress = Progress;

    fn begin(&self, opening: Arc<Opening>) -> Progress {
        let parser = ChatParser::new(self.calling.clone(), opening.reasoning, self.constrained);
        Progress { opening, begun: false, parser }
    }

    fn choice(&self, index: usize, progress: &mut Progress, pieces: &[Piece], streamed: bool) -> ChatChoice {
        let ids = self.speller.ids(Some(&*progress.opening).filter(|_| !progress.begun), pieces);
        let message = Some(self.message(progress, pieces, streamed));
        let (message, delta) = if streamed { (None, message) } else { (message, None) };
        let content = || pieces.iter().map(|piece| self.logprobs(piece)).collect();
        let reason = finish_reason(pieces);
        ChatChoice {
            index,
            message,
            delta,
            logprobs: self.logprobs.then(|| ChatLogprobs { content: content() }),
            finish_reason: if reason == Some("stop") && progress.parser.has_tool_calls() {
                Some("tool_calls")
            } else {
                reason
            },
            prompt_text: ids.prompt_token_ids.as_ref().map(|_| progress.opening.text.clone()),
            text: ids.token_ids.as_ref().map(|_| pieces.iter().map(|piece| piece.text.as_str()).collect()),
            ids,
        }
    }
}

impl ChatRequest {
    pub fn translate(self, app: &App) -> Result<Ask<Chat>, Error> {
        let Self { talk, logprobs, top_logprobs, mut common } = self;
        let mut parameters = common.parameters(app, top_logprobs)?;
        let (conversation, calling, forced) = talk.translate(&app.settings.limits)?;
        if parameters.grammar.is_some() && !matches!(calling, Calling::None) {
            return Err(Error::Tool("`tools` cannot be used with `response_format`".into()));
        }
        parameters.grammar = parameters.grammar.or(forced.map(Arc::new));
        let dialect = Chat {
            speller: common.speller(app),
            logprobs: logprobs == Some(true) || top_logprobs.is_some_and(|count| count > 0),
            calling,
            constrained: parameters.grammar.is_some(),
        };
        Ask::new(app, common, dialect, vec![Prompt::Chat(conversation)], parameters, None)
    }
}

/// OpenAI's chat completions
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest, responses(
    (status = 200, content((Envelope<ChatChoice> = "application/json"), (ServerEvent = "text/event-stream"))),
    Refusals,
))]
pub async fn chat(State(app): State<Arc<App>>, Body(body): Body<ChatRequest>) -> Result<Response, Error> {
    body.translate(&app).map_err(|error| refuse(Chat::ROUTE, error))?.respond(&app).await
}
