//! MiniMax M2: `invoke` and `parameter` tags.

use crate::text::tool_calls::syntax::{Arguments, Syntax, Tags, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "minimax",
    variants: &[Syntax {
        open: "\n<minimax:tool_call>",
        heads: &["\n<invoke name=\"$name\">"],
        arguments: Arguments::Tags(Tags::new("\n<parameter name=\"$key\">", "</parameter>")),
        close: "\n</invoke>",
        end: "\n</minimax:tool_call>",
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] =
    &["<minimax:tool_call>\n<invoke name=\"tide\">\n<parameter name=\"port\">29200</parameter>\n\
     <parameter name=\"days\">3</parameter>\n</invoke>\n<invoke name=\"now\">\n</invoke>\n\
     </minimax:tool_call>"];
