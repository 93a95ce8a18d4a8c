//! Reads the items of `input`, each as one message.

use serde_json::Value;

use crate::chat::{Block, Message, NO_AUDIO, Part, Role, ToolCall};
use crate::http::app::AppState;
use crate::http::dialect::{Object, assistant_message, decode_reasoning};
use crate::http::response_store::{is_item_id, message_bytes};
use crate::types::{Account, Error, ValidationError};

pub fn read(input: Value, app: &AppState) -> Result<Vec<Message>, Error> {
    if let Value::String(text) = input {
        return Ok(vec![Message { role: Role::User, content: vec![Part::Text(text)], ..Message::default() }]);
    }
    let (mut messages, mut referenced_bytes) = (Vec::new(), 0);
    for mut item in Object::list("input", input)? {
        let message = match item.kind().as_str() {
            "" if item.get("role").is_null() && item.get("id").is_string() => {
                stored(&mut item, app, &mut referenced_bytes)?
            }
            "item_reference" => stored(&mut item, app, &mut referenced_bytes)?,
            "" | "message" => message(item)?,
            "reasoning" => match reasoning(&mut item)? {
                Some(text) => assistant_message(Block::Reasoning(text)),
                // Some clients send back only the id. Another provider's reasoning is of no use to this model.
                None if !item.get("id").as_str().is_some_and(is_item_id) => continue,
                None => stored(&mut item, app, &mut referenced_bytes)?,
            },
            "function_call" => assistant_message(Block::Call(ToolCall {
                id: item.required("call_id")?,
                name: item.required("name")?,
                arguments: item.required("arguments")?,
            })),
            "function_call_output" => Message {
                role: Role::Tool,
                tool_call_id: item.optional("call_id")?,
                content: parts(&mut item, "output")?,
                ..Message::default()
            },
            _ => {
                let known = "use message, reasoning, function_call, function_call_output or item_reference";
                return Err(item.unsupported_kind(known).into());
            }
        };
        messages.push(message);
    }
    Ok(messages)
}

/// A small body can name a large item many times, so `total_bytes` is held to the limit on a body.
fn stored(item: &mut Object, app: &AppState, total_bytes: &mut usize) -> Result<Message, Error> {
    let message = app.responses.item(&item.required::<String>("id")?)?;
    *total_bytes += message_bytes(&message);
    app.settings.limits.body_bytes.check("the size of the stored items that `input` refers to", *total_bytes)?;
    Account::current().add_input(message_bytes(&message))?;
    Ok(message)
}

fn message(mut item: Object) -> Result<Message, ValidationError> {
    let role = Role::from_name(&item.required::<String>("role")?);
    if !matches!(role, Role::User | Role::Assistant | Role::System | Role::Developer) {
        return Err(item.must_be("role", "user, assistant, system or developer"));
    }
    if item.get("tool_calls").as_array().is_some_and(|calls| !calls.is_empty()) {
        return Err(item.unsupported("tool_calls", "each call is an item of the type function_call"));
    }
    Ok(Message { role, content: parts(&mut item, "content")?, ..Message::default() })
}

fn parts(item: &mut Object, key: &str) -> Result<Vec<Part>, ValidationError> {
    if item.get(key).is_null() {
        return Err(item.must_be(key, "a string or a list"));
    }
    let part = |mut part: Object| match part.kind().as_str() {
        "input_text" | "output_text" | "text" => part.required("text").map(Part::Text),
        "refusal" => part.required("refusal").map(Part::Text),
        "input_image" if !part.get("file_id").is_null() => {
            Err(part.unsupported("file_id", "the server stores no files; use `image_url`"))
        }
        "input_image" => part.required("image_url").map(Part::Image),
        "input_video" => part.required("video_url").map(Part::Video),
        "input_audio" => Err(part.unsupported_kind(NO_AUDIO)),
        _ => Err(part.unsupported_kind("use input_text, output_text, refusal, input_image or input_video")),
    };
    item.children(key)?.into_iter().map(part).collect()
}

/// The fullest form that the item holds.
fn reasoning(item: &mut Object) -> Result<Option<String>, ValidationError> {
    let mut text_of = |key| {
        let texts = item.children(key)?.into_iter().map(|mut part| part.required::<String>("text"));
        Ok::<_, ValidationError>(
            Some(texts.collect::<Result<Vec<_>, _>>()?.join("\n\n")).filter(|text| !text.is_empty()),
        )
    };
    let (content, summary) = (text_of("content")?, text_of("summary")?);
    Ok(content.or_else(|| item.get("encrypted_content").as_str().and_then(decode_reasoning)).or(summary))
}
