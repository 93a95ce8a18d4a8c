//! Turns tokens into text as they come, in whole characters.

use std::sync::Arc;

use super::tokenizer::Tokenizer;

/// A token's text depends on those before it: they decide its leading space, and may begin its character.
const PROMPT_CONTEXT: usize = 8;
/// A run of bytes that never becomes a character is let through after this many tokens.
const MAX_PENDING: usize = 32;

pub struct Detokenizer {
    tokenizer: Arc<Tokenizer>,
    /// Context whose text has been given out, then tokens whose text has not.
    ids: Vec<u32>,
    context_length: usize,
    context_text: String,
}

impl Detokenizer {
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32]) -> Self {
        // The shortest end of the prompt that is whole characters.
        let ends = (1..=PROMPT_CONTEXT.min(prompt.len())).map(|length| &prompt[prompt.len() - length..]);
        let mut decoded = ends.map(|ids| (ids.to_vec(), tokenizer.decode(ids)));
        let (ids, context_text) =
            decoded.find(|(_, text)| !text.contains(char::REPLACEMENT_CHARACTER)).unwrap_or_default();
        Self { tokenizer, context_length: ids.len(), ids, context_text }
    }

    pub fn push(&mut self, id: u32) -> String {
        self.ids.push(id);
        let decoded = self.tokenizer.decode(&self.ids);
        let incomplete = decoded.ends_with(char::REPLACEMENT_CHARACTER) || decoded == self.context_text;
        if incomplete && self.ids.len() - self.context_length < MAX_PENDING {
            return String::new();
        }
        self.take(decoded)
    }

    /// What is left at the end, whole or not.
    pub fn flush(&mut self) -> String {
        self.take(self.tokenizer.decode(&self.ids))
    }

    fn take(&mut self, decoded: String) -> String {
        self.ids.drain(..self.context_length);
        self.context_length = self.ids.len();
        let before = std::mem::replace(&mut self.context_text, self.tokenizer.decode(&self.ids));
        // A stray byte spoils a byte-fallback decoder's whole run, context included.
        decoded.strip_prefix(&before).unwrap_or(&self.context_text).into()
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};
    use serde_json::json;

    use super::*;
    use crate::types::proto;

    /// Llama 2's kind: `▁` for spaces, the first of them stripped, and bytes for what has no token.
    fn sentencepiece() -> Arc<Tokenizer> {
        let tokens = (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(["▁", "▁a", "b"].map(String::from));
        let vocab: serde_json::Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
        let tokenizer = json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ]},
        });
        Arc::new(
            Tokenizer::new(
                &proto::TokenizerConfig { tokenizer: tokenizer.to_string(), ..Default::default() },
                0,
                &Default::default(),
            )
            .unwrap(),
        )
    }

    fn pieces(tokenizer: &Arc<Tokenizer>, prompt: &[u32], ids: &[u32]) -> Vec<String> {
        let mut detokenizer = Detokenizer::new(tokenizer.clone(), prompt);
        let mut pieces: Vec<String> = ids.iter().map(|&id| detokenizer.push(id)).collect();
        pieces.push(detokenizer.flush());
        pieces
    }

    #[test]
    fn pieces_are_whole_characters_and_join_to_the_text() {
        let tokenizer = sentencepiece();
        let bytes = |text: &str| text.bytes().map(u32::from).collect::<Vec<_>>();
        let units = [(vec![256], " "), (vec![257], " a"), (vec![258], "b"), (bytes("中"), "中"), (bytes("🦀"), "🦀")];
        let mut random = StdRng::seed_from_u64(0);
        for _ in 0..300 {
            let chosen: Vec<_> = (0..12).map(|_| &units[random.random_range(0..units.len())]).collect();
            let ids: Vec<u32> = chosen[1..].iter().flat_map(|(ids, _)| ids.clone()).collect();
            let expected: String = chosen[1..].iter().map(|(_, text)| *text).collect();
            assert_eq!(pieces(&tokenizer, &chosen[0].0, &ids).concat(), expected);
        }
    }

    #[test]
    fn broken_bytes_are_let_through_and_spoil_nothing_else() {
        let tokenizer = sentencepiece();
        assert_eq!(pieces(&tokenizer, &[258], &[0xE4, 0xB8, 0xAD, 0xFF, 257, 0xE4]).concat(), "中\u{FFFD} a\u{FFFD}");
        let endless = pieces(&tokenizer, &[258], &[0xFF; 100]);
        assert!(!endless[MAX_PENDING - 1].is_empty());
        assert_eq!(endless.concat().chars().count(), 100);
    }

    #[test]
    fn a_token_alone_is_spelled_with_its_space() {
        assert_eq!([257, 258, 999].map(|id| sentencepiece().token_text(id)), [" a", "b", ""]);
        assert_eq!([257, 0xE4].map(|id| sentencepiece().own_bytes(id)), [b" a".to_vec(), vec![0xE4]]);
    }
}
