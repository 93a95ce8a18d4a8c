//! Command R7B and later, and Command R+ with its code fence: a JSON list of actions.

use crate::text::tool_calls::syntax::{Syntax, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "cohere",
    variants: &[
        Syntax {
            open: "<|START_ACTION|>[",
            heads: &["\n    {~\"tool_call_id\": \"$id\", \"tool_name\": \"$name\", \"parameters\": "],
            separator: Some(","),
            end: "\n]<|END_ACTION|>",
            ..Syntax::OBJECTS
        },
        Syntax {
            open: "Action:\n```json\n[",
            heads: &["\n    {\n        \"tool_name\": \"$name\",\n        \"parameters\": "],
            separator: Some(","),
            end: "\n]~```",
            ..Syntax::OBJECTS
        },
    ],
};

#[cfg(test)]
pub const EXAMPLES: &[&str] = &[
    "<|START_ACTION|>[\n    {\"tool_call_id\": \"0\", \"tool_name\": \"tide\", \"parameters\": {\"port\": \"29200\", \"days\": 3}},\n    {\"tool_call_id\": \"1\", \"tool_name\": \"now\", \"parameters\": {}}\n\
     ]<|END_ACTION|>",
    "Action:\n```json\n[\n    {\"tool_name\": \"tide\",\n        \"parameters\": {\"port\": \"29200\", \"days\": 3}},\n    {\"tool_name\": \"now\",\"parameters\": {}}\n\
     ]```",
];
