//! Builds a grammar in llguidance's Lark notation.
//!
//! Its lexer takes the longest match and never goes back, so each run of markup is one terminal.

use llguidance::regex_to_lark;

use crate::text::pattern::{Piece, escape};

pub const ANY_TEXT: &str = "/(?s:.*)/";

#[derive(Default)]
pub struct Lark {
    rules: Vec<String>,
}

impl Lark {
    /// Each of these three gives the name of what it adds.
    pub fn rule(&mut self, body: &str) -> String {
        self.add("rule", "", body)
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.add("TERMINAL", "", body)
    }

    /// A terminal that ends as soon as it matches.
    pub fn lazy(&mut self, body: &str) -> String {
        self.add("lazy", "[lazy]", body)
    }

    fn add(&mut self, kind: &str, attribute: &str, body: &str) -> String {
        let name = format!("{kind}_{}", self.rules.len());
        self.rules.push(format!("{name}{attribute}: {}\n", if body.trim().is_empty() { "\"\"" } else { body }));
        name
    }

    pub fn bytes(&self) -> usize {
        self.rules.iter().map(String::len).sum()
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.rules.concat())
    }
}

/// Nothing for an empty text.
pub fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { regex(&regex::escape(text)) }
}

pub fn regex(pattern: &str) -> String {
    // As in a schema's patterns, `\d` and `\w` are ASCII, or a phone number could have any script's digits.
    if pattern.is_empty() { String::new() } else { format!("/{}/", regex_to_lark(pattern, "dw")) }
}

pub fn one_of(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", options.into_iter().collect::<Vec<_>>().join(" | "))
}

/// What stands for a pattern's placeholders.
#[derive(Clone, Copy, Default)]
pub struct Fill<'a> {
    pub name: &'a str,
    /// Any word, if `None`.
    pub key: Option<&'a str>,
    /// A regex.
    pub kind: &'a str,
    /// Whether white space may be anything that the parser takes. Otherwise only line breaks are up to the model.
    pub loose: bool,
}

impl Fill<'_> {
    /// The regex for `pieces`.
    pub fn regex(&self, pieces: &[Piece]) -> String {
        let piece = |piece: &Piece| match *piece {
            Piece::Literal(text) => regex::escape(text),
            Piece::Space(_) if self.loose => r"[ \t\n]{0,16}".into(),
            Piece::Space(space) if space.contains('\n') => format!("(?:{space})?"),
            Piece::Space(space) => space.into(),
            Piece::Name => regex::escape(&escape(self.name)),
            Piece::Key => self.key.map_or(r"\w{1,64}".into(), regex::escape),
            Piece::Type => format!("(?:{})", self.kind),
            Piece::Id => r"\w{1,24}".into(),
            Piece::Content => r"(?: ?<\|constrain\|>json| json)?".into(),
        };
        pieces.iter().map(piece).collect()
    }
}
