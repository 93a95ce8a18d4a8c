//! From a request to a job that the scheduler can run: its prompt tokenized, its adapter and images loaded.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::prompt::{self, RenderedPrompt};
use super::validation::Validator;
use super::workers::Workers;
use crate::assets::{AdapterHandle, Adapters, Image, Images, LoadedAdapter, LoadedAsset, UsageGuard, images};
use crate::grammar::{Constraint, GrammarCompiler};
use crate::text::reasoning::Start;
use crate::text::{Opening, StopMatcher, Tokenizer};
use crate::types::proto::{Pooling, Vision};
use crate::types::{Account, Error, Job, Parameters, Prompt, Request, Task, ValidationError};

/// What a server of an embedding model or a classifier needs beside a generator's.
pub struct PoolingConfig {
    pub model: Pooling,
    pub step_tokens: usize,
    pub step_rows: usize,
    pub workers: usize,
}

#[derive(Clone)]
pub struct Preprocessor {
    pub tokenizer: Arc<Tokenizer>,
    pub validator: Validator,
    pub vision: Option<Vision>,
    /// For a model that does not generate.
    pub pooling: Option<Arc<PoolingConfig>>,
    pub adapters: Arc<Adapters>,
    pub images: Arc<Images>,
    pub grammars: Arc<GrammarCompiler>,
    /// Whether `![](URL)` in a text is an image.
    pub markdown_images: bool,
    pub prefix_caching: bool,
    /// Counts the resets of the prefix cache. It is part of every page's hash.
    pub cache_resets: Arc<AtomicU64>,
    pub workers: Workers,
    /// Apart, so that slow grammars hold up no request without one.
    pub compilers: Workers,
}

/// A prompt after templating and tokenization.
pub struct TokenizedPrompt {
    pub tokens: Vec<u32>,
    /// Empty if it was given as tokens, or if it may have been truncated and no answer repeats it.
    pub text: String,
    /// The adapter's, if that has its own. The answer is read with it too.
    pub tokenizer: Arc<Tokenizer>,
}

/// What decides an answer's text, beside its job.
pub struct OutputConfig {
    pub prompt: Arc<TokenizedPrompt>,
    pub stops: StopMatcher,
    /// Tokens that end the answer, but not the reasoning before it. The job does not know them.
    pub stop_token_ids: Vec<u32>,
    /// `None` outside chat.
    pub opening: Option<Opening>,
    /// Special tokens that are read as text.
    pub markers: Vec<u32>,
    pub constraint: Option<Constraint>,
}

/// A valid request, whose adapter and images may not be loaded yet.
pub struct ValidRequest {
    job: Job,
    output_config: OutputConfig,
    adapter: Option<AdapterHandle>,
    images: Vec<Image>,
}

/// A job, with what must stay loaded while it runs.
pub struct LoadedRequest {
    pub job: Job,
    pub output_config: OutputConfig,
    pub assets: Vec<Arc<LoadedAsset>>,
    pub adapter: Option<UsageGuard>,
}

impl Preprocessor {
    /// The preprocessor for an adapter's requests, which has its tokenizer, template and sampling defaults.
    pub fn for_adapter(self: &Arc<Self>, name: Option<&str>) -> Result<Arc<Self>, ValidationError> {
        Ok(self.with_text_of(self.adapters.acquire(name)?.as_ref()))
    }

    pub(super) fn with_text_of(self: &Arc<Self>, adapter: Option<&AdapterHandle>) -> Arc<Self> {
        let Some(text) = adapter.and_then(AdapterHandle::text) else { return self.clone() };
        let validator = Validator { vocab_size: text.vocab_size, defaults: text.defaults, ..self.validator.clone() };
        Arc::new(Self {
            tokenizer: text.tokenizer.clone(),
            grammars: text.grammars.clone(),
            validator,
            ..Self::clone(self)
        })
    }

    /// `Validator::with_defaults`, with those of the adapter that the request names.
    pub fn with_defaults(self: &Arc<Self>, given: Parameters) -> Result<Parameters, ValidationError> {
        Ok(self.for_adapter(given.adapter.as_deref())?.validator.with_defaults(given))
    }

    /// Later requests find none of the pages that are cached now, which are then the first to be reused.
    pub fn reset_prefix_cache(&self) {
        self.cache_resets.fetch_add(1, Ordering::Relaxed);
    }

    pub async fn validate(self: &Arc<Self>, request: Request) -> Result<ValidRequest, Error> {
        if self.task() != Task::Generate {
            return Err(ValidationError::Refused(self.task().refusal()).into());
        }
        let adapter = self.adapters.acquire(request.parameters.adapter.as_deref())?;
        self.with_text_of(adapter.as_ref()).validate_with(request, adapter).await
    }

