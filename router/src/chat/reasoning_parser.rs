//! Tells a thinking model's reasoning from its answer, as the text streams.

use crate::text::tags::{CLOSE, OPEN, begun};

#[derive(PartialEq)]
enum Place {
    /// Reasoning may yet be opened.
    Start,
    Reasoning,
    /// Past the reasoning, in the white space before the answer.
    Between,
    Answer,
}

pub struct ReasoningSplitter {
    place: Place,
    /// What may turn out to be a tag, or the white space around one.
    held: String,
    has_reasoned: bool,
}

impl ReasoningSplitter {
    /// `opened` if the prompt ends with the opening tag.
    pub fn new(opened: bool) -> Self {
        Self { place: if opened { Place::Reasoning } else { Place::Start }, held: String::new(), has_reasoned: false }
    }

    /// The reasoning and the answer that are certain by now. With `last`, nothing stays held.
    pub fn push(&mut self, text: &str, last: bool) -> (String, String) {
        self.held += text;
        let mut reasoning = String::new();
        if self.place == Place::Start {
            let start = self.held.trim_start();
            if let Some(rest) = start.strip_prefix(OPEN) {
                (self.held, self.place) = (rest.into(), Place::Reasoning);
            } else if last || !OPEN.starts_with(start) {
                self.place = Place::Answer;
            }
        }
        if self.place == Place::Reasoning {
            if !self.has_reasoned {
                self.held = self.held.trim_start().into();
            }
            if let Some((before, after)) = self.held.split_once(CLOSE) {
                (reasoning, self.held, self.place) = (before.trim_end().into(), after.into(), Place::Between);
            } else {
                let certain = self.held.len() - if last { 0 } else { begun(&self.held, CLOSE) };
                reasoning = self.held.drain(..self.held[..certain].trim_end().len()).collect();
            }
            self.has_reasoned |= !reasoning.is_empty();
        }
        if self.place == Place::Between {
            self.held = self.held.trim_start().into();
            if !self.held.is_empty() {
                self.place = Place::Answer;
            }
        }
        (reasoning, if self.place == Place::Answer { std::mem::take(&mut self.held) } else { String::new() })
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn split(opened: bool, pieces: &[&str]) -> (String, String) {
        let mut splitter = ReasoningSplitter::new(opened);
        pieces.iter().enumerate().map(|(index, piece)| splitter.push(piece, index + 1 == pieces.len())).unzip()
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
