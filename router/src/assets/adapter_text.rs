//! The tokenizers of adapters that bring their own, or that resize the vocabulary.

use std::sync::{Arc, Mutex, Weak};

use crate::config::{ParserFlags, Settings};
use crate::grammar::GrammarCompiler;
use crate::text::Tokenizer;
use crate::types::proto::{AdapterInfo, SamplingDefaults};
use crate::types::{Problem, lock};

/// All that depends on a model's tokenizer and config files.
pub struct ModelText {
    /// Of those files. Empty for the model's own.
    key: Vec<u8>,
    pub tokenizer: Arc<Tokenizer>,
    pub vocab_size: u32,
    pub defaults: SamplingDefaults,
    pub grammars: Arc<GrammarCompiler>,
}

impl ModelText {
    pub fn new(tokenizer: Arc<Tokenizer>, vocab_size: u32, defaults: SamplingDefaults) -> Self {
        Self { key: Vec::new(), tokenizer, vocab_size, defaults, grammars: GrammarCompiler::new(vocab_size).into() }
    }
}

/// A tokenizer takes tens of megabytes, so adapters with the same files share one.
pub struct AdapterTexts {
    model: Arc<ModelText>,
    known: Mutex<Vec<Weak<ModelText>>>,
    template_steps: u64,
    parsers: ParserFlags,
    generation_config: bool,
    sampling_overrides: SamplingDefaults,
}

impl AdapterTexts {
    pub fn new(model: Arc<ModelText>, settings: &Settings) -> Self {
        Self {
            known: vec![Arc::downgrade(&model)].into(),
            model,
            template_steps: settings.limits.template_steps,
            parsers: settings.parsers.clone(),
            generation_config: settings.generation_config,
            sampling_overrides: settings.sampling_overrides,
        }
    }

    /// `None` if it is the model's. Takes the text out of `info`, and may block to parse it.
    pub fn take(&self, info: &mut AdapterInfo) -> Result<Option<Arc<ModelText>>, Problem> {
        let (key, config) = (std::mem::take(&mut info.text_key), info.text.take().unwrap_or_default());
        let vocab_size = info.vocab_size.unwrap_or(self.model.vocab_size);
        let mut known = lock(&self.known);
        known.retain(|text| text.strong_count() > 0);
        let alike: Vec<_> = known.iter().filter_map(Weak::upgrade).filter(|text| text.key == key).collect();
        if let Some(same) = alike.iter().find(|text| text.vocab_size == vocab_size) {
            return Ok(Some(same.clone()).filter(|same| !Arc::ptr_eq(same, &self.model)));
        }
        let (tokenizer, defaults) = match alike.first() {
            Some(other) => (other.tokenizer.clone(), other.defaults),
            None => (
                Tokenizer::new(&config, self.template_steps, &self.parsers)?.into(),
                self.sampling_overrides
                    .or(config.sampling_defaults.filter(|_| self.generation_config).unwrap_or_default()),
            ),
        };
        let text = Arc::new(ModelText { key, ..ModelText::new(tokenizer, vocab_size, defaults) });
        known.push(Arc::downgrade(&text));
        Ok(Some(text))
    }
}
