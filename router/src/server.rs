//! Takes a shard from its first answer to serving.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tonic::Status;
use tracing::{info, warn};

use crate::adapters::Adapters;
use crate::budget::{self, Budgets};
use crate::engine::Engine;
use crate::error::Error;
use crate::generation::Generator;
use crate::grammar::Grammars;
use crate::http::{self, App, Listener};
use crate::images::{ImageLimits, Images};
use crate::intake::Intake;
use crate::limits::Limits;
use crate::proto::{
    AdapterInfo, AdapterSource, CacheLayout, DescribeRequest, Description, Model, Rank, StepLimits, WarmupRequest,
    Watermark,
};
use crate::residency::Residency;
use crate::shard::{Client, Fault, Link, Ranks};
use crate::text::Text;
use crate::validation::Validator;
use crate::{Problem, metrics, scheduler, size};

/// How often recorded samples are folded into their histograms when nobody scrapes.
const METRICS_UPKEEP: Duration = Duration::from_secs(10);

/// Tokens with logits in a step beyond one a row. A prompt's logprobs are made in slices of so many.
const EXTRA_LOGITS: usize = 64;

/// Bodies that are being read or wait to be parsed may take the memory of so many of the largest.
const BODIES_HELD: usize = 16;

const ADAPTER_LOADERS: usize = 2;
const PRELOADED_ADAPTERS: usize = 16;

#[derive(Clone)]
pub struct Settings {
    pub model_id: String,
    pub budgets: budget::Flags,
    pub limits: Limits,
    pub validation_workers: usize,
    pub speculate: usize,
    pub prefix_caching: bool,
    pub watermark: Watermark,
    pub step_timeout: Duration,
    /// For the Python API, whose prompts are a data set's: markdown in them is text, and `max_tokens` only a ceiling.
    pub embedded: bool,
    /// By name.
    pub adapters: Vec<(String, AdapterSource)>,
    pub adapter_api: bool,
    pub max_adapter_bytes: Option<u64>,
    pub images: ImageLimits,
    pub max_encoded_image_bytes: Option<u64>,
    pub api_key: Option<String>,
    pub cors_allow_origins: Vec<String>,
    /// What TGI reports of its deployment, in `x-compute-type` and `/info`.
    pub compute_type: Option<String>,
    pub docker_label: Option<String>,
}

/// All that can be known of a start before the weights are read.
pub struct Checked {
    pub description: Description,
    pub budgets: Option<Budgets>,
    text: Option<Text>,
}

impl Checked {
    pub fn failed(problems: Vec<Problem>) -> Self {
        Self { description: Description { problems, ..Description::default() }, budgets: None, text: None }
    }

    /// `None` if there is a problem.
    pub fn shards(&self) -> Option<u32> {
        Some(self.description.model.as_ref().filter(|_| self.description.problems.is_empty())?.shards)
    }

    /// Why there can be no chat, if so.
    pub fn chat_fault(&self) -> Option<&str> {
        self.text.as_ref()?.template.fault()
    }
}

fn describe_request(settings: &Settings, rank: Rank, headers_only: bool) -> DescribeRequest {
    DescribeRequest {
        headers_only,
        max_rows: (settings.budgets.rows() + EXTRA_LOGITS) as u32,
        prefill_tokens: settings.budgets.max_batch_prefill_tokens.map(|tokens| tokens as u32),
        adapters: settings.adapters.iter().map(|(_, source)| source.clone()).collect(),
        rank: Some(rank),
        revision: None,
    }
}

/// The first shard's checks and then the router's, whose problems join the description's.
pub async fn check(mut first: Client, rank: Rank, settings: &Settings, headers_only: bool) -> Result<Checked, Status> {
    let flags = &settings.budgets;
    let mut description = first.describe(describe_request(settings, rank, headers_only)).await?.into_inner();
    let Description { problems, model, text, cache, .. } = &mut description;
    let read = |text| Text::new(text, settings.limits.template_steps).map_err(|problem| problems.push(problem)).ok();
    let text = text.as_ref().and_then(read);
    let budgets = match (model, cache) {
        (Some(model), Some(layout)) => {
            Budgets::new(flags, model, layout).map_err(|problem| problems.push(problem)).ok()
        }
        _ => None,
    };
    Ok(Checked { description, budgets, text })
}

