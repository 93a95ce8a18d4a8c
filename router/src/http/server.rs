//! Puts a server together around shards that are ready, and keeps it through their restarts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc};
use tracing::{info, warn};

use super::app::AppState;
use super::listener::Listener;
use super::response_store::ResponseStore;
use super::routes;
use super::swap::{Swap, Swaps};
use crate::assets::{AdapterTexts, Adapters, AssetCache, Images, ModelText};
use crate::config::{Budgets, Settings, budget};
use crate::engine::Engine;
use crate::pipeline::{Generator, Places, PoolingConfig, Preprocessor, Validator, Workers};
use crate::scheduler;
use crate::shards::{
    Client, EXTRA_LOGITS, Preflight, ServedFiles, ShardConnection, ShardError, ShardedClient, check_weights, describe,
    load, warm_up,
};
use crate::telemetry::metrics;
use crate::text::Tokenizer;
use crate::types::proto::{AdapterInfo, Description, Model, Rank, SamplingDefaults, StepLimits, WarmupResponse};
use crate::types::{Error, MediaKind, MemoryBudget, Problem, Task, ValidationError, format_bytes};

/// How often recorded samples are folded into their histograms when nobody scrapes.
const METRICS_UPKEEP: Duration = Duration::from_secs(10);

const ADAPTER_LOADERS: usize = 2;
const PRELOADED_ADAPTERS: usize = 16;

pub struct Server {
    app: Arc<AppState>,
    limits: StepLimits,
    epoch: u64,
    files: ServedFiles,
    swaps: Mutex<mpsc::Receiver<Swap>>,
}

