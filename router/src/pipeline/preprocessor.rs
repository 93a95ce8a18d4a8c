//! From a request to a job that the scheduler can run: its prompt tokenized, its adapter and images loaded.

use std::sync::Arc;

use llguidance::Matcher;
use tokio::sync::Semaphore;

use super::prompt::{self, Composed};
use super::validation::Validator;
use crate::assets::{Adapters, Claim, Image, Images, Resident, User, images};
use crate::grammar::Grammars;
use crate::text::{StopMatcher, Text, tags};
use crate::types::proto::Vision;
use crate::types::{Error, Job, Prompt, Request};

pub struct Intake {
    pub text: Arc<Text>,
    pub validator: Validator,
    pub vision: Option<Vision>,
    pub adapters: Adapters,
    pub images: Images,
    pub grammars: Grammars,
    /// Whether `![](URL)` in a text is an image.
    pub markdown_images: bool,
    pub prefix_caching: bool,
    pub workers: Arc<Semaphore>,
    /// Apart, so that slow grammars hold up no request without one.
    pub compilers: Arc<Semaphore>,
}

/// A prompt as the model reads it.
pub struct Opening {
    pub tokens: Vec<u32>,
    /// Empty if it was given as tokens.
    pub text: String,
    /// Whether the answer starts inside the model's reasoning.
    pub reasoning: bool,
}

/// What decides an answer's text, beside its job.
pub struct Rules {
    pub opening: Arc<Opening>,
    pub stops: StopMatcher,
    pub grammar: Option<Matcher>,
    pub grammar_begins_after: Option<u32>,
}

/// A valid request, whose adapter and images may not be loaded yet.
pub struct Accepted {
    job: Job,
    rules: Rules,
    adapter: Option<Claim>,
    images: Vec<Image>,
}

/// A job, with what must stay loaded while it runs.
pub struct Ready {
    pub job: Job,
    pub rules: Rules,
    pub residents: Vec<Arc<Resident>>,
    pub adapter: Option<User>,
}

impl Intake {
    pub async fn accept(self: &Arc<Self>, Request { prompt, parameters }: Request) -> Result<Accepted, Error> {
        let valid = self.validator.check(&parameters)?;
        let adapter = parameters.adapter.as_deref().map(|name| self.adapters.claim(name)).transpose()?;
        let (is_chat, special) = (matches!(prompt, Prompt::Chat(_)), prompt.needs_special_tokens());
        let (given, text, images) = match prompt {
            Prompt::Tokens(tokens) => (tokens, String::new(), Vec::new()),
            prompt => {
                let (text, images) = self.spell_out(prompt).await?;
                (Vec::new(), text, images)
            }
        };
        let (grammar, constrained) = (parameters.grammar.clone(), parameters.grammar.is_some());
        let tokenized = self.on_worker(move |Self { text: tokenizer, validator, vision, .. }| {
            let encode = || tokenizer.encode(&text, special, valid.truncate, validator.max_input_tokens);
            let tokens = if text.is_empty() { given } else { encode()? };
            // A grammar's mask lets any of the model's ends come.
            let ends = tokenizer.ends(is_chat || constrained).filter(|_| !parameters.ignore_eos);
            let mut job = validator.job(valid, tokens, ends)?;
            if let Some(vision) = vision.as_ref().filter(|_| !images.is_empty()) {
                job.images = images::place(&job.prompt, &images, vision)?;
                job.indivisible_images = vision.indivisible_tokens > 0;
            }
            // Reasoning that the template has opened comes before the grammar, if one token marks its end.
            let opened = is_chat && text.trim_end().ends_with(tags::OPEN);
            let grammar_begins_after = tokenizer.id_of(tags::CLOSE).filter(|_| opened);
            let reasoning = opened && (!constrained || grammar_begins_after.is_some());
            let rules = Rules {
                opening: Arc::new(Opening { tokens: job.prompt.clone(), text, reasoning }),
                stops: StopMatcher::new(parameters.stop, parameters.keep_stop),
                grammar: None,
                grammar_begins_after,
            };
            Ok(Accepted { job, rules, adapter, images })
        });
        let mut accepted = tokenized.await?;
        // Last, as it can cost the most.
        if let Some(grammar) = grammar {
            let compile = move |Self { grammars, text, validator, .. }: &Self| {
                Ok(grammars.compile(&grammar, text, &validator.limits)?)
            };
            accepted.rules.grammar = Some(self.on(&self.compilers, compile).await?);
        }
        Ok(accepted)
    }

    /// The text that is tokenized: templated, and with each image as its tokens.
    pub async fn spell_out(self: &Arc<Self>, prompt: Prompt) -> Result<(String, Vec<Image>), Error> {
        let Composed { text, image_urls } = match prompt {
            Prompt::Text(text) if !self.markdown_images => return Ok((text, Vec::new())),
            prompt => {
                let compose = |Self { text, vision, markdown_images, .. }: &Self| {
                    prompt::compose(prompt, text, vision.as_ref(), *markdown_images)
                };
                self.on_worker(compose).await?
            }
        };
        let Some(vision) = self.vision.as_ref().filter(|_| !image_urls.is_empty()) else {
            return Ok((text, Vec::new()));
        };
        let images = self.images.read(image_urls).await?;
        Ok((images::expand(&text, &images, vision)?, images))
    }

    /// May wait for memory.
    pub async fn load(&self, accepted: Accepted) -> Result<Ready, Error> {
        let Accepted { mut job, rules, adapter, images } = accepted;
        let adapter = match adapter {
            Some(claim) => Some(self.adapters.load(claim).await?),
            None => None,
        };
        let mut residents =
            if images.is_empty() { Vec::new() } else { self.images.encode(images, adapter.as_ref()).await? };
        if let Some(lease) = &adapter {
            (job.adapter, job.salt) = (Some(lease.resident.pin.id), lease.digest);
        }
        for (image, resident) in job.images.iter_mut().zip(&residents) {
            image.id = resident.pin.id;
            if self.vision.as_ref().is_some_and(|vision| vision.seen_by_all) {
                job.salt = blake3::keyed_hash(&job.salt, &image.digest).into();
            }
        }
        if !self.prefix_caching {
            job.salt = rand::random();
        }
        residents.extend(adapter.as_ref().map(|lease| lease.resident.clone()));
        Ok(Ready { job, rules, residents, adapter: adapter.map(|lease| lease.user) })
    }

    /// Runs text work, which can take seconds, away from the threads that stream.
    pub async fn on_worker<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.on(&self.workers, work).await
    }

    async fn on<T: Send + 'static>(
        self: &Arc<Self>,
        workers: &Arc<Semaphore>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (intake, worker) = (self.clone(), workers.clone().acquire_owned().await);
        let finished = tokio::task::spawn_blocking(move || {
            let _busy = worker;
            work(&intake)
        });
        finished.await?
    }
}
