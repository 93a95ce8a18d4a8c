//! The model's tokenizer, with its chat template and EOS tokens.

use std::collections::HashMap;
use std::ops::Range;
use std::str::FromStr;
use std::sync::OnceLock;

use llguidance::toktrie::TokTrie;
use tokenizers::{Encoding, PostProcessor, Token, TruncationDirection};

use super::chat_format::ChatFormat;
use super::template::ChatTemplate;
use crate::config::ParserFlags;
use crate::types::{Account, Error, Problem, Reservation, Side, ValidationError, proto};

const CHUNK_BYTES: usize = 32 << 10;
const MAX_TOKENIZE_TOKENS: usize = 250_000;
/// What tokenizing takes: so much for each byte, or for each token if that is more.
const WORK_PER_BYTE: usize = 128;
const WORK_PER_TOKEN: usize = 400;
/// Of a token that `tokenize` gives or `detokenize` takes, with its text and its JSON.
const SPAN_BYTES: usize = 160;
/// A limit on tokens has to bound that work. So a text may have this many bytes a token, and some more in all.
const MAX_BYTES_PER_TOKEN: usize = 32;
const SPARE_BYTES: usize = 256 << 10;

/// A special token that the tokenizer adds to a text or a pair, or the place of one of those texts.
pub struct LayoutItem {
    pub text: Option<usize>,
    pub id: u32,
    pub token_type: u32,
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special_tokens: HashMap<u32, String>,
    pub template: ChatTemplate,
    pub chat: ChatFormat,
    eos_ids: Vec<u32>,
    end_of_turn_ids: Vec<u32>,
    /// For chats without tools, and with.
    markers: [Vec<u32>; 2],
    /// Built when first needed: it takes a noticeable part of a start.
    bytes: OnceLock<Vec<Vec<u8>>>,
}

/// The last place up to `byte` where `text` can be cut.
fn boundary_before(text: &str, byte: usize) -> usize {
    (0..=byte.min(text.len())).rfind(|&cut| text.is_char_boundary(cut)).unwrap_or(0)
}

/// Refuses a text of too many `bytes` for its `tokens`. Gives the most that it may have.
fn check_density(bytes: usize, tokens: usize) -> Result<usize, ValidationError> {
    let allowed = tokens * MAX_BYTES_PER_TOKEN + SPARE_BYTES;
    if bytes > allowed {
        let rule = format!("a text of at most {MAX_BYTES_PER_TOKEN} bytes a token, on average");
        return Err(ValidationError::parameter("inputs", rule, format!("{bytes} bytes for {tokens} tokens")));
    }
    Ok(allowed)
}

impl Tokenizer {
    pub fn new(config: &proto::TokenizerConfig, template_steps: u64, parsers: &ParserFlags) -> Result<Self, Problem> {
        let inner = tokenizers::Tokenizer::from_str(&config.tokenizer).map_err(|error| {
            Problem::new(format!("The router cannot read the tokenizer: {error}"), "Pass --tokenizer with another copy")
        })?;
        let added = inner.get_added_tokens_decoder().into_iter();
        let special_tokens: HashMap<_, _> =
            added.filter(|(_, token)| token.special).map(|(id, token)| (id, token.content)).collect();
        let template = ChatTemplate::new(config, template_steps);
        let chat = ChatFormat::new(&template, config.response_template.as_deref(), parsers)?;
        // Where a turn is a series of messages, the token after an answer also comes after the reasoning.
        let ends_reasoning = |&id: &u32| {
            chat.reasoning.zip(inner.id_to_token(id)).is_some_and(|(format, token)| format.close.starts_with(&token))
        };
        let after_calls =
            chat.syntax().and_then(|syntax| inner.token_to_id(syntax.stop).filter(|_| !syntax.stop.is_empty()));
        let end_of_turn_ids: Vec<_> =
            config.end_of_turn_id.filter(|id| !ends_reasoning(id)).into_iter().chain(after_calls).collect();
        let markers = [false, true].map(|with_tools| {
            let markup = chat.markup(with_tools);
            let found = special_tokens.iter().filter(|(_, text)| !text.trim().is_empty() && markup.contains(*text));
            found
                .map(|(&id, _)| id)
                .filter(|id| !config.eos_ids.contains(id) && !end_of_turn_ids.contains(id))
                .collect()
        });
        let eos_ids = config.eos_ids.clone();
        Ok(Self { inner, special_tokens, template, chat, eos_ids, end_of_turn_ids, markers, bytes: OnceLock::new() })
    }

