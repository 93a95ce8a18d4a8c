//! A JSON list of calls: bare, or between the tags of Granite 3, Phi-4-mini, Nemotron 2 or Apriel. MiniMax M1 has
//! one call a line, and GigaChat one a turn.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "json",
    variants: &[
        Syntax { only_first: true, ..list("[~", "]") },
        list("<tool_calls>~[~", "]~</tool_calls>"),
        list("<TOOLCALL>~[~", "]~</TOOLCALL>"),
        list("<|tool_call|>~[~", "]"),
        list("functools[~", "]"),
        Syntax { open: "<tool_calls>\n", separator: Some("\n"), end: "\n</tool_calls>", ..Syntax::OBJECTS },
        Syntax { open: "<|function_call|>", separator: None, ..Syntax::OBJECTS },
    ],
};

const fn list(open: &'static str, end: &'static str) -> Syntax {
    Syntax { open, separator: Some(", "), end, ..Syntax::OBJECTS }
}

#[cfg(test)]
pub const EXAMPLES: &[&str] = &[
    "[{\"name\": \"tide\", \"arguments\": {\"port\": \"29200\", \"days\": 3}}, {\"name\": \"now\", \"arguments\": {}}]",
    "<tool_calls>[{\"name\": \"tide\", \"arguments\": {\"port\": \"29200\", \"days\": 3}}, {\"name\": \"now\", \"arguments\": {}}]</tool_calls>",
    "<TOOLCALL>[{\"name\": \"tide\", \"arguments\": {\"port\": \"29200\", \"days\": 3}}, {\"name\": \"now\", \"arguments\": {}}]</TOOLCALL>",
    "<|tool_call|>[{\"name\": \"tide\", \"arguments\": {\"port\": \"29200\", \"days\": 3}}, {\"name\": \"now\", \"arguments\": {}}]",
    "functools[{\"name\": \"tide\", \"arguments\": {\"port\": \"29200\", \"days\": 3}}, {\"name\": \"now\", \"arguments\": {}}]",
    "<tool_calls>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"29200\", \"days\": 3}}\n\
     {\"name\": \"now\", \"arguments\": {}}\n</tool_calls>",
    "<|function_call|>{\"name\": \"tide\", \"arguments\": {\"port\": \"29200\", \"days\": 3}}",
];
