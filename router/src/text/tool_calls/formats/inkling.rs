//! Inkling: a message to each function, which holds a JSON object.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "inkling",
    variants: &[Syntax {
        heads: &["$name<|content_invoke_tool_json|>{~\"name\":~\"$name\",~\"args\":"],
        close: "<|end_message|>",
        separator: Some("<|message_model|>"),
        ..Syntax::OBJECTS
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] =
    &["tide<|content_invoke_tool_json|>{\"name\":\"tide\",\"args\":{\"port\": \"29200\", \"days\": 3}}<|end_message|>\
     <|message_model|>now<|content_invoke_tool_json|>{\"name\":\"now\",\"args\":{}}<|end_message|>"];
