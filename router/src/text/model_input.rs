//! The tokens that an embedding model or a classifier reads: a text or a pair, after a prompt, cut to a length.

use serde_json::{Map, Value, json};

use super::tokenizer::{LayoutItem, Tokenizer};
use crate::types::proto::{ChatInputs, Pooling};
use crate::types::{Conversation, Error, Side};

#[derive(Debug, PartialEq)]
pub struct ModelInput {
    pub tokens: Vec<u32>,
    /// Empty unless the model reads them and one is not zero.
    pub token_types: Vec<u32>,
    /// Of all of it, before any cut. An estimate if that is far beyond the limit.
    pub whole_length: usize,
}

/// A text's tokens, or as many from one side as any input can hold.
pub struct TextTokens {
    kept: Vec<u32>,
    whole_length: usize,
}

/// Builds inputs as sentence-transformers does.
pub struct InputBuilder<'a> {
    tokenizer: &'a Tokenizer,
    pooling: &'a Pooling,
    prompt: &'a str,
    limit: usize,
    /// The side from which tokens are dropped.
    side: Side,
    /// For a text, and for a pair.
    layouts: [Vec<LayoutItem>; 2],
}

impl<'a> InputBuilder<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        pooling: &'a Pooling,
        prompt: &'a str,
        (limit, side): (usize, Side),
    ) -> Result<Self, Error> {
        let layouts = [tokenizer.layout(false)?, tokenizer.layout(true)?];
        Ok(Self { tokenizer, pooling, prompt, limit, side, layouts })
    }

    pub fn tokens(&self, given: &[u32]) -> ModelInput {
        ModelInput { tokens: self.side.cut(given, self.limit).into(), token_types: vec![], whole_length: given.len() }
    }

    /// A text by itself, or the first of a pair.
    pub fn first(&self, text: &str) -> Result<TextTokens, Error> {
        self.encode(&format!("{}{text}", self.prompt))
    }

    /// `first` is `self.first(texts.0)`, which many pairs may share. The second text keeps at most `second_limit` tokens.
    pub fn build(
        &self,
        texts: (&str, Option<&str>),
        first: &TextTokens,
        second_limit: Option<usize>,
    ) -> Result<ModelInput, Error> {
        if let Some(chat) = &self.pooling.chat {
            let second = texts.1.map(|text| self.tokenizer.leading(text, second_limit)).transpose()?;
            return self.templated(chat, (texts.0, second));
        }
        let mut second = texts.1.map(|text| self.encode(text)).transpose()?;
        if let Some((second, limit)) = second.as_mut().zip(second_limit) {
            second.kept = self.side.cut(&second.kept, limit).into();
            second.whole_length = second.whole_length.min(limit);
        }
        let layout = &self.layouts[usize::from(second.is_some())];
        let parts = [Some(first), second.as_ref()];
        let lengths = parts.map(|part| part.map_or(0, |part| part.whole_length));
        let special = layout.iter().filter(|item| item.text.is_none()).count();
        let kept = longest_first(lengths, self.limit.saturating_sub(special));
        let (mut tokens, mut token_types) = (Vec::new(), Vec::new());
        for item in layout {
            match item.text.and_then(|text| Some((parts[text]?, kept[text]))) {
                Some((part, count)) => tokens.extend(self.side.cut(&part.kept, count)),
                None => tokens.push(item.id),
            }
            token_types.resize(tokens.len(), item.token_type);
        }
        if !self.pooling.token_types || token_types.iter().all(|&token_type| token_type == 0) {
            token_types = Vec::new();
        }
        Ok(ModelInput { tokens, token_types, whole_length: special + lengths[0] + lengths[1] })
    }

    /// The tokens that pooling passes over: the prompt's and the special ones before it, if the model says so.
    pub fn skipped_tokens(&self) -> Result<usize, Error> {
        if self.prompt.is_empty() || !self.pooling.skips_prompt || self.pooling.chat.is_some() {
            return Ok(0);
        }
        let tokens = self.build(("", None), &self.first("")?, None)?.tokens;
        Ok(tokens.len() - usize::from(tokens.last().is_some_and(|&last| self.tokenizer.is_special(last))))
    }

    fn encode(&self, text: &str) -> Result<TextTokens, Error> {
        let (tokens, whole_length) = self.tokenizer.encode_side(text, self.side, self.limit)?;
        Ok(TextTokens { kept: self.side.cut(&tokens, self.limit).into(), whole_length })
    }

    /// A cut leaves what the template writes around the texts, since the model reads its answer from there.
    fn templated(&self, chat: &ChatInputs, texts: (&str, Option<&str>)) -> Result<ModelInput, Error> {
        let TextTokens { kept: mut tokens, whole_length } = self.encode(&self.render(chat, texts)?)?;
        if whole_length > self.limit {
            let probe = |text| {
                Ok::<_, Error>(self.tokenizer.encode_markup(&self.render(chat, (text, texts.1.map(|_| text)))?)?)
            };
            let (one, other) = (probe("a")?, probe("0 1")?);
            let same = |(one, other): &(&u32, &u32)| one == other;
            match self.side {
                Side::Right => {
                    let count = one.iter().rev().zip(other.iter().rev()).take_while(same).count().min(tokens.len());
                    tokens.splice(tokens.len() - count.., one[one.len() - count..].iter().copied());
                }
                Side::Left => {
                    let count = one.iter().zip(&other).take_while(same).count().min(tokens.len());
                    tokens[..count].copy_from_slice(&one[..count]);
                }
            }
        }
        Ok(ModelInput { tokens, token_types: vec![], whole_length })
    }

    fn render(&self, chat: &ChatInputs, texts: (&str, Option<&str>)) -> Result<String, Error> {
        let message = |role: &str, text: &str| match chat.content_parts {
            true => json!({"role": role, "content": [{"type": "text", "text": text}]}),
            false => json!({"role": role, "content": text}),
        };
        let mut messages = Vec::from_iter((!self.prompt.is_empty()).then(|| message("system", self.prompt)));
        match texts {
            (text, None) => messages.push(message("user", text)),
            (query, Some(document)) => messages.extend([message("query", query), message("document", document)]),
        }
        let variables: Map<String, Value> = serde_json::from_str(&chat.variables).unwrap_or_default();
        self.tokenizer.template.render(messages, &Conversation { variables, ..Conversation::default() })
    }
}

/// How many of two texts' tokens fit into `room`. As in `tokenizers`, the longer text gives way first.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}

#[cfg(test)]
mod tests {
    use tokenizers::utils::truncation::{TruncationParams, truncate_encodings};
    use tokenizers::{Encoding, Token};

    use super::longest_first;

    #[test]
    fn a_pair_is_cut_as_the_tokenizers_library_cuts_it() {
        let encoding = |length| Encoding::from_tokens(vec![Token::new(0, String::new(), (0, 0)); length], 0);
        for (first, second, room) in (0..1000).map(|case| (case % 10, case / 10 % 10, 1 + case / 100)) {
            let params = TruncationParams { max_length: room, ..TruncationParams::default() };
            let (one, other) = truncate_encodings(encoding(first), Some(encoding(second)), &params).unwrap();
            assert_eq!(
                longest_first([first, second], room),
                [one.len(), other.unwrap().len()],
                "{first} {second} {room}"
            );
        }
    }
}
