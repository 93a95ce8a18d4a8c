//! A request's tools, and what its `tool_choice` means for the grammar and the parser.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::types::{CallMode, Error, Function, Grammar, ToolCalls};

#[derive(Clone, Default)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
    /// The model sees all tools, and may or must call one of these.
    Allowed {
        names: Vec<String>,
        required: bool,
    },
}

/// A function that the model may call.
#[derive(Clone)]
pub struct Tool {
    /// With a `name` and `parameters`. Templates print it as it is, so it keeps the client's keys in their order.
    function: Map<String, Value>,
    strict: bool,
}

impl Tool {
    /// `parameters` is a JSON schema. Without it, the function takes none.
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

/// `None` if the answer can hold no calls. `format` is the response format.
pub fn resolve_tool_choice(
    tools: &[Tool],
    choice: ToolChoice,
    parallel: bool,
    format: Option<Arc<Grammar>>,
) -> Result<Option<ToolCalls>, Error> {
    let missing = |name: &str| Error::Tool(format!("`tool_choice` is {name:.200?}, but `tools` has no such function"));
    let find = |name: &String| tools.iter().find(|tool| tool.name() == name).ok_or_else(|| missing(name));
    let optional = format.map_or(CallMode::Auto, CallMode::Or);
    let (callable, mode): (Vec<_>, _) = match choice {
        ToolChoice::None => return Ok(None),
        ToolChoice::Auto => (tools.iter().collect(), optional),
        ToolChoice::Required => (tools.iter().collect(), CallMode::Required),
        ToolChoice::Named(name) => (vec![find(&name)?], CallMode::Named),
        ToolChoice::Allowed { names, required } => {
            let offered: HashSet<_> = tools.iter().map(Tool::name).collect();
            if let Some(name) = names.iter().find(|name| !offered.contains(name.as_str())) {
                return Err(missing(name));
            }
            let names: HashSet<_> = names.iter().map(String::as_str).collect();
            let allowed = tools.iter().filter(|tool| names.contains(tool.name()));
            (allowed.collect(), if required { CallMode::Required } else { optional })
        }
    };
    if callable.is_empty() {
        return if matches!(mode, CallMode::Required) { Err(missing("required")) } else { Ok(None) };
    }
    let function = |tool: &Tool| Function {
        name: tool.name().into(),
        parameters: tool.function["parameters"].clone(),
        strict: tool.strict,
    };
    let parallel = parallel && !matches!(mode, CallMode::Named);
    Ok(Some(ToolCalls { functions: callable.into_iter().map(function).collect(), mode, parallel }))
}
