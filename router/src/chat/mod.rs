//! Messages, tools and reasoning, as any chat API has them. Nothing here knows HTTP.

mod messages;
mod parser;
mod reasoning_parser;
mod tool_parser;
mod tools;

pub use messages::message;
pub use parser::{ChatParser, Delta, ToolCallDelta};
pub use tools::{Calling, ToolChoice, choose, function};
