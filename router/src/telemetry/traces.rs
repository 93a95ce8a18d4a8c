//! OpenTelemetry traces: a span for each request, with one for each of its phases. They hold no user's text.

use std::collections::HashMap;
use std::time::SystemTime;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, global};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;

use crate::types::{Problem, RequestStats};

const SCOPE: &str = "shardline";

tokio::task_local! {
    /// The span that the request's `traceparent` header names.
    static CALLER: Context;
}

/// Sends spans to a collector, over gRPC. Without one, spans cost next to nothing and go nowhere.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    pub fn install(endpoint: &str, service: &str) -> Result<Self, Problem> {
        let unusable = |why: String| {
            let remedy = "Give a collector's gRPC address, like http://localhost:4317";
            Problem::new(format!("--otlp-endpoint cannot be used: {why}"), remedy)
        };
        if endpoint.starts_with("https:") {
            return Err(unusable("traces are sent without TLS".into()));
        }
        let url = if endpoint.contains("://") { endpoint.into() } else { format!("http://{endpoint}") };
        let exporter = SpanExporter::builder().with_tonic().with_endpoint(url).build();
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter.map_err(|error| unusable(error.to_string()))?)
            .with_resource(Resource::builder().with_service_name(service.to_owned()).build())
            .build();
        global::set_tracer_provider(provider.clone());
        Ok(Self(provider))
    }

    /// Sends what is left. The exporter logs its own failures.
    pub async fn close(self) {
        let _ = tokio::task::spawn_blocking(move || self.0.shutdown()).await;
    }
}

/// Runs `work` under the span that these W3C trace context headers name.
pub(crate) async fn with_parent<T>(headers: HashMap<String, String>, work: impl Future<Output = T>) -> T {
    CALLER.scope(TraceContextPropagator::new().extract(&headers), work).await
}

pub(crate) struct Trace {
    context: Context,
    began: SystemTime,
}

impl Trace {
    pub fn begin(route: &'static str) -> Self {
        let (tracer, caller) = (global::tracer(SCOPE), CALLER.try_with(Context::clone).unwrap_or_default());
        let span = tracer.span_builder(route).with_kind(SpanKind::Server).start_with_context(&tracer, &caller);
        Self { context: caller.with_span(span), began: SystemTime::now() }
    }

    pub fn succeed(self, stats: &RequestStats) {
        let (tracer, mut time) = (global::tracer(SCOPE), self.began);
        for (name, took) in [("validation", stats.validation), ("queue", stats.queue), ("inference", stats.inference)] {
            let mut phase = tracer.span_builder(name).with_start_time(time).start_with_context(&tracer, &self.context);
            time += took;
            phase.end_with_timestamp(time);
        }
        self.context.span().set_attributes([
            KeyValue::new("gen_ai.usage.input_tokens", stats.prompt_tokens as i64),
            KeyValue::new("gen_ai.usage.output_tokens", stats.generated_tokens as i64),
        ]);
        self.context.span().end();
    }

    pub fn fail(self, kind: &'static str) {
        self.context.span().set_status(Status::error(kind));
        self.context.span().end();
    }
}
