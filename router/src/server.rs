//! Takes a shard from its first answer to serving.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tonic::Status;
use tracing::{info, warn};

use crate::adapters::Adapters;
use crate::budget::{self, Budgets};
use crate::engine::Engine;
use crate::error::Error;
use crate::generation::Generator;
use crate::http::{self, App};
use crate::images::{ImageLimits, Images};
use crate::intake::Intake;
use crate::proto::{AdapterInfo, AdapterSource, DescribeRequest, Description, StepLimits, WarmupRequest};
use crate::residency::Residency;
use crate::shard::Client;
use crate::text::Text;
use crate::validation::Limits;
use crate::{Problem, metrics, scheduler, size};

/// How often recorded samples are folded into their histograms when nobody scrapes.
const METRICS_UPKEEP: Duration = Duration::from_secs(10);

const ADAPTER_LOADERS: usize = 2;
const PRELOADED_ADAPTERS: usize = 16;

#[derive(Clone)]
pub struct Settings {
    pub model_id: String,
    pub budgets: budget::Flags,
    pub max_stop_sequences: usize,
    pub max_top_n_tokens: usize,
    pub max_client_batch_size: usize,
    pub validation_workers: usize,
    pub payload_limit: usize,
    /// By name.
    pub adapters: Vec<(String, AdapterSource)>,
    pub adapter_api: bool,
    pub max_adapter_bytes: Option<u64>,
    pub images: ImageLimits,
    pub max_encoded_image_bytes: Option<u64>,
    pub api_key: Option<String>,
    pub cors_allow_origins: Vec<String>,
}

pub enum StartError {
    /// Never empty; the most basic one comes first.
    Problems(Vec<Problem>),
    /// What the router saw of it. The launcher finds out why.
    ShardLost(String),
}

impl From<Problem> for StartError {
    fn from(problem: Problem) -> Self {
        Self::Problems(vec![problem])
    }
}

impl From<Status> for StartError {
    fn from(status: Status) -> Self {
        Self::ShardLost(status.to_string())
    }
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

    /// Why there can be no chat, if so.
    pub fn chat_fault(&self) -> Option<&str> {
        self.text.as_ref()?.template.fault()
    }
}

/// The shard's checks and then the router's, whose problems join the description's.
pub async fn check(client: &mut Client, settings: &Settings, headers_only: bool) -> Result<Checked, Status> {
    let (flags, adapters) = (&settings.budgets, settings.adapters.iter().map(|(_, source)| source.clone()).collect());
    let prefill_tokens = flags.max_batch_prefill_tokens.map(|tokens| tokens as u32);
    let request = DescribeRequest { headers_only, max_rows: flags.rows() as u32, prefill_tokens, adapters, rank: None };
    let mut description = client.describe(request).await?.into_inner();
    let Description { problems, model, text, cache, .. } = &mut description;
    let text = text.as_ref().and_then(|text| Text::new(text).map_err(|problem| problems.push(problem)).ok());
    let budgets = match (model, cache) {
        (Some(model), Some(layout)) => {
            Budgets::new(flags, model, layout).map_err(|problem| problems.push(problem)).ok()
        }
        _ => None,
    };
    Ok(Checked { description, budgets, text })
}

pub struct Server {
    app: Arc<App>,
    /// Ends when the shard is lost.
    pub engine: JoinHandle<Status>,
}

impl Server {
    pub async fn start(mut client: Client, settings: Settings) -> Result<Self, StartError> {
        let Checked { description, budgets, text } = check(&mut client, &settings, false).await?;
        let Description { problems, model, text: source, adapters: checked, .. } = description;
        let (Some(model), Some(text), Some(estimate), true) = (model, text, budgets, problems.is_empty()) else {
            return Err(StartError::Problems(problems));
        };
        info!("Model: {}, {} implementation; {}", model.family, model.implementation, model.layout);
        info!("Device {}, back end {}, dtype {}", model.device, model.backend, model.dtype);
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
        let limits = StepLimits {
            max_tokens: (estimate.prefill.tokens + estimate.rows) as u32,
            max_rows: estimate.rows as u32,
            max_length: budget::wanted_total(&settings.budgets, &model)?.tokens as u32,
        };
        let layout = client.load(limits).await?.into_inner();
        info!("Loaded {} of weights in {:.1?}", size(model.weight_bytes), loading.elapsed());
        let budgets = Budgets::new(&settings.budgets, &model, &layout)?;
        for (name, budget) in budgets.named() {
            info!("{name}: {} ({})", budget.tokens, budget.source);
        }
        if budgets.lowered_by_memory {
            warn!("There is too little memory for the model's whole context; see max total tokens above");
        }
        client.warmup(WarmupRequest { pages: budgets.pages as u32 }).await?;

        let metrics = metrics::install(&budgets)
            .map_err(|error| Problem::new(format!("Metrics cannot be set up: {error}"), "Please report this"))?;
        // By default, adapters and images may each take a quarter of what the cache leaves.
        let share = layout.spare_bytes.saturating_sub(budgets.pages as u64 * layout.page_bytes) / 4;
        let config = scheduler::Config {
            layout,
            pages: budgets.pages,
            prefill_tokens: budgets.prefill.tokens,
            max_rows: budgets.rows,
            rope_switch: model.rope_switch,
        };
        let limits = Limits {
            max_input_tokens: budgets.input.tokens,
            max_total_tokens: budgets.total.tokens,
            max_stop_sequences: settings.max_stop_sequences,
            max_top_n_tokens: settings.max_top_n_tokens,
            vocab_size: model.vocab_size,
        };
        let (engine, running) = Engine::new(client.clone(), config);
        let (engine, running) = (Arc::new(engine), tokio::spawn(running));

        let adapter_bytes = settings.max_adapter_bytes.unwrap_or(share);
        let adapters = Adapters::new(client.clone(), Residency::new(engine.clone(), adapter_bytes, ADAPTER_LOADERS));
        register(&adapters, &settings, checked, adapter_bytes).await?;
        let encoded = Residency::new(engine.clone(), settings.max_encoded_image_bytes.unwrap_or(share), 1);
        let intake = Intake {
            text: Arc::new(text),
            limits,
            vision: model.vision.clone(),
            adapters,
            images: Images::new(client, encoded, settings.images.clone()),
            workers: Arc::new(Semaphore::new(settings.validation_workers)),
        };
        let generator = Generator::new(engine, intake, settings.budgets.max_concurrent_requests);
        Ok(Self { app: Arc::new(App { generator, settings, model, budgets, metrics }), engine: running })
    }

    /// Serves until `shutdown`, and then until the open requests are answered.
    pub fn serve<F>(&self, listener: TcpListener, shutdown: F) -> impl Future<Output = ()> + use<F>
    where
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
            tokio::select! {
                () = http::serve(app.clone(), listener, shutdown) => {}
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
    if settings.adapter_api && settings.api_key.is_none() {
        warn!("--enable-adapter-api without --api-key lets anyone who reaches the port load adapters");
    }
    Ok(())
}
