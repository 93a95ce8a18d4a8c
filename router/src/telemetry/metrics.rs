//! Prometheus metrics. Those that TGI has keep its names and buckets; our own start with `shardline_`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use metrics::{Counter, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::formatting::sanitize_label_value;
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

use crate::config::{ApiKey, Budgets};
use crate::types::proto::{Step, StepResult};
use crate::types::{Caller, Error, Job, RequestStats, SchedulerStats};

/// These start at zero: a counter that appears with its first increment hides that increment from `rate()`.
const COUNTERS: [(&str, &str); 12] = [
    ("tgi_request_count", "Requests received, one for each answer asked for"),
    ("tgi_request_success", "Requests answered"),
    ("shardline_prompt_tokens_total", "Prompt tokens of answered requests"),
    ("shardline_cached_tokens_total", "Prompt tokens of answered requests that came from the prefix cache"),
    ("shardline_generated_tokens_total", "Tokens generated"),
    ("shardline_pooled_inputs_total", "Inputs that were embedded, reranked or classified"),
    ("shardline_preemptions_total", "Sequences that gave up their pages, to be computed again"),
    ("shardline_shard_restarts_total", "Times that the shards were lost and came back"),
    ("shardline_log_lines_dropped_total", "Log lines that were dropped because nobody read the log"),
    ("shardline_weight_swaps_total", "Times that new weights were loaded while serving"),
    ("shardline_adapter_loads_total", "Adapters read into the shards"),
    ("shardline_image_encodings_total", "Images run through the vision tower"),
];

const LABELLED_COUNTERS: [(&str, &str); 6] = [
    ("tgi_request_failure", "Requests that failed, by kind of error"),
    ("tgi_batch_inference_count", "Steps sent"),
    ("tgi_batch_inference_success", "Steps done"),
    ("tgi_batch_inference_failure", "Steps lost with their shard"),
    ("tgi_batch_concat", "Steps in which new requests joined running ones"),
    ("shardline_adapter_requests_total", "Requests accepted, by adapter; the base model's label is empty"),
];

/// With the label `key`, if the server has API keys.
const KEY_COUNTERS: [(&str, &str); 4] = [
    ("shardline_key_requests_total", "Requests answered, by API key"),
    ("shardline_key_overloaded_total", "Requests refused with a 429, by API key"),
    ("shardline_key_prompt_tokens_total", "Prompt tokens of answered requests, by API key"),
    ("shardline_key_generated_tokens_total", "Tokens generated, by API key"),
];

const GAUGES: [(&str, &str); 14] = [
    ("tgi_queue_size", "Requests that wait for a place in the batch"),
    ("tgi_batch_current_size", "Requests in the batch"),
    ("tgi_batch_total_tokens", "Tokens of the requests in the batch"),
    ("tgi_batch_current_max_tokens", "Tokens that the requests in the batch may grow to"),
    ("tgi_batch_max_total_tokens", "Tokens that the cache holds"),
    ("shardline_ready", "1 while the shards are up"),
    ("shardline_request_memory_bytes", "What open requests hold of --max-request-memory"),
    ("shardline_cache_pages", "Pages of the cache"),
    ("shardline_cache_pages_held", "Pages that requests hold"),
    ("shardline_state_slots", "Slots for recurrent states"),
    ("shardline_state_slots_held", "State slots that requests hold"),
    ("shardline_state_checkpoints", "Recurrent states in the prefix cache"),
    ("shardline_kv_cache_usage_ratio", "The share of the cache that requests hold"),
    ("shardline_cache_config_info", "The cache's tokens a page, and its pages"),
];

