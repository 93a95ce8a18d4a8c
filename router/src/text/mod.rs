//! Between text and tokens: the tokenizer, chat templates, streaming detokenization and stop strings.

mod detokenizer;
mod python_json;
mod python_methods;
mod stop;
mod template;

use std::collections::HashSet;
use std::str::FromStr;

use tokenizers::{Encoding, PostProcessor, Tokenizer, TruncationDirection};

pub use detokenizer::Detokenizer;
pub use stop::StopMatcher;
pub use template::ChatTemplate;

use crate::error::Invalid;
use crate::{Problem, proto};

pub struct Text {
    tokenizer: Tokenizer,
    special_ids: HashSet<u32>,
    pub template: ChatTemplate,
    pub eos_ids: Vec<u32>,
    pub end_of_turn_id: Option<u32>,
}

impl Text {
    pub fn new(text: &proto::Text) -> Result<Self, Problem> {
        let tokenizer = Tokenizer::from_str(&text.tokenizer).map_err(|error| {
            Problem::new(format!("The router cannot read the tokenizer: {error}"), "Pass --tokenizer with another copy")
        })?;
        let added = tokenizer.get_added_tokens_decoder();
        Ok(Self {
            special_ids: added.into_iter().filter(|(_, token)| token.special).map(|(id, _)| id).collect(),
            tokenizer,
            template: ChatTemplate::new(text),
            eos_ids: text.eos_ids.clone(),
            end_of_turn_id: text.end_of_turn_id,
        })
    }

    pub fn encode(&self, text: &str, add_special: bool, keep_last: Option<usize>) -> Result<Vec<u32>, Invalid> {
        let encoding = self.tokenizer.encode_fast(text, false);
        Ok(self.finish(encoding, add_special, keep_last)?.get_ids().to_vec())
    }

    /// With byte offsets.
    pub fn tokenize(&self, text: &str, add_special: bool, keep_last: Option<usize>) -> Result<Encoding, Invalid> {
        self.finish(self.tokenizer.encode(text, false), add_special, keep_last)
    }

    /// Truncates before special tokens are added, so that a truncated prompt keeps its BOS.
    fn finish(
        &self,
        encoding: tokenizers::Result<Encoding>,
        add_special: bool,
        keep_last: Option<usize>,
    ) -> Result<Encoding, Invalid> {
        let added =
            self.tokenizer.get_post_processor().filter(|_| add_special).map_or(0, |post| post.added_tokens(false));
        let finished = encoding.and_then(|mut encoding| {
            if let Some(tokens) = keep_last {
                encoding.truncate(tokens.saturating_sub(added), 0, TruncationDirection::Left);
                encoding.take_overflowing();
            }
            self.tokenizer.post_process(encoding, None, add_special)
        });
        finished.map_err(|error| Invalid::Tokenizer(error.to_string()))
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special_ids.contains(&id)
    }

    /// One token as it reads in the middle of a text, where decoders keep its leading space.
    pub fn spell(&self, id: u32) -> String {
        let (once, twice) = (self.decode(&[id]), self.decode(&[id, id]));
        match twice.strip_prefix(&once) {
            Some(second) if !self.is_special(id) && second.ends_with(&once) => second.into(),
            _ => once,
        }
    }

    /// Ids beyond the tokenizer, which a padded vocabulary has, give no text.
    fn decode(&self, ids: &[u32]) -> String {
        self.tokenizer.decode(ids, false).unwrap_or_default()
    }
}
