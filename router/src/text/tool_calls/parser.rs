//! Finds tool calls in an answer as it streams. Markup that names no offered tool stays text.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::literal::Literal;
use super::syntax::{Arguments, Syntax};
use super::tags::TagReader;
use super::values::Schema;
use crate::text::pattern::{Match, Pattern, escape, starts_with};
use crate::types::{Function, JsonScanner};

#[derive(Clone, Debug, PartialEq)]
pub enum CallEvent {
    Text(String),
    Start(String),
    /// A piece of a JSON object.
    Arguments(String),
    End,
}

/// A syntax's patterns.
struct Patterns {
    syntax: Syntax,
    /// For each head: with the opening, and alone.
    heads: Vec<[Pattern; 2]>,
    /// The same for what comes before a call that is one JSON object. After a call, that may be nothing.
    object: Vec<[Pattern; 2]>,
    after_call: Vec<Pattern>,
}

enum State {
    Outside,
    Literal(Literal),
    Tags(usize, TagReader),
    /// In the rest of the JSON object that holds the arguments.
    Enclosing(JsonScanner),
    /// In a JSON object that may be a call with its keys in another order. It starts at this byte of the text.
    Object(usize, String, JsonScanner),
}

pub struct ToolCallParser {
    functions: Arc<[Function]>,
    /// As the patterns match them.
    names: Vec<String>,
    syntaxes: Vec<Patterns>,
    state: State,
    buffer: String,
    /// White space, which is text only if text follows.
    space: String,
    /// The syntax of the last call, if no text has come since.
    after_call: Option<usize>,
    has_text: bool,
    events: Vec<CallEvent>,
}

impl ToolCallParser {
    /// The earlier of `syntaxes` has priority. With `constrained`, a grammar has written calls or else an answer,
    /// and that answer is text whatever it looks like.
    pub fn new(functions: Arc<[Function]>, syntaxes: &[Syntax], constrained: bool) -> Self {
        let patterns = |&syntax: &Syntax| {
            let both = |head| [Pattern::new(&[syntax.open, head]), Pattern::new(&[head])];
            let is_object = syntax.arguments == Arguments::JsonMember && !constrained;
            let before_object = syntax.heads[0].split_once('{').filter(|_| is_object);
            let object = |(before, _)| [both(before), [Pattern::new(&[syntax.open, before]), Pattern::new(&[""])]];
            // Models close an object with this tag whether or not they have opened it.
            let stray = if is_object { "</tool_call>" } else { "" };
            let closers = [syntax.close, syntax.separator.unwrap_or_default(), syntax.end, stray, "]", ",", ";"];
            Patterns {
                syntax: Syntax { only_first: syntax.only_first || constrained, ..syntax },
                heads: syntax.heads.iter().map(|&head| both(head)).collect(),
                object: before_object.into_iter().flat_map(object).collect(),
                after_call: closers
                    .iter()
                    .filter(|text| !text.trim().is_empty())
                    .map(|text| Pattern::new(&[text]))
                    .collect(),
            }
        };
        Self {
            names: functions.iter().map(|function| escape(&function.name)).collect(),
            functions,
            syntaxes: syntaxes.iter().map(patterns).collect(),
            state: State::Outside,
            buffer: String::new(),
            space: String::new(),
            after_call: None,
            has_text: false,
            events: Vec::new(),
        }
    }

    /// What is certain by now.
    pub fn push(&mut self, text: &str) -> Vec<CallEvent> {
        self.buffer += text;
        self.read(false);
        std::mem::take(&mut self.events)
    }

    /// The rest. A call that a limit has `cut` off is left as incomplete as it is.
    pub fn finish(&mut self, cut: bool) -> Vec<CallEvent> {
        // What is held back after a call is the start of more markup.
        if cut && self.after_call.is_some() && matches!(self.state, State::Outside) {
            self.buffer.clear();
        }
        self.read(true);
        match std::mem::replace(&mut self.state, State::Outside) {
            State::Tags(_, reader) if reader.is_between_values() && !cut => {
                self.events.extend([CallEvent::Arguments("}".into()), CallEvent::End]);
            }
            State::Tags(..) | State::Literal(_) => self.events.push(CallEvent::End),
            State::Object(_, text, _) => self.text(&text),
            State::Outside if self.after_call.is_none() => self.text(""),
            State::Outside | State::Enclosing(_) => {}
        }
        std::mem::take(&mut self.events)
    }

    fn read(&mut self, last: bool) {
        let (buffer, mut read) = (std::mem::take(&mut self.buffer), 0);
        while let Some(length) = (read < buffer.len()).then(|| self.step(&buffer[read..], last)).flatten() {
            read += length;
        }
        self.buffer = buffer[read..].into();
    }

    /// Reads the start of `text`, which is not empty. Gives the bytes read, or `None` if more text has to decide.
    fn step(&mut self, text: &str, last: bool) -> Option<usize> {
        let (first, mut arguments) = (text.chars().next()?, String::new());
        // No byte of a wider character means anything to a scanner.
        let byte = u8::try_from(first).unwrap_or(u8::MAX);
        let (read, done) = match &mut self.state {
            State::Outside => return self.outside(text, first, last),
            State::Literal(literal) => (literal.step(text, last, &mut arguments)?, literal.is_done()),
            State::Tags(function, reader) => {
                let schema = Schema::new(&self.functions[*function].parameters);
                (reader.step(text, last, schema, &mut arguments)?, reader.is_done())
            }
            State::Enclosing(scanner) => {
                let broke_off = first == '<';
                if broke_off || scanner.push(byte) == 0 {
                    self.state = State::Outside;
                }
                return Some(if broke_off { 0 } else { first.len_utf8() });
            }
            State::Object(start, held, scanner) => {
                held.push(first);
                if scanner.push(byte) == 0 && held.len() > *start {
                    self.end_object();
                }
                return Some(first.len_utf8());
            }
        };
        self.emit(CallEvent::Arguments(arguments));
        if done {
            self.events.push(CallEvent::End);
            self.state = match self.after_call.map(|index| self.syntaxes[index].syntax.arguments) {
                Some(Arguments::JsonMember) => {
                    let mut scanner = JsonScanner::default();
                    scanner.push(b'{');
                    State::Enclosing(scanner)
                }
                _ => State::Outside,
            };
        }
        Some(read)
    }

