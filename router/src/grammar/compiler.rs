//! Has llguidance compile grammars within the limits, and keeps the last ones.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use tracing::warn;

use super::matcher::Matcher;
use super::source::Source;
use crate::config::Limits;
use crate::text::{Opening, Tokenizer};
use crate::types::{Digest, Grammar, ValidationError, lock};

/// Room for the deepest recursion that the default cost allows, many times over. It is only address space.
pub const STACK_BYTES: usize = 256 << 20;
const CACHED_GRAMMARS: usize = 64;
const CACHED_BYTES: usize = 64 << 20;
const ITEMS_PER_PROPERTY: usize = 16;
const ROWS_PER_STEP: usize = 25;
/// What llguidance says when one of its limits ends its work.
const LIMIT_KEYWORDS: [&str; 6] = ["fuel", "too many", "too big", "too large", "too complex", "max"];

pub struct GrammarCompiler {
    /// Built for the first grammar: it takes a noticeable part of a start.
    factory: OnceLock<Result<ParserFactory, String>>,
    vocab_size: u32,
    /// The least recently used first.
    cache: Mutex<VecDeque<(Digest, Matcher)>>,
}

impl GrammarCompiler {
    pub fn new(vocab_size: u32) -> Self {
        Self { factory: OnceLock::new(), vocab_size, cache: Mutex::default() }
    }

    /// For a worker thread with a stack of `STACK_BYTES`. An answer follows one of the results, which are at their start.
    pub fn compile(
        &self,
        grammar: &Grammar,
        opening: Option<Opening>,
        tokenizer: &Tokenizer,
        limits: &Limits,
    ) -> Result<Vec<Matcher>, ValidationError> {
        if !limits.grammars {
            return Err(ValidationError::Refused("grammars are turned off by --disable-grammar-support".into()));
        }
        let mut source = Source { format: &tokenizer.chat, opening, limits, dropped: Vec::new() };
        let grammars = source.grammars(grammar)?;
        grammars.into_iter().map(|grammar| self.matcher(grammar, &mut source.dropped, tokenizer, limits)).collect()
    }

    /// Logs what is `dropped` if the grammar is new.
    fn matcher(
        &self,
        source: TopLevelGrammar,
        dropped: &mut Vec<String>,
        tokenizer: &Tokenizer,
        limits: &Limits,
    ) -> Result<Matcher, ValidationError> {
        let serialized = serde_json::to_vec(&source).unwrap_or_default();
        limits.grammar_bytes.check("a grammar's size", serialized.len())?;
        let key: Digest = blake3::hash(&serialized).into();
        let cached = {
            let mut cache = lock(&self.cache);
            let found = cache.iter().position(|(cached, _)| *cached == key).and_then(|index| cache.remove(index));
            found.inspect(|entry| cache.push_back(entry.clone()))
        };
        if let Some((_, matcher)) = cached {
            return Ok(matcher);
        }

        let factory = self.factory.get_or_init(|| factory(tokenizer, self.vocab_size, limits.grammar_cost.max as u64));
        let factory =
            factory.as_ref().map_err(|error| ValidationError::Refused(format!("no grammar can be used: {error}")))?;
        let matcher = factory.create_parser(source).map_err(|error| error.to_string()).and_then(Matcher::new);
        let mut matcher = matcher.map_err(|error| ValidationError::Grammar(explain(&error)))?;
        let dropped: BTreeSet<_> = dropped.drain(..).chain(matcher.warnings()).collect();
        if !dropped.is_empty() {
            warn!("A request's schema is not enforced in full: {:.500}", Vec::from_iter(dropped).join("; "));
        }
        let mut cache = lock(&self.cache);
        cache.push_back((key, matcher.clone()));
        while cache.len() > CACHED_GRAMMARS || cache.iter().map(|(_, each)| each.bytes()).sum::<usize>() > CACHED_BYTES
        {
            cache.pop_front();
        }
        Ok(matcher)
    }
}

fn factory(tokenizer: &Tokenizer, vocab_size: u32, cost: u64) -> Result<ParserFactory, String> {
    let eos_tokens: Vec<u32> = tokenizer.eos_tokens(true).filter(|&id| id < vocab_size).collect();
    let first_eos = *eos_tokens.first().ok_or("the model has no token that ends an answer")?;
    let mut tokens = tokenizer.token_bytes().to_vec();
    tokens.resize(vocab_size as usize, Vec::new());
    for &end in &eos_tokens {
        tokens[end as usize] = [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<end {end}>").as_bytes()].concat();
    }
    let trie = TokTrie::from(&TokRxInfo::new(vocab_size, first_eos), &tokens).with_eos_tokens(&eos_tokens);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
    let limits = factory.quiet().limits_mut();
    // The flag is the first of llguidance's limits. The others keep their proportion to it.
    let factor = cost as f64 / limits.initial_lexer_fuel as f64;
    for limit in [&mut limits.max_items_in_row, &mut limits.step_max_items, &mut limits.max_lexer_states]
        .into_iter()
        .chain([&mut limits.max_grammar_size])
    {
        *limit = (*limit as f64 * factor) as usize;
    }
    // An object's optional properties can all come next, and the cost allows the square root of itself of them.
    limits.max_items_in_row = limits.max_items_in_row.max(ITEMS_PER_PROPERTY * cost.isqrt() as usize);
    limits.step_max_items = limits.step_max_items.max(ROWS_PER_STEP * limits.max_items_in_row);
    limits.step_lexer_fuel = (limits.step_lexer_fuel as f64 * factor) as u64;
    (limits.initial_lexer_fuel, limits.verbose_errors) = (cost, false);
    Ok(factory)
}

pub fn explain(error: &impl ToString) -> String {
    let message: String =
        error.to_string().split_whitespace().collect::<Vec<_>>().join(" ").chars().take(500).collect();
    let is_limit =
        message.to_lowercase().split('"').step_by(2).any(|own| LIMIT_KEYWORDS.iter().any(|w| own.contains(w)));
    if is_limit { format!("{message} (its cost is limited by --max-grammar-cost)") } else { message }
}
