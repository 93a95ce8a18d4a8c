//! The calls that make shards ready, at the first start and at each restart.

use tonic::Status;

use super::client::{Client, ShardError, ShardedClient};
use crate::config::{Budgets, Settings};
use crate::text::Tokenizer;
use crate::types::proto::{
    CacheLayout, DescribeRequest, Description, Model, Pinned, Rank, StepLimits, WarmupRequest, WarmupResponse,
};
use crate::types::{Problem, Task};

/// Tokens with logits in a step beyond one a row. A prompt's logprobs are made in slices of so many.
pub const EXTRA_LOGITS: usize = 64;

/// All that can be known of a start before the weights are read.
pub struct Preflight {
    pub description: Description,
    pub budgets: Option<Budgets>,
    pub(crate) tokenizer: Option<Tokenizer>,
}

impl Preflight {
    pub fn failed(problems: Vec<Problem>) -> Self {
        Self { description: Description { problems, ..Description::default() }, budgets: None, tokenizer: None }
    }

    /// `None` if there is a problem.
    pub fn shards(&self) -> Option<u32> {
        Some(self.description.model.as_ref().filter(|_| self.description.problems.is_empty())?.shards)
    }

    /// The names of the formats of tool calls and of reasoning that were found.
    pub fn parsers(&self) -> [Option<&'static str>; 2] {
        self.tokenizer
            .as_ref()
            .map_or([None; 2], |Tokenizer { chat, .. }| [chat.tool_call_parser(), chat.reasoning_parser()])
    }

    /// Why there can be no chat, if so.
    pub fn chat_template_error(&self) -> Option<&str> {
        let generates = self.description.model.as_ref().is_none_or(|model| model.pooling.is_none());
        self.tokenizer.as_ref().filter(|_| generates)?.template.error()
    }
}

/// What shards have loaded. Those of a later start have to find the same.
#[derive(Clone)]
pub struct ServedFiles {
    pub pinned: Pinned,
    pub(super) spare_tokens: u32,
    pub(super) shape_digest: Vec<u8>,
    /// By rank, as far as they are known.
    fingerprints: Vec<Vec<u8>>,
}

impl ServedFiles {
    /// From the first rank's description.
    pub fn of(description: &Description) -> Self {
        Self {
            pinned: description.pinned.clone().unwrap_or_default(),
            spare_tokens: description.spare_tokens,
            shape_digest: description.shape_digest.clone(),
            fingerprints: vec![description.fingerprint.clone()],
        }
    }

    /// The adapters have been checked. One that has gone since fails only its own requests.
    pub(super) fn request(&self, settings: &Settings, rank: Rank) -> DescribeRequest {
        let (pinned, spare_tokens) = (Some(self.pinned.clone()), self.spare_tokens);
        DescribeRequest { adapters: Vec::new(), pinned, spare_tokens, ..describe_request(settings, rank, false) }
    }

    fn check(&mut self, rank: usize, fingerprint: Vec<u8>, settings: &Settings) -> Result<(), Problem> {
        match self.fingerprints.get(rank) {
            None => self.fingerprints.push(fingerprint),
            Some(served) if *served == fingerprint => {}
            Some(_) => {
                let path = self.pinned.weights.as_ref().map_or(&settings.model_id, |weights| &weights.path);
                let cause =
                    format!("The weights of {path} have changed on disk, so a new shard cannot serve the same model");
                return Err(Problem::new(cause, "Start the server again to serve the new ones"));
            }
        }
        Ok(())
    }
}

fn describe_request(settings: &Settings, rank: Rank, headers_only: bool) -> DescribeRequest {
    DescribeRequest {
        headers_only,
        max_rows: (settings.budgets.rows() + EXTRA_LOGITS) as u32,
        prefill_tokens: settings.budgets.max_batch_prefill_tokens.map(|tokens| tokens as u32),
        adapters: settings.adapters.iter().map(|(_, source)| source.clone()).collect(),
        rank: Some(rank),
        pinned: None,
        spare_tokens: settings.max_added_tokens,
        checks_weights: false,
    }
}

/// The first shard's checks and then the router's, whose problems join the description's.
pub async fn preflight(
    mut first: Client,
    rank: Rank,
    settings: &Settings,
    headers_only: bool,
) -> Result<Preflight, Status> {
    let flags = &settings.budgets;
    let mut description = first.describe(describe_request(settings, rank, headers_only)).await?.into_inner();
    let Description { problems, model, text, cache, .. } = &mut description;
    let read = |text| {
        Tokenizer::new(text, settings.limits.template_steps, &settings.parsers)
            .map_err(|problem| problems.push(problem))
            .ok()
    };
    let tokenizer = text.as_ref().and_then(read);
    if let Some(model) = model.as_ref().filter(|model| !model.implementation.is_empty()) {
        let task = Task::of(model.pooling.as_ref());
        problems.extend(settings.expected_tasks.iter().find_map(|expected| task.check(expected).err()));
    }
    let budgets = match (model, cache) {
        (Some(model), Some(layout)) => {
            Budgets::new(flags, model, layout).map_err(|problem| problems.push(problem)).ok()
        }
        _ => None,
    };
    Ok(Preflight { description, budgets, tokenizer })
}

