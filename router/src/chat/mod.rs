//! Messages, tools and reasoning, as any chat API has them. Nothing here knows HTTP.
//!
//! A dialect translates its body to a [`ChatRequest`], calls [`start`], and translates the [`Event`]s back.

mod events;
mod messages;
mod parser;
mod request;
mod stream;
mod tools;

pub use events::{Block, Event, Finish, StopReason, TokenLogprob, Usage};
pub use messages::{Message, NO_AUDIO, Part, Role, ToolCall};
pub use parser::{ChatParser, ParserConfig};
pub use request::{ChatRequest, TemplateOptions};
pub use stream::{count_tokens, start};
pub use tools::{Tool, ToolChoice};

pub use crate::types::Reasoning;
