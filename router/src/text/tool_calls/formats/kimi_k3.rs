//! Kimi K3: tags made of tokens, each of which names its value's type.

use crate::text::tool_calls::syntax::{Arguments, Syntax, Tags, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "kimi_k3",
    variants: &[Syntax {
        open: "<|open|>tools<|sep|>",
        heads: &["<|open|>call tool=\"$name\" index=\"$id\"<|sep|>"],
        arguments: Arguments::Tags(Tags {
            string_type: "string",
            ..Tags::new("<|open|>argument key=\"$key\" type=\"$type\"<|sep|>", "<|close|>argument<|sep|>")
        }),
        close: "<|close|>call<|sep|>",
        end: "<|close|>tools<|sep|>",
        ..Syntax::JSON
    }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &["<|open|>tools<|sep|><|open|>call tool=\"tide\" index=\"1\"<|sep|>\
     <|open|>argument key=\"port\" type=\"string\"<|sep|>29200<|close|>argument<|sep|>\
     <|open|>argument key=\"days\" type=\"number\"<|sep|>3<|close|>argument<|sep|>\
     <|close|>call<|sep|><|open|>call tool=\"now\" index=\"2\"<|sep|><|close|>call<|sep|>\
     <|close|>tools<|sep|>"];