/// Has the shards from rank `from` on check their part, and makes sure that all serve the same model.
pub async fn describe(
    ranks: &ShardedClient,
    from: u32,
    rank: &Rank,
    settings: &Settings,
    model: &Model,
    files: &mut ServedFiles,
) -> Result<(), ShardError> {
    let (rest, mut index) = (ShardedClient { clients: ranks.clients[from as usize..].into(), ..*ranks }, from..);
    let described = rest.broadcast(|mut client| {
        let rank = Rank { index: index.next().unwrap_or_default(), count: Some(model.shards), ..rank.clone() };
        let request = files.request(settings, rank);
        async move { client.describe(request).await }
    });
    for (index, Description { problems, model: found, fingerprint, .. }) in (from..).zip(described.await?) {
        if !problems.is_empty() {
            return Err(ShardError::Problems(problems));
        }
        files.check(index as usize, fingerprint, settings)?;
        let found = found.unwrap_or_default();
        if let Some(difference) = pooling_difference(&found, model) {
            let cause = format!("Shard {index} finds another model than the one being served: {difference}");
            return Err(Problem::new(cause, "Keep the model's files as they were, on every host").into());
        }
        let (found, served) = (identity(&found), identity(model));
        if found != served {
            let cause = format!("Shard {index} finds another model than the one being served: {found}, not {served}");
            return Err(Problem::new(cause, "Give every host the same checkpoint and flags").into());
        }
    }
    Ok(())
}

/// What all ranks must agree on, in words. Ranks with different kernels could sample different tokens.
pub(super) fn identity(
    Model { family, dtype, vocab_size, quantization, context, device, cpu_level, .. }: &Model,
) -> String {
    let kernels = match cpu_level {
        Some(level) => format!("cpu at {level}"),
        None if device == "cpu" => "reference".into(),
        None => "a GPU".into(),
    };
    let (bits, length) = (quantization.as_ref().unwrap_or(dtype), context.as_ref().map_or(0, |context| context.length));
    format!("{family} in {bits}, with {vocab_size} tokens and {length} positions, on {kernels}")
}

/// The router goes on reading inputs and results as the first model's `Pooling` says.
pub(super) fn pooling_difference(found: &Model, served: &Model) -> Option<&'static str> {
    let [found, served] = [found, served].map(|model| {
        let mut pooling = model.pooling.clone().unwrap_or_default();
        // sentence-transformers adds empty prompts to whatever it saves.
        pooling.prompts.retain(|_, prompt| !prompt.is_empty());
        pooling
    });
    if found.labels != served.labels {
        Some("its labels are different")
    } else if (&found.prompts, &found.default_prompt) != (&served.prompts, &served.default_prompt) {
        Some("its prompts are different")
    } else {
        (found != served).then_some("it reads its inputs, pools or normalizes differently")
    }
}

/// The cache's layout, with the memory of the rank that has least.
pub async fn load(ranks: &ShardedClient, limits: StepLimits) -> Result<CacheLayout, Status> {
    let layouts = ranks.broadcast(|mut client| async move { client.load(limits).await }).await?;
    Ok(layouts.into_iter().min_by_key(|layout| layout.spare_bytes / layout.page_bytes.max(1)).unwrap_or_default())
}

pub async fn warm_up(ranks: &ShardedClient, budgets: &Budgets) -> Result<WarmupResponse, Status> {
    let state_slots = budgets.states.map_or(0, |states| states.slots as u32);
    let request = WarmupRequest { pages: budgets.pages as u32, state_slots };
    Ok(ranks.broadcast(|mut client| async move { client.warmup(request).await }).await?.remove(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_must_share_their_vector_level_but_not_their_thread_count_or_gpu() {
        let on = |device: &str, backend: &str, level: Option<&str>| {
            let (device, backend, cpu_level) = (device.into(), backend.into(), level.map(Into::into));
            identity(&Model { device, backend, cpu_level, ..Model::default() })
        };
        let avx2 = on("cpu", "cpu (avx2, 2 threads)", Some("avx2"));
        assert_eq!(avx2, on("cpu", "worded in any other way", Some("avx2")));
        assert_ne!(avx2, on("cpu", "cpu (avx2, 2 threads)", Some("avx512")));
        assert_ne!(avx2, on("cpu", "reference", None));
        assert_eq!(on("cuda:0", "cuda", None), on("cuda:1", "cuda", None));
    }
}
