//! The route table, its middleware and the OpenAPI document.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use tower_http::decompression::RequestDecompressionLayer;
use tower_http::normalize_path::NormalizePath;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::api::{self, Api};
use super::app::AppState;
use super::listener::{self, Listener};
use super::openai::{chat, completions};
use super::pooling::{self, cohere, tei};
use super::{
    adapters, anthropic, errors, memory, models, refusals, response, responses, sagemaker_vertex, status, tgi,
    tokenize, training,
};
use crate::telemetry::{request_id, traces};

const PLAYGROUND: &str = "/playground";
const DOCUMENT: &str = "/api-doc/openapi.json";
const METRICS_CONNECTIONS: usize = 16;

pub async fn serve(app: Arc<AppState>, listener: impl Listener, shutdown: impl Future<Output = ()>) {
    let client_timeout = app.settings.limits.client_timeout;
    let max_connections = app.settings.open_connections();
    listener::serve(routes(app), listener, client_timeout, max_connections, shutdown).await;
}

/// For a port that has nothing else.
pub async fn serve_metrics(app: Arc<AppState>, listener: impl Listener) {
    let client_timeout = app.settings.limits.client_timeout;
    let routes = Router::new().route("/metrics", get(status::metrics)).with_state(app);
    listener::serve(routes, listener, client_timeout, METRICS_CONNECTIONS, std::future::pending()).await;
}

#[derive(OpenApi)]
#[openapi(
    info(title = "Shardline", description = "The routes of Text Generation Inference, OpenAI's and Anthropic's"),
    paths(
        tgi::generate, tgi::generate_stream, tgi::compat_generate, tokenize::tokenize, tokenize::chat_tokenize,
        tokenize::detokenize, status::version,
        sagemaker_vertex::invocations, sagemaker_vertex::vertex, chat::chat, completions::complete, responses::responses,
        anthropic::messages, anthropic::count_tokens, models::models, models::model,
        pooling::openai::embeddings, cohere::rerank, tei::embed, tei::similarity, tei::rerank, tei::predict,
        adapters::load, adapters::unload, status::health, status::live, status::info, status::metrics,
        training::update_weights, training::pause, training::resume, training::is_paused, training::reset_prefix_cache,
        training::server_info, training::world_size,
    ),
    components(schemas(response::ErrorBody, errors::OpenAiErrorBody, errors::AnthropicErrorBody, tgi::StreamEvent)),
    security((), ("api_key" = [])),
)]
struct Document;

fn documentation() -> SwaggerUi {
    let mut document = Document::openapi();
    document.info.license = None;
    let key = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("api_key", key);
    // Left to itself, the page would send the document's address to a validator on the internet.
    SwaggerUi::new("/docs").url(DOCUMENT, document).config(Config::default().validator_url("none"))
}

fn routes(app: Arc<AppState>) -> Router {
    let (root, invocations) = match app.model.pooling {
        Some(_) => (post(tei::any), post(tei::any)),
        None => (post(tgi::compat_generate), post(sagemaker_vertex::invocations)),
    };
    let known: Arc<[_]> = Document::openapi().paths.paths.into_keys().chain([PLAYGROUND.into()]).collect();
    let api = Router::new()
        .route("/", root.get(status::root))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/chat_tokenize", post(tokenize::chat_tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/invocations", invocations)
        .route("/vertex", post(sagemaker_vertex::vertex))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/chat/completions", post(chat::chat))
        .route("/v1/responses", post(responses::responses))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/embeddings", post(pooling::openai::embeddings))
        .route("/v1/rerank", post(cohere::rerank))
        .route("/v2/rerank", post(cohere::rerank))
        .route("/embed", post(tei::embed))
        .route("/similarity", post(tei::similarity))
        .route("/rerank", post(tei::rerank))
        .route("/predict", post(tei::predict))
        .route("/v1/load_lora_adapter", post(adapters::load))
        .route("/v1/unload_lora_adapter", post(adapters::unload))
        .merge(training::routes())
        .route("/v1/models", get(models::models))
        .route("/v1/models/{*id}", get(models::model))
        .route("/health", get(status::health))
        .route("/ping", get(status::health))
        .route("/live", get(status::live))
        .route("/version", get(status::version))
        .route("/info", get(status::info))
        .route("/metrics", get(status::metrics))
        .fallback(move |request: Request| async move { refusals::no_such_route(&request, &known) })
        .layer(RequestDecompressionLayer::new())
        .layer(middleware::from_fn(continue_trace))
        .layer(middleware::from_fn_with_state(app.clone(), api::authorize))
        .layer(middleware::from_fn(refusals::explain))
        .layer(middleware::from_fn_with_state(app.clone(), errors::reshape))
        .layer(middleware::from_fn_with_state(app.clone(), memory::account))
        .with_state(app.clone());
    // The pages have relative links, so for them a trailing slash matters.
    Router::new()
        .route(PLAYGROUND, get(status::playground))
        .route("/playground/", get(Redirect::temporary("../playground")))
        .merge(documentation())
        .fallback_service(NormalizePath::trim_trailing_slash(api))
        .layer(middleware::from_fn(assign_request_id))
        .layer(cors(&app.settings.cors_allow_origins))
}

async fn continue_trace(request: Request, next: Next) -> Response {
    let header = |name: &str| Some((name.to_owned(), request.headers().get(name)?.to_str().ok()?.to_owned()));
    let headers = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
    traces::with_parent(headers, next.run(request)).await
}

async fn assign_request_id(request: Request, next: Next) -> impl IntoResponse {
    let is_anthropic = Api::of(&request) == Api::Messages;
    let (id, response) = request_id::scope(next.run(request)).await;
    (is_anthropic.then(|| [("request-id", id.clone())]), [("x-request-id", id)], response)
}

fn cors(origins: &[String]) -> CorsLayer {
    let allowed = match origins.is_empty() || origins.iter().any(|origin| origin == "*") {
        true => AllowOrigin::any(),
        false => AllowOrigin::list(origins.iter().filter_map(|origin| origin.parse().ok())),
    };
    let layer = CorsLayer::new().allow_methods([Method::GET, Method::POST]);
    // Browser builds of the clients add headers of their own.
    layer.allow_headers(AllowHeaders::mirror_request()).allow_origin(allowed)
}
