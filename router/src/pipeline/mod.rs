//! A request's way from validation to text: preprocessing, submission to the engine, and detokenization.

mod generation;
mod preprocessor;
mod prompt;
mod validation;

pub use generation::{Answer, Generation, Generator, Piece};
pub use preprocessor::{Intake, Opening};
pub use validation::{Validator, count};