    /// The ids of a few of the model's own markers.
    pub fn encode_markup(&self, text: &str) -> Result<Vec<u32>, ValidationError> {
        Ok(self.finish(self.inner.encode_fast(text, false), false, None)?.get_ids().to_vec())
    }

    /// The ids of `text`, or of its last `keep_last` tokens. One far beyond `limit` is refused for little work.
    pub fn encode(&self, text: &str, special: bool, keep_last: Option<usize>, limit: usize) -> Result<Vec<u32>, Error> {
        let (tail, _work) = self.bounded(text, keep_last, limit)?;
        Ok(self.finish(self.inner.encode_fast(tail, false), special, keep_last)?.get_ids().to_vec())
    }

    /// The ids of `text` with no special tokens, and their number. Of a text far beyond `limit`, only enough is read
    /// to have that many left after a cut from `side`, and the number is an estimate.
    pub fn encode_side(&self, text: &str, side: Side, limit: usize) -> Result<(Vec<u32>, usize), Error> {
        let mut bytes = CHUNK_BYTES;
        loop {
            let part = match side {
                Side::Left => &text[boundary_before(text, text.len().saturating_sub(bytes))..],
                Side::Right => &text[..boundary_before(text, bytes)],
            };
            let _work = Account::current().reserve(part.len() * WORK_PER_BYTE)?;
            let ids = self.finish(self.inner.encode_fast(part, false), false, None)?.get_ids().to_vec();
            if part.len() == text.len() || ids.len() > 2 * limit + 1000 {
                let length = if part.is_empty() { 0 } else { ids.len() * text.len() / part.len() };
                return Ok((ids, length));
            }
            let allowed = check_density(part.len(), ids.len())?;
            bytes = (4 * bytes).min(allowed + allowed / 8);
        }
    }

