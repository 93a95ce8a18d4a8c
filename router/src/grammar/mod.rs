//! Structured output: grammars, compiled by llguidance, and the tokens that each allows next.

mod compiler;
mod constraint;

pub use compiler::{GrammarCompiler, STACK_BYTES};
pub use constraint::GrammarState;
