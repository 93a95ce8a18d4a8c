//! Rewrites a value in JSON's, Python's or Gemma's notation to JSON as it streams. JSON comes out as it went in.

use serde_json::Value;

use super::syntax::GEMMA_QUOTE;
use crate::text::pattern::{Match, escape, starts_with};

#[derive(Default)]
pub struct Literal {
    /// JSON's closing bracket for each that is open.
    open: Vec<char>,
    /// What ends the string that is open.
    quote: Option<&'static str>,
    expects_key: bool,
    done: bool,
}

impl Literal {
    /// Just after the bracket that opens an object.
    pub fn in_object() -> Self {
        Self { open: vec!['}'], expects_key: true, ..Self::default() }
    }

    /// Whether the outermost bracket is closed, or markup has broken the value off.
    pub fn is_done(&self) -> bool {
        self.done
    }

    /// Reads the start of `text`, which is not empty. Gives the bytes read, or `None` if more text has to decide.
    pub fn step(&mut self, text: &str, last: bool, out: &mut String) -> Option<usize> {
        if let Some(quote) = self.quote {
            return self.in_string(quote, text, last, out);
        }
        let quotes = [GEMMA_QUOTE, "\"", "'"].map(|quote| starts_with(text, quote, last).map(|_| quote));
        match Match::first(quotes) {
            Match::Maybe => return None,
            Match::Yes(quote) => {
                (self.quote, self.expects_key) = (Some(quote), false);
                out.push('"');
                return Some(quote.len());
            }
            Match::No => {}
        }
        let first = text.chars().next()?;
        match first {
            '{' | '[' | '(' => {
                self.expects_key = first == '{';
                self.open.push(if self.expects_key { '}' } else { ']' });
                out.push(if self.expects_key { '{' } else { '[' });
            }
            '}' | ']' | ')' => {
                out.extend(self.open.pop());
                (self.done, self.expects_key) = (self.open.is_empty(), false);
            }
            ',' => {
                let next = next_solid(&text[1..], last)?;
                out.extend((!next.is_some_and(|next| "}])".contains(next))).then_some(','));
                self.expects_key = self.open.last() == Some(&'}');
            }
            '=' => *out += ": ",
            ':' => out.push(':'),
            '<' | '`' => {
                self.done = true;
                return Some(0);
            }
            _ if first.is_whitespace() => out.push(first),
            _ => return self.word(text, last, out),
        }
        Some(first.len_utf8())
    }

    fn word(&mut self, text: &str, last: bool, out: &mut String) -> Option<usize> {
        let ends = |c: char| ",:=[]{}()\"'<`".contains(c) || (c.is_whitespace() && !self.expects_key);
        let word = text[..text.find(ends).or(last.then_some(text.len()))?].trim_end();
        match word {
            _ if std::mem::take(&mut self.expects_key) => *out += &Value::from(word).to_string(),
            "True" | "False" => *out += &word.to_lowercase(),
            "None" => *out += "null",
            _ if serde_json::from_str::<Value>(word).is_ok() => *out += word,
            _ => *out += &Value::from(word).to_string(),
        }
        Some(word.len())
    }

    fn in_string(&mut self, quote: &str, text: &str, last: bool, out: &mut String) -> Option<usize> {
        match starts_with(text, quote, last) {
            Match::Maybe => return None,
            // Some templates teach a model to leave apostrophes unescaped.
            Match::Yes(length)
                if quote != "'" || next_solid(&text[1..], last)?.is_none_or(|next| ",:}])".contains(next)) =>
            {
                self.quote = None;
                out.push('"');
                return Some(length);
            }
            _ => {}
        }
        let mut characters = text.chars();
        let first = characters.next()?;
        if first == '\\' && quote != GEMMA_QUOTE {
            match characters.next() {
                None if !last => return None,
                Some(next @ ('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u')) => out.extend([first, next]),
                Some('\'') => out.push('\''),
                _ => {
                    *out += r"\\";
                    return Some(1);
                }
            }
            return Some(2);
        }
        *out += &escape(&text[..first.len_utf8()]);
        Some(first.len_utf8())
    }
}

/// The first character that is not white space, if the text has one. The outer `None`: it may yet come.
fn next_solid(text: &str, last: bool) -> Option<Option<char>> {
    let next = text.trim_start().chars().next();
    (next.is_some() || last).then_some(next)
}

/// A whole value, in any of the notations. A bare word is none, unless it is a number or a constant.
pub fn parse_literal(text: &str) -> Option<Value> {
    let (mut literal, mut json, mut rest) = (Literal::default(), String::new(), text.trim());
    while !rest.is_empty() && !literal.done {
        rest = &rest[literal.step(rest, true, &mut json)?..];
    }
    let value: Value = serde_json::from_str(&json).ok().filter(|_| rest.is_empty())?;
    (!value.is_string() || text.trim_start().starts_with(['"', '\'', '<'])).then_some(value)
}
