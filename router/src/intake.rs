//! From a request to a job that the scheduler can run: its prompt tokenized, its adapter and images loaded.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::adapters::{Adapters, Claim, User};
use crate::error::Error;
use crate::images::{self, Image, Images};
use crate::prompt::{self, Composed};
use crate::proto::Vision;
use crate::request::{Job, Prompt, Request};
use crate::residency::Pin;
use crate::text::{StopMatcher, Text};
use crate::validation::{self, Limits};

pub struct Intake {
    pub text: Arc<Text>,
    pub limits: Limits,
    pub vision: Option<Vision>,
    pub adapters: Adapters,
    pub images: Images,
    pub workers: Arc<Semaphore>,
}

/// A valid request, whose adapter and images may not be loaded yet.
pub struct Accepted {
    pub job: Job,
    pub stops: StopMatcher,
    adapter: Option<Claim>,
    images: Vec<Image>,
}

/// A job, with what must stay loaded while it runs.
pub struct Ready {
    pub job: Job,
    pub stops: StopMatcher,
    pub pins: Vec<Arc<Pin>>,
    pub adapter: Option<User>,
}

impl Intake {
    pub async fn accept(self: &Arc<Self>, Request { prompt, parameters }: Request) -> Result<Accepted, Error> {
        let valid = validation::check(&parameters, &self.limits)?;
        let adapter = parameters.adapter.as_deref().map(|name| self.adapters.claim(name)).transpose()?;
        let is_chat = matches!(prompt, Prompt::Chat(_));
        let (given, text, images) = match prompt {
            Prompt::Tokens(tokens) => (tokens, String::new(), Vec::new()),
            prompt => {
                let (text, images) = self.spell_out(prompt).await?;
                (Vec::new(), text, images)
            }
        };
        self.on_worker(move |Self { text: tokenizer, limits, vision, .. }| {
            // A template writes the special tokens itself.
            let encode = || tokenizer.encode(&text, !is_chat, valid.truncate, limits.max_input_tokens);
            let tokens = if text.is_empty() { given } else { encode()? };
            let ends = tokenizer.eos_ids.iter().copied().chain(tokenizer.end_of_turn_id.filter(|_| is_chat));
            let mut job = validation::job(valid, tokens, ends.filter(|_| !parameters.ignore_eos).collect(), limits)?;
            if let Some(vision) = vision.as_ref().filter(|_| !images.is_empty()) {
                job.images = images::place(&job.prompt, &images, vision)?;
                job.indivisible_images = vision.indivisible_tokens > 0;
            }
            Ok(Accepted { job, stops: StopMatcher::new(parameters.stop, parameters.keep_stop), adapter, images })
        })
        .await
    }

    /// The text that is tokenized: templated, and with each image as its tokens.
    pub async fn spell_out(self: &Arc<Self>, prompt: Prompt) -> Result<(String, Vec<Image>), Error> {
        let composed = self.on_worker(move |Self { text, vision, .. }| match prompt {
            Prompt::Text(inputs) => Ok(prompt::from_text(&inputs, vision.as_ref())?),
            Prompt::Chat(chat) => prompt::from_chat(&chat, &text.template, vision.as_ref()),
            Prompt::Tokens(_) => Ok(Composed::default()),
        });
        let Composed { text, image_urls } = composed.await?;
        let Some(vision) = self.vision.as_ref().filter(|_| !image_urls.is_empty()) else {
            return Ok((text, Vec::new()));
        };
        let images = self.images.read(image_urls).await?;
        Ok((images::expand(&text, &images, vision)?, images))
    }

    /// May wait for memory.
    pub async fn load(&self, accepted: Accepted) -> Result<Ready, Error> {
        let Accepted { mut job, stops, adapter, images } = accepted;
        let adapter = match adapter {
            Some(claim) => Some(self.adapters.load(claim).await?),
            None => None,
        };
        let mut pins =
            if images.is_empty() { Vec::new() } else { self.images.encode(images, adapter.as_ref()).await? };
        (job.adapter, job.salt) = adapter.as_ref().map_or((None, job.salt), |lease| (Some(lease.pin.id), lease.digest));
        for (image, pin) in job.images.iter_mut().zip(&pins) {
            image.id = pin.id;
            if self.vision.as_ref().is_some_and(|vision| vision.seen_by_all) {
                job.salt = blake3::keyed_hash(&job.salt, &image.digest).into();
            }
        }
        pins.extend(adapter.as_ref().map(|lease| lease.pin.clone()));
        Ok(Ready { job, stops, pins, adapter: adapter.map(|lease| lease.user) })
    }

    /// Runs text work, which can take seconds, away from the threads that stream.
    pub async fn on_worker<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (intake, worker) = (self.clone(), self.workers.clone().acquire_owned().await);
        let finished = tokio::task::spawn_blocking(move || {
            let _busy = worker;
            work(&intake)
        });
        finished.await?
    }
}