    /// As much of the start of `text` as has at most so many `tokens`.
    pub fn leading<'a>(&self, text: &'a str, tokens: Option<usize>) -> Result<&'a str, Error> {
        let Some(tokens) = tokens else { return Ok(text) };
        let part = &text[..boundary_before(text, CHUNK_BYTES.max(tokens.saturating_mul(16)))];
        let _work = Account::current().reserve(part.len() * WORK_PER_BYTE)?;
        let encoding = self.finish(self.inner.encode(part, false), false, None)?;
        Ok(encoding.get_offsets().get(tokens).map_or(text, |&(start, _)| &text[..boundary_before(text, start)]))
    }

    /// What the tokenizer makes of a text, or of a `pair`.
    pub fn layout(&self, pair: bool) -> Result<Vec<LayoutItem>, ValidationError> {
        // Each text is one token that no vocabulary has.
        let text = |index: u32| Encoding::from_tokens(vec![Token::new(u32::MAX - index, String::new(), (0, 0))], index);
        let laid_out = self.inner.post_process(text(0), pair.then(|| text(1)), true);
        let laid_out = laid_out.map_err(|error| ValidationError::Tokenizer(error.to_string()))?;
        let item = |(&id, &token_type): (&u32, &u32)| LayoutItem {
            text: Some((u32::MAX - id) as usize).filter(|&text| text < 2),
            id,
            token_type,
        };
        Ok(laid_out.get_ids().iter().zip(laid_out.get_type_ids()).map(item).collect())
    }

    /// Each token's id and bytes. This is how clients measure a text, so it may be well beyond `limit`.
    pub fn tokenize(
        &self,
        text: &str,
        special: bool,
        keep_last: Option<usize>,
        limit: usize,
    ) -> Result<Vec<(u32, Range<usize>)>, Error> {
        let (tail, _work) = self.bounded(text, keep_last, limit.max(MAX_TOKENIZE_TOKENS))?;
        let encoding = self.finish(self.inner.encode(tail, false), special, keep_last)?;
        Account::current().charge_answer(encoding.len() * SPAN_BYTES)?;
        let bytes = |&(start, end): &(usize, usize)| text.len() - tail.len() + start..text.len() - tail.len() + end;
        Ok(encoding.get_ids().iter().copied().zip(encoding.get_offsets().iter().map(bytes)).collect())
    }

    /// As much of the end of `text` as is needed, and the memory to tokenize that. A long text is first counted in
    /// pieces; the margin covers the few tokens by which a cut changes a count.
    fn bounded<'a>(
        &self,
        text: &'a str,
        keep_last: Option<usize>,
        limit: usize,
    ) -> Result<(&'a str, Reservation), Error> {
        let enough = 2 * keep_last.unwrap_or(limit).min(limit) + 1000;
        let (mut start, mut counted, mut tail) = (text.len(), 0, text);
        while start > CHUNK_BYTES && text.len() > enough {
            let cut = (start - CHUNK_BYTES..).find(|&cut| text.is_char_boundary(cut)).unwrap_or(start);
            counted += self.inner.encode_fast(&text[cut..start], false).map_or(0, |chunk| chunk.len());
            start = cut;
            let read = text.len() - start;
            if counted > enough && keep_last.is_some_and(|tokens| tokens <= limit) {
                tail = &text[start..];
                break;
            } else if counted > enough {
                return Err(ValidationError::InputLengthEstimate { limit, about: counted * text.len() / read }.into());
            }
            check_density(read, counted)?;
        }
        Ok((tail, Account::current().reserve((tail.len() * WORK_PER_BYTE).max(counted * WORK_PER_TOKEN))?))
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
        self.eos_ids.iter().copied().chain(self.end_of_turn_ids.iter().copied().filter(move |_| turn))
    }

    /// The special tokens that mark reasoning or calls, and so are read as text in a chat.
    pub fn markers(&self, with_tools: bool) -> &[u32] {
        &self.markers[usize::from(with_tools)]
    }

    /// By id, with a special token as its text. Where llguidance does not know the decoder, tokens are whole
    /// characters anyway.
    pub fn token_bytes(&self) -> &[Vec<u8>] {
        self.bytes.get_or_init(|| {
            let serialized = serde_json::to_value(&self.inner).unwrap_or_default();
            let mut all = llguidance::token_bytes_from_tokenizer_json(&serialized).unwrap_or_else(|_| {
                (0..self.inner.get_vocab_size(true) as u32).map(|id| self.token_text(id).into_bytes()).collect()
            });
            for (bytes, id) in all.iter_mut().zip(0..) {
                if self.is_special(id) && bytes.first() == Some(&TokTrie::SPECIAL_TOKEN_MARKER) {
                    bytes.remove(0);
                }
            }
            all
        })
    }

    /// One token's bytes, which may be part of a character.
    pub fn own_bytes(&self, id: u32) -> Vec<u8> {
        let text = self.token_text(id);
        let Some(token) =
            self.inner.id_to_token(id).filter(|token| text.contains('\u{FFFD}') && !token.contains('\u{FFFD}'))
        else {
            return text.into();
        };
        let fallback = token.strip_prefix("<0x").and_then(|hex| u8::from_str_radix(hex.strip_suffix('>')?, 16).ok());
        // A byte-level vocabulary spells a printable byte as itself, and the others in order from U+0100 on.
        let byte = |character: char| match u32::from(character).checked_sub(0x100) {
            Some(index) => (0..=0x20).chain(0x7F..=0xA0).chain([0xAD]).nth(index as usize),
            None => u8::try_from(character).ok(),
        };
        fallback.map(|byte| vec![byte]).or_else(|| token.chars().map(byte).collect()).unwrap_or_else(|| text.into())
    }

    /// Whether each id stands for the same token in both.
    pub fn has_vocabulary_of(&self, other: &Self) -> bool {
        self.inner.get_vocab(true) == other.inner.get_vocab(true)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special_tokens.contains_key(&id)
    }

    pub fn special_ids(&self) -> impl Iterator<Item = u32> {
        self.special_tokens.keys().copied()
    }

    /// As the vocabulary spells it.
    pub fn piece(&self, id: u32) -> String {
        self.inner.id_to_token(id).unwrap_or_default()
    }

    /// Of at most as many tokens as `tokenize` gives.
    pub fn detokenize(&self, ids: &[u32], limit: usize) -> Result<String, Error> {
        match limit.max(MAX_TOKENIZE_TOKENS) {
            limit if ids.len() > limit => {
                Err(ValidationError::parameter("tokens", format!("at most {limit}"), ids.len()).into())
            }
            _ => Account::current().charge_answer(ids.len() * SPAN_BYTES).map(|()| self.decode(ids)),
        }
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
