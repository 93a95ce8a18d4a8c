//! Between text and tokens: the tokenizer, chat templates, streaming detokenization, stop strings, and the markup of
//! reasoning and tool calls.

mod chat_format;
pub mod conversation;
mod detokenizer;
pub mod model_input;
pub mod pattern;
mod probe;
mod python_json;
mod python_methods;
pub mod reasoning;
mod response_template;
mod stop;
mod template;
#[cfg(test)]
pub mod template_tests;
mod tokenizer;
pub mod tool_calls;

pub use chat_format::{ChatFormat, Opening};
pub use detokenizer::Detokenizer;
pub use response_template::DeclaredCallParser;
pub use stop::StopMatcher;
pub use tokenizer::Tokenizer;