const HISTOGRAMS: [(&str, &str); 17] = [
    ("tgi_request_duration", "Seconds from a request's arrival to its last token"),
    ("tgi_request_validation_duration", "Seconds to check, render and tokenize a request"),
    ("tgi_request_queue_duration", "Seconds that a request waited for the batch"),
    ("tgi_request_inference_duration", "Seconds from a request's admission to its last token"),
    ("tgi_request_mean_time_per_token_duration", "A request's inference seconds over its generated tokens"),
    ("tgi_request_input_length", "A request's prompt tokens"),
    ("tgi_request_generated_tokens", "A request's generated tokens"),
    ("tgi_request_max_new_tokens", "A request's budget of new tokens"),
    ("tgi_request_skipped_tokens", "Drafted tokens that a row had accepted in one step"),
    ("tgi_batch_next_size", "Requests admitted in one step"),
    ("tgi_batch_inference_duration", "Seconds of a step in the shard"),
    ("tgi_batch_forward_duration", "Seconds of a step's forward pass"),
    ("tgi_batch_decode_duration", "Seconds of a step's sampling"),
    ("tgi_batch_filter_duration", "Seconds to take in a step's tokens and retire what has ended"),
    ("tgi_batch_concat_duration", "Seconds to plan a step in which new requests join"),
    ("shardline_time_to_first_token_seconds", "From a request's arrival to its first token"),
    ("shardline_time_between_tokens_seconds", "From one token of a request to the next"),
];

const FAILURES: [&str; 6] = ["validation", "template", "overloaded", "generation", "incomplete", "dropped"];

pub fn install(budgets: &Budgets, page_tokens: u32) -> Result<PrometheusHandle, BuildError> {
    let even = |max: usize| (1..=100).map(|step| max as f64 * f64::from(step) / 100.0).collect::<Vec<_>>();
    let seconds: Vec<f64> = (1..=35).map(|power| 0.0001 * 1.5_f64.powi(power)).collect();
    let sizes: Vec<f64> = (1..=1024).map(f64::from).collect();
    let full = |name: &str| Matcher::Full(name.into());
    let handle = PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Suffix("duration".into()), &seconds)?
        .set_buckets_for_metric(Matcher::Suffix("seconds".into()), &seconds)?
        .set_buckets_for_metric(full("tgi_request_input_length"), &even(budgets.input.tokens))?
        .set_buckets_for_metric(full("tgi_request_generated_tokens"), &even(budgets.total.tokens))?
        .set_buckets_for_metric(full("tgi_request_max_new_tokens"), &even(budgets.total.tokens))?
        .set_buckets_for_metric(full("tgi_batch_next_size"), &sizes)?
        .install_recorder()?;
    COUNTERS.into_iter().chain(LABELLED_COUNTERS).for_each(|(name, help)| describe_counter!(name, help));
    GAUGES.into_iter().for_each(|(name, help)| describe_gauge!(name, help));
    HISTOGRAMS.into_iter().for_each(|(name, help)| describe_histogram!(name, help));
    COUNTERS.into_iter().for_each(|(name, _)| counter!(name).absolute(0));
    FAILURES.into_iter().for_each(|kind| counter!("tgi_request_failure", "err" => kind).absolute(0));
    for method in ["prefill", "decode"] {
        counter!("tgi_batch_inference_failure", "method" => method).absolute(0);
    }
    drop(histogram!("tgi_request_skipped_tokens"));
    gauge!("tgi_batch_max_total_tokens").set(budgets.cache.tokens as f64);
    gauge!("shardline_cache_pages").set(budgets.pages as f64);
    gauge!("shardline_state_slots").set(budgets.states.map_or(0, |states| states.slots) as f64);
    let (size, count) = (page_tokens.to_string(), budgets.pages.to_string());
    gauge!("shardline_cache_config_info", "block_size" => size, "num_gpu_blocks" => count).set(1);
    Ok(handle)
}

