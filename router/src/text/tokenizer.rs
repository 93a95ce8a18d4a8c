//! The model's tokenizer, with its chat template and EOS tokens.

use std::collections::HashSet;
use std::ops::Range;
use std::str::FromStr;

use tokenizers::{Encoding, PostProcessor, TruncationDirection};

use super::template::ChatTemplate;
use crate::types::{Problem, ValidationError, proto};

const CHUNK_BYTES: usize = 128 << 10;
const MAX_TOKENIZE_TOKENS: usize = 250_000;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special_ids: HashSet<u32>,
    pub template: ChatTemplate,
    eos_ids: Vec<u32>,
    end_of_turn_id: Option<u32>,
}

impl Tokenizer {
    pub fn new(config: &proto::TokenizerConfig, template_steps: u64) -> Result<Self, Problem> {
        let inner = tokenizers::Tokenizer::from_str(&config.tokenizer).map_err(|error| {
            Problem::new(format!("The router cannot read the tokenizer: {error}"), "Pass --tokenizer with another copy")
        })?;
        let added = inner.get_added_tokens_decoder();
        Ok(Self {
            special_ids: added.into_iter().filter(|(_, token)| token.special).map(|(id, _)| id).collect(),
            inner,
            template: ChatTemplate::new(config, template_steps),
            eos_ids: config.eos_ids.clone(),
            end_of_turn_id: config.end_of_turn_id,
        })
    }

    /// The ids of `text`, or of its last `keep_last` tokens. One far beyond `limit` is refused for little work.
    pub fn encode(
        &self,
        text: &str,
        special: bool,
        keep_last: Option<usize>,
        limit: usize,
    ) -> Result<Vec<u32>, ValidationError> {
        let encoding = self.inner.encode_fast(self.bounded(text, keep_last, limit)?, false);
        Ok(self.finish(encoding, special, keep_last)?.get_ids().to_vec())
    }

    /// Each token's id and bytes. This is how clients measure a text, so it may be well beyond `limit`.
    pub fn tokenize(
        &self,
        text: &str,
        special: bool,
        keep_last: Option<usize>,
        limit: usize,
    ) -> Result<Vec<(u32, Range<usize>)>, ValidationError> {
        let tail = self.bounded(text, keep_last, limit.max(MAX_TOKENIZE_TOKENS))?;
        let encoding = self.finish(self.inner.encode(tail, false), special, keep_last)?;
        let bytes = |&(start, end): &(usize, usize)| text.len() - tail.len() + start..text.len() - tail.len() + end;
        Ok(encoding.get_ids().iter().copied().zip(encoding.get_offsets().iter().map(bytes)).collect())
    }

    /// As much of the end of `text` as is needed. Tokenizing takes hundreds of bytes a token, so a long text is
    /// first counted in pieces; the margin covers the few tokens by which a cut changes a count.
    fn bounded<'a>(&self, text: &'a str, keep_last: Option<usize>, limit: usize) -> Result<&'a str, ValidationError> {
        let enough = 2 * keep_last.unwrap_or(limit).min(limit) + 1000;
        let (mut start, mut counted) = (text.len(), 0);
        while start > CHUNK_BYTES && text.len() > enough {
            let cut = (start - CHUNK_BYTES..).find(|&cut| text.is_char_boundary(cut)).unwrap_or(start);
            counted += self.inner.encode_fast(&text[cut..start], false).map_or(0, |chunk| chunk.len());
            start = cut;
            if counted > enough && keep_last.is_some_and(|tokens| tokens <= limit) {
                return Ok(&text[start..]);
            } else if counted > enough {
                return Err(ValidationError::InputLengthEstimate {
                    limit,
                    about: counted * text.len() / (text.len() - start),
                });
            }
        }
        Ok(text)
    }

    /// Truncates before special tokens are added, so that a truncated prompt keeps its BOS.
    fn finish(
        &self,
        encoding: tokenizers::Result<Encoding>,
        add_special: bool,
        keep_last: Option<usize>,
    ) -> Result<Encoding, ValidationError> {
        let added = self.inner.get_post_processor().filter(|_| add_special).map_or(0, |post| post.added_tokens(false));
        let finished = encoding.and_then(|mut encoding| {
            if let Some(tokens) = keep_last {
                encoding.truncate(tokens.saturating_sub(added), 0, TruncationDirection::Left);
                encoding.take_overflowing();
            }
            self.inner.post_process(encoding, None, add_special)
        });
        finished.map_err(|error| ValidationError::Tokenizer(error.to_string()))
    }

    /// The tokens that end an answer, and with `turn` those that end an assistant's turn too.
    pub fn eos_tokens(&self, turn: bool) -> impl Iterator<Item = u32> {
        self.eos_ids.iter().copied().chain(self.end_of_turn_id.filter(|_| turn))
    }

    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// By id, in llguidance's form. Where it does not know the decoder, tokens are whole characters anyway.
    pub fn token_bytes(&self) -> Vec<Vec<u8>> {
        let serialized = serde_json::to_value(&self.inner).unwrap_or_default();
        llguidance::token_bytes_from_tokenizer_json(&serialized).unwrap_or_else(|_| {
            let bytes = |id| if self.is_special(id) { Vec::new() } else { self.token_text(id).into_bytes() };
            (0..self.inner.get_vocab_size(true) as u32).map(bytes).collect()
        })
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special_ids.contains(&id)
    }

    /// One token as it reads in the middle of a text, where decoders keep its leading space.
    pub fn token_text(&self, id: u32) -> String {
        let (once, twice) = (self.decode(&[id]), self.decode(&[id, id]));
        match twice.strip_prefix(&once) {
            Some(second) if !self.is_special(id) && second.ends_with(&once) => second.into(),
            _ => once,
        }
    }

    /// Ids beyond the tokenizer, which a padded vocabulary has, give no text.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, false).unwrap_or_default()
    }
}
