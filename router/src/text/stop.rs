//! Finds stop strings in streamed text, wherever the tokens' boundaries fall.

use std::sync::Arc;

/// One stop string, matched byte by byte (Knuth, Morris and Pratt), so that no text is searched twice.
struct Stop {
    text: String,
    /// For each prefix, the length of its longest proper suffix that is a prefix too.
    fallback: Vec<u32>,
}

impl Stop {
    fn new(text: String) -> Self {
        let (mut stop, mut matched) = (Self { fallback: vec![0; text.len()], text }, 0);
        for index in 1..stop.text.len() {
            matched = stop.advance(matched, stop.text.as_bytes()[index]);
            stop.fallback[index] = matched as u32;
        }
        stop
    }

    /// How many of its bytes are matched after one more.
    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.text.as_bytes()[matched] != byte {
            matched = self.fallback[matched - 1] as usize;
        }
        matched + usize::from(self.text.as_bytes()[matched] == byte)
    }
}

/// The clones for a request's answers share its stop strings.
#[derive(Clone)]
pub struct StopMatcher {
    stops: Arc<[Stop]>,
    /// For each stop string, how many of its bytes the text ends with.
    matched: Vec<usize>,
    keep_stop: bool,
    /// The end of the text, which may be the start of a stop string that is to be cut.
    buffer: String,
}

impl StopMatcher {
    /// No stop string is empty.
    pub fn new(stops: Vec<String>, keep_stop: bool) -> Self {
        let matched = vec![0; stops.len()];
        Self { stops: stops.into_iter().map(Stop::new).collect(), matched, keep_stop, buffer: String::new() }
    }

    /// The memory of a matcher for `stops`.
    pub fn bytes(stops: &[String]) -> usize {
        stops.iter().map(|stop| stop.len() * (1 + size_of::<u32>())).sum()
    }

    pub fn keeps_stop(&self) -> bool {
        self.keep_stop
    }

    /// The stop string that has come.
    pub fn matched(&self) -> Option<&str> {
        let complete = self.stops.iter().zip(&self.matched).filter(|(stop, matched)| stop.text.len() == **matched);
        complete.max_by_key(|(_, matched)| **matched).map(|(stop, _)| stop.text.as_str())
    }

    /// For special tokens, which are no part of the text but can be named as stops.
    pub fn is_stop(&self, text: &str) -> bool {
        self.stops.iter().any(|stop| stop.text == text)
    }

    /// The text that can be sent now, and whether a stop string has come. Nothing is to be pushed after one.
    pub fn push(&mut self, text: &str) -> (String, bool) {
        let before = self.buffer.len();
        self.buffer += text;
        for (index, byte) in text.bytes().enumerate() {
            for (stop, matched) in self.stops.iter().zip(&mut self.matched) {
                *matched = stop.advance(*matched, byte);
            }
            if let Some(length) = self.matched().map(str::len) {
                if !self.keep_stop {
                    self.buffer.truncate(before + index + 1 - length);
                }
                return (self.flush(), true);
            }
        }
        let possible = self.matched.iter().copied().filter(|_| !self.keep_stop).max();
        (self.buffer.drain(..self.buffer.len() - possible.unwrap_or(0)).collect(), false)
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.buffer)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::types::fuzz;

    fn run(stops: &[&str], keep_stop: bool, pieces: &[&str]) -> (Vec<String>, bool) {
        let mut matcher = StopMatcher::new(stops.iter().map(|&stop| stop.into()).collect(), keep_stop);
        let mut sent = Vec::new();
        for piece in pieces {
            let (text, stopped) = matcher.push(piece);
            sent.push(text);
            if stopped {
                return (sent, true);
            }
        }
        sent.push(matcher.flush());
        (sent, false)
    }

    #[test]
    fn a_stop_inside_a_token_ends_at_that_token() {
        assert_eq!(run(&["bana"], true, &["a", " banana", "!"]), (vec!["a".into(), " banana".into()], true));
        assert_eq!(run(&["bana"], false, &["a", " banana", "!"]), (vec!["a".into(), " ".into()], true));
    }

    #[test]
    fn a_possible_start_is_held_back_and_sent_if_it_is_none() {
        assert_eq!(run(&["abc"], false, &["xa", "b", "c"]).0, ["x", "", ""]);
        assert_eq!(run(&["abc"], false, &["xa", "b", "y", "a"]).0, ["x", "", "aby", "", "a"]);
    }

    fn assert_ends_before_the_first_stop(stops: &[&str], pieces: &[&str]) {
        let whole = pieces.concat();
        let found = stops.iter().filter_map(|stop| whole.find(stop).map(|start| (start + stop.len(), start))).min();
        let (sent, stopped) = run(stops, false, pieces);
        assert_eq!((&sent.concat()[..], stopped), (&whole[..found.map_or(whole.len(), |at| at.1)], found.is_some()));
    }

    #[test]
    fn any_split_gives_the_text_before_the_first_stop() {
        let mut random = StdRng::seed_from_u64(0);
        let mut word = |max| -> String {
            (0..random.random_range(1..=max)).map(|_| ['a', 'é', 'è'][random.random_range(0..3)]).collect()
        };
        for _ in 0..3000 {
            let (stops, pieces) = ([word(6), word(6)], [(); 6].map(|()| word(3)));
            assert_ends_before_the_first_stop(
                &stops.each_ref().map(String::as_str),
                &pieces.each_ref().map(String::as_str),
            );
        }
    }

    #[test]
    fn fuzz_stop_strings_that_overlap_the_text_and_each_other() {
        fuzz::run(
            &["abababcabab|aéaèaéaé|🦀🦞🦀🦀|\n\nUser:\n\nUs", "aab|aaab|abaaabaab"],
            |text, random| {
                let (stops, text) = text.rsplit_once('|').unwrap_or((text, text));
                let stops: Vec<_> = stops.split('|').filter(|stop| !stop.is_empty()).take(8).collect();
                assert_ends_before_the_first_stop(&stops, &fuzz::pieces(text, random));
            },
        );
    }
}
