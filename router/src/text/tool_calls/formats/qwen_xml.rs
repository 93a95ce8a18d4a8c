//! Qwen3-Coder, Qwen 3.5, Nemotron 3, Step: a tag for the function, and one for each parameter.

use crate::text::tool_calls::syntax::{Arguments, Syntax, Tags, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "qwen_xml",
    variants: &[Syntax {
        heads: &["<tool_call>\n<function=$name>"],
        arguments: Arguments::Tags(Tags { padding: "\n", ..Tags::new("\n<parameter=$key>", "</parameter>") }),
        close: "\n</function>\n</tool_call>",
        separator: Some("\n"),
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] =
    &["<tool_call>\n<function=tide>\n<parameter=port>\n29200\n</parameter>\n<parameter=days>\n3\n\
     </parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n\
     </tool_call>"];
