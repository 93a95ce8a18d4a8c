//! Calls as Python writes them: LFM2, OLMo 3, and Llama 4 with or without its markers.

use crate::text::tool_calls::syntax::{Arguments, Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "pythonic",
    variants: &[
        Syntax { open: "<|tool_call_start|>~[~", end: "]~<|tool_call_end|>", ..CALLS },
        Syntax { open: "<function_calls>~", separator: Some("\n"), end: "</function_calls>", ..CALLS },
        Syntax { open: "<|python_start|>~[~", end: "]~<|python_end|>", ..CALLS },
        Syntax { open: "[~", end: "]", only_first: true, ..CALLS },
    ],
};

const CALLS: Syntax =
    Syntax { heads: &["$name("], arguments: Arguments::Python, separator: Some(", "), ..Syntax::JSON };

#[cfg(test)]
pub const EXAMPLES: &[&str] = &[
    "<|tool_call_start|>[tide(port=\"29200\", days=3), now()]<|tool_call_end|>",
    "<function_calls>tide(port=\"29200\", days=3)\nnow()</function_calls>",
    "<|python_start|>[tide(port=\"29200\", days=3), now()]<|python_end|>",
    "[tide(port=\"29200\", days=3), now()]",
];
