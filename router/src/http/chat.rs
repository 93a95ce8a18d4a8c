//! `/v1/chat/completions` and `/chat_tokenize`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::openai::{self, Common, Dialect};
use super::{App, tgi};
use crate::error::{Error, Invalid};
use crate::generation::Piece;
use crate::request::{Conversation, Prompt};
use crate::text::Text;

#[derive(Deserialize)]
pub struct Body {
    #[serde(flatten)]
    talk: Talk,
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
    #[serde(flatten)]
    common: Common,
}

/// The part of a body that decides the prompt.
#[derive(Deserialize)]
pub struct Talk {
    messages: Vec<Map<String, Value>>,
    chat_template_kwargs: Option<Map<String, Value>>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<Value>,
}

impl Talk {
    fn conversation(self) -> Result<Conversation, Invalid> {
        let tools_off = self.tool_choice.is_some_and(|choice| choice == "none");
        Invalid::refuse_any([("tools", self.tools.is_some_and(|tools| !tools.is_empty() && !tools_off))])?;
        if self.messages.is_empty() {
            return Err(Invalid::parameter("messages", "at least one message", 0));
        }
        let messages = self.messages.into_iter().map(message).collect::<Result<_, _>>()?;
        Ok(Conversation { messages, variables: self.chat_template_kwargs.unwrap_or_default() })
    }
}

/// Without the nulls that clients send for absent keys, which templates would take for present.
fn message(mut message: Map<String, Value>) -> Result<Map<String, Value>, Invalid> {
    message.retain(|_, value| !value.is_null());
    if !message.get("role").is_some_and(Value::is_string) {
        return Err(Invalid::parameter("messages[].role", "a string", kind(message.get("role"))));
    }
    match message.get("content") {
        Some(Value::String(_) | Value::Array(_)) => {}
        None if message.contains_key("tool_calls") => drop(message.insert("content".into(), "".into())),
        other => return Err(Invalid::parameter("messages[].content", "a string or a list of parts", kind(other))),
    }
    Ok(message)
}

/// For errors, which do not repeat a prompt.
fn kind(value: Option<&Value>) -> &'static str {
    match value {
        None => "nothing",
        Some(Value::Array(_)) => "a list",
        Some(Value::Object(_)) => "an object",
        Some(_) => "a number or a boolean",
    }
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    said: Said,
    logprobs: Option<Value>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Said {
    Message { role: &'static str, content: String },
    Delta { role: &'static str, content: String },
}

struct Chat {
    text: Arc<Text>,
    logprobs: bool,
    top_logprobs: Option<i64>,
    /// Some clients need a role in every delta and others join them all, so after the first it is empty.
    role: &'static str,
}

impl Chat {
    fn logprobs(&self, piece: &Piece) -> Value {
        let entry = |text: &str, logprob: f32| json!({"token": text, "logprob": logprob, "bytes": text.as_bytes()});
        let mut chosen = entry(&piece.token_text, piece.token.logprob);
        chosen["top_logprobs"] =
            piece.token.top.iter().map(|top| entry(&self.text.spell(top.id), top.logprob)).collect();
        chosen
    }
}

impl Dialect for Chat {
    const ROUTE: &str = "/v1/chat/completions";
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const USAGE_ON_LAST_CHUNK: bool = false;
    type Choice = Choice;

    fn top_n_tokens(&self) -> Option<i64> {
        self.top_logprobs
    }

    fn choice(&mut self, index: usize, pieces: &[Piece], streamed: bool) -> Choice {
        let (role, content) =
            (std::mem::take(&mut self.role), pieces.iter().map(|piece| piece.text.as_str()).collect());
        let logprobs = self.logprobs.then(|| pieces.iter().map(|piece| self.logprobs(piece)).collect::<Value>());
        Choice {
            index,
            said: if streamed { Said::Delta { role, content } } else { Said::Message { role, content } },
            logprobs: logprobs.map(|content| json!({"content": content})),
            finish_reason: openai::finish_reason(pieces),
        }
    }
}

pub async fn complete(State(app): State<Arc<App>>, Json(body): Json<Body>) -> Result<Response, Error> {
    let dialect = Chat {
        text: app.generator.intake.text.clone(),
        logprobs: body.logprobs == Some(true) || body.top_logprobs.is_some_and(|count| count > 0),
        top_logprobs: body.top_logprobs,
        role: "assistant",
    };
    let prompts = body.talk.conversation().map(|conversation| vec![Prompt::Chat(conversation)]);
    openai::respond(app, body.common, dialect, prompts).await
}

pub async fn tokenize(State(app): State<Arc<App>>, Json(talk): Json<Talk>) -> Result<Json<Value>, Error> {
    let (spans, text) = tgi::spans(&app, Prompt::Chat(talk.conversation()?), None).await?;
    Ok(Json(json!({"tokenize_response": spans, "templated_text": text})))
}