impl Server {
    /// `clients` has every rank, of which the first was `checked` without a problem.
    pub async fn start(
        checked: Preflight,
        clients: Vec<Client>,
        rank: &Rank,
        settings: Settings,
    ) -> Result<Self, ShardError> {
        let Preflight { description, budgets, tokenizer } = checked;
        let mut files = ServedFiles::of(&description);
        let Description { problems, model, text: source, adapters: checked, default_adapter, .. } = description;
        let (Some(mut model), Some(tokenizer), Some(estimate), true) = (model, tokenizer, budgets, problems.is_empty())
        else {
            return Err(ShardError::Problems(problems));
        };
        let ranks = ShardedClient { clients: clients.into(), epoch: 0 };
        describe(&ranks, 1, rank, &settings, &model, &mut files).await?;
        let defaults = source.as_ref().and_then(|text| text.sampling_defaults).filter(|_| settings.generation_config);
        let defaults = settings.sampling_overrides.or(defaults.unwrap_or_default());
        log_model(&model, &tokenizer, source.and_then(|text| text.chat_template_source));
        log_sampling_defaults(&defaults);

        let loading = Instant::now();
        // A slice of a prompt cannot end inside an image whose tokens all see each other.
        let extra_logits =
            EXTRA_LOGITS.max(model.vision.as_ref().map_or(0, |vision| vision.bidirectional_tokens as usize));
        let limits = StepLimits {
            max_tokens: (estimate.prefill.tokens + estimate.rows) as u32,
            max_rows: (estimate.rows + extra_logits.min(estimate.prefill.tokens)) as u32,
            max_length: budget::requested_total(&settings.budgets, &model)?.tokens as u32,
        };
        let layout = load(&ranks, limits).await?;
        info!("Loaded {} of weights in {:.1?}", format_bytes(model.weight_bytes), loading.elapsed());
        let budgets = Budgets::new(&settings.budgets, &model, &layout)?;
        for (name, budget) in budgets.named() {
            info!("{name}: {} ({})", budget.tokens, budget.source);
        }
        if budgets.lowered_by_memory {
            warn!("There is too little memory for the model's whole context; see max total tokens above");
        }
        if let Some(states) = budgets.states {
            let (size, running) = (format_bytes(layout.state_bytes), budgets.rows.min(states.max_running()));
            info!("State slots: {} of {size} each, for up to {running} requests at once", states.slots);
        }
        WarmupResponse { backend: model.backend, limitations: model.limitations } = warm_up(&ranks, &budgets).await?;
        model.limitations.iter().for_each(|what| info!("Limit of the {} implementation: {what}", model.implementation));

        let metrics = metrics::install(&budgets, layout.page_tokens)
            .map_err(|error| Problem::new(format!("Metrics cannot be set up: {error}"), "Please report this"))?;
        metrics::add_keys(&settings.api_keys);
        // By default, adapters and images may each take a quarter of what the cache leaves.
        let share = layout.spare_bytes.saturating_sub(budgets.cache_bytes) / 4;
        let config = scheduler::SchedulerConfig {
            layout,
            pages: budgets.pages,
            states: budgets.states,
            prefill_tokens: budgets.prefill.tokens,
            token_gap: settings.token_gap,
            max_rows: budgets.rows,
            extra_logits,
            speculate: settings.longest_draft(&model, &budgets),
            drafts_under_grammars: settings.drafts_under_grammars(&model),
            has_draft_model: model.draft_model.is_some(),
            rope_switch: model.rope_switch,
        };
        let validator = Validator {
            max_input_tokens: budgets.input.tokens,
            max_total_tokens: budgets.total.tokens,
            clamp_max_new_tokens: settings.embedded,
            vocab_size: model.vocab_size,
            watermark: settings.watermark,
            defaults,
            template_variables: settings.template_variables.clone(),
            raw_logprobs: settings.raw_logprobs,
            limits: settings.limits.clone(),
        };
        let connection = ShardConnection::new(ranks);
        let (engine, running) = Engine::new(connection.clone(), config, settings.step_timeout);
        let engine = Arc::new(engine);
        tokio::spawn(running);

        let cache = |bytes, loaders| AssetCache::new(engine.clone(), connection.clone(), bytes, loaders);
        let adapter_bytes = settings.max_adapter_bytes.unwrap_or(share);
        let text = Arc::new(ModelText::new(tokenizer.into(), model.vocab_size, defaults));
        let adapters = Adapters::new(cache(adapter_bytes, ADAPTER_LOADERS), AdapterTexts::new(text.clone(), &settings));
        tokio::select! {
            registered = register(&adapters, &settings, default_adapter, checked, adapter_bytes) => registered?,
            error = connection.lost(0) => return Err(error),
        }
        let preprocessor = Preprocessor {
            tokenizer: text.tokenizer.clone(),
            validator,
            vision: model.vision.clone(),
            pooling: model.pooling.clone().map(|model| {
                Arc::new(PoolingConfig {
                    model,
                    step_tokens: budgets.prefill.tokens,
                    step_rows: budgets.rows,
                    workers: settings.validation_workers,
                })
            }),
            adapters: adapters.into(),
            images: Images::new(cache(settings.max_encoded_image_bytes.unwrap_or(share), 1), settings.images.clone())
                .into(),
            grammars: text.grammars.clone(),
            markdown_images: model.vision.is_some() && !settings.embedded,
            prefix_caching: settings.prefix_caching,
            cache_resets: Arc::default(),
            compilers: Workers::new(settings.validation_workers),
            workers: Workers::new(settings.validation_workers),
        };
        let (wanted, places) = (settings.wanted_requests(), settings.open_requests());
        if places < wanted {
            warn!(
                "The limit on open files allows only {places} open requests, not {wanted}; raise it with `ulimit -n`"
            );
        }
        let generator = Generator::new(engine, preprocessor, Places::new(places, settings.api_keys.len()), wanted);
        let (swaps, swap_requests) = Swaps::new();
        let responses = ResponseStore::new(settings.max_response_bytes);
        Ok(Self {
            app: Arc::new(AppState {
                generator,
                connection,
                memory: MemoryBudget::new(settings.max_request_bytes),
                responses,
                logged_fields: Default::default(),
                logged_models: Default::default(),
                swaps,
                requests: Default::default(),
                settings,
                model,
                budgets,
                metrics,
            }),
            limits,
            epoch: 0,
            files,
            swaps: swap_requests.into(),
        })
    }

