//! DeepSeek V3.2, V4 and V4.1: tags, each of which says whether its value is a string.

use crate::text::tool_calls::syntax::{Arguments, Syntax, Tags, ToolFormat};

pub const FORMAT: ToolFormat = ToolFormat {
    name: "dsml",
    variants: &[
        CALLS,
        Syntax { open: "\n\n<｜DSML｜tool_calls>", end: "\n</｜DSML｜tool_calls>", ..CALLS },
        Syntax {
            open: "\n\n<｜DSML｜ calls>",
            heads: &["\n<｜DSML｜ invoke name=\"$name\">"],
            arguments: tags("\n<｜DSML｜ parameter name=\"$key\" string=\"$type\">", "</｜DSML｜ parameter>"),
            close: "\n</｜DSML｜ invoke>",
            end: "\n</｜DSML｜ calls>",
            ..CALLS
        },
    ],
};

const CALLS: Syntax = Syntax {
    open: "\n\n<｜DSML｜function_calls>",
    heads: &["\n<｜DSML｜invoke name=\"$name\">"],
    arguments: tags("\n<｜DSML｜parameter name=\"$key\" string=\"$type\">", "</｜DSML｜parameter>"),
    close: "\n</｜DSML｜invoke>",
    end: "\n</｜DSML｜function_calls>",
    ..Syntax::JSON
};

const fn tags(open: &'static str, close: &'static str) -> Arguments {
    Arguments::Tags(Tags { string_type: "true", other_type: Some("false"), ..Tags::new(open, close) })
}

#[cfg(test)]
pub const EXAMPLES: &[&str] = &[
    "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"tide\">\n\
     <｜DSML｜parameter name=\"port\" string=\"true\">29200</｜DSML｜parameter>\n\
     <｜DSML｜parameter name=\"days\" string=\"false\">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
     <｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"tide\">\n\
     <｜DSML｜parameter name=\"port\" string=\"true\">29200</｜DSML｜parameter>\n\
     <｜DSML｜parameter name=\"days\" string=\"false\">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
     <｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"tide\">\n\
     <｜DSML｜ parameter name=\"port\" string=\"true\">29200</｜DSML｜ parameter>\n\
     <｜DSML｜ parameter name=\"days\" string=\"false\">3</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n\
     <｜DSML｜ invoke name=\"now\">\n</｜DSML｜ invoke>\n</｜DSML｜ calls>",
];
