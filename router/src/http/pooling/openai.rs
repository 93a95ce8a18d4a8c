//! OpenAI's `/v1/embeddings`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::fields::{PoolingFields, Route, model_name, respond};
use super::vectors::{EmbeddingFields, Vector};
use crate::http::app::AppState;
use crate::http::body::{Body, with_path};
use crate::http::errors::OpenAiErrors;
use crate::http::response::run_blocking;
use crate::types::{Error, PoolingInput, Task};

const EMBEDDINGS: Route = Route { path: "/v1/embeddings", tasks: &[Task::Embed], field: "input" };

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a text, a list of token ids, or a list of either")]
pub enum EmbeddingInputs {
    Many(Vec<EmbeddingInput>),
    One(EmbeddingInput),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum EmbeddingInput {
    Text(String),
    Tokens(Vec<u32>),
}

impl EmbeddingInputs {
    pub fn into_list(self) -> Vec<PoolingInput> {
        let translate = |input| match input {
            EmbeddingInput::Text(text) => PoolingInput::Text(text.into(), None),
            EmbeddingInput::Tokens(tokens) => PoolingInput::Tokens(tokens),
        };
        match self {
            Self::Many(inputs) => inputs.into_iter().map(translate).collect(),
            Self::One(input) => vec![translate(input)],
        }
    }
}

#[derive(Deserialize, ToSchema)]
pub struct EmbeddingsRequest {
    input: EmbeddingInputs,
    #[serde(flatten, deserialize_with = "with_path")]
    embedding: EmbeddingFields,
    #[serde(flatten, deserialize_with = "with_path")]
    fields: PoolingFields,
}

#[derive(Serialize, ToSchema)]
pub struct Embeddings {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: EmbeddingUsage,
}

#[derive(Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
pub struct EmbeddingUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl EmbeddingUsage {
    pub fn new(tokens: usize) -> Self {
        Self { prompt_tokens: tokens, total_tokens: tokens }
    }
}

/// Embeds texts
#[utoipa::path(post, path = "/v1/embeddings", tag = "OpenAI", request_body = EmbeddingsRequest,
    responses((status = 200, body = Embeddings), OpenAiErrors))]
pub async fn embeddings(
    State(app): State<Arc<AppState>>,
    Body(body): Body<EmbeddingsRequest>,
) -> Result<Response, Error> {
    let format = EMBEDDINGS.check(body.embedding.check(EMBEDDINGS.model(&app)?))?;
    let request = EMBEDDINGS.request(&app, body.fields, body.input.into_list())?;
    let (model, numbers) = (model_name(&app, &request), format.numbers(request.inputs.len()));
    let output = app.generator.pool(EMBEDDINGS.path, request).await?;
    let embedding = |(index, vector)| Embedding { object: "embedding", index, embedding: format.apply(vector) };
    let data = run_blocking(output.vectors.len(), || output.vectors.into_iter().enumerate().map(embedding).collect());
    let usage = EmbeddingUsage::new(output.stats.prompt_tokens);
    Ok(respond(&output.stats, numbers, Embeddings { object: "list", data, model, usage }))
}
