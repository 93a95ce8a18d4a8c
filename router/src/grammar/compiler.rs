//! Structured output: grammars, compiled by llguidance, and the tokens that each allows next.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, regex_to_lark};
use serde_json::{Value, json};

use crate::config::Limits;
use crate::text::Tokenizer;
use crate::types::{Digest, Grammar, ValidationError, lock};

/// Room for the deepest recursion that the default cost allows, many times over. It is only address space.
pub const STACK_BYTES: usize = 256 << 20;
const CACHED_GRAMMARS: usize = 64;
/// Between JSON's tokens. Unbounded, a model that is unsure what to write can fill its whole context with it.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,32}";
/// What llguidance says when one of its limits ends its work.
const LIMIT_KEYWORDS: [&str; 6] = ["fuel", "too many", "too big", "too large", "too complex", "max"];

impl Grammar {
    /// llguidance's form of it.
    fn source(&self, limits: &Limits) -> Result<TopLevelGrammar, ValidationError> {
        let schemas = match self {
            Self::Schema { schema, .. } => vec![schema],
            Self::Regex(_) => vec![],
            Self::ToolCalls { functions, .. } => functions.iter().map(|(_, schema)| schema).collect(),
        };
        limits.grammar_cost.check("a schema's cost", schemas.into_iter().map(cost).fold(0, usize::saturating_add))?;
        Ok(match self {
            Self::Schema { schema, .. } => TopLevelGrammar::from_json_schema(with_options(schema)?),
            // As in a schema's patterns, `\d` and `\w` are ASCII, or a phone number could have any script's digits.
            Self::Regex(pattern) => TopLevelGrammar::from_lark(format!("start: /{}/", regex_to_lark(pattern, "dw"))),
            Self::ToolCalls { functions, parallel } => {
                let calls: Vec<_> = (0..functions.len()).map(|index| format!("call{index}")).collect();
                let more = if *parallel { r#"(", " call)*"# } else { "" };
                let mut lark = format!("start: \"[\" call {more} \"]\"\ncall: {}\n", calls.join(" | "));
                // Each schema is a document of its own, so its `$ref`s keep their meaning.
                for (call, (name, schema)) in calls.iter().zip(functions) {
                    let opening = json!(format!(r#"{{"name": {}, "arguments": "#, json!(name)));
                    lark +=
                        &format!("{call}: {opening} {call}_in \"}}\"\n{call}_in: %json {}\n", with_options(schema)?);
                }
                TopLevelGrammar::from_lark(lark)
            }
        })
    }
}

/// Of the work that llguidance does without looking at its limits. It recurses once for each reference, and its
/// rules for an object grow with the square of its properties, or faster if their number is bounded.
fn cost(schema: &Value) -> usize {
    match schema {
        Value::Array(items) => items.iter().map(cost).fold(1, usize::saturating_add),
        Value::Object(fields) => {
            let properties = schema["properties"].as_object().map_or(0, |all| all.len());
            let properties = properties.max(schema["required"].as_array().map_or(0, Vec::len));
            let counted = fields.contains_key("minProperties") || fields.contains_key("maxProperties");
            let own = properties.saturating_pow(2).saturating_mul(if counted { 1 + properties / 10 } else { 1 });
            fields
                .values()
                .map(cost)
                .fold(own.saturating_add(100 * usize::from(fields.contains_key("$ref"))), usize::saturating_add)
        }
        _ => 1,
    }
}

fn with_options(schema: &Value) -> Result<Value, ValidationError> {
    let mut schema = if *schema == true { json!({}) } else { schema.clone() };
    let fields =
        schema.as_object_mut().ok_or_else(|| ValidationError::Grammar("a JSON schema must be an object".into()))?;
    fields.insert("x-guidance".into(), json!({"whitespace_pattern": WHITESPACE}));
    Ok(schema)
}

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

    /// For a worker thread with a stack of `STACK_BYTES`. The result is at the grammar's start.
    pub fn compile(
        &self,
        grammar: &Grammar,
        tokenizer: &Tokenizer,
        limits: &Limits,
    ) -> Result<Matcher, ValidationError> {
        if !limits.grammars {
            return Err(ValidationError::Refused("grammars are turned off by --disable-grammar-support".into()));
        }
        let source = grammar.source(limits)?;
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
        let mut matcher = Matcher::new(factory.create_parser(source));
        // Also finds a grammar that nothing satisfies.
        matcher.compute_mask_or_eos().map_err(|error| ValidationError::Grammar(explain(&error)))?;
        let mut cache = lock(&self.cache);
        cache.push_back((key, matcher.clone()));
        if cache.len() > CACHED_GRAMMARS {
            cache.pop_front();
        }
        Ok(matcher)
    }
}

fn factory(tokenizer: &Tokenizer, vocab_size: u32, cost: u64) -> Result<ParserFactory, String> {
    let eos_tokens: Vec<u32> = tokenizer.eos_tokens(true).filter(|&id| id < vocab_size).collect();
    let first_eos = *eos_tokens.first().ok_or("the model has no token that ends an answer")?;
    let mut tokens = tokenizer.token_bytes();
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
