//! Messages, tools and reasoning, as any chat API has them. Nothing here knows HTTP.

mod messages;
mod parser;
mod reasoning_parser;
mod tool_parser;
mod tools;

pub use messages::normalize_message;
pub use parser::{ChatParser, Delta, ToolCallDelta};
pub use tools::{ToolChoice, ToolMode, normalize_function, resolve_tool_choice};
