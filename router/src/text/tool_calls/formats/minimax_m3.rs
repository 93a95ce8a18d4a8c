//! MiniMax M3: a token before every tag, tags that are named after their keys, and tags in tags for lists and objects.

use crate::text::tool_calls::syntax::{Arguments, Syntax, Tags, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "minimax_m3",
    variants: &[Syntax {
        open: "]<]minimax[>[<tool_call>",
        heads: &["\n]<]minimax[>[<invoke name=\"$name\">"],
        arguments: Arguments::Tags(Tags::new("]<]minimax[>[<$key>", "]<]minimax[>[</$key>")),
        close: "]<]minimax[>[</invoke>",
        end: "\n]<]minimax[>[</tool_call>",
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &["]<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name=\"tide\">\
     ]<]minimax[>[<port>29200]<]minimax[>[</port>]<]minimax[>[<days>3]<]minimax[>[</days>\
     ]<]minimax[>[</invoke>\n]<]minimax[>[<invoke name=\"now\">]<]minimax[>[</invoke>\n\
     ]<]minimax[>[</tool_call>"];
