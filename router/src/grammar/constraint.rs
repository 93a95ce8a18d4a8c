//! Advances a compiled grammar with an answer, and computes its token masks.

use std::sync::{Arc, Mutex};

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::compiler::explain;
use crate::types::lock;

/// One answer's state in its grammar.
pub struct GrammarState {
    state: Arc<Mutex<MatcherState>>,
    /// Tokens that `state` has yet to take. That is left to the thread that computes the next mask.
    pending_tokens: Arc<Mutex<Vec<u32>>>,
}

#[derive(Clone)]
struct MatcherState {
    matcher: Matcher,
    /// Whether `matcher` has a lexer of its own yet. In a shared one, one answer could use up another's limits.
    own: bool,
    /// The answer is free until this token, which ends the model's reasoning.
    begins_after: Option<u32>,
}

impl GrammarState {
    pub fn new(matcher: Matcher, begins_after: Option<u32>) -> Self {
        Self {
            state: Arc::new(Mutex::new(MatcherState { matcher, own: false, begins_after })),
            pending_tokens: Arc::default(),
        }
    }

    pub fn push(&self, token: u32) {
        lock(&self.pending_tokens).push(token);
    }

    /// The work of finding what may come next, and after each token of `draft` that may.
    pub fn masks(&self, draft: Vec<u32>) -> impl FnOnce() -> Result<Vec<Vec<u8>>, String> + Send + use<> {
        let (state, pending_tokens) = (self.state.clone(), self.pending_tokens.clone());
        move || {
            let mut state = lock(&state);
            if !std::mem::replace(&mut state.own, true) {
                state.matcher = state.matcher.deep_clone();
            }
            let pending_tokens = std::mem::take(&mut *lock(&pending_tokens));
            pending_tokens.into_iter().try_for_each(|token| state.accept_token(token))?;
            let mut masks = vec![state.mask()?];
            let mut ahead = None;
            for token in draft {
                let ahead: &mut MatcherState = ahead.get_or_insert_with(|| state.clone());
                if !masks.last().is_some_and(|mask| mask.is_allowed(token)) || ahead.is_eos(token) {
                    break;
                }
                ahead.accept_token(token)?;
                masks.push(ahead.mask()?);
            }
            Ok(masks.iter().map(|mask| mask.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect()).collect())
        }
    }
}

impl MatcherState {
    fn accept_token(&mut self, token: u32) -> Result<(), String> {
        match self.begins_after {
            Some(last) => self.begins_after = (token != last).then_some(last),
            None => self.matcher.consume_token(token).map_err(failure)?,
        }
        Ok(())
    }

    fn is_eos(&self, token: u32) -> bool {
        self.matcher.tok_env().is_ok_and(|tokens| tokens.tok_trie().eos_tokens().contains(&token))
    }

    fn mask(&mut self) -> Result<SimpleVob, String> {
        match self.begins_after {
            Some(_) => Ok(self.matcher.tok_env().map_err(failure)?.tok_trie().eos_token_set().negated()),
            None => self.matcher.compute_mask_or_eos().map_err(failure),
        }
    }
}

fn failure(error: impl ToString) -> String {
    format!("the grammar cannot go on: {}", explain(&error))
}
