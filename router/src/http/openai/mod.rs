//! OpenAI's Completions and Chat Completions.

pub mod chat;
pub mod chat_prompt;
pub mod completions;
mod fields;
mod messages;
pub mod serving;
