//! Puts a conversation in the form that its model's template wants, so that all of it reaches the prompt.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value, json};

use crate::types::Conversation;

type Message = Map<String, Value>;

const CALL_FORMAT: &str = "To use a tool, answer with \
    <tool_call>{\"name\": the tool's name, \"arguments\": an object of its arguments}</tool_call>";
/// Mistral's templates take no other length.
pub const CALL_ID_LENGTH: usize = 9;

/// What a template needs done to a conversation. The default does nothing; `probe.rs` finds the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Adaptation {
    pub developer_as_system: bool,
    pub system_as_user: bool,
    pub join_system_messages: bool,
    pub later_system_as_user: bool,
    /// The template wants roles to alternate.
    pub join_repeated_roles: bool,
    pub tools_as_text: bool,
    pub needs_descriptions: bool,
    pub calls_as_text: bool,
    pub results_as_user: bool,
    pub results_need_names: bool,
    pub one_call_a_message: bool,
    pub null_content_with_calls: bool,
    pub arguments: ArgumentsForm,
    pub ids: IdForm,
    pub text_with_calls: TextWithCalls,
    /// The same for a message that has reasoning too.
    pub text_with_reasoning_and_calls: TextWithCalls,
    pub reasoning: ReasoningForm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ArgumentsForm {
    /// An object, or the client's text if that is none.
    #[default]
    ObjectOrText,
    Object,
    Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum IdForm {
    #[default]
    Any,
    NineCharacters,
    /// `functions.NAME:INDEX`, for a template that shows a call's name only through its id.
    WithName,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TextWithCalls {
    #[default]
    Together,
    OwnMessage,
    BeforeResult,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ReasoningForm {
    #[default]
    ReasoningContent,
    Key(&'static str),
    Part,
}

impl Adaptation {
    /// The changes to roles and to the order of messages. Contents stay strings or lists of parts.
    pub fn arrange(&self, chat: &mut Conversation) {
        sort_results(&mut chat.messages);
        self.link_results(&mut chat.messages);
        self.describe_tools(chat);
        let mut messages = Vec::new();
        let mut rest = std::mem::take(&mut chat.messages).into_iter().peekable();
        while let Some(message) = rest.next() {
            if calls(&message).is_empty() {
                messages.push(message);
            } else {
                let results = std::iter::from_fn(|| rest.next_if(|next| next["role"] == "tool")).collect();
                self.arrange_calls(message, results, &mut messages);
            }
        }
        chat.messages = self.arrange_roles(messages);
    }

    /// The changes to one message's fields, once its content is as the model takes it.
    pub fn spell(&self, message: &mut Message) {
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            let arguments = &mut call["function"]["arguments"];
            *arguments = match (self.arguments, parse_arguments(arguments)) {
                (ArgumentsForm::Text, _) if arguments.as_str().is_some_and(|text| text.trim().is_empty()) => {
                    "{}".into()
                }
                (ArgumentsForm::Text, _) => arguments.take(),
                (ArgumentsForm::Object, text @ Value::String(_)) => json!({"arguments": text}),
                (_, parsed) => parsed,
            };
        }
        if self.null_content_with_calls && !calls(message).is_empty() && message["content"] == "" {
            message["content"] = Value::Null;
        }
        let Some(reasoning) = message.get("reasoning_content").cloned() else { return };
        match self.reasoning {
            ReasoningForm::ReasoningContent => {}
            ReasoningForm::Key(key) => drop(message.insert(key.into(), reasoning)),
            ReasoningForm::Part => {
                let thinking = json!({"type": "thinking", "thinking": reasoning});
                message["content"] = [thinking].into_iter().chain(into_parts(message["content"].take())).collect();
            }
        }
    }

    /// Gives each result its call's id and name, in the template's form.
    fn link_results(&self, messages: &mut [Message]) {
        // For each of the last calls, until it has a result: the template's id, and the name.
        let mut open = Vec::<Option<(Value, Value)>>::new();
        let (mut positions, mut first_open, mut count) = (Positions::default(), 0, 0);
        for message in messages {
            if let Some(calls) = message.get_mut("tool_calls").and_then(Value::as_array_mut) {
                open.clear();
                (positions, first_open) = (Positions::new(calls.iter().map(|call| call.get("id"))), 0);
                for call in calls {
                    let (given, name) = (call["id"].clone(), call["function"]["name"].clone());
                    let text = given.as_str().unwrap_or_default();
                    call["id"] = match self.ids {
                        IdForm::WithName => format!("functions.{}:{count}", name.as_str().unwrap_or_default()).into(),
                        IdForm::NineCharacters if text.len() != CALL_ID_LENGTH => {
                            format!("call{:05}", count % 100_000).into()
                        }
                        _ => given.clone(),
                    };
                    open.push(Some((call["id"].clone(), name)));
                    count += 1;
                }
            } else if message["role"] == "tool" {
                let own =
                    std::iter::from_fn(|| positions.take(message.get("tool_call_id"))).find(|&at| open[at].is_some());
                first_open += open[first_open..].iter().take_while(|call| call.is_none()).count();
                let Some((id, name)) = open.get_mut(own.unwrap_or(first_open)).and_then(Option::take) else { continue };
                if own.is_some() || self.ids != IdForm::Any || !message.contains_key("tool_call_id") {
                    message.insert("tool_call_id".into(), id);
                }
                if self.results_need_names {
                    message.entry("name").or_insert(name);
                }
            }
        }
    }

    fn describe_tools(&self, chat: &mut Conversation) {
        let mut notes: Vec<String> = chat.tool_prompt.take().filter(|_| !chat.tools.is_empty()).into_iter().collect();
        if !chat.tools.is_empty() && self.tools_as_text {
            notes.insert(0, format!("Tools: {}", json!(chat.tools)));
            notes.push(CALL_FORMAT.into());
        }
        for function in chat.tools.iter_mut().filter_map(|tool| tool["function"].as_object_mut()) {
            if self.needs_descriptions {
                function.entry("description").or_insert("".into());
            }
        }
        let last_user_message = chat.messages.iter().rposition(|message| message["role"] == "user");
        if let Some(message) = chat.messages.get_mut(last_user_message.unwrap_or(0)) {
            notes.into_iter().for_each(|note| append(message, "\n\n", note.into()));
        }
    }

    fn arrange_calls(&self, mut message: Message, mut results: Vec<Message>, out: &mut Vec<Message>) {
        if self.calls_as_text {
            let write = |call: &Value| {
                let (name, arguments) = (&call["function"]["name"], parse_arguments(&call["function"]["arguments"]));
                format!(r#"<tool_call>{{"name": {name}, "arguments": {arguments}}}</tool_call>"#)
            };
            let written: String = calls(&message).iter().map(write).collect();
            message.shift_remove("tool_calls");
            append(&mut message, "", written.into());
            return out.extend([message].into_iter().chain(results));
        }
        let has_reasoning = message.contains_key("reasoning_content");
        match (
            if has_reasoning { self.text_with_reasoning_and_calls } else { self.text_with_calls },
            results.first_mut(),
        ) {
            _ if message["content"] == "" => {}
            (TextWithCalls::Together, _) => {}
            (TextWithCalls::BeforeResult, Some(result)) => {
                let own =
                    std::mem::replace(&mut result["content"], std::mem::replace(&mut message["content"], "".into()));
                append(result, "\n\n", own);
            }
            _ => out.push(new_message("assistant", std::mem::replace(&mut message["content"], "".into()))),
        }
        let later = match message["tool_calls"].as_array_mut() {
            Some(calls) if self.one_call_a_message => calls.split_off(1),
            _ => Vec::new(),
        };
        let mut positions = Positions::new(results.iter().map(|result| result.get("tool_call_id")));
        let mut results: Vec<_> = results.into_iter().map(Some).collect();
        for call in later {
            let own = positions.take(calls(&message)[0].get("id"));
            let mut next = new_message("assistant", "".into());
            next.insert("tool_calls".into(), json!([call]));
            out.push(std::mem::replace(&mut message, next));
            out.extend(own.and_then(|index| results[index].take()));
        }
        out.extend([message].into_iter().chain(results.into_iter().flatten()));
    }

    fn arrange_roles(&self, messages: Vec<Message>) -> Vec<Message> {
        let (mut out, mut last_changed) = (Vec::<Message>::new(), false);
        for mut message in messages {
            if message["role"] == "developer" && self.developer_as_system {
                message["role"] = "system".into();
            }
            let is_later = out.last().is_some_and(|last| last["role"] != "system");
            let changed = match message["role"].as_str() {
                Some("system") => self.system_as_user || (is_later && self.later_system_as_user),
                Some("tool") if self.results_as_user => {
                    let result = message["content"].take();
                    message = new_message("user", "<tool_response>".into());
                    append(&mut message, "\n", result);
                    append(&mut message, "\n", "</tool_response>".into());
                    true
                }
                _ => false,
            };
            if changed {
                message["role"] = "user".into();
            }
            let joins = match message["role"].as_str() {
                Some("system") => self.join_system_messages,
                Some("user" | "assistant") => changed || last_changed || self.join_repeated_roles,
                _ => false,
            };
            let is_plain = |message: &Message| calls(message).is_empty();
            match out
                .last_mut()
                .filter(|last| joins && last["role"] == message["role"] && is_plain(last) && is_plain(&message))
            {
                Some(last) => join(last, message),
                None => out.push(message),
            }
            last_changed = changed;
        }
        out
    }
}

/// Where each id stands in a list. Some clients give every call the same id.
#[derive(Default)]
struct Positions(HashMap<String, VecDeque<usize>>);

impl Positions {
    fn new<'a>(ids: impl Iterator<Item = Option<&'a Value>>) -> Self {
        let mut positions = Self::default();
        for (at, id) in ids.enumerate() {
            if let Some(id) = id.and_then(Value::as_str) {
                positions.0.entry(id.into()).or_default().push_back(at);
            }
        }
        positions
    }

    /// The first of this id's that has not been taken.
    fn take(&mut self, id: Option<&Value>) -> Option<usize> {
        self.0.get_mut(id?.as_str()?)?.pop_front()
    }
}

/// Puts results in the order of their calls, since most templates show no ids. Those with unknown ids come last.
fn sort_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| next["role"] == "tool") {
        let Some((first, results)) = turn.split_first_mut() else { continue };
        let mut positions = Positions::new(calls(first).iter().map(|call| call.get("id")));
        let place = |result: &mut Message| {
            (positions.take(result.get("tool_call_id")).unwrap_or(usize::MAX), std::mem::take(result))
        };
        let mut placed: Vec<_> = results.iter_mut().map(place).collect();
        placed.sort_by_key(|(at, _)| *at);
        results.iter_mut().zip(placed).for_each(|(slot, (_, result))| *slot = result);
    }
}

fn join(first: &mut Message, mut second: Message) {
    append(first, "\n\n", second["content"].take());
    match (first.get_mut("reasoning_content"), second.shift_remove("reasoning_content")) {
        (Some(Value::String(text)), Some(Value::String(more))) => text.extend(["\n\n", &more]),
        (None, Some(reasoning)) => drop(first.insert("reasoning_content".into(), reasoning)),
        _ => {}
    }
}

fn new_message(role: &str, content: Value) -> Message {
    Map::from_iter([("role".into(), role.into()), ("content".into(), content)])
}

fn calls(message: &Message) -> &[Value] {
    message.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// Clients send arguments as a string. It stays one if it holds no object.
fn parse_arguments(arguments: &Value) -> Value {
    match arguments.as_str().map(str::trim) {
        Some("" | "null") => json!({}),
        Some(text) => serde_json::from_str::<Map<_, _>>(text).map_or_else(|_| arguments.clone(), Value::from),
        None => arguments.clone(),
    }
}

pub fn into_parts(content: Value) -> Vec<Value> {
    match content {
        Value::Array(parts) => parts,
        Value::String(text) if !text.is_empty() => vec![json!({"type": "text", "text": text})],
        _ => Vec::new(),
    }
}

fn append(message: &mut Message, separator: &str, more: Value) {
    match (&mut message["content"], more) {
        (Value::String(text), Value::String(more)) => text.extend([separator, &more]),
        (content, more) => {
            let more = match more {
                Value::String(text) => into_parts(format!("{separator}{text}").into()),
                parts => [into_parts(separator.into()), into_parts(parts)].concat(),
            };
            let mut parts = into_parts(content.take());
            parts.extend(more);
            *content = parts.into();
        }
    }
}