    async fn validate_with(
        self: &Arc<Self>,
        Request { prompt, parameters }: Request,
        adapter: Option<AdapterHandle>,
    ) -> Result<ValidRequest, Error> {
        let valid = self.validator.check(&parameters)?;
        let (request, markers) = match &prompt {
            Prompt::Chat(chat) => (
                Some(self.tokenizer.chat.opening_request(chat)),
                self.tokenizer.markers(!chat.tools.is_empty()).to_vec(),
            ),
            _ => (None, Vec::new()),
        };
        let (is_chat, special) = (request.is_some(), prompt.needs_special_tokens());
        let (given, text, images) = match prompt {
            Prompt::Tokens(tokens) => (tokens, String::new(), Vec::new()),
            prompt => {
                let (text, images) = self.render(prompt).await?;
                (Vec::new(), text, images)
            }
        };
        let grammar = parameters.grammar.clone();
        let constrained = grammar.as_ref().is_some_and(|grammar| grammar.covers_answer());
        let tokenized = self.on_worker(move |Self { tokenizer, validator, vision, .. }| {
            let encode = || tokenizer.encode(&text, special, valid.truncate, validator.max_input_tokens);
            let tokens = if text.is_empty() { given } else { encode()? };
            // A grammar's mask lets any of the model's EOS tokens come.
            let eos_tokens = tokenizer.eos_tokens(is_chat || constrained).filter(|_| !parameters.ignore_eos);
            let keeps_text = valid.truncate.is_none() || parameters.wants_prompt_text;
            let mut job = validator.job(valid, tokens, eos_tokens)?;
            job.cache_salt = parameters.cache_salt;
            if let Some(vision) = vision.as_ref().filter(|_| !images.is_empty()) {
                job.images = images::place(&job.prompt, &images, vision)?;
                job.bidirectional_images = vision.bidirectional_tokens > 0;
            }
            let opening = request.map(|request| tokenizer.chat.opening(&request, &text, constrained));
            let may_reason = opening
                .is_some_and(|opening| opening.start == Start::InReasoning || tokenizer.chat.reasoning.is_some());
            let mut stop_token_ids = parameters.stop_token_ids;
            stop_token_ids.retain(|&id| may_reason && !tokenizer.eos_tokens(true).any(|eos| eos == id));
            job.eos_ids.retain(|id| !stop_token_ids.contains(id));
            let account = Account::current();
            account.charge(StopMatcher::bytes(&parameters.stop))?;
            let text = if keeps_text {
                text
            } else {
                account.remove_input(text.len());
                String::new()
            };
            let output_config = OutputConfig {
                prompt: Arc::new(TokenizedPrompt { tokens: job.prompt.clone(), text, tokenizer: tokenizer.clone() }),
                stops: StopMatcher::new(parameters.stop, parameters.keep_stop),
                stop_token_ids,
                opening,
                markers,
                constraint: None,
            };
            Ok(ValidRequest { job, output_config, adapter, images })
        });
        let mut validated = tokenized.await?;
        // Last, as it can cost the most.
        let (opening, markers) = (validated.output_config.opening, validated.output_config.markers.clone());
        if grammar.is_some() || opening.is_some_and(|opening| opening.budget.is_some()) {
            let compile = move |Self { grammars, tokenizer, validator, .. }: &Self| {
                let matchers = grammar.map(|grammar| grammars.compile(&grammar, opening, tokenizer, &validator.limits));
                let (matchers, vocab_size) = (matchers.transpose()?.unwrap_or_default(), validator.vocab_size as usize);
                Ok(Constraint::new(matchers, tokenizer.clone(), vocab_size, opening, &markers)?)
            };
            validated.output_config.constraint = Some(self.run_blocking(&self.compilers, compile).await?);
        }
        Ok(validated)
    }

    /// The text that is tokenized: templated, and with each image as its tokens.
    pub async fn render(self: &Arc<Self>, prompt: Prompt) -> Result<(String, Vec<Image>), Error> {
        let RenderedPrompt { text, image_urls } = match prompt {
            Prompt::Text(text) if !self.markdown_images => return Ok((text, Vec::new())),
            prompt => {
                let render = |Self { tokenizer, vision, markdown_images, .. }: &Self| {
                    prompt::render(prompt, tokenizer, vision.as_ref(), *markdown_images)
                };
                self.on_worker(render).await?
            }
        };
        // A template can write more than it was given.
        let account = Account::current();
        account.add_input(text.len().saturating_sub(account.input_bytes()))?;
        let Some(vision) = self.vision.as_ref().filter(|_| !image_urls.is_empty()) else {
            return Ok((text, Vec::new()));
        };
        let images = self.images.read(image_urls).await?;
        Ok(images::expand(&text, images, vision)?)
    }

    /// May wait for memory.
    pub async fn load(&self, validated: ValidRequest) -> Result<LoadedRequest, Error> {
        let ValidRequest { mut job, output_config, adapter, images } = validated;
        let adapter = match adapter {
            Some(handle) => Some(self.adapters.load(handle).await?),
            None => None,
        };
        let mut assets =
            if images.is_empty() { Vec::new() } else { self.images.encode(images, adapter.as_ref()).await? };
        self.bind(&mut job, adapter.as_ref());
        for (image, asset) in job.images.iter_mut().zip(&assets) {
            image.id = asset.pin.id;
            if self.vision.as_ref().is_some_and(|vision| vision.affects_all_tokens) {
                job.cache_salt = blake3::keyed_hash(&job.cache_salt, &image.digest).into();
            }
        }
        assets.extend(adapter.as_ref().map(|loaded| loaded.asset.clone()));
        Ok(LoadedRequest { job, output_config, assets, adapter: adapter.map(|loaded| loaded.guard) })
    }

    /// Gives a job its adapter, and keeps it from the cached pages that it must not share.
    pub(super) fn bind(&self, job: &mut Job, adapter: Option<&LoadedAdapter>) {
        if let Some(loaded) = adapter {
            job.adapter = Some(loaded.asset.pin.id);
            job.cache_salt = blake3::keyed_hash(&job.cache_salt, &loaded.digest).into();
        }
        let resets = self.cache_resets.load(Ordering::Relaxed);
        job.cache_salt = match self.prefix_caching {
            true => blake3::keyed_hash(&job.cache_salt, &resets.to_le_bytes()).into(),
            false => rand::random(),
        };
    }

    /// Runs text work, which can take seconds, away from the threads that stream.
    pub async fn on_worker<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.run_blocking(&self.workers, work).await
    }

    async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        workers: &Workers,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let preprocessor = self.clone();
        workers.run(move || work(&preprocessor)).await
    }
}