    pub fn shards(&self) -> u32 {
        self.app.model.shards
    }

    /// Ends when the router sees the shards fail.
    pub async fn lost(&self) -> ShardError {
        self.app.connection.lost(self.epoch).await
    }

    /// Has requests wait for new shards.
    pub fn suspend(&self) {
        self.app.connection.set_down(self.epoch, ShardError::Lost("it has ended".into()));
    }

    /// Brings new shards to where the lost ones started, and has the open requests go on.
    pub async fn resume(&mut self, clients: Vec<Client>, rank: &Rank) -> Result<(), ShardError> {
        self.bring_up(clients, rank, self.files.clone()).await.inspect(|()| metrics::shards_restarted())
    }

    /// Likewise, but with the `files` that `check_swap` gave.
    pub async fn bring_up(
        &mut self,
        clients: Vec<Client>,
        rank: &Rank,
        mut files: ServedFiles,
    ) -> Result<(), ShardError> {
        let ranks = ShardedClient { clients: clients.into(), epoch: self.epoch + 1 };
        describe(&ranks, 0, rank, &self.app.settings, &self.app.model, &mut files).await?;
        load(&ranks, self.limits).await?;
        warm_up(&ranks, &self.app.budgets).await?;
        (self.epoch, self.files) = (ranks.epoch, files);
        self.app.connection.set_up(ranks);
        Ok(())
    }

    /// The next request for new weights. Safe to cancel.
    pub async fn next_swap(&self) -> Option<Swap> {
        self.swaps.lock().await.recv().await
    }

    /// Has the `first` of some new shards check the weights, while the old ones serve.
    pub async fn check_swap(&self, first: (Client, Rank), swap: &Swap) -> Result<ServedFiles, ShardError> {
        let served = (&self.app.model, &self.files, &*self.app.generator.preprocessor.tokenizer);
        check_weights(first, swap.weights.clone(), &self.app.settings, served).await
    }

    /// Holds new answers back until `finish_swap`, and waits for those that have begun. Safe to cancel.
    pub async fn drain(&self) {
        self.app.generator.engine.change_flow(|flow| flow.swapping = true);
        self.app.generator.engine.still().await;
    }

    /// Answers the request, and lets the held answers begin on whichever weights are served now.
    pub fn finish_swap(&self, Swap { weights, outcome }: Swap, result: Result<(), &[Problem]>) {
        let result = match result {
            Ok(()) => {
                info!(path = ?weights.path, "Serving new weights");
                metrics::weights_swapped();
                Ok(self.app.swaps.record(self.files.pinned.weights.clone().unwrap_or(weights)))
            }
            Err(problems) => {
                let cause = problems.first().map(Problem::to_string).unwrap_or_default();
                warn!(?cause, "The new weights are not served");
                Err(ValidationError::Refused(cause).into())
            }
        };
        self.app.generator.engine.change_flow(|flow| {
            flow.swapping = false;
            flow.weight_version += u64::from(result.is_ok());
        });
        let _ = outcome.send(result);
    }

    /// Fails every open request, and those to come.
    pub fn give_up(&self, cause: &Problem) {
        self.app.connection.give_up(cause.cause.clone());
    }

    /// Serves until `shutdown`, and then until the open requests are answered.
    pub fn serve<L, F>(
        &self,
        listener: L,
        scrapes: Option<TcpListener>,
        shutdown: F,
    ) -> impl Future<Output = ()> + use<L, F>
    where
        L: Listener,
        F: Future<Output = ()> + Send + 'static,
    {
        let app = self.app.clone();
        async move {
            let upkeep = async {
                loop {
                    tokio::time::sleep(METRICS_UPKEEP).await;
                    app.metrics.run_upkeep();
                }
            };
            let scrapes =
                futures_util::future::OptionFuture::from(scrapes.map(|port| routes::serve_metrics(app.clone(), port)));
            tokio::select! {
                () = routes::serve(app.clone(), listener, shutdown) => {}
                Some(()) = scrapes => {}
                _ = upkeep => {}
            }
        }
    }
}

