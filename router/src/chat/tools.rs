//! A request's tools, and what its `tool_choice` means for the grammar and the parser.

use serde_json::{Map, Value, json};

use crate::types::{Error, Grammar};

#[derive(Clone, Default)]
pub enum ToolChoice {
    None,
    #[default]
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

/// A function that the model may call.
#[derive(Clone)]
pub struct Tool {
    /// With a `name` and `parameters`. Templates print it as it is, so it keeps the client's keys in their order.
    function: Map<String, Value>,
    /// Whether a call's arguments always fit `parameters`, even if the call was not forced.
    #[allow(dead_code)]
    strict: bool,
}

impl Tool {
    /// `parameters` is a JSON schema. Without it, the function takes none.
    #[allow(dead_code)]
    pub fn new(
        name: String,
        description: Option<String>,
        parameters: Option<Value>,
        strict: bool,
    ) -> Result<Self, Error> {
        let fields = [("name", name.into()), ("description", description.into()), ("parameters", parameters.into())];
        Ok(Self {
            strict,
            ..Self::from_function(fields.into_iter().map(|(key, value)| (key.into(), value)).collect())?
        })
    }

    /// From OpenAI's object, whose `parameters` TGI also takes as `arguments`.
    pub fn from_function(mut function: Map<String, Value>) -> Result<Self, Error> {
        function.retain(|_, value| !value.is_null());
        let given = function.shift_remove("arguments").unwrap_or_else(|| json!({"type": "object", "properties": {}}));
        if !function.entry("parameters").or_insert(given).is_object() {
            return Err(Error::Tool("a function's `parameters` must be a JSON schema, as an object".into()));
        }
        match function.get("name").and_then(Value::as_str) {
            Some(name) if !name.is_empty() => {
                Ok(Self { strict: function.get("strict") == Some(&true.into()), function })
            }
            _ => Err(Error::Tool("each function needs a `name`".into())),
        }
    }

    pub fn name(&self) -> &str {
        self.function["name"].as_str().unwrap_or_default()
    }

    pub(super) fn template_form(&self) -> Value {
        json!({"type": "function", "function": self.function})
    }
}

pub fn resolve_tool_choice(
    functions: &[Tool],
    choice: ToolChoice,
    parallel: bool,
) -> Result<(ToolMode, Option<Grammar>), Error> {
    let names: Vec<String> = functions.iter().map(|tool| tool.name().into()).collect();
    let arguments = |tool: &Tool| {
        let mut schema = tool.function["parameters"].clone();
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
        Some(index) => {
            Ok((ToolMode::Named(name), Some(Grammar::Schema { schema: arguments(&functions[index]), strict: false })))
        }
        None => Err(Error::Tool(format!("`tool_choice` is {name:.200?}, but `tools` has no such function"))),
    }
}
