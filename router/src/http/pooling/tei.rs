//! The routes of Text Embeddings Inference, which huggingface_hub's `InferenceClient` also speaks.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::fields::{PoolingFields, Route, respond};
use super::openai::EmbeddingInputs;
use super::vectors::{EmbeddingFields, ScoreFunction, Vector, cosine};
use crate::http::app::AppState;
use crate::http::body::{Body, with_path};
use crate::http::response::{ErrorResponses, run_blocking};
use crate::pipeline::count;
use crate::telemetry::reject;
use crate::types::{Error, PoolingInput, Task, ValidationError};

const EMBED: Route = Route { path: "/embed", tasks: &[Task::Embed], field: "inputs" };
const SIMILARITY: Route = Route { path: "/similarity", tasks: &[Task::Embed], field: "inputs" };
const RERANK: Route = Route { path: "/rerank", tasks: &[Task::Rerank], field: "texts" };
const PREDICT: Route = Route { path: "/predict", tasks: &[Task::Rerank, Task::Classify], field: "inputs" };

#[derive(Deserialize, ToSchema)]
pub struct EmbedRequest {
    inputs: EmbeddingInputs,
    #[serde(flatten, deserialize_with = "with_path")]
    embedding: EmbeddingFields,
    #[serde(flatten, deserialize_with = "with_path")]
    fields: PoolingFields,
}

/// Embeds texts
#[utoipa::path(post, path = "/embed", tag = "TEI", request_body = EmbedRequest,
    responses((status = 200, body = Vec<Vector>), ErrorResponses))]
pub async fn embed(State(app): State<Arc<AppState>>, Body(body): Body<EmbedRequest>) -> Result<Response, Error> {
    let format = EMBED.check(body.embedding.check(EMBED.model(&app)?))?;
    let output = EMBED.run(&app, body.fields, body.inputs.into_list()).await?;
    let count = output.vectors.len();
    let vectors: Vec<Vector> =
        run_blocking(count, || output.vectors.into_iter().map(|one| format.apply(one)).collect());
    Ok(respond(&output.stats, format.numbers(count), vectors))
}

#[derive(Deserialize, ToSchema)]
pub struct SimilarityRequest {
    inputs: Sentences,
    /// The other fields may also stand here.
    parameters: Option<PoolingFields>,
    #[serde(flatten, deserialize_with = "with_path")]
    fields: PoolingFields,
}

#[derive(Deserialize, ToSchema)]
struct Sentences {
    source_sentence: String,
    sentences: Vec<String>,
}

/// The cosine between one text's embedding and each of the others'
#[utoipa::path(post, path = "/similarity", tag = "TEI", request_body = SimilarityRequest,
    responses((status = 200, body = Vec<f32>), ErrorResponses))]
pub async fn similarity(
    State(app): State<Arc<AppState>>,
    Body(SimilarityRequest { inputs, parameters, fields }): Body<SimilarityRequest>,
) -> Result<Response, Error> {
    let texts = [inputs.source_sentence].into_iter().chain(inputs.sentences);
    let texts = texts.map(|text| PoolingInput::Text(text.into(), None)).collect();
    let output = SIMILARITY.run(&app, fields.or(parameters), texts).await?;
    let cosines: Vec<f32> = output.vectors[1..].iter().map(|vector| cosine(&output.vectors[0], vector)).collect();
    Ok(respond(&output.stats, cosines.len(), cosines))
}

#[derive(Deserialize, ToSchema)]
pub struct RerankRequest {
    query: String,
    texts: Vec<String>,
    /// Whether to give logits.
    raw_scores: Option<bool>,
    return_text: Option<bool>,
    #[serde(flatten, deserialize_with = "with_path")]
    fields: PoolingFields,
}

#[derive(Serialize, ToSchema)]
pub struct RankedText {
    index: usize,
    score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

/// Orders texts by their relevance to a query
#[utoipa::path(post, path = "/rerank", operation_id = "rerank_texts", tag = "TEI", request_body = RerankRequest,
    responses((status = 200, body = Vec<RankedText>), ErrorResponses))]
