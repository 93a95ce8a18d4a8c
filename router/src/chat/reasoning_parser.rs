//! Tells a thinking model's reasoning from its answer, as the text streams.

use crate::text::tags::{THINK_CLOSE, THINK_OPEN, partial_tag_len};

#[derive(PartialEq)]
enum State {
    /// Reasoning may yet be opened.
    Start,
    Reasoning,
    /// Past the reasoning, in the white space before the answer.
    Between,
    Answer,
}

pub struct ReasoningParser {
    state: State,
    /// What may turn out to be a tag, or the white space around one.
    buffer: String,
    has_reasoned: bool,
}

impl ReasoningParser {
    /// `opened` if the prompt ends with the opening tag.
    pub fn new(opened: bool) -> Self {
        Self { state: if opened { State::Reasoning } else { State::Start }, buffer: String::new(), has_reasoned: false }
    }

    /// The reasoning and the answer that are certain by now. With `last`, nothing stays buffered.
    pub fn push(&mut self, text: &str, last: bool) -> (String, String) {
        self.buffer += text;
        let mut reasoning = String::new();
        if self.state == State::Start {
            let start = self.buffer.trim_start();
            if let Some(rest) = start.strip_prefix(THINK_OPEN) {
                (self.buffer, self.state) = (rest.into(), State::Reasoning);
            } else if last || !THINK_OPEN.starts_with(start) {
                self.state = State::Answer;
            }
        }
        if self.state == State::Reasoning {
            if !self.has_reasoned {
                self.buffer = self.buffer.trim_start().into();
            }
            if let Some((before, after)) = self.buffer.split_once(THINK_CLOSE) {
                (reasoning, self.buffer, self.state) = (before.trim_end().into(), after.into(), State::Between);
            } else {
                let certain = self.buffer.len() - if last { 0 } else { partial_tag_len(&self.buffer, THINK_CLOSE) };
                reasoning = self.buffer.drain(..self.buffer[..certain].trim_end().len()).collect();
            }
            self.has_reasoned |= !reasoning.is_empty();
        }
        if self.state == State::Between {
            self.buffer = self.buffer.trim_start().into();
            if !self.buffer.is_empty() {
                self.state = State::Answer;
            }
        }
        (reasoning, if self.state == State::Answer { std::mem::take(&mut self.buffer) } else { String::new() })
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn split(opened: bool, pieces: &[&str]) -> (String, String) {
        let mut reasoning_parser = ReasoningParser::new(opened);
        pieces.iter().enumerate().map(|(index, piece)| reasoning_parser.push(piece, index + 1 == pieces.len())).unzip()
    }

    #[test]
    fn only_a_tag_at_the_start_or_in_the_prompt_opens_reasoning() {
        let pair = |reasoning: &str, answer: &str| (reasoning.to_owned(), answer.to_owned());
        assert_eq!(split(false, &["\n<think>\na b\n</think>\n\nc "]), pair("a b", "c "));
        assert_eq!(split(true, &["a</think>c</think>"]), pair("a", "c</think>"));
        assert_eq!(split(true, &["a </thi"]), pair("a </thi", ""));
        assert_eq!(split(false, &[" a <think>b</think>"]), pair("", " a <think>b</think>"));
        assert_eq!(split(false, &["<thi"]), pair("", "<thi"));
    }

    #[test]
    fn where_the_pieces_end_changes_nothing() {
        let (mut random, parts) =
            (StdRng::seed_from_u64(0), ["<think>", "</think>", "<", "/", "think>", " ", "\n", "é"]);
        for _ in 0..5000 {
            let pieces: Vec<_> = (0..8).map(|_| parts[random.random_range(0..parts.len())]).collect();
            let opened = random.random();
            assert_eq!(split(opened, &pieces), split(opened, &[&pieces.concat()]), "{pieces:?}");
        }
    }
}
