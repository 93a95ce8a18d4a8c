//! GLM 4.5 and later, Laguna, Ling: the function's name, and then tags for keys and for values.

use crate::text::tool_calls::syntax::{Arguments, Syntax, Tags, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "glm",
    variants: &[Syntax {
        heads: &["\n<tool_call>$name"],
        arguments: Arguments::Tags(Tags::new("\n<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>")),
        close: "\n</tool_call>",
        stop: "<|observation|>",
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &["<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>29200</arg_value>\
     <arg_key>days</arg_key><arg_value>3</arg_value>\n</tool_call><tool_call>now</tool_call>"];
