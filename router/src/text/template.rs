//! Renders chat templates to the text that transformers' `apply_chat_template` gives.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value, ValueKind};
use minijinja::{Environment, ErrorKind};
use regex::Regex;
use serde_json::Value as Json;

use super::python_json::tojson;
use super::python_methods;
use crate::error::Error;
use crate::proto;

const NAME: &str = "chat template";
/// Instructions for one rendering: far more than any conversation that fits a context takes.
const FUEL: u64 = 100_000_000;
/// Added to a final assistant message, to find where it ends in the rendered text.
const CONTINUE_HERE: &str = "SHARDLINE_CONTINUES_HERE ";

pub struct ChatTemplate {
    /// Or why there can be no chat. The other routes work regardless.
    environment: Result<Environment<'static>, String>,
}

impl ChatTemplate {
    pub fn new(text: &proto::Text) -> Self {
        let environment = match text.chat_templates.get("default") {
            Some(source) => compile(source, text).map_err(|error| format!("the chat template is invalid: {error}")),
            None if text.chat_templates.is_empty() => Err("the model has no chat template".into()),
            None => Err("none of the model's chat templates is named \"default\"".into()),
        };
        Self { environment: environment.map_err(|cause| format!("{cause}; start the server with --chat-template")) }
    }

    pub fn fault(&self) -> Option<&str> {
        self.environment.as_ref().err().map(String::as_str)
    }

    /// A final assistant message is continued rather than answered.
    pub fn render(&self, mut messages: Vec<Json>, given: &serde_json::Map<String, Json>) -> Result<String, Error> {
        let environment = self.environment.as_ref().map_err(|fault| Error::Template(fault.clone()))?;
        let last = messages.last_mut().filter(|message| message["role"] == "assistant");
        let text = last.and_then(|message| match message.get_mut("content")? {
            Json::Array(parts) => parts.last_mut()?.get_mut("text"),
            content => Some(content),
        });
        let continued = matches!(text, Some(Json::String(_)));
        if let Some(Json::String(text)) = text {
            *text += CONTINUE_HERE;
        }

        let mut variables = BTreeMap::from([("tools", Value::from(())), ("documents", Value::from(()))]);
        variables.extend(given.iter().map(|(name, value)| (name.as_str(), Serde(value).into())));
        variables.insert("messages", Serde(&messages).into());
        variables.entry("add_generation_prompt").or_insert((!continued).into());
        let rendered = environment.get_template(NAME).and_then(|template| template.render(variables));
        let mut rendered = rendered.map_err(|error| Error::Template(error.to_string()))?;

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

fn compile(source: &str, text: &proto::Text) -> Result<Environment<'static>, Box<dyn std::error::Error>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(python_methods::call);
    environment.set_fuel(Some(FUEL));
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
    for (name, token) in &text.special_tokens {
        environment.add_global(name.clone(), token.clone());
    }
    // `generation` marks text for training; to render, it is only a scope.
    let source = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")?.replace_all(source, "${1}with${2}");
    // Jinja reads every kind of line end as a newline.
    environment.add_template_owned(NAME, source.replace("\r\n", "\n").replace('\r', "\n"))?;
    Ok(environment)
}

fn template_error(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}
