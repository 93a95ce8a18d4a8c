//! DeepSeek V3.1, and V3 and R1 with their code fence: tokens around the name and the JSON.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "deepseek",
    variants: &[
        CALLS,
        Syntax {
            heads: &["<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n"],
            close: "\n```<｜tool▁call▁end｜>",
            separator: Some("\n"),
            ..CALLS
        },
    ],
};

const CALLS: Syntax = Syntax {
    open: "<｜tool▁calls▁begin｜>",
    heads: &["<｜tool▁call▁begin｜>$name<｜tool▁sep｜>"],
    close: "<｜tool▁call▁end｜>",
    end: "<｜tool▁calls▁end｜>",
    ..Syntax::JSON
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &[
    "<｜tool▁calls▁begin｜>\
     <｜tool▁call▁begin｜>tide<｜tool▁sep｜>{\"port\": \"29200\", \"days\": 3}<｜tool▁call▁end｜>\
     <｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n```json\n\
     {\"port\": \"29200\", \"days\": 3}\n```<｜tool▁call▁end｜>\n\
     <｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>\
     <｜tool▁calls▁end｜>",
];
