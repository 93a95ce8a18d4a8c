//! Tool calls in each family's syntax. A format is data, in a file of `formats/`; one parser reads them all.

pub mod formats;
mod literal;
mod parser;
pub mod syntax;
mod tags;
#[cfg(test)]
pub mod tests;
pub mod values;

pub use literal::parse_literal;
pub use parser::{CallEvent, ToolCallParser};
