//! Gemma 4: JSON's brackets with bare keys, and a token of its own around strings.

use crate::text::tool_calls::syntax::{Arguments, Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "gemma4",
    variants: &[Syntax {
        heads: &["<|tool_call>call:$name{"],
        arguments: Arguments::Gemma,
        close: "<tool_call|>",
        stop: "<|tool_response>",
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &["<|tool_call>call:tide{days:3,port:<|\"|>29200<|\"|>}<tool_call|>\
     <|tool_call>call:now{}<tool_call|>"];
