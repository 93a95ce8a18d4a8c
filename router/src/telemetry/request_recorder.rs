//! How a request ended: its one log line, its metrics and its trace.

use std::time::Instant;

use tracing::{info, warn};

use super::metrics;
use super::traces::Trace;
use crate::types::{Error, Summary};

/// Records its end once, also when its future is dropped.
pub struct Outcome {
    route: &'static str,
    pub received: Instant,
    /// Until the end is recorded.
    trace: Option<Trace>,
}

impl Outcome {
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

    pub fn succeed(&mut self, summary: &Summary) {
        self.trace.take().into_iter().for_each(|trace| trace.succeed(summary));
        metrics::request_succeeded(summary);
        info!(
            route = self.route,
            total_time = ?summary.total,
            validation_time = ?summary.validation,
            queue_time = ?summary.queue,
            inference_time = ?summary.inference,
            time_per_token = ?summary.per_token(),
            seed = ?summary.seed,
            prompt_tokens = summary.prompt_tokens,
            cached_tokens = summary.cached_tokens,
            generated_tokens = summary.generated_tokens,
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

impl Drop for Outcome {
    fn drop(&mut self) {
        if let Some(trace) = self.trace.take() {
            trace.fail("cancelled");
            metrics::request_failed(None);
            info!(route = self.route, total_time = ?self.received.elapsed(), "Cancelled");
        }
    }
}

/// Logs and counts a request that its dialect could not translate.
pub fn refuse(route: &'static str, error: impl Into<Error>) -> Error {
    Outcome::begin(route).fail(error.into())
}
