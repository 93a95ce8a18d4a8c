//! The fields that all of these routes take, and how a request to any of them is run and answered.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::http::app::AppState;
use crate::http::models::ServedModel;
use crate::http::other_fields::OtherFields;
use crate::http::response;
use crate::pipeline::{PoolingOutput, count};
use crate::telemetry::reject;
use crate::types::proto::Pooling;
use crate::types::{Account, Error, PoolingInput, PoolingRequest, RequestStats, Side, Task, ValidationError};

/// Of a text that an answer repeats: the copy, and its JSON in a buffer that grows by doubling.
const ECHO_COPIES: usize = 3;

/// Other servers' fields that would change the answer, and what to do instead.
const REFUSED: [(&str, &str); 12] = [
    ("messages", "send texts"),
    ("instruction", "send `prompt_name`, or put it in the text"),
    ("task", "send `prompt_name`"),
    ("input_type", "send `prompt_name`"),
    ("chat_template_kwargs", "the model's files give them"),
    ("output_dimension", "send `dimensions`"),
    ("output_dtype", "vectors are float32"),
    ("embed_dtype", "vectors are float32"),
    ("embedding_types", "vectors are float32"),
    ("endianness", "base64 vectors are little-endian"),
    ("use_activation", "send `normalize` or `raw_scores`"),
    ("relevant_spans", "the model scores whole documents"),
];

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum TruncationDirection {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
}

#[derive(Deserialize, ToSchema)]
pub struct PoolingFields {
    /// An adapter's name, or the model's.
    model: Option<String>,
    adapter_id: Option<String>,
    /// Among the requests of one API key, the lowest goes first. The default is 0.
    priority: Option<i64>,
    /// One of the prompts in the model's files, to put before each text.
    prompt_name: Option<String>,
    /// Whether to cut an input that is too long, rather than refuse it.
    truncate: Option<bool>,
    /// The length to cut each input to; -1 for the server's limit.
    truncate_prompt_tokens: Option<i64>,
    /// The side from which tokens are dropped; `right` by default.
    #[serde(alias = "truncation_side")]
    truncation_direction: Option<TruncationDirection>,
    #[serde(flatten)]
    #[schema(ignore)]
    other: Map<String, Value>,
}

impl PoolingFields {
    /// For a body that may also hold them in its `parameters`.
    pub fn or(mut self, inner: Option<Self>) -> Self {
        let Some(inner) = inner else { return self };
        self.other.extend(inner.other);
        Self {
            model: self.model.or(inner.model),
            adapter_id: self.adapter_id.or(inner.adapter_id),
            priority: self.priority.or(inner.priority),
            prompt_name: self.prompt_name.or(inner.prompt_name),
            truncate: self.truncate.or(inner.truncate),
            truncate_prompt_tokens: self.truncate_prompt_tokens.or(inner.truncate_prompt_tokens),
            truncation_direction: self.truncation_direction.or(inner.truncation_direction),
            other: self.other,
        }
    }
}

/// A route, with the tasks that it serves and its body's name for the inputs.
pub struct Route {
    pub path: &'static str,
    pub tasks: &'static [Task],
    pub field: &'static str,
}

impl Route {
    /// Logs and counts a request that fails before it runs.
    pub fn check<T>(&self, checked: Result<T, ValidationError>) -> Result<T, Error> {
        checked.map_err(|error| reject(self.path, error))
    }

    pub fn model<'a>(&self, app: &'a AppState) -> Result<&'a Pooling, Error> {
        Ok(&self.check(app.generator.preprocessor.pooling_for(self.tasks))?.model)
    }

    pub fn request(
        &self,
        app: &AppState,
        fields: PoolingFields,
        inputs: Vec<PoolingInput>,
    ) -> Result<PoolingRequest, Error> {
        let limit = app.budgets.input.tokens;
        let truncate = match fields.truncate_prompt_tokens {
            Some(-1) => Some(limit),
            tokens => self.check(count("truncate_prompt_tokens", tokens, 1, Some(limit)))?,
        };
        let is_given = |name: &str| fields.other.get(name).is_some_and(|value| !value.is_null());
        if let Some((name, remedy)) = REFUSED.iter().find(|(name, _)| is_given(name)) {
            return self.check(Err(ValidationError::Refused(format!("`{name}` is not supported: {remedy}"))));
        }
        self.check(OtherFields(fields.other).check(true, &app.logged_fields))?;
        let served = self.check(ServedModel::of(app, fields.model.as_deref(), fields.adapter_id.as_deref()))?;
        Ok(PoolingRequest {
            tasks: self.tasks,
            field: self.field,
            inputs,
            priority: fields.priority.unwrap_or(0),
            adapter: served.adapter,
            prompt_name: fields.prompt_name,
            truncate: truncate.or(fields.truncate.unwrap_or(false).then_some(limit)),
            side: match fields.truncation_direction {
                Some(TruncationDirection::Left) => Side::Left,
                _ => Side::Right,
            },
            second_limit: None,
        })
    }

    /// A copy of the texts, if the answer is to repeat them.
    pub fn echo(&self, wanted: Option<bool>, texts: &[String]) -> Result<Option<Vec<String>>, Error> {
        if wanted != Some(true) {
            return Ok(None);
        }
        let account = Account::current();
        account.charge_answer(ECHO_COPIES * account.input_bytes()).map_err(|error| reject(self.path, error))?;
        Ok(Some(texts.to_vec()))
    }

    pub async fn run(
        &self,
        app: &AppState,
        fields: PoolingFields,
        inputs: Vec<PoolingInput>,
    ) -> Result<PoolingOutput, Error> {
        app.generator.pool(self.path, self.request(app, fields, inputs)?).await
    }
}

/// The name that an answer gives for the model that made it.
pub fn model_name(app: &AppState, request: &PoolingRequest) -> String {
    request.adapter.clone().unwrap_or_else(|| app.settings.model_names()[0].clone())
}

/// With TGI's headers. `numbers` is about how many the body holds.
pub fn respond(stats: &RequestStats, numbers: usize, body: impl Serialize) -> Response {
    let headers = response::timing_headers(stats);
    response::run_blocking(numbers / 8, || (headers, Json(body)).into_response())
}
