//! Checks that a checkpoint can take the place of the served weights, under the same budgets and tokenizer.

use super::client::{Client, ShardError};
use super::startup::{ServedFiles, identity, pooling_difference};
use crate::config::Settings;
use crate::text::Tokenizer;
use crate::types::proto::{AdapterSource, DescribeRequest, Model, Rank};
use crate::types::{MediaKind, Problem};

/// `first` is a new shard, which reads no weights for this.
pub async fn check_weights(
    (mut first, rank): (Client, Rank),
    weights: AdapterSource,
    settings: &Settings,
    (model, files, tokenizer): (&Model, &ServedFiles, &Tokenizer),
) -> Result<ServedFiles, ShardError> {
    let mut request = DescribeRequest { checks_weights: true, ..files.request(settings, rank) };
    request.pinned.get_or_insert_default().weights = Some(weights.clone());
    let description = first.describe(request).await?.into_inner();
    let (Some(found), Some(text), true) = (&description.model, &description.text, description.problems.is_empty())
    else {
        return Err(ShardError::Problems(description.problems));
    };
    // It was checked on the CPU.
    let found = Model { device: model.device.clone(), cpu_level: model.cpu_level.clone(), ..found.clone() };
    let difference = if identity(&found) != identity(model) {
        format!("it is {}, not {}", identity(&found), identity(model))
    } else if description.shape_digest != files.shape_digest || found.implementation != model.implementation {
        "its layers, or their sizes, are different".into()
    } else if positions(&found) != positions(model) {
        "its rope scaling is different".into()
    } else if media(&found) != media(model) {
        "it reads images differently".into()
    } else if let Some(difference) = pooling_difference(&found, model) {
        difference.into()
    } else if !Tokenizer::new(text, settings.limits.template_steps, &settings.parsers)?.has_vocabulary_of(tokenizer) {
        "its tokenizer has another vocabulary".into()
    } else {
        return Ok(ServedFiles::of(&description));
    };
    let cause = format!("{} does not fit the model that is being served: {difference}", weights.path);
    Err(Problem::new(cause, "Start another server for it").into())
}

fn positions(model: &Model) -> impl PartialEq {
    (model.rope_switch, model.context.as_ref().map(|context| context.limit))
}

fn media(model: &Model) -> impl PartialEq {
    let vision = model.vision.as_ref();
    let tokens = vision.map(|vision| (&vision.token_ids, vision.bidirectional_tokens));
    [MediaKind::Image, MediaKind::Video].map(|kind| kind.of(vision).ok().map(|own| (&own.placeholder, tokens)))
}
