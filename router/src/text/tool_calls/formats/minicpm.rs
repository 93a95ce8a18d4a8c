//! MiniCPM 5: `function` and `param` tags.

use crate::text::tool_calls::syntax::{Arguments, Syntax, Tags, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "minicpm",
    variants: &[Syntax {
        heads: &["<function name=\"$name\">"],
        arguments: Arguments::Tags(Tags { cdata: true, ..Tags::new("<param name=\"$key\">", "</param>") }),
        close: "</function>",
        separator: Some("\n"),
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] =
    &["<function name=\"tide\"><param name=\"port\">29200</param><param name=\"days\">3</param>\
     </function>\n<function name=\"now\"></function>"];
