//! An answer's place in one grammar. Unlike llguidance's own `Matcher`, it can tell how much memory it holds.

use std::panic::AssertUnwindSafe;

use llguidance::TokenParser;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{SimpleVob, TokTrie};

/// llguidance counts what its lexer's tables hold, and those grow by doubling.
const LEXER_COPIES: usize = 2;
/// Of what the parser keeps of the answer so far: an Earley item, and a byte with its lexer state and its row.
const ITEM_BYTES: usize = 32;
const TEXT_BYTES: usize = 128;

/// A clone shares the lexer, whose automaton is built as it is walked. After an error it is of no further use.
#[derive(Clone)]
pub struct Matcher {
    parser: TokenParser,
    items: usize,
    bytes: usize,
}

impl Matcher {
    /// Fails for a grammar that nothing satisfies.
    pub fn new(parser: TokenParser) -> Result<Self, String> {
        let mut matcher = Self { items: parser.parser_stats().all_items, parser, bytes: 0 };
        matcher.run(|parser| {
            parser.start_without_prompt();
            Ok(())
        })?;
        matcher.mask()?;
        Ok(matcher)
    }

    /// With a lexer of its own.
    pub fn deep_clone(&self) -> Self {
        Self { parser: self.parser.deep_clone(), ..*self }
    }

    /// An estimate, which takes the lexer to be its own.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn trie(&self) -> &TokTrie {
        self.parser.token_env.tok_trie()
    }

    pub fn warnings(&mut self) -> Vec<String> {
        self.parser.grammar_warnings()
    }

    pub fn consume(&mut self, tokens: &[u32]) -> Result<(), String> {
        let before = self.parser.parser_stats().all_items;
        self.run(|parser| {
            for &token in tokens {
                parser.consume_token(token).map_err(|error| error.to_string())?;
            }
            parser.check_stop().map_err(|error| error.to_string())
        })?;
        self.items += self.parser.parser_stats().all_items - before;
        Ok(())
    }

    /// Once the grammar is complete, the tokens that end an answer.
    pub fn mask(&mut self) -> Result<SimpleVob, String> {
        if self.parser.stopped() {
            return Ok(self.trie().eos_token_set());
        }
        self.run(|parser| parser.compute_mask().map_err(|error| error.to_string()))
    }

    pub fn may_end(&mut self) -> bool {
        self.run(|parser| Ok(parser.is_accepting())).unwrap_or(false)
    }

    /// llguidance reports some of its failures by a panic.
    fn run<T>(&mut self, work: impl FnOnce(&mut TokenParser) -> Result<T, String>) -> Result<T, String> {
        let Self { parser, items, bytes } = self;
        let measured = AssertUnwindSafe(|| {
            let result = work(parser);
            let lexer = parser.parser.lexer_stats().num_bytes;
            *bytes = LEXER_COPIES * lexer + *items * ITEM_BYTES + parser.parser.get_bytes().len() * TEXT_BYTES;
            Ok(result)
        });
        catch_unwind(measured).map_err(|error| error.to_string())?
    }
}
