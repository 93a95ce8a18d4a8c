//! Rewrites parameters between tags to a JSON object as they stream.

use serde_json::Value;

use super::syntax::Tags;
use super::values::Schema;
use crate::text::pattern::{Match, Pattern, escape, starts_with};

/// XML's way to keep markup in a value from being read as markup.
const CDATA: [&str; 2] = ["<![CDATA[", "]]>"];
const MAX_NESTING: usize = 64;

pub struct TagReader {
    tags: Tags,
    open: Pattern,
    call_close: Pattern,
    value: Option<Parameter>,
    parameters: usize,
    done: bool,
}

struct Parameter {
    key: String,
    close: String,
    /// Whether it is a string, if the model says.
    is_string: Option<bool>,
    state: ValueState,
}

enum ValueState {
    Start,
    /// A string, which is passed on as it comes.
    Text,
    /// Anything else, which has a type only once it is whole.
    Held(String),
}

impl TagReader {
    pub fn new(tags: Tags, call_close: &'static str) -> Self {
        let (open, call_close) = (Pattern::new(&[tags.open]), Pattern::new(&[call_close]));
        Self { tags, open, call_close, value: None, parameters: 0, done: false }
    }

    pub fn is_done(&self) -> bool {
        self.done
    }

    /// Whether the object lacks only its closing brace.
    pub fn is_between_values(&self) -> bool {
        self.value.is_none()
    }

    /// Reads the start of `text`, which is not empty. Gives the bytes read, or `None` if more text has to decide.
    pub fn step(&mut self, text: &str, last: bool, schema: Schema, out: &mut String) -> Option<usize> {
        let Some(parameter) = &mut self.value else { return self.between(text, last, out) };
        let (schema, padding) = (schema.property(&parameter.key), self.tags.padding);
        if let ValueState::Start = parameter.state {
            let decided = |found| match found {
                Match::Maybe => None,
                Match::Yes(length) => Some(length),
                Match::No => Some(0),
            };
            let mut read = decided(starts_with(text, padding, last))?;
            let cdata = if self.tags.cdata { decided(starts_with(&text[read..], CDATA[0], last))? } else { 0 };
            let nulls = ["null", "None"].map(|word| starts_with(&text[read..], word, last));
            let may_be_null = schema.types().contains(&"null") && decided(Match::first(nulls))? > 0;
            if cdata > 0 {
                read += cdata;
                parameter.close.insert_str(0, CDATA[1]);
            }
            let is_text = parameter.is_string.unwrap_or_else(|| schema.is_bare_text() && !may_be_null);
            out.extend(is_text.then_some('"'));
            parameter.state = if is_text { ValueState::Text } else { ValueState::Held(String::new()) };
            return Some(read);
        }
        let closes = [padding, ""].map(|padding| starts_with(text, &format!("{padding}{}", parameter.close), last));
        let close = match Match::first(closes) {
            Match::Maybe => return None,
            Match::Yes(length) => length,
            Match::No => {
                // Up to where the closing tag could next begin.
                let starts = |c: char| padding.starts_with(c) || parameter.close.starts_with(c);
                let length = text.char_indices().skip(1).find(|&(_, c)| starts(c)).map_or(text.len(), |(at, _)| at);
                match &mut parameter.state {
                    ValueState::Held(held) => *held += &text[..length],
                    _ => *out += &escape(&text[..length]),
                }
                return Some(length);
            }
        };
        match self.value.take()? {
            Parameter { state: ValueState::Held(held), is_string: Some(false), .. }
                if serde_json::from_str::<Value>(&held).is_ok() =>
            {
                *out += held.trim();
            }
            Parameter { state: ValueState::Held(held), .. } => *out += &self.to_json(&held, schema, 0),
            _ => out.push('"'),
        }
        Some(close)
    }

    fn between(&mut self, text: &str, last: bool, out: &mut String) -> Option<usize> {
        let space = text.len() - text.trim_start().len();
        if space > 0 {
            return Some(space);
        }
        let end = self.call_close.find(text, &[], last).map(|_| None);
        match end.or_else(|| self.open.find(text, &[], last).map(Some)) {
            Match::Maybe => None,
            Match::Yes(Some(found)) => {
                *out += if self.parameters > 0 { ", " } else { "" };
                *out += &format!("{}: ", Value::from(found.key.trim()));
                self.parameters += 1;
                self.value = Some(Parameter {
                    key: found.key.trim().into(),
                    close: self.tags.close.replace("$key", found.key),
                    is_string: (!found.kind.is_empty()).then(|| found.kind == self.tags.string_type),
                    state: ValueState::Start,
                });
                Some(found.len)
            }
            // The answer has ended in the middle of a tag.
            Match::No if last && matches!(self.open.find(text, &[], false), Match::Maybe) => Some(text.len()),
            Match::Yes(None) | Match::No => {
                out.push('}');
                self.done = true;
                Some(0)
            }
        }
    }

    /// Where the closing tag names its key, lists and objects are tags in tags.
    fn to_json(&self, text: &str, schema: Schema, depth: usize) -> String {
        let types = schema.types();
        let children = self.children(text).filter(|_| self.tags.close.contains("$key") && depth < MAX_NESTING);
        let is_list = |children: &[(&str, &str)]| {
            types.contains(&"array") || (types.is_empty() && children.iter().all(|(key, _)| *key == "item"))
        };
        match children.filter(|children| !children.is_empty() || types.contains(&"array") || types.contains(&"object"))
        {
            Some(children) if is_list(&children) => {
                let items = children.iter().map(|(_, text)| self.to_json(text, schema.items(), depth + 1));
                format!("[{}]", items.collect::<Vec<_>>().join(", "))
            }
            Some(children) => {
                let member = |&(key, text): &(&str, &str)| {
                    format!("{}: {}", Value::from(key), self.to_json(text, schema.property(key), depth + 1))
                };
                format!("{{{}}}", children.iter().map(member).collect::<Vec<_>>().join(", "))
            }
            None => schema.to_json(text),
        }
    }

    /// Each tag's key and content, if `text` is nothing but tags.
    fn children<'a>(&self, mut text: &'a str) -> Option<Vec<(&'a str, &'a str)>> {
        let mut children = Vec::new();
        while !text.is_empty() {
            let Match::Yes(found) = self.open.find(text, &[], true) else { return None };
            let (open, close, inner) =
                (&text[..found.len], self.tags.close.replace("$key", found.key), &text[found.len..]);
            let is_balanced = |&(count, (at, _)): &(usize, (usize, _))| inner[..at].matches(open).count() == count;
            let (_, (end, _)) = inner.match_indices(&close).enumerate().find(is_balanced)?;
            children.push((found.key, &inner[..end]));
            text = &inner[end + close.len()..];
        }
        Some(children)
    }
}
