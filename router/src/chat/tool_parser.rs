//! Finds tool calls in an answer, as it streams. Text that only looks like a call stays text.
//!
//! | Family | A call |
//! |---|---|
//! | Hermes, Qwen | `<tool_call>{"name": …, "arguments": …}</tool_call>` |
//! | Llama 3 | `{"name": …, "parameters": …}`, first in the answer or after `<|python_tag|>` |
//! | Mistral | `[TOOL_CALLS][{"name": …, "arguments": …}, …]`, or `[TOOL_CALLS]name[ARGS]{…}` |

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::text::tags::begun;
use crate::types::JsonScanner;

const OPENERS: [&str; 3] = ["<tool_call>", "[TOOL_CALLS]", "<|python_tag|>"];
const CLOSER: &str = "</tool_call>";
/// A name ends at the first of these.
const AFTER_NAME: [&str; 2] = ["[CALL_ID]", "[ARGS]"];
/// More than this before a call's JSON, and it is none.
const LONGEST_LEAD: usize = 256;

/// Whether a special token is part of a format, and so has to be passed in as text.
pub fn is_marker(token: &str) -> bool {
    OPENERS.contains(&token) || AFTER_NAME.contains(&token) || token == CLOSER
}

#[derive(Debug, PartialEq)]
pub struct Call {
    pub name: String,
    /// A JSON object, as the model wrote it.
    pub arguments: String,
}

#[derive(Deserialize)]
struct Spelled<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

enum Place {
    Text,
    /// Where a call may begin: at the start, or after an opener or a call.
    Lead,
    /// In the JSON that begins at this byte of what is held.
    Json(usize, JsonScanner),
}

pub struct CallFinder {
    names: Vec<String>,
    place: Place,
    held: String,
    /// Whether what is held directly follows a call, so that it may just be closing that.
    after_call: bool,
}

impl CallFinder {
    pub fn new(names: Vec<String>) -> Self {
        Self { names, place: Place::Lead, held: String::new(), after_call: false }
    }

    /// The text and the calls that are certain by now. With `last`, nothing stays held.
    pub fn push(&mut self, text: &str, last: bool) -> (String, Vec<Call>) {
        let (mut content, mut calls) = (String::new(), Vec::new());
        for character in text.chars() {
            self.held.push(character);
            match self.place {
                Place::Json(start, ref mut scanner) => {
                    // No byte of a wider character means anything to the scanner.
                    if scanner.push(u8::try_from(character).unwrap_or(u8::MAX)) == 0 {
                        let call = self.call(&self.held[..start], &self.held[start..]);
                        if call.is_some() {
                            (self.place, self.after_call) = (Place::Lead, true);
                            self.held.clear();
                        } else {
                            self.give_up(&mut content);
                        }
                        calls.extend(call);
                    }
                }
                Place::Lead if character == '{' => {
                    let mut scanner = JsonScanner::default();
                    scanner.push(b'{');
                    self.place = Place::Json(self.held.len() - 1, scanner);
                }
                Place::Lead if self.may_lead_to_call() => {}
                Place::Lead => {
                    // Words after a call are text, but the call's own closing is not.
                    if self.after_call {
                        self.held = after_closing(&self.held).into();
                    }
                    (self.place, self.after_call) = (Place::Text, false);
                    self.release_text(&mut content);
                }
                Place::Text => self.release_text(&mut content),
            }
        }
        if last {
            self.give_up(&mut content);
        }
        (content, calls)
    }

    /// Holds what may be an opener, and the white space before it.
    fn release_text(&mut self, content: &mut String) {
        let whole = OPENERS.iter().find(|opener| self.held.ends_with(*opener));
        let opening = whole.map(|opener| opener.len()).or(OPENERS.iter().map(|tag| begun(&self.held, tag)).max());
        let before = &self.held[..self.held.len() - opening.unwrap_or(0)];
        let certain = if before.len() > LONGEST_LEAD { before } else { before.trim_end() }.len();
        content.extend(self.held.drain(..certain));
        if whole.is_some() {
            self.place = Place::Lead;
        }
    }

    fn give_up(&mut self, content: &mut String) {
        *content += if self.after_call { after_closing(&self.held) } else { &self.held };
        (self.place, self.after_call) = (Place::Text, false);
        self.held.clear();
    }

    fn may_lead_to_call(&self) -> bool {
        let rest = past_markers(&self.held);
        let is_name = |name: &String| name.starts_with(rest) || rest.strip_prefix(name).is_some_and(may_follow_name);
        let in_marker = OPENERS.iter().chain([&CLOSER]).any(|marker| begun(&self.held, marker) >= rest.len());
        self.held.len() <= LONGEST_LEAD
            && (in_marker || (self.held.contains(OPENERS[1]) && self.names.iter().any(is_name)))
    }

