//! The markup around a tool call, written as the model writes it, and matched against text that is still arriving.
//!
//! | In a pattern | Matches |
//! |---|---|
//! | White space, or `~` where a model usually writes none | Any white space, or none |
//! | `$name` | The name of an offered tool |
//! | `$key`, `$type` | A parameter's name, and what the model says of its type |
//! | `$id` | A word, which is ignored |
//! | `$content` | Harmony's optional type of content: a few characters or none, which are ignored |

/// Longer markup is none. This bounds the work of looking at held-back text again with each token.
const MAX_BYTES: usize = 1024;
const MAX_IGNORED_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Piece {
    Literal(&'static str),
    Space(&'static str),
    Name,
    Key,
    Type,
    Id,
    Content,
}

#[derive(Debug, PartialEq)]
pub enum Match<T> {
    No,
    /// More text decides.
    Maybe,
    Yes(T),
}

impl<T> Match<T> {
    pub fn or_else(self, other: impl FnOnce() -> Self) -> Self {
        if matches!(self, Self::No) { other() } else { self }
    }

    pub fn and_then<U>(self, next: impl FnOnce(T) -> Match<U>) -> Match<U> {
        match self {
            Self::No => Match::No,
            Self::Maybe => Match::Maybe,
            Self::Yes(found) => next(found),
        }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Match<U> {
        self.and_then(|found| Match::Yes(change(found)))
    }

    /// The first that is not `No`, so that an earlier candidate which may yet match keeps its priority.
    pub fn first(candidates: impl IntoIterator<Item = Self>) -> Self {
        candidates.into_iter().find(|candidate| !matches!(candidate, Self::No)).unwrap_or(Self::No)
    }
}

/// Whether `text` starts with `literal`, and then that length. With `last`, no more text comes.
pub fn starts_with(text: &str, literal: &str, last: bool) -> Match<usize> {
    if text.starts_with(literal) {
        Match::Yes(literal.len())
    } else if !last && literal.starts_with(text) {
        Match::Maybe
    } else {
        Match::No
    }
}

/// How many bytes at the end of `text` may be the start of `literal`.
pub fn partial_len(text: &str, literal: &str) -> usize {
    let is_end = |&length: &usize| literal.get(..length).is_some_and(|start| text.ends_with(start));
    (1..literal.len()).rev().find(is_end).unwrap_or(0)
}

/// `text` as it stands between the quotes of a JSON string.
pub fn escape(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

#[derive(Clone, Default)]
pub struct Captures<'a> {
    pub len: usize,
    /// An index into the names.
    pub name: Option<usize>,
    pub key: &'a str,
    pub kind: &'a str,
}

#[derive(Clone)]
pub struct Pattern(pub Vec<Piece>);

impl Pattern {
    /// Of the `parts`, one after the other.
    pub fn new(parts: &[&'static str]) -> Self {
        let named = [
            ("$name", Piece::Name),
            ("$key", Piece::Key),
            ("$type", Piece::Type),
            ("$id", Piece::Id),
            ("$content", Piece::Content),
        ];
        let mut pieces = Vec::new();
        for mut rest in parts.iter().copied() {
            while let Some(first) = rest.chars().next() {
                let until = |ends: fn(char) -> bool| {
                    rest.char_indices().skip(1).find(|&(_, c)| ends(c)).map_or(rest.len(), |(at, _)| at)
                };
                let (length, piece) = match named.iter().find(|(word, _)| rest.starts_with(word)) {
                    Some(&(word, piece)) => (word.len(), piece),
                    None if first == '~' => (1, Piece::Space("")),
                    None if first.is_whitespace() => {
                        let length = until(|c| !c.is_whitespace());
                        (length, Piece::Space(&rest[..length]))
                    }
                    None => {
                        let length = until(|c| c.is_whitespace() || "$~".contains(c));
                        (length, Piece::Literal(&rest[..length]))
                    }
                };
                pieces.push(piece);
                rest = &rest[length..];
            }
        }
        Self(pieces)
    }

    /// The pieces without the white space at either end.
    pub fn trimmed(&self) -> &[Piece] {
        let is_solid = |piece: &Piece| !matches!(piece, Piece::Space(_));
        let start = self.0.iter().position(is_solid).unwrap_or(0);
        &self.0[start..self.0.iter().rposition(is_solid).map_or(0, |end| end + 1)]
    }

    /// At the start of `text`, without the pattern's outer white space. `names` are escaped as in JSON.
    /// A `Yes` or a `No` stays the same however the text goes on.
    pub fn find<'a>(&self, text: &'a str, names: &[String], last: bool) -> Match<Captures<'a>> {
        let end = (0..=text.len().min(MAX_BYTES)).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
        let search = Search { text: &text[..end], names, last: last || end < text.len() };
        search.from(self.trimmed(), Captures::default())
    }
}

struct Search<'a, 'n> {
    text: &'a str,
    names: &'n [String],
    last: bool,
}

impl<'a> Search<'a, '_> {
    fn from(&self, pieces: &[Piece], so_far: Captures<'a>) -> Match<Captures<'a>> {
        let Some((piece, later)) = pieces.split_first() else { return Match::Yes(so_far) };
        let rest = &self.text[so_far.len..];
        let after = |length: usize| Captures { len: so_far.len + length, ..so_far.clone() };
        let undecided = || if self.last { Match::No } else { Match::Maybe };
        match *piece {
            Piece::Literal(literal) => {
                starts_with(rest, literal, self.last).and_then(|length| self.from(later, after(length)))
            }
            Piece::Space(_) => self.from(later, after(rest.len() - rest.trim_start().len())),
            Piece::Name => Match::first(self.names.iter().enumerate().map(|(index, name)| {
                starts_with(rest, name, self.last).and_then(|length| match rest[length..].chars().next() {
                    Some(next) if next.is_alphanumeric() || "_-.".contains(next) => Match::No,
                    None if !self.last => Match::Maybe,
                    _ => self.from(later, Captures { name: Some(index), ..after(length) }),
                })
            })),
            wildcard => {
                let fits = |at: usize, c: char| match wildcard {
                    Piece::Key | Piece::Type => !"\n<>".contains(c),
                    Piece::Id => at < MAX_IGNORED_BYTES && !c.is_whitespace() && !"<\"".contains(c),
                    _ => at < MAX_IGNORED_BYTES && c != '\n',
                };
                let longest = rest.char_indices().find(|&(at, c)| !fits(at, c)).map_or(rest.len(), |(at, _)| at);
                let lengths =
                    (usize::from(wildcard != Piece::Content)..=longest).filter(|&length| rest.is_char_boundary(length));
                let shortest = Match::first(lengths.map(|length| {
                    let mut found = after(length);
                    match wildcard {
                        Piece::Key => found.key = &rest[..length],
                        Piece::Type => found.kind = &rest[..length],
                        _ => {}
                    }
                    self.from(later, found)
                }));
                shortest.or_else(|| if longest == rest.len() { undecided() } else { Match::No })
            }
        }
    }
}
