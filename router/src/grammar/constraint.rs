//! Follows an answer through its reasoning and its grammar, and computes its token masks.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use llguidance::toktrie::SimpleVob;

use super::compiler::explain;
use super::matcher::Matcher;
use crate::text::reasoning::ReasoningParser;
use crate::text::{Opening, Tokenizer};
use crate::types::{Account, Reservation, ValidationError, lock};

/// What limits the answers to one request, at their start.
#[derive(Clone)]
pub struct Constraint {
    shared: Arc<Shared>,
    /// The grammars that the answer so far fits. Empty if only the reasoning is limited.
    matchers: Vec<Matcher>,
    /// A grammar sees only the markers of the reasoning, which spares a walk over the vocabulary for each token.
    reasoning: Option<ReasoningParser>,
    forced: VecDeque<u32>,
    has_closed_reasoning: bool,
}

struct Shared {
    tokenizer: Arc<Tokenizer>,
    everything: SimpleVob,
    /// Grammars see special tokens as their text. These are no part of the answer's text, and so may not come.
    hidden: SimpleVob,
    budget: Option<usize>,
    /// What ends reasoning at the budget: the first time, and if the model then reasons again.
    closings: [Vec<u32>; 2],
    /// Tokens that could end the reasoning's closing marker and go on into the answer, unseen by its grammar.
    straddling: Vec<u32>,
}

impl Constraint {
    /// `markers` are the special tokens that are read as text.
    pub fn new(
        matchers: Vec<Matcher>,
        tokenizer: Arc<Tokenizer>,
        vocab_size: usize,
        opening: Option<Opening>,
        markers: &[u32],
    ) -> Result<Self, ValidationError> {
        let mut hidden = SimpleVob::alloc(vocab_size);
        let is_hidden = |id: &u32| !markers.contains(id) && !tokenizer.eos_tokens(true).any(|eos| eos == *id);
        tokenizer
            .special_ids()
            .filter(|&id| (id as usize) < vocab_size)
            .filter(is_hidden)
            .for_each(|id| hidden.allow_token(id));
        let (mut closings, mut straddling) = (<[Vec<u32>; 2]>::default(), Vec::new());
        if let Some(Opening { format, .. }) = opening {
            let answer_open = format.answer_open.first().copied().unwrap_or_default();
            for (closing, more) in closings.iter_mut().zip(["", answer_open]) {
                *closing = tokenizer.encode_markup(&[format.close, format.next_message, more].concat())?;
            }
            let end = format.close.bytes().last();
            let straddles = |bytes: &[u8]| bytes.trim_ascii_end().iter().rev().skip(1).any(|&byte| Some(byte) == end);
            let all = tokenizer.token_bytes().iter().zip(0..vocab_size as u32).filter(|_| !matchers.is_empty());
            straddling = all.filter(|(bytes, _)| straddles(bytes)).map(|(_, id)| id).collect();
        }
        let budget = opening.and_then(|opening| opening.budget);
        let shared =
            Shared { tokenizer, everything: SimpleVob::alloc_ones(vocab_size), hidden, budget, closings, straddling };
        let reasoning = opening.map(|opening| ReasoningParser::new(opening.format, opening.start));
        let mut constraint = Self {
            shared: Arc::new(shared),
            matchers,
            reasoning,
            forced: VecDeque::new(),
            has_closed_reasoning: false,
        };
        constraint.check_budget();
        Ok(constraint)
    }

    /// An estimate for one answer. It grows with the answer, by megabytes a token for some regexes.
    pub fn bytes(&self) -> usize {
        self.matchers.iter().map(Matcher::bytes).sum()
    }

    fn is_reasoning(&self) -> bool {
        self.reasoning.as_ref().is_some_and(ReasoningParser::is_reasoning)
    }

    fn check_budget(&mut self) {
        let Some(reasoning) = self.reasoning.as_ref().filter(|reasoning| reasoning.is_reasoning()) else { return };
        // A model that is in the middle of the closing marker may finish it.
        let is_closing = reasoning.pending().trim_start().len() > 1;
        if !is_closing
            && self.forced.is_empty()
            && self.shared.budget.is_some_and(|budget| reasoning.tokens() >= budget)
        {
            let again = std::mem::replace(&mut self.has_closed_reasoning, true);
            self.forced.extend(&self.shared.closings[usize::from(again)]);
        }
    }

    fn text(&self, token: u32) -> String {
        let bytes =
            self.shared.tokenizer.token_bytes().get(token as usize).filter(|_| !self.shared.hidden.is_allowed(token));
        String::from_utf8_lossy(bytes.map_or(&[], Vec::as_slice)).into()
    }

