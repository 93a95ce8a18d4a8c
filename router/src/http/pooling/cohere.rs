//! Cohere's `/v1/rerank` and `/v2/rerank`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::fields::{PoolingFields, Route, model_name, respond};
use super::openai::EmbeddingUsage;
use super::vectors::ScoreFunction;
use crate::http::app::AppState;
use crate::http::body::{Body, with_path};
use crate::http::response::ErrorResponses;
use crate::pipeline::count;
use crate::telemetry::request_id;
use crate::types::{Error, PoolingInput, Task, ValidationError};

const RERANK: Route = Route { path: "/v1/rerank", tasks: &[Task::Rerank], field: "documents" };

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a text, or an object with `text`")]
enum GivenDocument {
    Text(String),
    Object(RerankDocument),
}

#[derive(Deserialize, Serialize, ToSchema)]
struct RerankDocument {
    text: String,
}

#[derive(Deserialize, ToSchema)]
pub struct CohereRerankRequest {
    query: String,
    documents: Vec<GivenDocument>,
    /// How many of the best to give; all by default.
    top_n: Option<i64>,
    return_documents: Option<bool>,
    /// Cuts each document to so many tokens, and further if the pair is still too long.
    max_tokens_per_doc: Option<i64>,
    /// Only `["text"]`.
    rank_fields: Option<Vec<String>>,
    /// Only 1, which cuts a pair that is too long.
    max_chunks_per_doc: Option<i64>,
    /// Whether to give logits.
    raw_scores: Option<bool>,
    #[serde(flatten, deserialize_with = "with_path")]
    fields: PoolingFields,
}

#[derive(Serialize, ToSchema)]
pub struct Reranking {
    id: String,
    model: String,
    results: Vec<RankedDocument>,
    usage: EmbeddingUsage,
    meta: RerankMeta,
}

#[derive(Serialize, ToSchema)]
struct RankedDocument {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<RerankDocument>,
}

#[derive(Serialize, ToSchema)]
struct RerankMeta {
    tokens: RerankTokens,
}

#[derive(Serialize, ToSchema)]
struct RerankTokens {
    input_tokens: usize,
}

/// Orders documents by their relevance to a query. Also at `/v2/rerank`
#[utoipa::path(post, path = "/v1/rerank", tag = "Cohere", request_body = CohereRerankRequest,
    responses((status = 200, body = Reranking), ErrorResponses))]
pub async fn rerank(
    State(app): State<Arc<AppState>>,
    Body(body): Body<CohereRerankRequest>,
) -> Result<Response, Error> {
    let function = ScoreFunction::of(RERANK.model(&app)?, body.raw_scores);
    // vLLM's clients send 0 for all.
    let top_n = RERANK.check(count("top_n", body.top_n, 0, None))?.filter(|&count| count > 0);
    let second_limit = RERANK.check(count("max_tokens_per_doc", body.max_tokens_per_doc, 1, None))?;
    let one_chunk = RERANK.check(count("max_chunks_per_doc", body.max_chunks_per_doc, 1, Some(1)))?;
    if body.rank_fields.is_some_and(|fields| fields != ["text"]) {
        return RERANK.check(Err(ValidationError::parameter("rank_fields", "[\"text\"]", "others")));
    }
    let text = |(GivenDocument::Text(text) | GivenDocument::Object(RerankDocument { text }))| text;
    let (query, texts): (Arc<str>, Vec<String>) = (body.query.into(), body.documents.into_iter().map(text).collect());
    let mut returned = RERANK.echo(body.return_documents, &texts)?;
    let pairs = texts.into_iter().map(|text| PoolingInput::Text(query.clone(), Some(text)));
    let mut request = RERANK.request(&app, body.fields, pairs.collect())?;
    request.truncate = request.truncate.or(second_limit.or(one_chunk).map(|_| usize::MAX));
    request.second_limit = second_limit;

    let model = model_name(&app, &request);
    let output = app.generator.pool(RERANK.path, request).await?;
    let result = |(index, relevance_score): (usize, f32)| {
        let document = returned.as_mut().map(|texts| RerankDocument { text: std::mem::take(&mut texts[index]) });
        RankedDocument { index, relevance_score, document }
    };
    let ranked = function.rank(&output.vectors.concat());
    let results = ranked.into_iter().take(top_n.unwrap_or(usize::MAX)).map(result).collect();
    let tokens = output.stats.prompt_tokens;
    let (usage, meta) = (EmbeddingUsage::new(tokens), RerankMeta { tokens: RerankTokens { input_tokens: tokens } });
    Ok(respond(&output.stats, tokens, Reranking { id: request_id::current(), model, results, usage, meta }))
}
