//! Llama 3: a bare JSON object, first in the answer or after a marker.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "llama3",
    variants: &[Syntax { only_first: true, ..CALLS }, Syntax { open: "<|python_tag|>", ..CALLS }],
};

const CALLS: Syntax = Syntax {
    heads: &[r#"{~"name"~: "$name"~, "parameters"~: "#],
    separator: Some("; "),
    stop: "<|eom_id|>",
    ..Syntax::OBJECTS
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &[
    "{\"name\": \"tide\", \"parameters\": {\"port\": \"29200\", \"days\": 3}}; {\"name\": \"now\", \"parameters\": {}}",
    "<|python_tag|>{\"name\": \"tide\", \"parameters\": {\"port\": \"29200\", \"days\": 3}}; {\"name\": \"now\", \"parameters\": {}}",
];
