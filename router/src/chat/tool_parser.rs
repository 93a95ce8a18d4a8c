//! Finds tool calls in an answer, as it streams. Text that only looks like a call stays text.
//!
//! | Family | A call |
//! |---|---|
//! | Hermes, Qwen | `<tool_call>{"name": …, "arguments": …}</tool_call>` |
//! | Llama 3 | `{"name": …, "parameters": …}`, first in the answer or after `<|python_tag|>` |
//! | Mistral | `[TOOL_CALLS][{"name": …, "arguments": …}, …]`, or `[TOOL_CALLS]name[ARGS]{…}` |

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::text::tags::partial_tag_len;
use crate::types::JsonScanner;

const START_TAGS: [&str; 3] = ["<tool_call>", "[TOOL_CALLS]", "<|python_tag|>"];
const END_TAG: &str = "</tool_call>";
/// A name ends at the first of these.
const AFTER_NAME: [&str; 2] = ["[CALL_ID]", "[ARGS]"];
/// More than this before a call's JSON, and it is none.
const MAX_PREFIX_BYTES: usize = 256;

/// Whether a special token is part of a format, and so has to be passed in as text.
pub fn is_marker(token: &str) -> bool {
    START_TAGS.contains(&token) || AFTER_NAME.contains(&token) || token == END_TAG
}

#[derive(Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    /// A JSON object, as the model wrote it.
    pub arguments: String,
}

#[derive(Deserialize)]
struct RawCall<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

enum State {
    Text,
    /// Where a call may begin: at the start, or after a start tag or a call.
    Prefix,
    /// In the JSON that begins at this byte of the buffer.
    Json(usize, JsonScanner),
}

pub struct ToolCallParser {
    names: Vec<String>,
    state: State,
    buffer: String,
    /// Whether the buffer directly follows a call, so that it may just be closing that.
    after_call: bool,
}

impl ToolCallParser {
    pub fn new(names: Vec<String>) -> Self {
        Self { names, state: State::Prefix, buffer: String::new(), after_call: false }
    }

    /// The text and the calls that are certain by now. With `last`, nothing stays buffered.
    pub fn push(&mut self, text: &str, last: bool) -> (String, Vec<ToolCall>) {
        let (mut content, mut calls) = (String::new(), Vec::new());
        for character in text.chars() {
            self.buffer.push(character);
            match self.state {
                State::Json(start, ref mut scanner) => {
                    // No byte of a wider character means anything to the scanner.
                    if scanner.push(u8::try_from(character).unwrap_or(u8::MAX)) == 0 {
                        let call = self.call(&self.buffer[..start], &self.buffer[start..]);
                        if call.is_some() {
                            (self.state, self.after_call) = (State::Prefix, true);
                            self.buffer.clear();
                        } else {
                            self.flush_as_text(&mut content);
                        }
                        calls.extend(call);
                    }
                }
                State::Prefix if character == '{' => {
                    let mut scanner = JsonScanner::default();
                    scanner.push(b'{');
                    self.state = State::Json(self.buffer.len() - 1, scanner);
                }
                State::Prefix if self.may_precede_call() => {}
                State::Prefix => {
                    // Words after a call are text, but the call's own closing is not.
                    if self.after_call {
                        self.buffer = after_closing(&self.buffer).into();
                    }
                    (self.state, self.after_call) = (State::Text, false);
                    self.release_text(&mut content);
                }
                State::Text => self.release_text(&mut content),
            }
        }
        if last {
            self.flush_as_text(&mut content);
        }
        (content, calls)
    }

    /// Holds what may be a start tag, and the white space before it.
    fn release_text(&mut self, content: &mut String) {
        let whole = START_TAGS.iter().find(|tag| self.buffer.ends_with(*tag));
        let opening =
            whole.map(|tag| tag.len()).or(START_TAGS.iter().map(|tag| partial_tag_len(&self.buffer, tag)).max());
        let before = &self.buffer[..self.buffer.len() - opening.unwrap_or(0)];
        let certain = if before.len() > MAX_PREFIX_BYTES { before } else { before.trim_end() }.len();
        content.extend(self.buffer.drain(..certain));
        if whole.is_some() {
            self.state = State::Prefix;
        }
    }

    fn flush_as_text(&mut self, content: &mut String) {
        *content += if self.after_call { after_closing(&self.buffer) } else { &self.buffer };
        (self.state, self.after_call) = (State::Text, false);
        self.buffer.clear();
    }

    fn may_precede_call(&self) -> bool {
        let rest = past_markers(&self.buffer);
        let is_name = |name: &String| name.starts_with(rest) || rest.strip_prefix(name).is_some_and(may_follow_name);
        let in_marker =
            START_TAGS.iter().chain([&END_TAG]).any(|marker| partial_tag_len(&self.buffer, marker) >= rest.len());
        self.buffer.len() <= MAX_PREFIX_BYTES
            && (in_marker || (self.buffer.contains(START_TAGS[1]) && self.names.iter().any(is_name)))
    }

    fn call(&self, prefix: &str, json: &str) -> Option<ToolCall> {
        let (name, arguments) = match past_markers(prefix).split('[').next().map(str::trim) {
            Some("") => serde_json::from_str(json).ok().map(|RawCall { name, arguments }| (name, arguments))?,
            name => (name?.to_owned(), Some(serde_json::from_str(json).ok()?)),
        };
        // Some models write the arguments as a string of JSON.
        let written = arguments.map_or("{}", RawValue::get);
        let arguments = serde_json::from_str::<String>(written).unwrap_or_else(|_| written.into());
        let is_object = arguments.starts_with('{') && serde_json::from_str::<&RawValue>(&arguments).is_ok();
        (is_object && self.names.contains(&name)).then_some(ToolCall { name, arguments })
    }
}

fn may_follow_name(text: &str) -> bool {
    text.trim().is_empty() || AFTER_NAME.iter().any(|marker| marker.starts_with(text) || text.starts_with(marker))
}

/// Without the leading markers and the punctuation of a list of calls.
fn past_markers(mut text: &str) -> &str {
    loop {
        let marker = START_TAGS.iter().chain([&END_TAG]).find_map(|marker| text.strip_prefix(marker));
        match marker.or(text.strip_prefix(|c: char| c.is_whitespace() || "[],;".contains(c))) {
            Some(rest) => text = rest,
            None => return text,
        }
    }
}

fn after_closing(text: &str) -> &str {
    let text = text.trim_start();
    text.strip_prefix(END_TAG).unwrap_or(text).trim_start_matches(|c: char| c.is_whitespace() || "],;".contains(c))
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn find(pieces: &[&str]) -> (String, Vec<String>) {
        let (mut tool_parser, mut found) =
            (ToolCallParser::new(vec!["f".into(), "get".into()]), (String::new(), Vec::new()));
        for (index, piece) in pieces.iter().enumerate() {
            let (content, calls) = tool_parser.push(piece, index + 1 == pieces.len());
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
            [&START_TAGS[..], &[END_TAG, r#"{"name":"f"}"#, "{", "}", "\"", "\\", "[", "<", " ", "é", "f", "[ARGS]"]];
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