    fn call(&self, lead: &str, json: &str) -> Option<Call> {
        let (name, arguments) = match past_markers(lead).split('[').next().map(str::trim) {
            Some("") => serde_json::from_str(json).ok().map(|Spelled { name, arguments }| (name, arguments))?,
            name => (name?.to_owned(), Some(serde_json::from_str(json).ok()?)),
        };
        // Some models write the arguments as a string of JSON.
        let written = arguments.map_or("{}", RawValue::get);
        let arguments = serde_json::from_str::<String>(written).unwrap_or_else(|_| written.into());
        let is_object = arguments.starts_with('{') && serde_json::from_str::<&RawValue>(&arguments).is_ok();
        (is_object && self.names.contains(&name)).then_some(Call { name, arguments })
    }
}

fn may_follow_name(text: &str) -> bool {
    text.trim().is_empty() || AFTER_NAME.iter().any(|marker| marker.starts_with(text) || text.starts_with(marker))
}

/// Without the leading markers and the punctuation of a list of calls.
fn past_markers(mut text: &str) -> &str {
    loop {
        let marker = OPENERS.iter().chain([&CLOSER]).find_map(|marker| text.strip_prefix(marker));
        match marker.or(text.strip_prefix(|c: char| c.is_whitespace() || "[],;".contains(c))) {
            Some(rest) => text = rest,
            None => return text,
        }
    }
}

fn after_closing(text: &str) -> &str {
    let text = text.trim_start();
    text.strip_prefix(CLOSER).unwrap_or(text).trim_start_matches(|c: char| c.is_whitespace() || "],;".contains(c))
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn find(pieces: &[&str]) -> (String, Vec<String>) {
        let (mut finder, mut found) = (CallFinder::new(vec!["f".into(), "get".into()]), (String::new(), Vec::new()));
        for (index, piece) in pieces.iter().enumerate() {
            let (content, calls) = finder.push(piece, index + 1 == pieces.len());
            found.0 += &content;
            found.1.extend(calls.into_iter().map(|call| call.name + &call.arguments));
        }
        found
    }

    #[test]
    fn each_familys_calls_are_found() {
        for (text, content) in [
            (r#"<tool_call>{"name": "f", "arguments": {"a": "}é"}}</tool_call><tool_call>{"name": "get"}"#, ""),
            (
                "Well.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"}é\"}}\n</tool_call>\n\
                 <tool_call>\n{\"arguments\": \"{}\", \"name\": \"get\"}\n</tool_call>\n",
                "Well.",
            ),
            (r#"{"name": "f", "parameters": {"a": "}é"}}; {"type": "function", "name": "get", "parameters": {}}"#, ""),
            (r#"<|python_tag|>{"name": "f", "parameters": {"a": "}é"}} {"name": "get"} Done"#, "Done"),
            (r#"[TOOL_CALLS] [{"name": "f", "arguments": {"a": "}é"}}, {"name": "get", "arguments": {}}]"#, ""),
            (r#"So[TOOL_CALLS]f[ARGS]{"a": "}é"}[TOOL_CALLS]get[CALL_ID]a1b2[ARGS]{}"#, "So"),
        ] {
            assert_eq!(find(&[text]), (content.into(), vec![r#"f{"a": "}é"}"#.into(), "get{}".into()]), "{text}");
        }
    }

    #[test]
    fn what_is_no_call_stays_text() {
        for text in [
            " Hello, [f] <tool ",
            r#"{"name": "Ada"}"#,
            r#"Say {"name": "f"}"#,
            r#"<tool_call>{"name": "f", "arguments": 3}</tool_call>"#,
            r#"<tool_call>{"name": "f", "arguments": {"a"#,
            "[TOOL_CALLS]format{}",
        ] {
            assert_eq!(find(&[text]), (text.into(), vec![]));
        }
    }

    #[test]
    fn any_text_ends_with_its_calls_or_unchanged() {
        let parts =
            [&OPENERS[..], &[CLOSER, r#"{"name":"f"}"#, "{", "}", "\"", "\\", "[", "<", " ", "é", "f", "[ARGS]"]];
        let (mut random, parts, mut with_calls) = (StdRng::seed_from_u64(0), parts.concat(), 0);
        for _ in 0..5000 {
            let pieces: Vec<_> = (0..8).map(|_| parts[random.random_range(0..parts.len())]).collect();
            let (content, calls) = find(&pieces);
            assert!(content == pieces.concat() || !calls.is_empty(), "{pieces:?}");
            with_calls += calls.len().min(1);
            assert_eq!((content, calls), find(&[&pieces.concat()]));
        }
        assert!(with_calls > 200);
    }
}
