//! Splits text into reasoning and answer as it streams.

use super::formats::{ReasoningFormat, THINK};
use crate::text::pattern::{Match, partial_len, starts_with};

/// Where the prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    /// It may open its reasoning, or answer at once.
    BeforeReasoning,
    InReasoning,
    /// It does not reason, but has yet to write what opens an answer.
    BeforeAnswer,
    InAnswer,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Where a marker may come. White space is part of the answer only if no marker has come yet.
    Between {
        after_marker: bool,
    },
    Reasoning,
    Answer,
}

/// What has become certain with one token.
#[derive(Default)]
pub struct Split {
    pub reasoning: String,
    pub answer: String,
    /// All that is not answer, as written: the reasoning, with its markers and the white space around them.
    pub skipped: String,
}

#[derive(Clone)]
pub struct ReasoningParser {
    format: ReasoningFormat,
    state: State,
    may_reason: bool,
    /// What may turn out to be a marker, or the white space around one.
    buffer: String,
    has_reasoned: bool,
    tokens: usize,
    /// Tokens since the buffer has held what may be the closing marker.
    undecided_tokens: usize,
}

impl ReasoningParser {
    pub fn new(format: ReasoningFormat, start: Start) -> Self {
        let state = match start {
            Start::BeforeReasoning | Start::BeforeAnswer => State::Between { after_marker: false },
            Start::InReasoning => State::Reasoning,
            Start::InAnswer => State::Answer,
        };
        let may_reason = start == Start::BeforeReasoning || !format.next_message.is_empty();
        Self { format, state, may_reason, buffer: String::new(), has_reasoned: false, tokens: 0, undecided_tokens: 0 }
    }

    pub fn format(&self) -> &ReasoningFormat {
        &self.format
    }

    pub fn is_reasoning(&self) -> bool {
        self.state == State::Reasoning
    }

    /// Whether no reasoning can come any more.
    pub fn is_done(&self) -> bool {
        self.state == State::Answer && self.format.next_message.is_empty()
    }

    /// The tokens between the markers.
    pub fn tokens(&self) -> usize {
        self.tokens + self.undecided_tokens
    }

    /// The text that is held back.
    pub fn pending(&self) -> &str {
        &self.buffer
    }

    /// Takes one token's text. With `last`, nothing stays held back.
    pub fn push(&mut self, text: &str, last: bool) -> Split {
        let was_reasoning = self.is_reasoning();
        self.buffer += text;
        let mut split = Split::default();
        while match self.state {
            State::Between { after_marker } => self.between(after_marker, last, &mut split),
            State::Reasoning => self.reasoning(last, &mut split),
            State::Answer => self.answer(last, &mut split),
        } {}
        if was_reasoning && self.is_reasoning() {
            self.undecided_tokens += 1;
            if self.buffer.trim().is_empty() || !split.reasoning.is_empty() {
                self.tokens += std::mem::take(&mut self.undecided_tokens);
            }
        } else {
            self.tokens += usize::from(!split.reasoning.is_empty());
            self.undecided_tokens = 0;
        }
        split
    }

    fn skip(&mut self, bytes: usize, split: &mut Split) {
        split.skipped.extend(self.buffer.drain(..bytes));
    }

    /// Each of these three says whether the state has changed, so that the rest of the buffer needs another look.
    fn between(&mut self, after_marker: bool, last: bool, split: &mut Split) -> bool {
        let (format, text) = (self.format, self.buffer.trim_start());
        let space = self.buffer.len() - text.len();
        // Fine-tuning teaches `<think>` to models of any family.
        let openers = [Some(format), format.answer_open.is_empty().then_some(THINK)].into_iter().flatten();
        let openers = openers.filter(|_| self.may_reason).map(|format| (format.open, State::Reasoning, format));
        let passed = [format.next_message, if self.may_reason { format.close } else { "" }];
        let passed = passed
            .iter()
            .chain(format.answer_close)
            .map(|&marker| (marker, State::Between { after_marker: true }, format));
        let markers =
            openers.chain(format.answer_open.iter().map(|&marker| (marker, State::Answer, format))).chain(passed);
        let found = markers.filter(|(marker, ..)| !marker.is_empty()).map(|(marker, state, format)| {
            starts_with(text, marker.trim_start(), last).map(|length| (length, state, format))
        });
        match Match::first(found).or_else(|| if text.is_empty() && !last { Match::Maybe } else { Match::No }) {
            Match::Maybe => return false,
            Match::Yes((length, state, format)) => {
                self.skip(space + length, split);
                (self.state, self.format) = (state, format);
            }
            Match::No => {
                self.skip(if after_marker { space } else { 0 }, split);
                self.state = State::Answer;
            }
        }
        true
    }

