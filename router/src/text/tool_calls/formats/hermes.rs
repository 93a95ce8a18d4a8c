//! Hermes, Qwen 2.5 and 3, Granite 4: a JSON object between tags.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "hermes",
    variants: &[Syntax {
        heads: &["<tool_call>\n{~\"name\"~: \"$name\"~, \"arguments\"~: "],
        close: "\n</tool_call>",
        separator: Some("\n"),
        ..Syntax::OBJECTS
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] =
    &["<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"29200\", \"days\": 3}}\n\
     </tool_call>\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>"];
