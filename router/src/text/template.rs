//! Renders chat templates to the text that transformers' `apply_chat_template` gives.

use std::collections::BTreeMap;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value, ValueKind};
use minijinja::{Environment, ErrorKind, Template};
use regex::Regex;
use serde_json::Value as Json;

use super::python_json::tojson;
use super::python_methods;
use crate::types::{Conversation, Error, proto};

/// The names of transformers' templates: the usual one, and one that some models have for tools.
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// Added to a final assistant message, to find where it ends in the rendered text.
const CONTINUE_HERE: &str = "SHARDLINE_CONTINUES_HERE ";
/// A request's variable can replace one that is written for every message, such as `eos_token`. So a prompt may be so
/// many times as large as what it is made of, and some more for the template's own words.
const MAX_GROWTH: usize = 3;
const SPARE_BYTES: usize = 1 << 20;

pub struct ChatTemplate {
    /// Or why there can be no chat. The other routes work regardless.
    environment: Result<Environment<'static>, String>,
}

impl ChatTemplate {
    /// `steps` bounds the instructions of one rendering.
    pub fn new(config: &proto::TokenizerConfig, steps: u64) -> Self {
        let environment = match config.chat_templates.get(DEFAULT) {
            Some(_) => compile(config, steps).map_err(|error| format!("the chat template is invalid: {error}")),
            None if config.chat_templates.is_empty() => Err("the model has no chat template".into()),
            None => Err("none of the model's chat templates is named \"default\"".into()),
        };
        Self { environment: environment.map_err(|cause| format!("{cause}; start the server with --chat-template")) }
    }

    pub fn error(&self) -> Option<&str> {
        self.environment.as_ref().err().map(String::as_str)
    }

    fn template(&self, tools: bool) -> Result<Template<'_, '_>, Error> {
        let environment = self.environment.as_ref().map_err(|error| Error::Template(error.clone()))?;
        let template = environment.get_template(if tools { TOOL_USE } else { DEFAULT });
        template.or_else(|_| environment.get_template(DEFAULT)).map_err(|error| Error::Template(error.to_string()))
    }

    /// `messages` are the conversation's, with their content as this model takes it.
    pub fn render(&self, mut messages: Vec<Json>, chat: &Conversation) -> Result<String, Error> {
        let template = self.template(!chat.tools.is_empty())?;
        let last = messages.last_mut().filter(|_| chat.continued);
        let text = last.and_then(|message| match message.get_mut("content")? {
            Json::Array(parts) => parts.last_mut()?.get_mut("text"),
            content => Some(content),
        });
        let continued = matches!(text, Some(Json::String(_)));
        if let Some(Json::String(text)) = text {
            *text += CONTINUE_HERE;
        }

        let mut variables = BTreeMap::from([("tools", Value::from(())), ("documents", Value::from(()))]);
        if !chat.tools.is_empty() {
            variables.insert("tools", Serde(&chat.tools).into());
        }
        variables.extend(chat.variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into())));
        variables.insert("messages", Serde(&messages).into());
        variables.entry("add_generation_prompt").or_insert((!continued).into());
        let given = messages.iter().chain(&chat.tools).chain(chat.variables.values()).map(json_bytes).sum::<usize>();
        let mut output = BoundedOutput { bytes: Vec::new(), max: MAX_GROWTH * given + SPARE_BYTES };
        template.render_captured_to(variables, &mut output).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => Error::Template("rendering takes more steps than --max-template-steps".into()),
            ErrorKind::WriteFailure => {
                Error::Template(format!("the prompt is over {MAX_GROWTH} times the size of the request"))
            }
            _ => Error::Template(error.to_string()),
        })?;
        let mut rendered = String::from_utf8(output.bytes).map_err(|error| Error::Template(error.to_string()))?;

        if continued {
            let lost =
                || Error::Template("the template drops the final assistant message, so it cannot be continued".into());
            let end = rendered.rfind(CONTINUE_HERE.trim_end()).ok_or_else(lost)?;
            // A template that trimmed the mark would have trimmed the message too.
            let trimmed = !rendered[end..].starts_with(CONTINUE_HERE);
            rendered.truncate(if trimmed { rendered[..end].trim_end().len() } else { end });
        }
        Ok(rendered)
    }
}

/// With room for the markup around each value.
fn json_bytes(value: &Json) -> usize {
    size_of::<Json>()
        + match value {
            Json::String(text) => text.len(),
            Json::Array(items) => items.iter().map(json_bytes).sum(),
            Json::Object(fields) => fields.iter().map(|(key, value)| key.len() + json_bytes(value)).sum(),
            _ => 0,
        }
}

struct BoundedOutput {
    bytes: Vec<u8>,
    max: usize,
}

impl io::Write for BoundedOutput {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + more.len() > self.max {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(more)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn compile(config: &proto::TokenizerConfig, steps: u64) -> Result<Environment<'static>, Box<dyn std::error::Error>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(python_methods::call);
    environment.set_fuel(Some(steps));
    minijinja_contrib::add_to_environment(&mut environment);
    environment.add_filter("tojson", tojson);
    environment.add_filter("title", python_methods::jinja_title);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    environment.add_function("raise_exception", |message: String| Err::<(), _>(template_error(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| template_error(error.to_string()))
    });
    for (name, token) in &config.special_tokens {
        environment.add_global(name.clone(), token.clone());
    }
    // `generation` marks text for training; to render, it is only a scope.
    let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")?;
    for (name, source) in [DEFAULT, TOOL_USE].into_iter().filter_map(|name| config.chat_templates.get_key_value(name)) {
        let source = generation.replace_all(source, "${1}with${2}");
        // Jinja reads every kind of line end as a newline.
        environment.add_template_owned(name.clone(), source.replace("\r\n", "\n").replace('\r', "\n"))?;
    }
    Ok(environment)
}

fn template_error(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}
