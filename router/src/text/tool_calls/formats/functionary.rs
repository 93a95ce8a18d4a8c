//! Functionary 3.1, and Llama 3.1's custom tools: JSON in a tag that names the function.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "functionary",
    variants: &[Syntax { heads: &["<function=$name>"], close: "</function>", stop: "<|eom_id|>", ..Syntax::JSON }],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] =
    &["<function=tide>{\"port\": \"29200\", \"days\": 3}</function><function=now>{}</function>"];
