//! The routes. Each dialect translates to `Request` and back; nothing here knows the scheduler.

mod adapters;
mod chat;
mod completions;
mod openai;
mod reply;
mod status;
mod tgi;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use metrics_exporter_prometheus::PrometheusHandle;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tower_http::cors::{AllowOrigin, CorsLayer};

use crate::Settings;
use crate::budget::Budgets;
use crate::generation::Generator;
use crate::proto::Model;

pub struct App {
    pub generator: Generator,
    pub settings: Settings,
    pub model: Model,
    pub budgets: Budgets,
    pub metrics: PrometheusHandle,
}

pub async fn serve(app: Arc<App>, listener: TcpListener, shutdown: impl Future<Output = ()> + Send + 'static) {
    // A token is a few bytes, and must not wait for the next one.
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    // axum retries a failed accept, so this gives no error.
    let _ = axum::serve(listener, routes(app)).with_graceful_shutdown(shutdown).await;
}

fn routes(app: Arc<App>) -> Router {
    Router::new()
        .route("/", post(tgi::either).get(status::health))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/tokenize", post(tgi::tokenize))
        .route("/chat_tokenize", post(chat::tokenize))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/chat/completions", post(chat::complete))
        .route("/v1/load_lora_adapter", post(adapters::load))
        .route("/v1/unload_lora_adapter", post(adapters::unload))
        .route("/v1/models", get(status::models))
        .route("/health", get(status::health))
        .route("/ping", get(status::health))
        .route("/info", get(status::info))
        .route("/metrics", get(status::metrics))
        .layer(middleware::from_fn_with_state(app.clone(), authorize))
        .layer(DefaultBodyLimit::max(app.settings.payload_limit))
        .layer(cors(&app.settings.cors_allow_origins))
        .with_state(app)
}

/// With `--api-key`, every POST needs it. GETs stay open, for probes and scrapers.
async fn authorize(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    if let Some(key) = app.settings.api_key.as_ref().filter(|_| request.method() == Method::POST) {
        let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let matches = |given: &str| bool::from(given.as_bytes().ct_eq(key.as_bytes()));
        if !given.is_some_and(|(scheme, given)| scheme.eq_ignore_ascii_case("bearer") && matches(given)) {
            return StatusCode::UNAUTHORIZED.into_response();
        }
    }
    next.run(request).await
}

fn cors(origins: &[String]) -> CorsLayer {
    let allowed = match origins.is_empty() || origins.iter().any(|origin| origin == "*") {
        true => AllowOrigin::any(),
        false => AllowOrigin::list(origins.iter().filter_map(|origin| origin.parse().ok())),
    };
    let layer = CorsLayer::new().allow_methods([Method::GET, Method::POST]);
    layer.allow_headers([header::CONTENT_TYPE, header::AUTHORIZATION]).allow_origin(allowed)
}
