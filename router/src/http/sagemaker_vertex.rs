//! The routes that SageMaker and Vertex AI call, which take any of the other routes' bodies.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::app::AppState;
use super::body::{Body, with_path};
use super::openai::chat::ChatRequest;
use super::openai::completions::CompletionRequest;
use super::openai::{chat, completions};
use super::response::{ErrorResponses, ServerEvent};
use super::tgi::{self, GenerateRequest};
use crate::telemetry::reject;
use crate::types::{Error, ValidationError};

/// Told apart by `inputs`, `messages` or `prompt`, in that order.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, try_from = "Map<String, Value>")]
pub enum AnyRequest {
    Generate(Box<GenerateRequest>),
    Chat(Box<ChatRequest>),
    Complete(Box<CompletionRequest>),
}

impl TryFrom<Map<String, Value>> for AnyRequest {
    type Error = serde_json::Error;

    fn try_from(mut body: Map<String, Value>) -> Result<Self, Self::Error> {
        if body.contains_key("inputs") {
            with_path(Value::from(body)).map(Self::Generate)
        } else if body.contains_key("messages") {
            // Vertex's examples put a chat's settings under `parameters`.
            if let Some(Value::Object(parameters)) = body.remove("parameters") {
                body.extend(parameters);
            }
            with_path(Value::from(body)).map(Self::Chat)
        } else if body.contains_key("prompt") {
            with_path(Value::from(body)).map(Self::Complete)
        } else {
            Err(serde::de::Error::custom("a request needs `inputs`, `messages` or `prompt`"))
        }
    }
}

/// SageMaker's route: `/`, chat or completions, by the body's shape
#[utoipa::path(post, path = "/invocations", tag = "TGI", request_body = AnyRequest, responses(
    (status = 200, description = "That route's answer", content((Value = "application/json"), (ServerEvent = "text/event-stream"))),
    ErrorResponses,
))]
pub async fn invocations(
    app: State<Arc<AppState>>,
    headers: HeaderMap,
    Body(body): Body<AnyRequest>,
) -> Result<Response, Error> {
    match body {
        AnyRequest::Generate(body) => tgi::compat_generate(app, Body(*body)).await,
        AnyRequest::Chat(body) => chat::chat(app, headers, Body(*body)).await,
        AnyRequest::Complete(body) => completions::complete(app, Body(*body)).await,
    }
}

#[derive(Deserialize, ToSchema)]
pub struct Instances {
    /// Bodies of `/generate` or of chat.
    instances: Vec<AnyRequest>,
}

#[derive(Serialize, ToSchema)]
pub struct Predictions {
    /// Each instance's text, or its tool calls as JSON.
    predictions: Vec<String>,
}

const VERTEX: &str = "/vertex";

/// Vertex AI's route: several requests, and the text of each
#[utoipa::path(post, path = "/vertex", tag = "TGI", request_body = Instances,
    responses((status = 200, body = Predictions), ErrorResponses))]
pub async fn vertex(State(app): State<Arc<AppState>>, Body(body): Body<Instances>) -> Result<Json<Predictions>, Error> {
    let count = body.instances.len();
    let checked = app.settings.limits.prompts.check("the number of `instances`", count).map_err(Error::BatchSize);
    checked.and(app.generator.check_capacity(count).map_err(Error::from)).map_err(|error| reject(VERTEX, error))?;
    if count == 0 {
        return Err(reject(VERTEX, ValidationError::parameter("instances", "at least one", 0)));
    }
    let predictions = try_join_all(body.instances.into_iter().map(|instance| predict(&app, instance))).await?;
    Ok(Json(Predictions { predictions }))
}

async fn predict(app: &Arc<AppState>, instance: AnyRequest) -> Result<String, Error> {
    match instance {
        AnyRequest::Generate(body) => tgi::text(app.clone(), VERTEX, *body).await,
        AnyRequest::Chat(body) => {
            let (answer, _) = body.translate(app, false).map_err(|error| reject(VERTEX, error))?.answer(app).await?;
            let message = answer.choices.into_iter().find_map(|choice| choice.message);
            let text = message.and_then(|message| match message.tool_calls {
                Some(calls) => serde_json::to_string(&calls).ok(),
                None => message.content,
            });
            Ok(text.unwrap_or_default())
        }
        AnyRequest::Complete(_) => Err(reject(
            VERTEX,
            ValidationError::parameter("instances[]", "a body with `inputs` or `messages`", "`prompt`"),
        )),
    }
}
