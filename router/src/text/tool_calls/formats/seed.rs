//! Seed-OSS: Qwen's XML in tags of its own, with no line breaks around a value.

use crate::text::tool_calls::syntax::{Arguments, Syntax, Tags, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "seed",
    variants: &[Syntax {
        heads: &["<seed:tool_call>\n<function=$name>"],
        arguments: Arguments::Tags(Tags::new("\n<parameter=$key>", "</parameter>")),
        close: "\n</function>\n</seed:tool_call>",
        separator: Some("\n"),
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &["<seed:tool_call>\n<function=tide>\n<parameter=port>29200</parameter>\n\
     <parameter=days>3</parameter>\n</function>\n</seed:tool_call>\n<seed:tool_call>\n\
     <function=now>\n</function>\n</seed:tool_call>"];
