//! GPT-OSS: a message to the function, which is named before or after the channel.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "harmony",
    variants: &[Syntax {
        heads: &[
            "<|channel|>commentary to=functions.$name$content<|message|>",
            " to=functions.$name<|channel|>commentary$content<|message|>",
            "<|channel|>analysis to=functions.$name$content<|message|>",
        ],
        separator: None,
        stop: "<|call|>",
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] =
    &["<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{\"port\": \"29200\", \"days\": 3}"];
