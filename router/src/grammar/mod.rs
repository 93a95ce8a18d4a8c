//! Structured output: grammars, compiled by llguidance, and the tokens that each allows next.

mod calls;
mod compiler;
mod constraint;
mod lark;
mod matcher;
mod schema;
mod source;
#[cfg(test)]
mod tests;

pub use compiler::{GrammarCompiler, STACK_BYTES};
pub use constraint::{Constraint, GrammarState};
