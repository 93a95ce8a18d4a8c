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

/// A message as templates expect it: its parts joined, and without the nulls that clients send for absent keys.
fn message(mut message: Map<String, Value>) -> Result<Value, Invalid> {
    message.retain(|_, value| !value.is_null());
    if !message.get("role").is_some_and(Value::is_string) {
        return Err(Invalid::parameter("messages[].role", "a string", kind(message.get("role"))));
    }
    let content = match message.get("content") {
        Some(Value::String(_)) => return Ok(message.into()),
        Some(Value::Array(parts)) => parts.iter().map(text_of).collect::<Result<String, _>>()?,
        None if message.contains_key("tool_calls") => String::new(),
        other => return Err(Invalid::parameter("messages[].content", "a string or a list of parts", kind(other))),
    };
    message.insert("content".into(), content.into());
    Ok(message.into())
}

fn text_of(part: &Value) -> Result<&str, Invalid> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (Some("image_url"), _) => Err(Invalid::Unsupported("image_url")),
        _ => {
            Err(Invalid::parameter("messages[].content[]", r#"{"type": "text", "text": ...}"#, "another kind of part"))
        }
    }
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
        text: app.generator.text.clone(),
        logprobs: body.logprobs == Some(true) || body.top_logprobs.is_some_and(|count| count > 0),
        top_logprobs: body.top_logprobs,
        role: "assistant",
    };
    let prompts = body.talk.conversation().map(|conversation| vec![Prompt::Chat(conversation)]);
    openai::respond(app, body.common, dialect, prompts).await
}

pub async fn tokenize(State(app): State<Arc<App>>, Json(talk): Json<Talk>) -> Result<Json<Value>, Error> {
    let conversation = talk.conversation()?;
    app.generator
        .on_worker(move |generator| {
            let rendered = generator.text.template.render(&conversation)?;
            let spans = tgi::spans(generator, &rendered, false, None)?;
            Ok(Json(json!({"tokenize_response": spans, "templated_text": rendered})))
        })
        .await
}