pub async fn rerank(State(app): State<Arc<AppState>>, Body(body): Body<RerankRequest>) -> Result<Response, Error> {
    let (function, query) = (ScoreFunction::of(RERANK.model(&app)?, body.raw_scores), Arc::<str>::from(body.query));
    let mut returned = RERANK.echo(body.return_text, &body.texts)?;
    let pairs = body.texts.into_iter().map(|text| PoolingInput::Text(query.clone(), Some(text)));
    let output = RERANK.run(&app, body.fields, pairs.collect()).await?;
    let result = |(index, score): (usize, f32)| RankedText {
        index,
        score,
        text: returned.as_mut().map(|texts| std::mem::take(&mut texts[index])),
    };
    let results: Vec<RankedText> = function.rank(&output.vectors.concat()).into_iter().map(result).collect();
    Ok(respond(&output.stats, output.stats.prompt_tokens, results))
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a text, a pair of texts, or a list of lists that each hold one text or two")]
enum PredictInputs {
    Text(String),
    Pair(Vec<String>),
    Batch(Vec<Vec<String>>),
}

#[derive(Deserialize, ToSchema)]
pub struct PredictRequest {
    inputs: PredictInputs,
    /// Whether to give logits.
    raw_scores: Option<bool>,
    /// As the Hugging Face Inference API has them. With these, the answer is always a list of lists, as there.
    parameters: Option<PredictParameters>,
    #[serde(flatten, deserialize_with = "with_path")]
    fields: PoolingFields,
}

#[derive(Deserialize, ToSchema)]
struct PredictParameters {
    function_to_apply: Option<ScoreFunction>,
    top_k: Option<i64>,
    #[serde(flatten, deserialize_with = "with_path")]
    fields: PoolingFields,
}

#[derive(Serialize, ToSchema)]
pub struct Prediction<'a> {
    label: &'a str,
    score: f32,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum Predicted<'a> {
    One(Vec<Prediction<'a>>),
    Batch(Vec<Vec<Prediction<'a>>>),
}

/// Scores a classifier's labels for a text, a pair, or a batch of either
#[utoipa::path(post, path = "/predict", tag = "TEI", request_body = PredictRequest,
    responses((status = 200, body = Predicted), ErrorResponses))]
pub async fn predict(State(app): State<Arc<AppState>>, Body(body): Body<PredictRequest>) -> Result<Response, Error> {
    let model = PREDICT.model(&app)?;
    let is_batch = body.parameters.is_some() || matches!(body.inputs, PredictInputs::Batch(_));
    let (function, top_k, fields) = match body.parameters {
        Some(given) => (given.function_to_apply, given.top_k, Some(given.fields)),
        None => (None, None, None),
    };
    let function = function.unwrap_or(ScoreFunction::of(model, body.raw_scores));
    let top_k = PREDICT.check(count("top_k", top_k, 1, None))?.unwrap_or(usize::MAX);
    let lists = match body.inputs {
        PredictInputs::Text(text) => vec![vec![text]],
        PredictInputs::Pair(texts) => vec![texts],
        PredictInputs::Batch(lists) => lists,
    };
    let inputs = PREDICT.check(lists.into_iter().map(text_or_pair).collect())?;
    let output = PREDICT.run(&app, body.fields.or(fields), inputs).await?;
    let predictions = |logits: &Vec<f32>| {
        let ranked = function.rank(logits).into_iter().take(top_k);
        ranked.map(|(index, score)| Prediction { label: &model.labels[index], score }).collect()
    };
    let predicted = match is_batch {
        true => Predicted::Batch(output.vectors.iter().map(predictions).collect()),
        false => Predicted::One(predictions(&output.vectors[0])),
    };
    Ok(respond(&output.stats, output.vectors.len() * model.labels.len(), predicted))
}

fn text_or_pair(texts: Vec<String>) -> Result<PoolingInput, ValidationError> {
    let (count, mut texts) = (texts.len(), texts.into_iter());
    let rule = "one text or a pair; send a batch as a list of lists";
    let first = texts.next().filter(|_| count <= 2);
    let first = first.ok_or_else(|| ValidationError::parameter("inputs", rule, format!("{count} texts")))?;
    Ok(PoolingInput::Text(first.into(), texts.next()))
}

/// `/` and `/invocations`, where the model's task and the body's shape say which route is meant.
pub async fn any(app: State<Arc<AppState>>, Body(body): Body<Value>) -> Result<Response, Error> {
    fn parse<T: DeserializeOwned>(body: Value) -> Result<Body<T>, Error> {
        let parsed = serde_path_to_error::deserialize(body).map(Body);
        parsed.map_err(|error| reject("/", ValidationError::Refused(format!("the body has the wrong shape: {error}"))))
    }
    if body.get("query").is_some() {
        return rerank(app, parse(body)?).await;
    }
    match app.generator.preprocessor.task() {
        Task::Embed if body["inputs"].is_object() => similarity(app, parse(body)?).await,
        // `InferenceClient.text_generation` posts here too.
        Task::Embed if body.get("parameters").is_some() || body.get("stream").is_some() => {
            Err(reject("/", ValidationError::Refused(Task::Embed.refusal())))
        }
        Task::Embed => embed(app, parse(body)?).await,
        task if body.get("stream").is_some() => Err(reject("/", ValidationError::Refused(task.refusal()))),
        _ => predict(app, parse(body)?).await,
    }
}