/// Has the shards from rank `from` on check their part, and makes sure that all serve the same model.
async fn describe(ranks: &Ranks, from: u32, rank: &Rank, settings: &Settings, model: &Model) -> Result<(), Fault> {
    let (rest, mut index) = (Ranks { clients: ranks.clients[from as usize..].into(), ..*ranks }, from..);
    let described = rest.each(|mut client| {
        let rank = Rank { index: index.next().unwrap_or_default(), count: Some(model.shards), ..rank.clone() };
        // The adapters have been checked. One that has gone since fails only its own requests.
        let request = DescribeRequest {
            adapters: Vec::new(),
            revision: model.sha.clone(),
            ..describe_request(settings, rank, false)
        };
        async move { client.describe(request).await }
    });
    let identity = |Model { family, dtype, vocab_size, quantization, context, device, backend, .. }: &Model| {
        // Ranks at unlike vector levels could sample unlike tokens.
        let level = backend.split(',').next().filter(|_| device == "cpu").unwrap_or("a GPU").replace('(', "at ");
        let (bits, length) = (quantization.as_ref().unwrap_or(dtype), context.as_ref().map_or(0, |c| c.length));
        format!("{family} in {bits}, with {vocab_size} tokens and {length} positions, on {level}")
    };
    for (index, Description { problems, model: found, .. }) in (from..).zip(described.await?) {
        if !problems.is_empty() {
            return Err(Fault::Problems(problems));
        }
        let (found, served) = (identity(&found.unwrap_or_default()), identity(model));
        if found != served {
            let cause = format!("Shard {index} finds another model than the one being served: {found}, not {served}");
            return Err(Problem::new(cause, "Give every host the same checkpoint and flags").into());
        }
    }
    Ok(())
}

/// The cache's layout, with the memory of the rank that has least.
async fn load(ranks: &Ranks, limits: StepLimits) -> Result<CacheLayout, Status> {
    let layouts = ranks.each(|mut client| async move { client.load(limits).await }).await?;
    Ok(layouts.into_iter().min_by_key(|layout| layout.spare_bytes / layout.page_bytes.max(1)).unwrap_or_default())
}

/// The back end that is in use afterwards.
async fn warm_up(ranks: &Ranks, pages: usize) -> Result<String, Status> {
    let request = WarmupRequest { pages: pages as u32 };
    Ok(ranks.each(|mut client| async move { client.warmup(request).await }).await?.remove(0).backend)
}

pub struct Server {
    app: Arc<App>,
    limits: StepLimits,
    epoch: u64,
}

impl Server {
    /// `clients` has every rank, of which the first was `checked` without a problem.
    pub async fn start(checked: Checked, clients: Vec<Client>, rank: &Rank, settings: Settings) -> Result<Self, Fault> {
        let Checked { description, budgets, text } = checked;
        let Description { problems, model, text: source, adapters: checked, .. } = description;
        let (Some(mut model), Some(text), Some(estimate), true) = (model, text, budgets, problems.is_empty()) else {
            return Err(Fault::Problems(problems));
        };
        let ranks = Ranks { clients: clients.into(), epoch: 0 };
        describe(&ranks, 1, rank, &settings, &model).await?;
        info!("Model: {}, {} implementation; {}", model.family, model.implementation, model.layout);
        info!("Device {}, back end {}, dtype {}", model.device, model.backend, model.dtype);
        model.quantization.iter().for_each(|how| info!("Quantization: {how}"));
        if model.shards > 1 {
            info!("Split over {} shards", model.shards);
        }
        match (text.template.fault(), source.and_then(|text| text.chat_template_source)) {
            (Some(fault), _) => warn!("Chat is off: {fault}"),
            (None, source) => info!("Chat template: from {}", source.unwrap_or_default()),
        }

        match model.vision.as_ref().map(|vision| (&vision.fault, &vision.processor_source)) {
            Some((Some(fault), _)) => warn!("Serving text only: {fault}"),
            Some((None, source)) => info!("Image processor: from {source}"),
            None => {}
        }

        let loading = Instant::now();
        // A slice of a prompt cannot end inside an image whose tokens all see each other.
        let extra_logits =
            EXTRA_LOGITS.max(model.vision.as_ref().map_or(0, |vision| vision.indivisible_tokens as usize));
        let limits = StepLimits {
            max_tokens: (estimate.prefill.tokens + estimate.rows) as u32,
            max_rows: (estimate.rows + extra_logits.min(estimate.prefill.tokens)) as u32,
            max_length: budget::wanted_total(&settings.budgets, &model)?.tokens as u32,
        };
        let layout = load(&ranks, limits).await?;
        info!("Loaded {} of weights in {:.1?}", size(model.weight_bytes), loading.elapsed());
        let budgets = Budgets::new(&settings.budgets, &model, &layout)?;
        for (name, budget) in budgets.named() {
            info!("{name}: {} ({})", budget.tokens, budget.source);
        }
        if budgets.lowered_by_memory {
            warn!("There is too little memory for the model's whole context; see max total tokens above");
        }
        model.backend = warm_up(&ranks, budgets.pages).await?;

        let metrics = metrics::install(&budgets, layout.page_tokens)
            .map_err(|error| Problem::new(format!("Metrics cannot be set up: {error}"), "Please report this"))?;
        // By default, adapters and images may each take a quarter of what the cache leaves.
        let share = layout.spare_bytes.saturating_sub(budgets.pages as u64 * layout.page_bytes) / 4;
        let config = scheduler::Config {
            layout,
            pages: budgets.pages,
            prefill_tokens: budgets.prefill.tokens,
            max_rows: budgets.rows,
            extra_logits,
            speculate: settings.speculate,
            rope_switch: model.rope_switch,
        };
        let validator = Validator {
            max_input_tokens: budgets.input.tokens,
            max_total_tokens: budgets.total.tokens,
            always_clamps: settings.embedded,
            vocab_size: model.vocab_size,
            watermark: settings.watermark,
            limits: settings.limits.clone(),
        };
        let link = Link::new(ranks);
        let (engine, running) = Engine::new(link.clone(), config, settings.step_timeout);
        let engine = Arc::new(engine);
        tokio::spawn(running);

        let residency = |bytes, loaders| Residency::new(engine.clone(), link.clone(), bytes, loaders);
        let adapter_bytes = settings.max_adapter_bytes.unwrap_or(share);
        let adapters = Adapters::new(residency(adapter_bytes, ADAPTER_LOADERS));
        tokio::select! {
            registered = register(&adapters, &settings, checked, adapter_bytes) => registered?,
            fault = link.lost(0) => return Err(fault),
        }
        let intake = Intake {
            text: Arc::new(text),
            validator,
            vision: model.vision.clone(),
            adapters,
            images: Images::new(
                residency(settings.max_encoded_image_bytes.unwrap_or(share), 1),
                settings.images.clone(),
            ),
            grammars: Grammars::new(model.vocab_size),
            markdown_images: model.vision.is_some() && !settings.embedded,
            prefix_caching: settings.prefix_caching,
            compilers: Arc::new(Semaphore::new(settings.validation_workers)),
            workers: Arc::new(Semaphore::new(settings.validation_workers)),
        };
        let generator = Generator::new(engine, intake, settings.budgets.max_concurrent_requests);
        let bodies =
            Semaphore::new(settings.limits.body_bytes.most.saturating_mul(BODIES_HELD).min(Semaphore::MAX_PERMITS));
        Ok(Self { app: Arc::new(App { generator, link, bodies, settings, model, budgets, metrics }), limits, epoch: 0 })
    }

