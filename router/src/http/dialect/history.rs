//! Turns the blocks of earlier turns into the messages that chat templates expect.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::chat::{Block, Message, Part, Role};

/// Tells our encoded reasoning from another provider's, which is encrypted.
const ENCODED: &str = "shardline:";

pub fn assistant_message(block: Block) -> Message {
    let message = Message { role: Role::Assistant, ..Message::default() };
    match block {
        Block::Reasoning(text) => Message { reasoning: Some(text).filter(|text| !text.is_empty()), ..message },
        Block::Text(text) => Message { content: vec![Part::Text(text)], ..message },
        Block::Call(call) => Message { tool_calls: vec![call], ..message },
    }
}

/// Joins neighbours that have one of `roles`, with a blank line between their texts.
pub fn join_turns(messages: impl IntoIterator<Item = Message>, roles: &[Role]) -> Vec<Message> {
    let mut joined: Vec<Message> = Vec::new();
    for message in messages {
        match joined.last_mut() {
            Some(last) if last.role == message.role && roles.contains(&message.role) => {
                if let (Some(Part::Text(text)), Some(Part::Text(_))) =
                    (last.content.last_mut(), message.content.first())
                {
                    text.push_str("\n\n");
                }
                last.content.extend(message.content);
                last.tool_calls.extend(message.tool_calls);
                match (&mut last.reasoning, message.reasoning) {
                    (Some(reasoning), Some(more)) => reasoning.extend(["\n\n", &more]),
                    (reasoning @ None, more) => *reasoning = more,
                    _ => {}
                }
            }
            _ => joined.push(message),
        }
    }
    joined
}

/// For the opaque field in which a client carries reasoning to the next turn. This hides nothing from the client.
pub fn encode_reasoning(text: &str) -> String {
    format!("{ENCODED}{}", BASE64_STANDARD.encode(text))
}

pub fn decode_reasoning(encoded: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(encoded.strip_prefix(ENCODED)?).ok()?).ok()
}
