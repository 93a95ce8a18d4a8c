//! Prometheus metrics. Those that TGI has keep its names and buckets; our own start with `shardline_`.

use metrics::{counter, gauge, histogram};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

use crate::budget::Budgets;
use crate::error::Error;
use crate::generation::Summary;
use crate::proto::{Step, StepResult};
use crate::request::Job;
use crate::scheduler::Scheduler;

pub fn install(budgets: &Budgets) -> Result<PrometheusHandle, BuildError> {
    let even = |most: usize| (1..=100).map(|step| most as f64 * f64::from(step) / 100.0).collect::<Vec<_>>();
    let seconds: Vec<f64> = (1..=35).map(|power| 0.0001 * 1.5_f64.powi(power)).collect();
    let sizes: Vec<f64> = (1..=1024).map(f64::from).collect();
    let full = |name: &str| Matcher::Full(name.into());
    let handle = PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Suffix("duration".into()), &seconds)?
        .set_buckets_for_metric(full("tgi_request_input_length"), &even(budgets.input.tokens))?
        .set_buckets_for_metric(full("tgi_request_generated_tokens"), &even(budgets.total.tokens))?
        .set_buckets_for_metric(full("tgi_request_max_new_tokens"), &even(budgets.total.tokens))?
        .set_buckets_for_metric(full("tgi_batch_next_size"), &sizes)?
        .install_recorder()?;
    // A counter that appears with its first increment hides that increment from `rate()`.
    for name in
        ["tgi_request_count", "tgi_request_success", "shardline_preemptions_total", "shardline_cached_tokens_total"]
    {
        counter!(name).absolute(0);
    }
    gauge!("tgi_batch_max_total_tokens").set(budgets.cache.tokens as f64);
    gauge!("shardline_cache_pages").set(budgets.pages as f64);
    Ok(handle)
}

pub fn request_received() {
    counter!("tgi_request_count").increment(1);
}

pub fn request_accepted(job: &Job) {
    histogram!("tgi_request_input_length").record(job.prompt.len() as f64);
    histogram!("tgi_request_max_new_tokens").record(job.max_new_tokens as f64);
}

pub fn request_preempted() {
    counter!("shardline_preemptions_total").increment(1);
}

pub fn adapter_loaded() {
    counter!("shardline_adapter_loads_total").increment(1);
}

pub fn image_encoded() {
    counter!("shardline_image_encodings_total").increment(1);
}

pub fn request_succeeded(summary: &Summary) {
    counter!("tgi_request_success").increment(1);
    counter!("shardline_cached_tokens_total").increment(summary.cached_tokens as u64);
    histogram!("tgi_request_duration").record(summary.total);
    histogram!("tgi_request_validation_duration").record(summary.validation);
    histogram!("tgi_request_queue_duration").record(summary.queue);
    histogram!("tgi_request_inference_duration").record(summary.inference);
    histogram!("tgi_request_mean_time_per_token_duration").record(summary.per_token());
    histogram!("tgi_request_generated_tokens").record(summary.generated_tokens as f64);
}

/// Without an error, the client left.
pub fn request_failed(error: Option<&Error>) {
    let kind = match error {
        Some(Error::Validation(_)) => "validation",
        Some(Error::Template(_)) => "template",
        Some(Error::Overloaded(_)) => "overloaded",
        Some(Error::Generation(_)) => "generation",
        None => "dropped",
    };
    counter!("tgi_request_failure", "err" => kind).increment(1);
}

pub fn scheduler_state(scheduler: &Scheduler) {
    gauge!("tgi_queue_size").set(scheduler.waiting() as f64);
    gauge!("tgi_batch_current_size").set(scheduler.running() as f64);
    gauge!("shardline_cache_pages_held").set(scheduler.held_pages() as f64);
}

/// TGI's `method` label. A step with any prompt in it counts as a prefill.
#[derive(Clone, Copy)]
pub struct StepKind(&'static str);

impl StepKind {
    /// `None` for a step that computes nothing.
    pub fn of(step: &Step) -> Option<Self> {
        let prefill = step.rows.iter().any(|row| row.start.is_some() || row.tokens.len() > 1);
        (!step.rows.is_empty()).then_some(Self(if prefill { "prefill" } else { "decode" }))
    }
}

pub fn step_sent(StepKind(method): StepKind, step: &Step) {
    counter!("tgi_batch_inference_count", "method" => method).increment(1);
    let admitted = step.rows.iter().filter(|row| row.start.is_some()).count();
    if admitted > 0 {
        histogram!("tgi_batch_next_size").record(admitted as f64);
    }
}

pub fn step_done(StepKind(method): StepKind, result: &StepResult) {
    counter!("tgi_batch_inference_success", "method" => method).increment(1);
    histogram!("tgi_batch_forward_duration", "method" => method).record(result.forward_seconds);
    histogram!("tgi_batch_decode_duration", "method" => method).record(result.sample_seconds);
    histogram!("tgi_batch_inference_duration", "method" => method)
        .record(result.forward_seconds + result.sample_seconds);
}