    pub(super) fn accept_token(&mut self, token: u32) -> Result<(), String> {
        self.forced.pop_front();
        let (was_reasoning, text) = (self.is_reasoning(), self.text(token));
        if let Some(reasoning) = self.reasoning.as_mut().filter(|reasoning| !reasoning.is_done()) {
            reasoning.push(&text, false);
        }
        self.check_budget();
        let tokens = match (&self.reasoning, self.matchers.first()) {
            (_, None) => return Ok(()),
            _ if !was_reasoning => vec![token],
            (Some(reasoning), Some(matcher)) if !reasoning.is_reasoning() => {
                matcher.trie().greedy_tokenize(reasoning.format().close.as_bytes())
            }
            _ => return Ok(()),
        };
        let mut error = None;
        self.matchers.retain_mut(|matcher| matcher.consume(&tokens).map_err(|cause| error = Some(cause)).is_ok());
        error.filter(|_| self.matchers.is_empty()).map_or(Ok(()), |cause| Err(failure(cause)))
    }

    /// `None` if nothing is ruled out from here on.
    pub(super) fn mask(&mut self) -> Result<Option<SimpleVob>, String> {
        let mut mask = SimpleVob::alloc(self.shared.everything.len());
        if let Some(&token) = self.forced.front() {
            mask.allow_token(token);
        } else if self.matchers.is_empty() {
            return Ok(self
                .reasoning
                .as_ref()
                .filter(|reasoning| !reasoning.is_done())
                .map(|_| self.shared.everything.clone()));
        } else if let Some(reasoning) = self.reasoning.as_ref().filter(|reasoning| reasoning.is_reasoning()) {
            mask.set_all(true);
            for &token in &self.shared.straddling {
                let text = reasoning.pending().trim_start().to_owned() + &self.text(token);
                if text.split_once(reasoning.format().close).is_some_and(|(_, after)| !after.trim().is_empty()) {
                    mask.disallow_token(token);
                }
            }
            // A grammar that cannot end here is waiting for an answer.
            if !self.matchers.iter_mut().any(Matcher::may_end) {
                let ends =
                    self.shared.tokenizer.eos_tokens(true).filter(|&id| (id as usize) < self.shared.everything.len());
                ends.for_each(|id| mask.disallow_token(id));
            }
        } else {
            for matcher in &mut self.matchers {
                mask.or(&matcher.mask().map_err(failure)?);
            }
            mask.sub(&self.shared.hidden);
        }
        Ok(Some(mask))
    }
}

/// One answer's state under its constraint.
pub struct GrammarState {
    /// With its memory, once its matchers have lexers of their own. In a shared one, one answer could use up another's
    /// limits.
    state: Arc<Mutex<(Constraint, Option<Reservation>)>>,
    account: Account,
    /// Tokens that `state` has yet to take. That is left to the thread that computes the next mask.
    pending_tokens: Arc<Mutex<Vec<u32>>>,
}

impl GrammarState {
    /// The current request pays for it.
    pub fn new(constraint: Constraint) -> Self {
        let account = Account::current();
        Self { state: Arc::new(Mutex::new((constraint, None))), account, pending_tokens: Arc::default() }
    }

    pub fn push(&self, token: u32) {
        lock(&self.pending_tokens).push(token);
    }

    /// The work of finding what may come next, and after each token of `draft` that may.
    pub fn masks(&self, draft: Vec<u32>) -> impl FnOnce() -> Result<Vec<Vec<u8>>, String> + Send + use<> {
        let (state, account, pending_tokens) = (self.state.clone(), self.account.clone(), self.pending_tokens.clone());
        move || {
            let (state, memory) = &mut *lock(&state);
            let memory = match memory {
                Some(memory) => memory,
                None => {
                    let reserved = account.reserve_answer(state.bytes()).map_err(|error| error.cause())?;
                    state.matchers = state.matchers.iter().map(Matcher::deep_clone).collect();
                    memory.insert(reserved)
                }
            };
            let pending_tokens = std::mem::take(&mut *lock(&pending_tokens));
            pending_tokens.into_iter().try_for_each(|token| state.accept_token(token))?;
            let mut masks = Vec::from_iter(state.mask()?);
            let mut ahead = None;
            for token in draft {
                let ahead: &mut Constraint = ahead.get_or_insert_with(|| state.clone());
                let is_eos = state.shared.tokenizer.eos_tokens(true).any(|eos| eos == token);
                if !masks.last().is_some_and(|mask| mask.is_allowed(token)) || is_eos {
                    break;
                }
                ahead.accept_token(token)?;
                let Some(mask) = ahead.mask()? else { break };
                masks.push(mask);
            }
            memory.grow_to(state.bytes()).map_err(|error| error.cause())?;
            Ok(masks.iter().map(|mask| mask.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect()).collect())
        }
    }
}

fn failure(error: impl ToString) -> String {
    format!("the grammar cannot go on: {}", explain(&error))
}
