//! A request's tools, and what its `tool_choice` means for the grammar and the parser.

use serde_json::{Map, Value, json};

use crate::types::{Error, Grammar};

pub enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
}

/// What to make of the answer.
#[derive(Clone, Default)]
pub enum ToolMode {
    #[default]
    None,
    /// It may hold calls to these functions; with `parallel`, more than one.
    Parse { names: Vec<String>, parallel: bool },
    /// It is the arguments of this function.
    Named(String),
}

/// With a `name`, and with `parameters`, which TGI also takes as `arguments`.
pub fn normalize_function(mut function: Map<String, Value>) -> Result<Value, Error> {
    function.retain(|_, value| !value.is_null());
    let given = function.shift_remove("arguments").unwrap_or_else(|| json!({"type": "object", "properties": {}}));
    if !function.entry("parameters").or_insert(given).is_object() {
        return Err(Error::Tool("a function's `parameters` must be a JSON schema, as an object".into()));
    }
    match function.get("name").and_then(Value::as_str) {
        Some(name) if !name.is_empty() => Ok(function.into()),
        _ => Err(Error::Tool("each function needs a `name`".into())),
    }
}

pub fn resolve_tool_choice(
    functions: &[Value],
    choice: ToolChoice,
    parallel: bool,
) -> Result<(ToolMode, Option<Grammar>), Error> {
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
    let name = match choice {
        ToolChoice::None => return Ok(Default::default()),
        ToolChoice::Auto if names.is_empty() => return Ok(Default::default()),
        ToolChoice::Auto => return Ok((ToolMode::Parse { names, parallel }, None)),
        ToolChoice::Required if names.is_empty() => "required".into(),
        ToolChoice::Required => {
            let functions = names.iter().cloned().zip(functions.iter().map(arguments)).collect();
            return Ok((ToolMode::Parse { names, parallel }, Some(Grammar::ToolCalls { functions, parallel })));
        }
        ToolChoice::Named(name) => name,
    };
    match names.iter().position(|known| *known == name) {
        Some(index) => Ok((ToolMode::Named(name), Some(Grammar::Schema(arguments(&functions[index]))))),
        None => Err(Error::Tool(format!("`tool_choice` is {name:.200?}, but `tools` has no such function"))),
    }
}