fn log_model(model: &Model, tokenizer: &Tokenizer, template_source: Option<String>) {
    info!("Model: {}, {} implementation; {}", model.family, model.implementation, model.layout);
    info!("Device {}, back end {}, dtype {}", model.device, model.backend, model.dtype);
    model.quantization.iter().for_each(|how| info!("Quantization: {how}"));
    model.draft_model.iter().for_each(|draft| info!("Draft model: {}", draft.description));
    if model.shards > 1 {
        info!("Split over {} shards", model.shards);
    }
    if let Some(pooling) = &model.pooling {
        return info!("Task: {}, by {}", Task::of(Some(pooling)).name(), pooling.description);
    }
    match (tokenizer.template.error(), template_source) {
        (Some(error), _) => warn!("Chat is off: {error}"),
        (None, source) => {
            info!("Chat template: from {}", source.unwrap_or_default());
            let [calls, reasoning] = [tokenizer.chat.tool_call_parser(), tokenizer.chat.reasoning_parser()]
                .map(|name| name.unwrap_or("none found"));
            info!("Format of tool calls: {calls}; of reasoning: {reasoning}");
        }
    }
    tokenizer.chat.warning.iter().for_each(|warning| warn!("{warning}"));
    if let Some(vision) = &model.vision {
        match MediaKind::Image.of(Some(vision)) {
            Ok(_) => info!("Image processor: from {}", vision.processor_source),
            Err(error) => warn!("Serving text only: {error}"),
        }
    }
}

fn log_sampling_defaults(
    &SamplingDefaults { temperature, top_k, top_p, min_p, repetition_penalty }: &SamplingDefaults,
) {
    let top_k = top_k.map(|count| count as f64);
    let named = [
        ("temperature", temperature),
        ("top_k", top_k),
        ("top_p", top_p),
        ("min_p", min_p),
        ("repetition_penalty", repetition_penalty),
    ];
    let given: Vec<_> = named.iter().filter_map(|(name, value)| Some(format!("{name} {}", (*value)?))).collect();
    if !given.is_empty() {
        info!(
            "Sampling defaults on /v1, from generation_config.json: {} (--generation-config none turns them off, and \
             --override-generation-config sets them)",
            given.join(", ")
        );
    }
}

/// Loads the first few that fit the budget. The others load when they are first asked for.
async fn register(
    adapters: &Adapters,
    settings: &Settings,
    default: Option<AdapterInfo>,
    checked: Vec<AdapterInfo>,
    budget: u64,
) -> Result<(), Problem> {
    let failure = |name: &str, error: Error, remedy: &str| {
        Problem::new(format!("The adapter {name} does not load: {}", error.to_string().trim_end_matches('.')), remedy)
    };
    if let Some(info) = default {
        let load = async { adapters.load(adapters.register(None, info)?).await };
        load.await.map_err(|error| failure(&settings.model_id, error, "Correct it, or save it again"))?;
    }
    let mut total = 0;
    for (index, ((name, _), info)) in settings.adapters.iter().zip(checked).enumerate() {
        total += info.held_bytes;
        let preload = async {
            let handle = adapters.register(Some(name), info)?;
            if index < PRELOADED_ADAPTERS && total <= budget {
                adapters.load(handle).await?;
            }
            Ok(())
        };
        preload.await.map_err(|error| failure(name, error, "Correct it, or leave it out of --lora-adapters"))?;
    }
    if !settings.adapters.is_empty() {
        info!(
            "Adapters: {}, of {} in all; up to {} stay loaded",
            settings.adapters.len(),
            format_bytes(total),
            format_bytes(budget)
        );
    }
    if settings.adapter_api && settings.api_keys.is_empty() && !settings.embedded {
        warn!("--enable-adapter-api without --api-key lets anyone who reaches the port change the model");
    }
    Ok(())
}
