//! `/v1/completions`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::App;
use super::openai::{self, Common, Dialect};
use crate::error::{Error, Invalid};
use crate::generation::Piece;
use crate::request::Prompt;
use crate::text::Text;

#[derive(Deserialize)]
#[serde(untagged, expecting = "`prompt` must be a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
pub struct Body {
    prompt: Prompts,
    logprobs: Option<i64>,
    echo: Option<bool>,
    best_of: Option<i64>,
    suffix: Option<String>,
    #[serde(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<f32>,
    top_logprobs: Vec<Map<String, Value>>,
    text_offset: Vec<usize>,
}

struct Completions {
    text: Arc<Text>,
    logprobs: Option<i64>,
    /// Characters so far in each choice.
    offsets: Vec<usize>,
}

impl Dialect for Completions {
    const ROUTE: &str = "/v1/completions";
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const USAGE_ON_LAST_CHUNK: bool = true;
    type Choice = Choice;

    fn top_n_tokens(&self) -> Option<i64> {
        self.logprobs
    }

    fn choice(&mut self, index: usize, pieces: &[Piece], _streamed: bool) -> Choice {
        let mut logprobs = self.logprobs.map(|_| Logprobs::default());
        if let Some(logprobs) = &mut logprobs {
            for piece in pieces {
                let top =
                    piece.token.top.iter().map(|candidate| (self.text.spell(candidate.id), candidate.logprob.into()));
                logprobs.top_logprobs.push(top.collect());
                logprobs.tokens.push(piece.token_text.clone());
                logprobs.token_logprobs.push(piece.token.logprob);
                logprobs.text_offset.push(self.offsets[index]);
                self.offsets[index] += if piece.special { 0 } else { piece.token_text.chars().count() };
            }
        }
        let text = pieces.iter().map(|piece| piece.text.as_str()).collect();
        Choice { index, text, logprobs, finish_reason: openai::finish_reason(pieces) }
    }
}

pub async fn complete(State(app): State<Arc<App>>, Json(body): Json<Body>) -> Result<Response, Error> {
    let prompts: Vec<Prompt> = match body.prompt {
        Prompts::Text(text) => vec![Prompt::Text(text)],
        Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
        Prompts::Tokens(tokens) => vec![Prompt::Tokens(tokens)],
        Prompts::TokenLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
    };
    let (count, limit) = (prompts.len(), app.settings.max_client_batch_size);
    let checked = Invalid::refuse_any([
        ("echo", body.echo == Some(true)),
        ("best_of", body.best_of.is_some_and(|count| count != 1)),
        ("suffix", body.suffix.is_some_and(|suffix| !suffix.is_empty())),
    ])
    .and(match count {
        0 => Err(Invalid::Empty),
        _ if count > limit => {
            Err(Invalid::parameter("prompt", format!("at most {limit} prompts (--max-client-batch-size)"), count))
        }
        _ => Ok(prompts),
    });
    let dialect =
        Completions { text: app.generator.intake.text.clone(), logprobs: body.logprobs, offsets: vec![0; count] };
    openai::respond(app, body.common, dialect, checked).await
}
