//! Opens an account of memory for each request, and keeps it until the response has left.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;

use super::app::AppState;
use crate::types::Account;

/// hyper drops a whole body as soon as it has queued its bytes, which a slow reader may leave there for long.
struct Unsent {
    bytes: Bytes,
    _account: Account,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub async fn account(State(app): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let account = Account::new(app.memory.clone());
    let (parts, body) = account.clone().scope(next.run(request)).await.into_parts();
    if body.size_hint().exact().is_none() {
        return Response::from_parts(parts, holding(body, account));
    }
    let bytes = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    account.settle(bytes.len());
    Response::from_parts(parts, Bytes::from_owner(Unsent { bytes, _account: account }).into())
}

/// `body`, which drops `guard` when it is dropped itself.
pub fn holding(body: Body, guard: impl Send + 'static) -> Body {
    Body::new(body.map_err(move |error| {
        let _held = &guard;
        error
    }))
}
