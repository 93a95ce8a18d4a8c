//! Deals with a request's body that its handler has not read to the end, as after a refusal.
//!
//! hyper cannot find the next request behind such a body, and closes the connection without a word. A client that
//! reuses the connection then loses a request. So a small rest is read and dropped, and otherwise the response says
//! `Connection: close`.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::{HeaderValue, Request, Response, header};
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming};
use tokio::time::{Instant, timeout_at};

use crate::types::lock;

/// Beyond this, a new connection costs the client less than sending the rest.
const MAX_DRAINED_BYTES: u64 = 64 << 10;
/// For the rest, which holds the response up.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// What is left of a request's body once its handler has answered.
pub struct Drain {
    body: SharedBody,
    deadline: Instant,
    /// Such a client holds its body back until we read it, and reading would ask for a body that nobody wants.
    expects_continue: bool,
}

impl Drain {
    /// Gives the request for the handler. No part of its body is waited for after `deadline`.
    pub fn new(request: Request<Incoming>, deadline: Instant) -> (Request<Body>, Self) {
        let expects_continue = request.headers().contains_key(header::EXPECT);
        let (head, incoming) = request.into_parts();
        let progress = if incoming.is_end_stream() { Progress::Ended } else { Progress::Open(incoming) };
        let body = SharedBody(Arc::new(Mutex::new(progress)));
        (Request::from_parts(head, Body::new(body.clone())), Self { body, deadline, expects_continue })
    }

    /// Leaves the connection ready for another request, or has `response` say that it is not.
    pub async fn finish(mut self, response: &mut Response<Body>) {
        if !self.body.is_end_stream() && !self.expects_continue {
            let deadline = self.deadline.min(Instant::now() + MAX_WAIT);
            let _ = timeout_at(deadline, self.body.discard(MAX_DRAINED_BYTES)).await;
        }
        if !self.body.is_end_stream() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
    }
}

enum Progress {
    Open(Incoming),
    Ended,
    Broken,
}

/// A body that outlives its reader.
#[derive(Clone)]
struct SharedBody(Arc<Mutex<Progress>>);

impl SharedBody {
    /// Stops as soon as the rest is known to be over `limit` bytes.
    async fn discard(&mut self, limit: u64) {
        let mut read = 0;
        while self.announced_rest().saturating_add(read) <= limit
            && let Some(Ok(frame)) = self.frame().await
        {
            read += frame.data_ref().map_or(0, |data| data.len() as u64);
        }
    }

    /// Zero for a chunked body.
    fn announced_rest(&self) -> u64 {
        match &*lock(&self.0) {
            Progress::Open(incoming) => incoming.size_hint().lower(),
            Progress::Ended | Progress::Broken => 0,
        }
    }
}

impl HttpBody for SharedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let mut progress = lock(&self.0);
        let Progress::Open(incoming) = &mut *progress else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(&mut *incoming).poll_frame(context));
        match frame {
            Some(Err(_)) => *progress = Progress::Broken,
            Some(Ok(_)) if !incoming.is_end_stream() => {}
            _ => *progress = Progress::Ended,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        matches!(*lock(&self.0), Progress::Ended)
    }
}
