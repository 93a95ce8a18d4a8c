//! N-gram speculation (prompt lookup): drafts what followed the last occurrence of the sequence's final tokens.

use std::collections::HashMap;

/// The tokens that have to repeat for an earlier place to be found.
const NGRAM: usize = 3;
/// Each draft that fails early asks for one more repeated token before the next, up to this many.
const MAX_BACKOFF: usize = 12;
/// A match that lasts this long lowers that by one.
const BACKOFF_DECAY_LENGTH: usize = 8;

#[derive(Default)]
pub struct NgramProposer {
    /// Where each n-gram last ended.
    ends: HashMap<[u32; NGRAM], usize>,
    indexed: usize,
    /// The sequence ends with the same `matched` tokens that come before `source`.
    source: usize,
    matched: usize,
    backoff: usize,
}

impl NgramProposer {
    /// For the tokens so far, and then after each token. It learns from its guesses whether or not they were sent.
    pub fn update(&mut self, tokens: &[u32]) {
        if self.matched > 0 && tokens.last() == Some(&tokens[self.source]) {
            (self.source, self.matched) = (self.source + 1, self.matched + 1);
            self.backoff -= usize::from(self.backoff > 0 && self.matched.is_multiple_of(BACKOFF_DECAY_LENGTH));
        } else {
            let failed_early = (NGRAM + self.backoff..NGRAM + self.backoff + 2).contains(&self.matched);
            (self.backoff, self.matched) = (MAX_BACKOFF.min(self.backoff + usize::from(failed_early)), 0);
        }
        let ngrams = (self.indexed..tokens.len()).filter_map(|end| Some((*tokens[..end].last_chunk()?, end)));
        self.ends.extend(ngrams);
        self.indexed = tokens.len();
        if let Some(&end) = tokens.last_chunk().and_then(|ngram| self.ends.get(ngram)).filter(|_| self.matched == 0) {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(NGRAM + MAX_BACKOFF);
            (self.source, self.matched) = (end, pairs.take_while(|(a, b)| a == b).count());
        }
    }

    /// No longer than the match so far, which is the best guide to how long it will last.
    pub fn draft<'a>(&self, tokens: &'a [u32], max: usize) -> &'a [u32] {
        let count = if self.matched >= NGRAM + self.backoff { max.min(self.matched) } else { 0 };
        &tokens[self.source..tokens.len().min(self.source + count)]
    }
}
