//! Reads `system` and the content blocks of `messages`.

use serde_json::Value;

use crate::chat::{Block, Message, Part, Role, ToolCall};
use crate::http::dialect::{Object, assistant_message, decode_reasoning, join_turns};
use crate::types::ValidationError;

/// Neighbours of one role are one turn, as in Anthropic's API. Each tool result is a message of its own.
pub fn read(system: Value, turns: Vec<Value>) -> Result<Vec<Message>, ValidationError> {
    let mut messages = Vec::new();
    for block in Object::list("system", system)? {
        if block.get("text") != "" {
            messages.push(Message { role: Role::System, content: parts(block)?, ..Message::default() });
        }
    }
    for mut turn in Object::list("messages", turns.into())? {
        let role = Role::from_name(&turn.required::<String>("role")?);
        if !matches!(role, Role::User | Role::Assistant | Role::System) {
            return Err(turn.must_be("role", "user, assistant or system"));
        }
        if turn.get("content").is_null() {
            return Err(turn.must_be("content", "a string or a list"));
        }
        if turn.get("tool_calls").as_array().is_some_and(|calls| !calls.is_empty()) {
            return Err(turn.unsupported("tool_calls", "each call is a block of the type tool_use"));
        }
        let (mut content, blocks) = (Vec::new(), turn.children("content")?);
        let is_empty = blocks.is_empty();
        for mut block in blocks {
            match (block.kind().as_str(), &role) {
                ("tool_result", Role::User) => messages.push(tool_result(block)?),
                ("tool_use", Role::Assistant) => messages.push(assistant_message(Block::Call(ToolCall {
                    id: block.required("id")?,
                    name: block.required("name")?,
                    arguments: Value::Object(block.required("input")?).to_string(),
                }))),
                ("thinking", Role::Assistant) => {
                    let shown = Some(block.required::<String>("thinking")?).filter(|text| !text.is_empty());
                    let text = shown.or_else(|| block.get("signature").as_str().and_then(decode_reasoning));
                    messages.push(assistant_message(Block::Reasoning(text.unwrap_or_default())));
                }
                // Another provider's encrypted reasoning, which no other model can read.
                ("redacted_thinking", Role::Assistant) => {}
                _ => content.extend(parts(block)?),
            }
        }
        // After the results, which templates expect right after their calls.
        if is_empty || !content.is_empty() {
            messages.push(Message { role, content, ..Message::default() });
        }
    }
    Ok(join_turns(messages, &[Role::System, Role::User, Role::Assistant]))
}

fn tool_result(mut block: Object) -> Result<Message, ValidationError> {
    let status = block.optional::<String>("status")?;
    if status.as_ref().is_some_and(|status| status != "completed" && status != "failed") {
        return Err(block.must_be("status", "completed or failed"));
    }
    // Chat templates have no field for a failure.
    let has_failed = block.optional("is_error")? == Some(true) || status.as_deref() == Some("failed");
    let mut content = Vec::from_iter(has_failed.then(|| Part::Text("Error: ".into())));
    for block in block.children("content")? {
        content.extend(parts(block)?);
    }
    Ok(Message { role: Role::Tool, content, tool_call_id: Some(block.required("tool_use_id")?), ..Message::default() })
}

fn parts(mut block: Object) -> Result<Vec<Part>, ValidationError> {
    match block.kind().as_str() {
        "text" => Ok(vec![Part::Text(block.required("text")?)]),
        "image" if block.get("transformations")["oversized_image"] == "error" => {
            Err(block.unsupported("transformations", "the model's image processor decides an image's size"))
        }
        "image" => Ok(vec![Part::Image(image_url(block.child("source")?)?)]),
        "document" => document(block),
        _ => Err(block.unsupported_kind(
            "use text, image or document, or tool_result in a user's turn, or thinking or tool_use in the assistant's",
        )),
    }
}

fn image_url(mut source: Object) -> Result<String, ValidationError> {
    match source.kind().as_str() {
        "url" => source.required("url"),
        "base64" => Ok(format!(
            "data:{};base64,{}",
            source.required::<String>("media_type")?,
            source.required::<String>("data")?
        )),
        _ => Err(source.unsupported_kind("use base64 or url")),
    }
}

/// Its title, its context and its content, each followed by a blank line.
fn document(mut block: Object) -> Result<Vec<Part>, ValidationError> {
    if block.get("citations")["enabled"] == true {
        return Err(block.unsupported("citations", "answers have no citations"));
    }
    let headings = [block.optional::<String>("title")?, block.optional("context")?];
    let mut content: Vec<_> = headings.into_iter().flatten().map(|text| Part::Text(text + "\n\n")).collect();
    let mut source = block.child("source")?;
    match source.kind().as_str() {
        "text" => content.push(Part::Text(source.required("data")?)),
        "content" => {
            for block in source.children("content")? {
                content.extend(parts(block)?);
            }
        }
        _ => return Err(source.unsupported_kind("the server reads no PDFs or files; send the document's text")),
    }
    content.push(Part::Text("\n\n".into()));
    Ok(content)
}
