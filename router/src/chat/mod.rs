//! Messages, tools and reasoning, as any chat API has them. Nothing here knows HTTP.
//!
//! A dialect translates its body to a [`ChatRequest`], calls [`start`], and translates the [`Event`]s back.

mod events;
mod messages;
mod parser;
mod reasoning_parser;
mod request;
mod stream;
mod tool_parser;
mod tools;

#[allow(unused_imports)]
pub use events::{Answer, Block, Event, Finish, StopReason, TokenLogprob, Usage};
pub use messages::{Message, Part, Role, ToolCall};
pub use parser::{ChatParser, ParserConfig};
pub use request::{ChatRequest, Reasoning, TemplateOptions};
#[allow(unused_imports)]
pub use stream::{ChatStream, count_tokens, start};
pub use tools::{Tool, ToolChoice};