    fn outside(&mut self, text: &str, first: char, last: bool) -> Option<usize> {
        if first.is_whitespace() {
            self.space.push(first);
            return Some(first.len_utf8());
        }
        let heads = self.candidates(|patterns| &patterns.heads).map(|(index, pattern)| {
            pattern.find(text, &self.names, last).and_then(|found| {
                let length = match self.syntaxes[index].syntax.arguments {
                    Arguments::Json | Arguments::JsonMember => up_to_brace(text, found.len, last).map(|at| at + 1),
                    _ => Match::Yes(found.len),
                };
                length.map(|length| (index, length, found.name.unwrap_or(0)))
            })
        });
        if let Some((index, length, function)) = decided(Match::first(heads))? {
            self.begin(index, function);
            return Some(length);
        }
        let objects = self.candidates(|patterns| patterns.object.as_slice()).map(|(index, pattern)| {
            pattern.find(text, &[], last).and_then(|found| up_to_brace(text, found.len, last)).map(|at| (index, at))
        });
        if let Some((index, length)) = decided(Match::first(objects))? {
            self.state = State::Object(length, text[..length].into(), JsonScanner::default());
            self.after_call = Some(index);
            return Some(length);
        }
        let closers = self.after_call.iter().flat_map(|&index| &self.syntaxes[index].after_call);
        if let Some(found) = decided(Match::first(closers.map(|pattern| pattern.find(text, &[], last))))? {
            return Some(found.len);
        }
        if self.after_call.is_some() && !self.has_text {
            self.space.clear();
        }
        self.text(&text[..first.len_utf8()]);
        Some(first.len_utf8())
    }

    /// The patterns that may begin a call here, each with its syntax.
    fn candidates(&self, of: fn(&Patterns) -> &[[Pattern; 2]]) -> impl Iterator<Item = (usize, &Pattern)> {
        self.syntaxes.iter().enumerate().flat_map(move |(index, patterns)| {
            let allowed = [!patterns.syntax.only_first || !self.has_text, self.after_call == Some(index)];
            let each = of(patterns).iter().flat_map(move |pair| pair.iter().zip(allowed));
            each.filter_map(move |(pattern, allowed)| allowed.then_some((index, pattern)))
        })
    }

    fn begin(&mut self, index: usize, function: usize) {
        self.space.clear();
        self.after_call = Some(index);
        self.events.extend([CallEvent::Start(self.functions[function].name.clone()), CallEvent::Arguments("{".into())]);
        self.state = match self.syntaxes[index].syntax {
            Syntax { arguments: Arguments::Tags(tags), close, .. } => {
                State::Tags(function, TagReader::new(tags, close))
            }
            _ => State::Literal(Literal::in_object()),
        };
    }

    fn end_object(&mut self) {
        let State::Object(start, held, _) = std::mem::replace(&mut self.state, State::Outside) else { return };
        match call_in(&held[start..]).filter(|(name, _)| self.functions.iter().any(|known| known.name == *name)) {
            Some((name, arguments)) => {
                self.space.clear();
                self.events.extend([CallEvent::Start(name), CallEvent::Arguments(arguments), CallEvent::End]);
            }
            None => self.text(&held),
        }
    }

    fn text(&mut self, text: &str) {
        let text = std::mem::take(&mut self.space) + text;
        (self.after_call, self.has_text) = (None, true);
        self.emit(CallEvent::Text(text));
    }

    /// Joins it to the event before, if that is of its kind.
    fn emit(&mut self, event: CallEvent) {
        match (self.events.last_mut(), event) {
            (_, CallEvent::Text(more) | CallEvent::Arguments(more)) if more.is_empty() => {}
            (Some(CallEvent::Text(text)), CallEvent::Text(more))
            | (Some(CallEvent::Arguments(text)), CallEvent::Arguments(more)) => *text += &more,
            (_, event) => self.events.push(event),
        }
    }
}

fn decided<T>(found: Match<T>) -> Option<Option<T>> {
    match found {
        Match::No => Some(None),
        Match::Maybe => None,
        Match::Yes(found) => Some(Some(found)),
    }
}

/// Where the `{` is, if only white space lies between `from` and it.
fn up_to_brace(text: &str, from: usize, last: bool) -> Match<usize> {
    let rest = text[from..].trim_start();
    starts_with(rest, "{", last).map(|_| text.len() - rest.len())
}

/// The name and the arguments.
fn call_in(object: &str) -> Option<(String, String)> {
    #[derive(Deserialize)]
    struct Call<'a> {
        #[serde(alias = "tool_name")]
        name: String,
        #[serde(borrow, alias = "parameters", alias = "args")]
        arguments: Option<&'a RawValue>,
    }
    let Call { name, arguments } = serde_json::from_str(object).ok()?;
    // Some models write the arguments as a string of JSON.
    let written = arguments.map_or("{}", RawValue::get);
    let arguments = serde_json::from_str::<String>(written).unwrap_or_else(|_| written.into());
    (arguments.starts_with('{') && serde_json::from_str::<&RawValue>(&arguments).is_ok()).then_some((name, arguments))
}
