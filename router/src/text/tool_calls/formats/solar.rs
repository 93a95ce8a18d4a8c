//! Solar Open: tokens around an id, the name and the JSON.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "solar",
    variants: &[Syntax {
        open: "<|tool_calls|>",
        heads: &["<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>"],
        close: "<|tool_call:end|>",
        stop: "<|calls|>",
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &["<|tool_calls|>\
     <|tool_call:begin|>a1<|tool_call:name|>tide<|tool_call:args|>{\"port\": \"29200\", \"days\": 3}<|tool_call:end|>\
     <|tool_call:begin|>b2<|tool_call:name|>now<|tool_call:args|>{}<|tool_call:end|>"];
