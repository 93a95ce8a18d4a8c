//! `shardline inspect`: a start's checks, without the start.

use std::io::{Write, stdout};

use serde_json::{Value, json};
use shardline_router::shards::{Preflight, preflight};
use shardline_router::types::proto::{Pooling, Rank};
use shardline_router::types::{MediaKind, Problem, Task, format_bytes};

use crate::cli::Flags;
use crate::shards::{NodeCommand, ShardGroup};
use crate::system::Signals;

/// Without `headers_only`, the weights are downloaded.
pub async fn check(flags: &Flags, headers_only: bool) -> Result<Preflight, Vec<Problem>> {
    let (mut signals, settings) = (Signals::listen(false)?, flags.settings());
    let (mut group, mut exits) = ShardGroup::new(flags)?;
    let inspection = async {
        let (first, rank) = group.start_first(None, None).await?;
        Ok(preflight(first, Rank { count: flags.shards(), ..rank }, &settings, headers_only).await?)
    };
    let checked = tokio::select! {
        checked = exits.guard(inspection) => checked.unwrap_or_else(Preflight::failed),
        () = signals.next() => Preflight::failed(Problem::new("The inspection was interrupted", "Run it again").into()),
    };
    group.shut_down(NodeCommand::Exit(None)).await;
    Ok(checked)
}

pub async fn run(flags: &Flags, as_json: bool) -> Result<(), Vec<Problem>> {
    let (checked, model_id) = (check(flags, true).await?, flags.model_id.as_deref().unwrap_or_default());
    let report = if as_json { format!("{:#}\n", to_json(model_id, &checked)) } else { to_text(model_id, &checked) };
    let _ = stdout().write_all(report.as_bytes());
    if checked.description.problems.is_empty() { Ok(()) } else { Err(checked.description.problems) }
}

/// What could not be found out is null.
fn to_json(model_id: &str, checked: &Preflight) -> Value {
    let description = &checked.description;
    let model = description.model.clone().unwrap_or_default();
    let known = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let measured = |bytes: u64| (model.weight_bytes > 0).then_some(bytes);
    let problems = description.problems.iter().map(|problem| json!({"cause": problem.cause, "remedy": problem.remedy}));
    json!({
        "model_id": model_id,
        "base_model": description.base_model,
        "would_start": description.problems.is_empty(),
        "family": known(&model.family),
        "task": known(&model.implementation).map(|_| Task::of(model.pooling.as_ref()).name()),
        "pooling": model.pooling.as_ref().map(|pooling| &pooling.description),
        "dimensions": model.pooling.as_ref().map(|pooling| pooling.dimensions),
        "implementation": known(&model.implementation),
        "limitations": model.limitations,
        "layout": known(&model.layout),
        "device": known(&model.device),
        "backend": known(&model.backend),
        "dtype": known(&model.dtype),
        "quantization": model.quantization,
        "shards": (model.shards > 0).then_some(model.shards),
        "context_length": model.context.as_ref().map(|context| context.length),
        "context_length_source": model.context.as_ref().map(|context| &context.source),
        "max_total_tokens": checked.budgets.as_ref().map(|budgets| budgets.total.tokens),
        "max_total_tokens_source": checked.budgets.as_ref().map(|budgets| &budgets.total.source),
        "chat_template": description.text.as_ref().and_then(|text| text.chat_template_source.as_ref()),
        "chat_template_fault": checked.chat_template_error(),
        "tool_call_parser": checked.parsers()[0],
        "reasoning_parser": checked.parsers()[1],
        "image_processor": model.vision.as_ref().and_then(|vision| known(&vision.processor_source)),
        "image_fault": model.vision.as_ref().and_then(|vision| MediaKind::Image.of(Some(vision)).err()),
        "adapter_bytes": description.adapters.iter().map(|adapter| adapter.held_bytes).collect::<Value>(),
        "weight_bytes": measured(model.weight_bytes),
        "context_cache_bytes": checked.budgets.as_ref().map(|budgets| budgets.context_bytes),
        "state_bytes": description.cache.as_ref().map(|cache| cache.state_bytes),
        "state_slots": checked.budgets.as_ref().map(|budgets| budgets.states.map_or(0, |states| states.slots)),
        "free_bytes": measured(model.memory_bytes),
        "problems": problems.collect::<Value>(),
    })
}

fn to_text(model_id: &str, checked: &Preflight) -> String {
    let description = &checked.description;
    let mut rows = vec![("Model", model_id.to_owned())];
    if let Some(model) = &description.model {
        let context = model.context.as_ref().map(|context| format!("{} ({})", context.length, context.source));
        let task = |pooling: &Pooling| format!("{}, by {}", Task::of(Some(pooling)).name(), pooling.description);
        rows.extend([
            ("Base model", description.base_model.clone().unwrap_or_default()),
            ("Family", model.family.clone()),
            ("Task", model.pooling.as_ref().map(task).unwrap_or_default()),
            ("Implementation", model.implementation.clone()),
            ("Limitations", model.limitations.join("; ")),
            ("Layout", model.layout.clone()),
            ("Device", model.device.clone()),
            ("Back end", model.backend.clone()),
            ("Dtype", model.dtype.clone()),
            ("Quantization", model.quantization.clone().unwrap_or_default()),
            ("Shards", if model.shards > 1 { format!("{}; memory is for each", model.shards) } else { String::new() }),
            ("Context length", context.unwrap_or_else(|| "not stated".into())),
        ]);
        if let Some(vision) = &model.vision {
            for (name, kind) in [("Images", MediaKind::Image), ("Videos", MediaKind::Video)] {
                rows.push(match kind.of(Some(vision)) {
                    Ok(_) => (name, format!("with the processor from {}", vision.processor_source)),
                    Err(error) => (name, format!("refused: {error}")),
                });
            }
        }
        if !description.adapters.is_empty() {
            let bytes = description.adapters.iter().map(|adapter| adapter.held_bytes).sum();
            rows.push((
                "Adapters",
                format!("{} that fit the model, of {}", description.adapters.len(), format_bytes(bytes)),
            ));
        }
        let mut memory = format!("{} for the weights", format_bytes(model.weight_bytes));
        if let Some(budgets) = &checked.budgets {
            rows.push(("Max total tokens", format!("{} ({})", budgets.total.tokens, budgets.total.source)));
            if let Some((states, cache)) = budgets.states.zip(description.cache.as_ref()) {
                rows.push(("State slots", format!("{} of {} each", states.slots, format_bytes(cache.state_bytes))));
            }
            memory += &format!(" and {} of cache for one request of that length", format_bytes(budgets.context_bytes));
        }
        if model.weight_bytes > 0 {
            rows.push(("Memory", format!("{memory}; {} is free", format_bytes(model.memory_bytes))));
        }
    }
    let source = description.text.as_ref().and_then(|text| text.chat_template_source.as_deref());
    rows.extend(checked.chat_template_error().or(source).map(|template| ("Chat template", template.into())));
    rows.extend(
        ["Tool calls", "Reasoning"]
            .into_iter()
            .zip(checked.parsers())
            .filter_map(|(name, format)| Some((name, format?.into()))),
    );
    rows.push(("Would start", if description.problems.is_empty() { "yes" } else { "no" }.into()));
    rows.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| format!("{name:<18}{value}\n")).collect()
}
