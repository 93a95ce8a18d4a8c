//! Adapts a conversation to what its model's template knows: roles, tools, and calls made earlier.

use serde_json::{Map, Value, json};

use super::template::ChatTemplate;
use crate::types::Conversation;

const CALL_FORMAT: &str = "To use a tool, answer with \
    <tool_call>{\"name\": the tool's name, \"arguments\": an object of its arguments}</tool_call>";

pub fn adapt_to_template(chat: &mut Conversation, template: &ChatTemplate) {
    let knows = |word| template.mentions(word, !chat.tools.is_empty());
    let (developers, tools, calls) = (knows("developer"), knows("tools"), knows("tool_calls"));
    for message in &mut chat.messages {
        if message["role"] == "developer" && !developers {
            message["role"] = "system".into();
        }
        let earlier = message.get_mut("tool_calls").and_then(Value::as_array_mut);
        // Clients send arguments as a string, and templates expect the object.
        for arguments in earlier.into_iter().flatten().filter_map(|call| call.pointer_mut("/function/arguments")) {
            if let Some(Ok(object)) = arguments.as_str().map(serde_json::from_str::<Map<_, _>>) {
                *arguments = object.into();
            }
        }
        if !calls {
            let earlier = message.get("tool_calls").and_then(Value::as_array).into_iter().flatten();
            let formatted: String = earlier.map(|call| format_call(&call["function"])).collect();
            append(message, &formatted);
        }
    }

    let mut notes: Vec<String> = chat.tool_prompt.take().filter(|_| !chat.tools.is_empty()).into_iter().collect();
    if !chat.tools.is_empty() && !tools {
        notes.insert(0, format!("Tools: {}", json!(chat.tools)));
        notes.push(CALL_FORMAT.into());
    }
    if let Some(last_user_message) = chat.messages.iter_mut().rfind(|message| message["role"] == "user") {
        notes.iter().for_each(|note| append(last_user_message, &format!("\n\n{note}")));
    }
}

fn format_call(function: &Value) -> String {
    format!(r#"<tool_call>{{"name": {}, "arguments": {}}}</tool_call>"#, function["name"], function["arguments"])
}

fn append(message: &mut Map<String, Value>, more: &str) {
    match &mut message["content"] {
        Value::String(text) => *text += more,
        Value::Array(parts) if !more.is_empty() => parts.push(json!({"type": "text", "text": more})),
        _ => {}
    }
}