    fn reasoning(&mut self, last: bool, split: &mut Split) -> bool {
        if !self.has_reasoned {
            self.skip(self.buffer.len() - self.buffer.trim_start().len(), split);
        }
        let close = self.buffer.find(self.format.close);
        let held = if last { 0 } else { partial_len(&self.buffer, self.format.close) };
        let certain = self.buffer[..close.unwrap_or(self.buffer.len() - held)].trim_end();
        split.reasoning += certain;
        self.has_reasoned |= !certain.is_empty();
        let end = if last { self.buffer.len() } else { certain.len() };
        self.skip(close.map_or(end, |at| at + self.format.close.len()), split);
        if close.is_some() {
            self.state = State::Between { after_marker: true };
            self.may_reason = !self.format.next_message.is_empty();
        }
        close.is_some()
    }

    fn answer(&mut self, last: bool, split: &mut Split) -> bool {
        let closers = self.format.answer_close.iter();
        let close = closers.clone().filter_map(|marker| Some((self.buffer.find(marker)?, marker.len()))).min();
        let held = closers.filter(|_| !last).map(|marker| partial_len(&self.buffer, marker)).max().unwrap_or(0);
        split.answer.extend(self.buffer.drain(..close.map_or(self.buffer.len() - held, |(at, _)| at)));
        if let Some((_, length)) = close {
            self.skip(length, split);
            self.state = State::Between { after_marker: true };
            self.may_reason = !self.format.next_message.is_empty();
        }
        close.is_some()
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::super::formats::FORMATS;
    use super::*;
    use crate::types::fuzz;

    fn split(format: ReasoningFormat, start: Start, pieces: &[&str]) -> (String, String) {
        let mut parser = ReasoningParser::new(format, start);
        let splits = pieces.iter().enumerate().map(|(index, piece)| parser.push(piece, index + 1 == pieces.len()));
        splits.map(|split| (split.reasoning, split.answer)).unzip()
    }

    fn pair(reasoning: &str, answer: &str) -> (String, String) {
        (reasoning.into(), answer.into())
    }

    #[test]
    fn only_a_tag_at_the_start_or_in_the_prompt_opens_reasoning() {
        let (free, opened) = (Start::BeforeReasoning, Start::InReasoning);
        assert_eq!(split(THINK, free, &["\n<think>\na b\n</think>\n\nc "]), pair("a b", "c "));
        assert_eq!(split(THINK, opened, &["a</think>c</think>"]), pair("a", "c</think>"));
        assert_eq!(split(THINK, opened, &["a </thi"]), pair("a </thi", ""));
        assert_eq!(split(THINK, free, &[" a <think>b</think>"]), pair("", " a <think>b</think>"));
        assert_eq!(split(THINK, free, &["<thi"]), pair("", "<thi"));
        assert_eq!(split(THINK, Start::BeforeAnswer, &["<think>a"]), pair("", "<think>a"));
    }

    #[test]
    fn each_formats_reasoning_and_answer_come_out_without_markup() {
        for format in FORMATS {
            let first = |markers: &[&'static str]| markers.first().copied().unwrap_or_default();
            let (open, close) = (first(format.answer_open), first(format.answer_close));
            let text = [format.open, "Let me see.", format.close, format.next_message, open, "Blue.", close].concat();
            assert_eq!(split(*format, Start::BeforeReasoning, &[&text]), pair("Let me see.", "Blue."), "{text}");
        }
    }

    #[test]
    fn markers_are_not_counted_as_reasoning_tokens() {
        let mut parser = ReasoningParser::new(THINK, Start::BeforeReasoning);
        for token in ["<th", "ink>", "a", "<", "b", " ", "</", "think", ">", "c"] {
            parser.push(token, false);
        }
        assert_eq!(parser.tokens(), 4);
    }

    #[test]
    fn where_the_pieces_end_changes_nothing() {
        let mut random = StdRng::seed_from_u64(0);
        for format in FORMATS {
            let halves = format.markup().flat_map(|marker| <[_; 2]>::from(marker.split_at(marker.len() / 2)));
            let parts: Vec<_> = format.markup().chain(halves).chain([" ", "\n", "é", "<think>"]).collect();
            for _ in 0..400 {
                let text: String = (0..8).map(|_| parts[random.random_range(0..parts.len())]).collect();
                let pieces: Vec<_> = text.split_inclusive(|_| random.random_bool(0.4)).chain([""]).collect();
                let start = [Start::BeforeReasoning, Start::InReasoning, Start::InAnswer][random.random_range(0..3)];
                assert_eq!(split(*format, start, &pieces), split(*format, start, &[&text]), "{pieces:?}");
            }
        }
    }

    #[test]
    fn fuzz_reasoning_loses_no_text_and_does_not_depend_on_the_pieces() {
        let samples: Vec<String> =
            FORMATS.iter().map(|format| Vec::from_iter(format.markup()).join("So é\n")).collect();
        fuzz::run(&samples, |text, random| {
            let pieces = [fuzz::pieces(text, random), vec![""]].concat();
            let start = [Start::BeforeReasoning, Start::InReasoning, Start::BeforeAnswer, Start::InAnswer];
            let start = start[random.random_range(0..start.len())];
            for format in FORMATS {
                assert_eq!(split(*format, start, &pieces), split(*format, start, &[text]), "{pieces:?}");
                let whole = ReasoningParser::new(*format, start).push(text, true);
                assert_eq!(whole.skipped.len() + whole.answer.len(), text.len());
            }
        });
    }
}
