//! Translates a body of `/v1/messages` to a chat request.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::input;
use crate::chat::{ChatRequest, Reasoning, Tool, ToolChoice};
use crate::http::app::AppState;
use crate::http::body::with_path;
use crate::http::dialect::{Object, SharedFields};
use crate::types::{Error, Grammar, ValidationError};

const REFUSED: [(&str, &str); 5] = [
    ("container", "the server runs no code"),
    ("mcp_servers", "the server runs no tools; connect to them from the client"),
    ("compaction", "the server does not shorten conversations"),
    ("thread", "send the whole conversation in `messages`"),
    ("resumption", "a message is generated while its request is open"),
];

#[derive(Deserialize, ToSchema)]
pub struct MessagesRequest {
    /// Each has a `role`, and a `content` that is a string or a list of `text`, `image`, `document`, `thinking`,
    /// `tool_use` and `tool_result` blocks. A final assistant message is continued.
    #[schema(value_type = Vec<Object>, example = json!([{"role": "user", "content": "Why is the sky blue?"}]))]
    messages: Vec<Value>,
    /// A string, or a list of `text` blocks.
    #[serde(default)]
    system: Value,
    /// An answer also ends where the context does.
    #[schema(example = 64)]
    pub max_tokens: Option<i64>,
    stop_sequences: Option<Vec<String>>,
    /// Each has a `name` and an `input_schema`, and perhaps a `description`, `input_examples` and `strict`.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    /// Its `type` is `auto`, `any`, `tool` or `none`.
    #[schema(value_type = Option<Object>)]
    tool_choice: Option<Value>,
    /// Its `type` is `enabled`, with `budget_tokens`, or `adaptive` or `disabled`. By default, as the template has it.
    #[schema(value_type = Option<Object>)]
    thinking: Option<Value>,
    /// Its `format` holds the answer's JSON `schema`. Its `effort` reaches the chat template.
    #[schema(value_type = Option<Object>)]
    output_config: Option<Value>,
    /// The earlier name of `output_config.format`.
    #[schema(value_type = Option<Object>)]
    output_format: Option<Value>,
    /// Only edits that keep everything.
    #[schema(value_type = Option<Object>)]
    context_management: Option<Value>,
    #[serde(flatten, deserialize_with = "with_path")]
    pub shared: SharedFields,
}

impl MessagesRequest {
    pub fn omits_thinking(&self) -> bool {
        self.thinking.as_ref().is_some_and(|thinking| thinking["display"] == "omitted")
    }

    pub fn translate(self, app: &AppState) -> Result<ChatRequest, Error> {
        let object = |name, value: Option<Value>| value.map(|value| Object::new(name, value)).transpose();
        let mut request = self.shared.translate(app, &REFUSED)?;
        if let Some(management) = object("context_management", self.context_management)? {
            check_edits(management)?;
        }
        if self.messages.is_empty() {
            return Err(ValidationError::parameter("messages", "at least one message", 0).into());
        }
        request.messages = input::read(self.system, self.messages)?;
        request.parameters.max_new_tokens = self.max_tokens;
        // The API requires `max_tokens`, so clients send a large default whatever the model's context.
        request.parameters.clamp_max_new_tokens = true;
        request.parameters.stop = self.stop_sequences.unwrap_or_default();
        request.tools = Object::list("tools", self.tools.into())?.into_iter().map(tool).collect::<Result<_, _>>()?;
        if let Some(mut choice) = object("tool_choice", self.tool_choice)? {
            request.parallel_tool_calls = choice.optional("disable_parallel_tool_use")?.map(|disable: bool| !disable);
            request.tool_choice = tool_choice(choice)?;
        }
        request.reasoning = object("thinking", self.thinking)?.map(thinking).transpose()?.unwrap_or_default();

        let mut format = object("output_format", self.output_format)?;
        if let Some(mut config) = object("output_config", self.output_config)? {
            if !config.get("task_budget").is_null() {
                return Err(config.unsupported("task_budget", "use `max_tokens` and `thinking.budget_tokens`").into());
            }
            request.reasoning.effort = config.optional("effort")?.filter(|_| request.reasoning.enabled != Some(false));
            if !config.get("format").is_null() {
                format = Some(config.child("format")?);
            }
        }
        request.parameters.grammar = format.map(grammar).transpose()?.map(Arc::new);
        Ok(request)
    }
}

fn check_edits(mut management: Object) -> Result<(), ValidationError> {
    let keeps_all = |edit: &Object| {
        edit.kind().starts_with("clear_thinking_") && (edit.get("keep") == "all" || edit.get("keep")["type"] == "all")
    };
    let other = management.children("edits")?.into_iter().find(|edit| !keeps_all(edit));
    other.map_or(Ok(()), |edit| Err(edit.unsupported_kind("the server does not shorten conversations")))
}

fn tool(mut tool: Object) -> Result<Tool, Error> {
    if !matches!(tool.kind().as_str(), "" | "custom") {
        return Err(tool.unsupported_kind("a tool needs an `input_schema`, and the client runs it").into());
    }
    if tool.optional::<Vec<String>>("allowed_callers")?.is_some_and(|callers| !callers.contains(&"direct".into())) {
        return Err(tool.unsupported("allowed_callers", "the model calls every tool directly").into());
    }
    let mut description = tool.optional::<String>("description")?;
    // Chat templates have no other place for them.
    for example in tool.get("input_examples").as_array().into_iter().flatten() {
        description.get_or_insert_default().push_str(&format!("\nExample input: {example}"));
    }
    let schema = Value::Object(tool.required("input_schema")?);
    Tool::new(tool.required("name")?, description, Some(schema), tool.optional("strict")? == Some(true))
}

fn tool_choice(mut choice: Object) -> Result<ToolChoice, ValidationError> {
    match choice.kind().as_str() {
        "auto" => Ok(ToolChoice::Auto),
        "any" => Ok(ToolChoice::Required),
        "none" => Ok(ToolChoice::None),
        "tool" => choice.required("name").map(ToolChoice::Named),
        _ => Err(choice.unsupported_kind("use auto, any, tool or none")),
    }
}

fn thinking(mut thinking: Object) -> Result<Reasoning, ValidationError> {
    let (enabled, budget) = match thinking.kind().as_str() {
        "enabled" => (true, Some(thinking.required("budget_tokens")?)),
        "adaptive" => (true, None),
        "disabled" => (false, None),
        _ => return Err(thinking.unsupported_kind("use enabled, adaptive or disabled")),
    };
    if budget.is_some_and(|budget: i64| budget < 0) {
        return Err(thinking.must_be("budget_tokens", ">= 0"));
    }
    Ok(Reasoning { enabled: Some(enabled), budget, ..Reasoning::default() })
}

fn grammar(mut format: Object) -> Result<Grammar, ValidationError> {
    match format.kind().as_str() {
        // This API promises that the answer fits the schema.
        "json_schema" => Ok(Grammar::Schema { schema: Value::Object(format.required("schema")?), strict: true }),
        _ => Err(format.unsupported_kind("use json_schema")),
    }
}