    pub fn shards(&self) -> u32 {
        self.app.model.shards
    }

    /// Ends when the router sees the shards fail.
    pub async fn lost(&self) -> Fault {
        self.app.link.lost(self.epoch).await
    }

    /// Has requests wait for new shards.
    pub fn suspend(&self) {
        self.app.link.lower(self.epoch, Fault::Lost("it has ended".into()));
    }

    /// Brings new shards to where the lost ones started, and has the open requests go on.
    pub async fn resume(&mut self, clients: Vec<Client>, rank: &Rank) -> Result<(), Fault> {
        let ranks = Ranks { clients: clients.into(), epoch: self.epoch + 1 };
        describe(&ranks, 0, rank, &self.app.settings, &self.app.model).await?;
        load(&ranks, self.limits).await?;
        warm_up(&ranks, self.app.budgets.pages).await?;
        self.epoch = ranks.epoch;
        self.app.link.raise(ranks);
        metrics::shards_restarted();
        Ok(())
    }

    /// Fails every open request, and those to come.
    pub fn give_up(&self, cause: &Problem) {
        self.app.link.give_up(cause.cause.clone());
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
                futures_util::future::OptionFuture::from(scrapes.map(|port| http::serve_metrics(app.clone(), port)));
            tokio::select! {
                () = http::serve(app.clone(), listener, shutdown) => {}
                Some(()) = scrapes => {}
                _ = upkeep => {}
            }
        }
    }
}

/// Loads the first few that fit the budget. The others load when they are first asked for.
async fn register(
    adapters: &Adapters,
    settings: &Settings,
    checked: Vec<AdapterInfo>,
    budget: u64,
) -> Result<(), Problem> {
    let mut total = 0;
    for (index, ((name, source), info)) in settings.adapters.iter().zip(checked).enumerate() {
        total += info.bytes;
        let preload = async {
            adapters.register(name, source.clone(), info)?;
            if index < PRELOADED_ADAPTERS && total <= budget {
                adapters.load(adapters.claim(name)?).await?;
            }
            Ok(())
        };
        preload.await.map_err(|error: Error| {
            let cause = format!("The adapter {name} does not load: {}", error.to_string().trim_end_matches('.'));
            Problem::new(cause, "Correct it, or leave it out of --lora-adapters")
        })?;
    }
    if !settings.adapters.is_empty() {
        info!("Adapters: {}, of {} in all; up to {} stay loaded", settings.adapters.len(), size(total), size(budget));
    }
    if settings.adapter_api && settings.api_key.is_none() && !settings.embedded {
        warn!("--enable-adapter-api without --api-key lets anyone who reaches the port load adapters");
    }
    Ok(())
}
