//! Mistral: since Small 3.2 a name and its arguments after each marker, and before that one JSON list.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "mistral",
    variants: &[
        Syntax { heads: &["[TOOL_CALLS]~$name~[ARGS]"], ..Syntax::JSON },
        Syntax { heads: &["[TOOL_CALLS]~$name~[CALL_ID]$id[ARGS]"], ..Syntax::JSON },
        Syntax { open: "[TOOL_CALLS]~[~", separator: Some(", "), end: "]", ..Syntax::OBJECTS },
        Syntax { heads: &["[TOOL_CALLS]~$name"], ..Syntax::JSON },
    ],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &[
    "[TOOL_CALLS]tide[ARGS]{\"port\": \"29200\", \"days\": 3}[TOOL_CALLS]now[ARGS]{}",
    "[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{\"port\": \"29200\", \"days\": 3}[TOOL_CALLS]now[CALL_ID]f5g6h7i8j[ARGS]{}",
    "[TOOL_CALLS][{\"name\": \"tide\", \"arguments\": {\"port\": \"29200\", \"days\": 3}}, {\"name\": \"now\", \"arguments\": {}}]",
    "[TOOL_CALLS]tide{\"port\": \"29200\", \"days\": 3}[TOOL_CALLS]now{}",
];
