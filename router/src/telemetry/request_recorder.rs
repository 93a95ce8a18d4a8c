//! Records how a request ended: its one log line, its metrics and its trace.

use std::time::Instant;

use tracing::{info, warn};

use super::metrics;
use super::traces::Trace;
use crate::types::{Error, RequestStats};

/// Records its end once, also when its future is dropped.
pub struct RequestRecorder {
    route: &'static str,
    pub received: Instant,
    /// Until the end is recorded.
    trace: Option<Trace>,
}

impl RequestRecorder {
    pub fn begin(route: &'static str) -> Self {
        metrics::request_received();
        Self { route, received: Instant::now(), trace: Some(Trace::begin(route)) }
    }

    /// For one more answer to the same prompt.
    pub fn sibling(&self) -> Self {
        let mut sibling = Self::begin(self.route);
        sibling.received = self.received;
        sibling
    }

    pub fn succeed(&mut self, stats: &RequestStats) {
        self.trace.take().into_iter().for_each(|trace| trace.succeed(stats));
        metrics::request_succeeded(stats);
        info!(
            route = self.route,
            total_time = ?stats.total,
            validation_time = ?stats.validation,
            queue_time = ?stats.queue,
            inference_time = ?stats.inference,
            time_per_token = ?stats.per_token(),
            seed = ?stats.seed,
            prompt_tokens = stats.prompt_tokens,
            cached_tokens = stats.cached_tokens,
            generated_tokens = stats.generated_tokens,
            "Success"
        );
    }

    pub fn fail(&mut self, error: Error) -> Error {
        self.trace.take().into_iter().for_each(|trace| trace.fail(error.kind()));
        metrics::request_failed(Some(&error));
        // Quoted and escaped: it may hold the user's text.
        warn!(route = self.route, total_time = ?self.received.elapsed(), error = ?error.to_string(), "Failure");
        error
    }
}

impl Drop for RequestRecorder {
    fn drop(&mut self) {
        if let Some(trace) = self.trace.take() {
            trace.fail("cancelled");
            metrics::request_failed(None);
            info!(route = self.route, total_time = ?self.received.elapsed(), "Cancelled");
        }
    }
}

/// Logs and counts a request that its route could not translate.
pub fn reject(route: &'static str, error: impl Into<Error>) -> Error {
    RequestRecorder::begin(route).fail(error.into())
}
