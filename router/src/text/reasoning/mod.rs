//! Tells a thinking model's reasoning from its answer.

mod formats;
mod parser;

pub use formats::{FORMATS, ReasoningFormat, THINK};
pub use parser::{ReasoningParser, Split, Start};