/// `adapters` counts those that are registered, and `in_use` names those that open requests use.
pub fn render(handle: &PrometheusHandle, ready: bool, adapters: usize, in_use: &[String]) -> String {
    gauge!("shardline_ready").set(u8::from(ready));
    // Its labels change, and the recorder would keep every set of them for ever.
    const NAME: &str = "shardline_lora_requests_info";
    let running = sanitize_label_value(&in_use.join(","));
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let labels = format!(r#"max_lora="{adapters}",running_lora_adapters="{running}",waiting_lora_adapters="""#);
    let help = "The adapters that open requests use; the value is the time";
    format!("{}# HELP {NAME} {help}\n# TYPE {NAME} gauge\n{NAME}{{{labels}}} {now}\n", handle.render())
}

pub fn add_keys(keys: &[ApiKey]) {
    for ApiKey { label, .. } in keys {
        for (name, help) in KEY_COUNTERS {
            describe_counter!(name, help);
            counter!(name, "key" => label.clone()).absolute(0);
        }
        describe_gauge!("shardline_key_open_requests", "HTTP requests that hold a place, by API key");
        gauge!("shardline_key_open_requests", "key" => label.clone()).set(0);
    }
}

fn key_counter(name: &'static str, caller: &Caller) -> Counter {
    caller.key_label.clone().map_or_else(Counter::noop, |label| counter!(name, "key" => label))
}

pub fn key_generated_tokens(caller: &Caller) -> Counter {
    key_counter("shardline_key_generated_tokens_total", caller)
}

pub fn key_answered(caller: &Caller, stats: &RequestStats) {
    key_counter("shardline_key_requests_total", caller).increment(1);
    key_counter("shardline_key_prompt_tokens_total", caller).increment(stats.prompt_tokens as u64);
}

pub fn key_overloaded(caller: &Caller) {
    key_counter("shardline_key_overloaded_total", caller).increment(1);
}

pub fn open_requests(caller: &Caller, count: usize) {
    if let Some(label) = caller.key_label.clone() {
        gauge!("shardline_key_open_requests", "key" => label).set(count as f64);
    }
}

pub fn request_received() {
    counter!("tgi_request_count").increment(1);
}

pub fn request_accepted(job: &Job, adapter: String) {
    counter!("shardline_adapter_requests_total", "adapter" => adapter).increment(1);
    histogram!("tgi_request_input_length").record(job.prompt.len() as f64);
    histogram!("tgi_request_max_new_tokens").record(job.max_new_tokens as f64);
}

/// `lengths` has the tokens of each input.
pub fn pooling_accepted(lengths: &[usize], adapter: String) {
    counter!("shardline_adapter_requests_total", "adapter" => adapter).increment(1);
    counter!("shardline_pooled_inputs_total").increment(lengths.len() as u64);
    let histogram = histogram!("tgi_request_input_length");
    lengths.iter().for_each(|&length| histogram.record(length as f64));
}

pub fn first_token(after: Duration) {
    counter!("shardline_generated_tokens_total").increment(1);
    histogram!("shardline_time_to_first_token_seconds").record(after);
}

pub fn next_token(after: Duration) {
    counter!("shardline_generated_tokens_total").increment(1);
    histogram!("shardline_time_between_tokens_seconds").record(after);
}

pub fn request_preempted() {
    counter!("shardline_preemptions_total").increment(1);
}

pub fn request_memory(bytes: usize) {
    gauge!("shardline_request_memory_bytes").set(bytes as f64);
}

pub fn log_lines_dropped(total: usize) {
    counter!("shardline_log_lines_dropped_total").absolute(total as u64);
}

pub fn shards_restarted() {
    counter!("shardline_shard_restarts_total").increment(1);
}

pub fn weights_swapped() {
    counter!("shardline_weight_swaps_total").increment(1);
}

pub fn adapter_loaded() {
    counter!("shardline_adapter_loads_total").increment(1);
}

pub fn image_encoded() {
    counter!("shardline_image_encodings_total").increment(1);
}

pub fn request_succeeded(stats: &RequestStats) {
    counter!("tgi_request_success").increment(1);
    counter!("shardline_prompt_tokens_total").increment(stats.prompt_tokens as u64);
    counter!("shardline_cached_tokens_total").increment(stats.cached_tokens as u64);
    histogram!("tgi_request_duration").record(stats.total);
    histogram!("tgi_request_validation_duration").record(stats.validation);
    histogram!("tgi_request_queue_duration").record(stats.queue);
    histogram!("tgi_request_inference_duration").record(stats.inference);
    if stats.generated_tokens > 0 {
        histogram!("tgi_request_mean_time_per_token_duration").record(stats.per_token());
        histogram!("tgi_request_generated_tokens").record(stats.generated_tokens as f64);
    }
}

/// Without an error, the client left.
pub fn request_failed(error: Option<&Error>) {
    let kind = match error {
        Some(Error::Validation(_) | Error::Tool(_) | Error::Suffix | Error::BatchSize(_)) => "validation",
        Some(Error::Template(_)) => "template",
        Some(Error::Overloaded(_)) => "overloaded",
        Some(Error::Generation(_)) => "generation",
        None => "dropped",
    };
    counter!("tgi_request_failure", "err" => kind).increment(1);
}

pub fn scheduler_state(stats: &SchedulerStats) {
    gauge!("tgi_queue_size").set(stats.waiting as f64);
    gauge!("tgi_batch_current_size").set(stats.running as f64);
    gauge!("tgi_batch_total_tokens").set(stats.running_tokens as f64);
    gauge!("tgi_batch_current_max_tokens").set(stats.max_running_tokens as f64);
    gauge!("shardline_cache_pages_held").set(stats.held_pages as f64);
    gauge!("shardline_state_slots_held").set(stats.held_states as f64);
    gauge!("shardline_state_checkpoints").set(stats.checkpoints as f64);
    gauge!("shardline_kv_cache_usage_ratio").set(stats.kv_cache_usage);
}

#[derive(Clone, Copy)]
pub struct StepKind {
    /// TGI's label. A step with any prompt in it counts as a prefill.
    method: &'static str,
    drafts: bool,
}

impl StepKind {
    /// `None` for a step that computes nothing.
    pub fn of(step: &Step) -> Option<Self> {
        let prefill = step.rows.iter().any(|row| row.new_sequence.is_some() || row.tokens.len() > 1);
        let drafts = step.rows.iter().any(|row| !row.draft.is_empty());
        (!step.rows.is_empty()).then_some(Self { method: if prefill { "prefill" } else { "decode" }, drafts })
    }
}

pub fn step_sent(StepKind { method, .. }: StepKind, step: &Step, planning: Duration) {
    counter!("tgi_batch_inference_count", "method" => method).increment(1);
    let admitted = step.rows.iter().filter(|row| row.new_sequence.is_some()).count();
    if admitted > 0 {
        histogram!("tgi_batch_next_size").record(admitted as f64);
    }
    if (1..step.rows.len()).contains(&admitted) {
        counter!("tgi_batch_concat", "reason" => "chunking").increment(1);
        histogram!("tgi_batch_concat_duration", "method" => method).record(planning);
    }
}

pub fn step_done(StepKind { method, drafts }: StepKind, result: &StepResult) {
    counter!("tgi_batch_inference_success", "method" => method).increment(1);
    histogram!("tgi_batch_forward_duration", "method" => method).record(result.forward_seconds);
    histogram!("tgi_batch_decode_duration", "method" => method).record(result.sample_seconds);
    histogram!("tgi_batch_inference_duration", "method" => method)
        .record(result.forward_seconds + result.sample_seconds);
    for output in result.outputs.iter().filter(|_| drafts) {
        histogram!("tgi_request_skipped_tokens").record(output.tokens.len().saturating_sub(1) as f64);
    }
}

pub fn results_processed(StepKind { method, .. }: StepKind, took: Duration) {
    histogram!("tgi_batch_filter_duration", "method" => method).record(took);
}

pub fn step_failed(StepKind { method, .. }: StepKind) {
    counter!("tgi_batch_inference_failure", "method" => method).increment(1);
}
