//! Refusals that come before any handler: each gets a body that says what to do, and a line in the log.

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tracing::warn;

use super::response::ErrorBody;
use crate::telemetry::request_id;
use crate::types::Error;

/// So much of a path is repeated, since clients choose it.
const MAX_PATH_CHARACTERS: usize = 200;
/// A route that differs in more characters is no misspelling.
const MAX_EDITS: usize = 3;

pub fn no_such_route(request: &Request, routes: &[String]) -> Response {
    let path = format!("{:.MAX_PATH_CHARACTERS$}", request.uri().path());
    let advice = nearest(&path, routes).map(|route| format!(" Did you mean {route}?")).unwrap_or_default();
    let error = format!("There is no route {path}.{advice} /docs lists the routes");
    (StatusCode::NOT_FOUND, Json(ErrorBody { error, error_type: "not_found" })).into_response()
}

/// A client's base URL most often has a prefix too many or too few.
fn nearest<'a>(path: &str, routes: &'a [String]) -> Option<&'a String> {
    let named = || routes.iter().filter(|route| route.len() > 1);
    let edits = |route: &&String| strsim::levenshtein(path, route);
    let prefixed = named().filter(|route| path.ends_with(*route) || route.ends_with(path)).min_by_key(edits);
    prefixed.or_else(|| named().min_by_key(edits).filter(|route| edits(route) <= MAX_EDITS))
}

pub async fn explain(request: Request, next: Next) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let response = next.run(request).await;
    // A handler's error has its own words and its own line.
    if !response.status().is_client_error() || response.extensions().get::<Error>().is_some() {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let mut body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    if body.is_empty() {
        body = serde_json::to_vec(&missing_body(parts.status, &parts.headers)).unwrap_or_default().into();
        parts.headers.remove(header::CONTENT_LENGTH);
        parts.headers.insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
    }
    // Quoted and escaped: they hold the user's text.
    warn!(
        id = request_id::current(),
        method = format!("{:.20}", method.as_str()),
        path = format!("{:.MAX_PATH_CHARACTERS$}", uri.path()),
        status = parts.status.as_u16(),
        error = ?String::from_utf8_lossy(&body),
        "Refused"
    );
    Response::from_parts(parts, body.into())
}

fn missing_body(status: StatusCode, headers: &HeaderMap) -> ErrorBody {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let (error_type, error) = match (status, header(header::ACCEPT_ENCODING)) {
        (StatusCode::UNAUTHORIZED, _) => {
            ("unauthorized", "The API key is missing or wrong; send it as `Authorization: Bearer KEY`".into())
        }
        (StatusCode::METHOD_NOT_ALLOWED, _) => {
            ("method_not_allowed", "This route takes another method; the `Allow` header names it".into())
        }
        (StatusCode::UNSUPPORTED_MEDIA_TYPE, Some(accepted)) => {
            ("validation", format!("`Content-Encoding` must be absent or one of {accepted}"))
        }
        _ => ("validation", status.canonical_reason().unwrap_or_default().into()),
    };
    ErrorBody { error, error_type }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_wrong_prefix_or_a_misspelling_leads_to_the_route() {
        let routes = ["/", "/generate", "/v1/completions", "/v1/chat/completions"].map(String::from);
        for (path, expected) in [
            ("/v1/v1/chat/completions", Some("/v1/chat/completions")),
            ("/chat/completions", Some("/v1/chat/completions")),
            ("/completions", Some("/v1/completions")),
            ("/v1/generate", Some("/generate")),
            ("/v1/chat/completion", Some("/v1/chat/completions")),
            ("/v1/audio/speech", None),
        ] {
            assert_eq!(super::nearest(path, &routes).map(String::as_str), expected, "{path}");
        }
    }
}
