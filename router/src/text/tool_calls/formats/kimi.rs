//! Kimi K2: tokens around an id, which holds the name, and the JSON.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "kimi",
    variants: &[Syntax {
        open: "<|tool_calls_section_begin|>~",
        heads: &["<|tool_call_begin|>~functions.$name:$id~<|tool_call_argument_begin|>"],
        close: "<|tool_call_end|>",
        end: "<|tool_calls_section_end|>",
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &["<|tool_calls_section_begin|>\
     <|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>{\"port\": \"29200\", \"days\": 3}<|tool_call_end|>\
     <|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>\
     <|tool_calls_section_end|>"];
