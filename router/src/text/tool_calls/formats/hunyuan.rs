//! Hunyuan 3: GLM's tags with a suffix, in a section.

use crate::text::tool_calls::syntax::{Arguments, Syntax, Tags, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "hunyuan",
    variants: &[Syntax {
        open: "<tool_calls:opensource>",
        heads: &["\n<tool_call:opensource>$name<tool_sep:opensource>"],
        arguments: Arguments::Tags(Tags::new(
            "\n<arg_key:opensource>$key</arg_key:opensource>\n<arg_value:opensource>",
            "</arg_value:opensource>",
        )),
        close: "\n</tool_call:opensource>",
        end: "\n</tool_calls:opensource>",
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &["<tool_calls:opensource>\n<tool_call:opensource>tide<tool_sep:opensource>\n\
     <arg_key:opensource>port</arg_key:opensource>\n\
     <arg_value:opensource>29200</arg_value:opensource>\n\
     <arg_key:opensource>days</arg_key:opensource>\n\
     <arg_value:opensource>3</arg_value:opensource>\n</tool_call:opensource>\n\
     <tool_call:opensource>now<tool_sep:opensource>\n</tool_call:opensource>\n\
     </tool_calls:opensource>"];
