//! The part of a chat body that decides the prompt: messages and tools.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::error::{Error, Invalid};
use crate::grammar::Grammar;
use crate::limits::Limits;
use crate::request::Conversation;

#[derive(Deserialize, ToSchema)]
pub struct Talk {
    /// Each has a `role`, and a `content` that is a string or a list of `text` and `image_url` parts.
    #[schema(value_type = Vec<Object>, example = json!([{"role": "user", "content": "Why is the sky blue?"}]))]
    messages: Vec<Map<String, Value>>,
    /// More variables for the template, such as `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    add_generation_prompt: Option<bool>,
    /// By default, a final assistant message is continued.
    continue_final_message: Option<bool>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    parallel_tool_calls: Option<bool>,
    /// Added to the last user message if there are tools.
    tool_prompt: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct Tool {
    /// `name`, and perhaps a `description` and a JSON schema of the `parameters`.
    #[schema(value_type = Object)]
    function: Map<String, Value>,
}

/// `auto`, `none`, `required`, or a tool's name.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "`tool_choice` must be auto, none, required, a name, or {\"function\": {\"name\": …}}")]
enum ToolChoice {
    Word(String),
    Named { function: FunctionName },
}

#[derive(Deserialize, ToSchema)]
struct FunctionName {
    name: String,
}

/// What to make of the answer.
#[derive(Clone, Default)]
pub enum Calling {
    #[default]
    None,
    /// It may hold calls to these functions; with `several`, more than one.
    Found { names: Vec<String>, several: bool },
    /// It is the arguments of this function.
    Named(String),
}

impl Talk {
    /// With the grammar of a call that is forced.
    pub fn translate(self, limits: &Limits) -> Result<(Conversation, Calling, Option<Grammar>), Error> {
        limits.messages.check("the number of `messages`", self.messages.len())?;
        let tools = self.tools.unwrap_or_default();
        limits.tools.check("the number of `tools`", tools.len())?;
        let functions = tools.into_iter().map(|tool| function(tool.function)).collect::<Result<Vec<_>, _>>()?;
        let (calling, grammar) = choose(&functions, self.tool_choice, self.parallel_tool_calls != Some(false))?;
        let offered = functions.into_iter().filter(|_| !matches!(calling, Calling::None));

        let messages: Vec<_> = self.messages.into_iter().map(message).collect::<Result<_, _>>()?;
        let last = messages.last().ok_or_else(|| Invalid::parameter("messages", "at least one message", 0))?;
        if self.continue_final_message == Some(true) && self.add_generation_prompt == Some(true) {
            return Err(Invalid::together("`continue_final_message`", "`add_generation_prompt`").into());
        }
        let unfinished = last["role"] == "assistant" && !last.contains_key("tool_calls");
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        variables.extend(self.add_generation_prompt.map(|add| ("add_generation_prompt".into(), add.into())));
        let conversation = Conversation {
            continued: self.continue_final_message.unwrap_or(unfinished && self.add_generation_prompt.is_none()),
            messages,
            tools: offered.map(|function| json!({"type": "function", "function": function})).collect(),
            tool_prompt: self.tool_prompt,
            variables,
        };
        Ok((conversation, calling, grammar))
    }
}

/// With a `name`, and with `parameters`, which TGI also takes as `arguments`.
fn function(mut function: Map<String, Value>) -> Result<Value, Error> {
    function.retain(|_, value| !value.is_null());
    let spelled = function.shift_remove("arguments").unwrap_or_else(|| json!({"type": "object", "properties": {}}));
    if !function.entry("parameters").or_insert(spelled).is_object() {
        return Err(Error::Tool("a function's `parameters` must be a JSON schema, as an object".into()));
    }
    match function.get("name").and_then(Value::as_str) {
        Some(name) if !name.is_empty() => Ok(function.into()),
        _ => Err(Error::Tool("each function needs a `name`".into())),
    }
}

fn choose(functions: &[Value], choice: Option<ToolChoice>, several: bool) -> Result<(Calling, Option<Grammar>), Error> {
    let names: Vec<String> = functions.iter().filter_map(|function| Some(function["name"].as_str()?.into())).collect();
    let arguments = |function: &Value| {
        let mut schema = function["parameters"].clone();
        schema["type"] = "object".into();
        // A function that names no parameters has none.
        let takes_none = schema["properties"].as_object().is_some_and(Map::is_empty);
        if takes_none && schema.get("additionalProperties").is_none() {
            schema["additionalProperties"] = false.into();
        }
        schema
    };
    let name = match choice.unwrap_or(ToolChoice::Word("auto".into())) {
        ToolChoice::Word(word) if word == "none" || (word == "auto" && names.is_empty()) => {
            return Ok(Default::default());
        }
        ToolChoice::Word(word) if word == "auto" => return Ok((Calling::Found { names, several }, None)),
        ToolChoice::Word(word) if word == "required" && !names.is_empty() => {
            let functions = names.iter().cloned().zip(functions.iter().map(arguments)).collect();
            return Ok((Calling::Found { names, several }, Some(Grammar::Calls { functions, several })));
        }
        ToolChoice::Word(name) | ToolChoice::Named { function: FunctionName { name } } => name,
    };
    match names.iter().position(|known| *known == name) {
        Some(index) => Ok((Calling::Named(name), Some(Grammar::Schema(arguments(&functions[index]))))),
        None => Err(Error::Tool(format!("`tool_choice` is {name:.200?}, but `tools` has no such function"))),
    }
}

/// Without the nulls that clients send for absent keys, which templates would take for present.
fn message(mut message: Map<String, Value>) -> Result<Map<String, Value>, Invalid> {
    message.retain(|key, value| !value.is_null() && (key != "tool_calls" || *value != json!([])));
    if !message.get("role").is_some_and(Value::is_string) {
        return Err(Invalid::parameter("messages[].role", "a string", kind(message.get("role"))));
    }
    match message.get("content") {
        Some(Value::String(_) | Value::Array(_)) => {}
        None if message["role"] == "assistant" => drop(message.insert("content".into(), "".into())),
        other => return Err(Invalid::parameter("messages[].content", "a string or a list of parts", kind(other))),
    }
    Ok(message)
}

/// For errors, which do not repeat a prompt.
fn kind(value: Option<&Value>) -> &'static str {
    match value {
        None => "nothing",
        Some(Value::Array(_)) => "a list",
        Some(Value::Object(_)) => "an object",
        Some(_) => "a number or a boolean",
    }
}
