//! Reads Chat Completions' messages, in each spelling that clients use.

use serde_json::{Map, Value};

use crate::chat::{Message, NO_AUDIO, Part, Role, ToolCall};
use crate::types::ValidationError;

/// Servers differ in what they call earlier reasoning, and clients send back what they got.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

pub fn read(mut fields: Map<String, Value>) -> Result<Message, ValidationError> {
    // Clients send nulls for absent keys, which templates would take for present.
    fields.retain(|_, value| !value.is_null());
    let role = match fields.shift_remove("role") {
        // The role of results before there were tools.
        Some(Value::String(name)) if name == "function" => Role::Tool,
        Some(Value::String(name)) => Role::from_name(&name),
        other => return Err(wrong("messages[].role", "a string", other.as_ref())),
    };
    let mut message = Message { role, ..Message::default() };
    let mut reasoning = None;
    for key in REASONING_KEYS {
        // Any other value is for the template to read.
        if let Some(Value::String(text)) = fields.get(key) {
            reasoning = reasoning.or_else(|| (!text.is_empty()).then(|| text.clone()));
            fields.shift_remove(key);
        }
    }
    match fields.shift_remove("content") {
        Some(Value::String(text)) => message.content.push(Part::Text(text)),
        Some(Value::Array(parts)) => parts.into_iter().try_for_each(|part| read_part(part, &mut message))?,
        None if matches!(message.role, Role::Assistant | Role::Tool) => {}
        other => return Err(wrong("messages[].content", "a string or a list of parts", other.as_ref())),
    }
    message.content.extend(take_string(&mut fields, "refusal", "messages[].refusal")?.map(Part::Text));
    // A client that sends both a key and parts sends the same thoughts twice.
    message.reasoning = reasoning.or(message.reasoning);
    message.tool_call_id = fields.shift_remove("tool_call_id").as_ref().map(as_text);
    let calls = match fields.shift_remove("tool_calls") {
        Some(Value::Array(calls)) => calls,
        None => Vec::new(),
        other => return Err(wrong("messages[].tool_calls", "a list", other.as_ref())),
    };
    let calls = calls.into_iter().chain(fields.shift_remove("function_call"));
    message.tool_calls = calls.map(read_call).collect::<Result<_, _>>()?;
    if fields.contains_key("audio") {
        return Err(ValidationError::Refused("`messages[].audio` is not supported: no audio is generated".into()));
    }
    Ok(Message { extra: fields, ..message })
}

fn read_part(mut part: Value, message: &mut Message) -> Result<(), ValidationError> {
    let kind = part["type"].as_str().unwrap_or_default().to_owned();
    // Mistral's thoughts are a list of text parts.
    if let Some(pieces) = part["thinking"].as_array() {
        let text = pieces.iter().map(|piece| piece["text"].as_str()).collect::<Option<String>>();
        part["thinking"] = text.into();
    }
    let mut take = |pointers: &[&str]| {
        pointers.iter().find_map(|pointer| match part.pointer_mut(pointer)? {
            Value::String(text) => Some(std::mem::take(text)),
            _ => None,
        })
    };
    let read = match kind.as_str() {
        "text" | "input_text" | "output_text" => take(&["/text"]).map(|text| message.content.push(Part::Text(text))),
        "refusal" => take(&["/refusal"]).map(|text| message.content.push(Part::Text(text))),
        "image_url" => take(&["/image_url/url", "/image_url"]).map(|url| message.content.push(Part::Image(url))),
        "video_url" => take(&["/video_url/url", "/video_url"]).map(|url| message.content.push(Part::Video(url))),
        "input_audio" | "audio_url" | "audio" => return Err(ValidationError::Refused(NO_AUDIO.into())),
        "thinking" | "reasoning" => {
            take(&["/thinking", "/reasoning", "/text"]).map(|text| match &mut message.reasoning {
                Some(earlier) => earlier.extend(["\n\n", &text]),
                None => message.reasoning = Some(text),
            })
        }
        // Another provider's encrypted thoughts, which no other model can read.
        "redacted_thinking" => Some(()),
        _ => None,
    };
    let rule = "a `text`, `image_url`, `video_url`, `refusal` or `thinking` part, with its value";
    read.ok_or_else(|| ValidationError::parameter("messages[].content[]", rule, format!("a {kind:.40?} part")))
}

/// OpenAI's form, or the function alone.
fn read_call(call: Value) -> Result<ToolCall, ValidationError> {
    let function = call.get("function").unwrap_or(&call);
    let name = function["name"].as_str();
    let name = name.ok_or_else(|| wrong("messages[].tool_calls[].function.name", "a string", function.get("name")))?;
    let given = |value: &&Value| !value.is_null();
    Ok(ToolCall {
        id: call.get("id").filter(given).map(as_text).unwrap_or_default(),
        name: name.into(),
        arguments: function
            .get("arguments")
            .or(function.get("parameters"))
            .filter(given)
            .map(as_text)
            .unwrap_or_default(),
    })
}

fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn take_string(
    fields: &mut Map<String, Value>,
    key: &str,
    name: &'static str,
) -> Result<Option<String>, ValidationError> {
    match fields.shift_remove(key) {
        Some(Value::String(text)) => Ok(Some(text)),
        None => Ok(None),
        other => Err(wrong(name, "a string", other.as_ref())),
    }
}

/// Gives only the value's kind, since an error does not repeat a prompt.
fn wrong(name: &'static str, rule: &str, given: Option<&Value>) -> ValidationError {
    let kind = match given {
        None | Some(Value::Null) => "nothing",
        Some(Value::String(_)) => "a string",
        Some(Value::Array(_)) => "a list",
        Some(Value::Object(_)) => "an object",
        Some(_) => "a number or a boolean",
    };
    ValidationError::parameter(name, rule, kind)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn read(message: Value) -> crate::chat::Message {
        super::read(serde_json::from_value(message).unwrap()).unwrap()
    }

    #[test]
    fn every_thinking_part_is_kept() {
        let pieces = json!([{"type": "text", "text": "B"}, {"type": "text", "text": "C"}]);
        let content = json!([{"type": "thinking", "thinking": "A"}, {"type": "thinking", "thinking": pieces}]);
        assert_eq!(read(json!({"role": "assistant", "content": content})).reasoning.unwrap(), "A\n\nBC");
        assert_eq!(read(json!({"role": "assistant", "content": content, "reasoning": "D"})).reasoning.unwrap(), "D");
    }

    #[test]
    fn ids_and_reasoning_need_not_be_strings() {
        assert_eq!(read(json!({"role": "tool", "content": "A", "tool_call_id": 0})).tool_call_id.unwrap(), "0");
        let message = read(json!({"role": "assistant", "reasoning": {"effort": "low"}, "thinking": true}));
        assert_eq!(Value::from(message.extra), json!({"reasoning": {"effort": "low"}, "thinking": true}));
    }
}
