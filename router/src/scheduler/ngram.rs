//! Guesses a sequence's next tokens: what followed the last time that it said the same thing.

use std::collections::HashMap;

/// The tokens that have to repeat for an earlier place to be found.
const GRAM: usize = 3;
/// Each draft that fails early asks for one more repeated token before the next, up to this many.
const MOST_DOUBT: usize = 12;
/// A match that lasts this long takes one back.
const REASSURING: usize = 8;

#[derive(Default)]
pub struct Drafter {
    /// Where each run of tokens last ended.
    ends: HashMap<[u32; GRAM], usize>,
    indexed: usize,
    /// The sequence ends with the same `matched` tokens that come before `source`.
    source: usize,
    matched: usize,
    doubt: usize,
}

impl Drafter {
    /// For the prompt, and then after each token. It learns from its guesses whether or not they were sent.
    pub fn follow(&mut self, tokens: &[u32]) {
        if self.matched > 0 && tokens.last() == Some(&tokens[self.source]) {
            (self.source, self.matched) = (self.source + 1, self.matched + 1);
            self.doubt -= usize::from(self.doubt > 0 && self.matched.is_multiple_of(REASSURING));
        } else {
            let failed_early = (GRAM + self.doubt..GRAM + self.doubt + 2).contains(&self.matched);
            (self.doubt, self.matched) = (MOST_DOUBT.min(self.doubt + usize::from(failed_early)), 0);
        }
        let grams = (self.indexed..tokens.len()).filter_map(|end| Some((*tokens[..end].last_chunk()?, end)));
        self.ends.extend(grams);
        self.indexed = tokens.len();
        if let Some(&end) = tokens.last_chunk().and_then(|gram| self.ends.get(gram)).filter(|_| self.matched == 0) {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(GRAM + MOST_DOUBT);
            (self.source, self.matched) = (end, pairs.take_while(|(a, b)| a == b).count());
        }
    }

    /// No longer than the match so far, which is the best guide to how long it will last.
    pub fn draft<'a>(&self, tokens: &'a [u32], most: usize) -> &'a [u32] {
        let count = if self.matched >= GRAM + self.doubt { most.min(self.matched) } else { 0 };
        &tokens[self.source..tokens.len().min(self.source + count)]
    }
}
