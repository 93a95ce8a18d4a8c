//! Finds stop strings in streamed text, wherever the tokens' boundaries fall.

/// One stop string, matched byte by byte (Knuth, Morris and Pratt), so that no text is searched twice.
#[derive(Clone)]
struct Stop {
    text: String,
    /// For each prefix, its longest proper suffix that is a prefix too.
    fallback: Vec<usize>,
    matched: usize,
}

impl Stop {
    fn new(text: String) -> Self {
        let mut stop = Self { fallback: vec![0], text, matched: 0 };
        for index in 1..stop.text.len() {
            stop.advance(stop.text.as_bytes()[index]);
            stop.fallback.push(stop.matched);
        }
        Self { matched: 0, ..stop }
    }

    fn advance(&mut self, byte: u8) {
        while self.matched > 0 && self.text.as_bytes()[self.matched] != byte {
            self.matched = self.fallback[self.matched - 1];
        }
        self.matched += usize::from(self.text.as_bytes()[self.matched] == byte);
    }
}

#[derive(Clone)]
pub struct StopMatcher {
    stops: Vec<Stop>,
    keep_stop: bool,
    /// The end of the text, which may be the start of a stop string that is to be cut.
    buffer: String,
}

impl StopMatcher {
    /// No stop string is empty.
    pub fn new(stops: Vec<String>, keep_stop: bool) -> Self {
        Self { stops: stops.into_iter().map(Stop::new).collect(), keep_stop, buffer: String::new() }
    }

    pub fn keeps_stop(&self) -> bool {
        self.keep_stop
    }

    /// The stop string that has come.
    pub fn matched(&self) -> Option<&str> {
        let complete = self.stops.iter().filter(|stop| stop.matched == stop.text.len());
        complete.max_by_key(|stop| stop.matched).map(|stop| stop.text.as_str())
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
            self.stops.iter_mut().for_each(|stop| stop.advance(byte));
            let complete = self.stops.iter().filter(|stop| stop.matched == stop.text.len());
            if let Some(length) = complete.map(|stop| stop.matched).max() {
                if !self.keep_stop {
                    self.buffer.truncate(before + index + 1 - length);
                }
                return (self.flush(), true);
            }
        }
        let possible = self.stops.iter().filter(|_| !self.keep_stop).map(|stop| stop.matched).max();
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

    #[test]
    fn any_split_gives_the_text_before_the_first_stop() {
        let mut random = StdRng::seed_from_u64(0);
        let mut word = |max| -> String {
            (0..random.random_range(1..=max)).map(|_| ['a', 'é', 'è'][random.random_range(0..3)]).collect()
        };
        for _ in 0..3000 {
            let (stops, pieces) = ([word(6), word(6)], [(); 6].map(|()| word(3)));
            let whole = pieces.concat();
            let found = stops.iter().filter_map(|stop| whole.find(stop).map(|start| (start + stop.len(), start))).min();
            let (sent, stopped) =
                run(&stops.each_ref().map(String::as_str), false, &pieces.each_ref().map(String::as_str));
            assert_eq!(
                (&sent.concat()[..], stopped),
                (&whole[..found.map_or(whole.len(), |at| at.1)], found.is_some())
            );
        }
    }
}
