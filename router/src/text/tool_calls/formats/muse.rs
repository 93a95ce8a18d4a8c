//! Muse: a message to each function, which holds `invoke` and `parameter` tags.

use crate::text::tool_calls::syntax::{Arguments, Syntax, Tags, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "muse",
    variants: &[Syntax {
        heads: &[" to=$name<|message|><atem:function_calls>\n<atem:invoke name=\"$name\">"],
        arguments: Arguments::Tags(Tags::new("\n<atem:parameter name=\"$key\">", "</atem:parameter>")),
        close: "\n</atem:invoke>\n</atem:function_calls>",
        separator: Some("<|eom|><|start|>assistant"),
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &[" to=tide<|message|><atem:function_calls>\n<atem:invoke name=\"tide\">\n\
     <atem:parameter name=\"port\">29200</atem:parameter>\n\
     <atem:parameter name=\"days\">3</atem:parameter>\n</atem:invoke>\n</atem:function_calls>\
     <|eom|><|start|>assistant to=now<|message|><atem:function_calls>\n\
     <atem:invoke name=\"now\">\n</atem:invoke>\n</atem:function_calls>"];
