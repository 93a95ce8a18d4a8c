//! Records how a request ended: its one log line, its metrics and its trace.

use std::time::Instant;

use ::metrics::Counter;
use tracing::{info, warn};

use super::traces::Trace;
use super::{metrics, request_id};
use crate::types::{Caller, Error, RequestStats};

/// Records its end once, also when its future is dropped.
pub struct RequestRecorder {
    id: String,
    /// As the request names it, whether or not there is one of that name.
    adapter: Option<String>,
    caller: Caller,
    generated_tokens: Counter,
    route: &'static str,
    pub received: Instant,
    /// Until the end is recorded.
    trace: Option<Trace>,
}

impl RequestRecorder {
    pub fn begin(route: &'static str, adapter: Option<&str>) -> Self {
        metrics::request_received();
        let (id, adapter) = (request_id::current(), adapter.map(|name| format!("{name:.200}")));
        let caller = Caller::current();
        Self {
            id,
            adapter,
            generated_tokens: metrics::key_generated_tokens(&caller),
            caller,
            route,
            received: Instant::now(),
            trace: Some(Trace::begin(route)),
        }
    }

    /// For one more answer to the same prompt.
    pub fn sibling(&self) -> Self {
        let mut sibling = Self::begin(self.route, self.adapter.as_deref());
        sibling.received = self.received;
        sibling
    }

    pub fn count_token(&self) {
        self.generated_tokens.increment(1);
    }

    pub fn succeed(&mut self, stats: &RequestStats) {
        self.trace.take().into_iter().for_each(|trace| trace.succeed(stats));
        metrics::request_succeeded(stats);
        metrics::key_answered(&self.caller, stats);
        info!(
            id = self.id,
            key = self.caller.key_label.as_deref(),
            adapter = self.adapter,
            route = self.route,
            total_time = ?stats.total,
            validation_time = ?stats.validation,
            queue_time = ?stats.queue,
            inference_time = ?stats.inference,
            time_per_token = ?stats.per_token(),
            seed = stats.seed,
            prompt_tokens = stats.prompt_tokens,
            cached_tokens = stats.cached_tokens,
            generated_tokens = stats.generated_tokens,
            "Success"
        );
    }

    pub fn fail(&mut self, error: Error) -> Error {
        self.trace.take().into_iter().for_each(|trace| trace.fail(error.kind()));
        metrics::request_failed(Some(&error));
        if matches!(error, Error::Overloaded(_)) {
            metrics::key_overloaded(&self.caller);
        }
        // Quoted and escaped: it may hold the user's text.
        warn!(
            id = self.id,
            key = self.caller.key_label.as_deref(),
            adapter = self.adapter,
            route = self.route,
            total_time = ?self.received.elapsed(),
            error = ?format!("{:.2000}", error.to_string()),
            "Failure"
        );
        error
    }
}

impl Drop for RequestRecorder {
    fn drop(&mut self) {
        if let Some(trace) = self.trace.take() {
            trace.fail("cancelled");
            metrics::request_failed(None);
            info!(
                id = self.id,
                key = self.caller.key_label.as_deref(),
                adapter = self.adapter,
                route = self.route,
                total_time = ?self.received.elapsed(),
                "Cancelled"
            );
        }
    }
}

/// Logs and counts a request that its route could not translate.
pub fn reject(route: &'static str, error: impl Into<Error>) -> Error {
    RequestRecorder::begin(route, None).fail(error.into())
}
