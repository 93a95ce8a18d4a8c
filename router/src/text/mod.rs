//! Between text and tokens: the tokenizer, chat templates, streaming detokenization and stop strings.

pub mod conversation;
mod detokenizer;
mod python_json;
mod python_methods;
mod stop;
pub mod tags;
mod template;
mod tokenizer;

pub use detokenizer::Detokenizer;
pub use stop::StopMatcher;
pub use template::ChatTemplate;
pub use tokenizer::Tokenizer;
