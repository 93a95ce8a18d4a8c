//! Checks chat messages, and puts them in the form that templates expect.

use serde_json::{Map, Value, json};

use crate::types::ValidationError;

/// Without the nulls that clients send for absent keys, which templates would take for present.
pub fn normalize_message(mut message: Map<String, Value>) -> Result<Map<String, Value>, ValidationError> {
    message.retain(|key, value| !value.is_null() && (key != "tool_calls" || *value != json!([])));
    if !message.get("role").is_some_and(Value::is_string) {
        return Err(ValidationError::parameter("messages[].role", "a string", kind(message.get("role"))));
    }
    match message.get("content") {
        Some(Value::String(_) | Value::Array(_)) => {}
        None if message["role"] == "assistant" => drop(message.insert("content".into(), "".into())),
        other => {
            return Err(ValidationError::parameter("messages[].content", "a string or a list of parts", kind(other)));
        }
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
