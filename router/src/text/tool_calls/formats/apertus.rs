//! Apertus: a JSON list of objects, each with the function's name as its key.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "apertus",
    variants: &[Syntax {
        open: "<|tools_prefix|>[~",
        heads: &["{~\"$name\": "],
        separator: Some(", "),
        end: "]",
        stop: "<|tools_suffix|>",
        ..Syntax::OBJECTS
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &["<|tools_prefix|>[{\"tide\": {\"port\": \"29200\", \"days\": 3}}, {\"now\": {}}]"];
