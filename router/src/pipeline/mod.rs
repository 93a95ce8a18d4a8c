//! A request's way from validation to text: preprocessing, submission to the engine, and detokenization.

mod answer_size;
mod generation;
mod places;
mod pooling;
mod preprocessor;
mod prompt;
mod validation;
mod workers;

pub use generation::{Generation, GenerationOutput, Generator, TokenOutput};
pub use places::Places;
pub use pooling::PoolingOutput;
pub use preprocessor::{PoolingConfig, Preprocessor, TokenizedPrompt};
pub use validation::{Validator, count};
pub use workers::Workers;
