//! Why a request fails, whichever route it came by.

use thiserror::Error;

use super::problem::Problem;

#[derive(Clone, Debug, Error)]
pub enum Error {
    #[error("Input validation error: {0}")]
    Validation(#[from] ValidationError),
    #[error("Template error: {0}")]
    Template(String),
    #[error("Tool error: {0}")]
    Tool(String),
    #[error("`suffix` is not supported: put the model's own fill-in-the-middle tokens in the prompt")]
    Suffix,
    #[error("{0}")]
    BatchSize(ValidationError),
    #[error("Model is overloaded: {0}")]
    Overloaded(String),
    #[error("Request failed during generation: {0}")]
    Generation(String),
}

#[derive(Clone, Debug, Error)]
pub enum ValidationError {
    #[error("`inputs` cannot be empty")]
    Empty,
    #[error("`inputs` must have at most {limit} tokens. Given: {given}")]
    InputLength { limit: usize, given: usize },
    #[error("`inputs` must have at most {limit} tokens. Given: about {about}")]
    InputLengthEstimate { limit: usize, about: usize },
    #[error(
        "`inputs` tokens + `max_new_tokens` must be <= {limit}. Given: {input} `inputs` tokens and {new} `max_new_tokens`"
    )]
    TotalLength { limit: usize, input: usize, new: usize },
    #[error(
        "`{field}[{index}]` must have at most {limit} tokens. Given: {given}. Shorten it, or send `truncate`: true"
    )]
    ItemLength { field: &'static str, index: usize, limit: usize, given: usize },
    #[error("`{name}` holds the token {given}, but the model's vocabulary ends at {last}")]
    Token { name: &'static str, last: u32, given: u32 },
    #[error("`{name}` must be {rule}. Given: {given}")]
    Parameter { name: &'static str, rule: String, given: String },
    #[error("the grammar is invalid: {0}")]
    Grammar(String),
    #[error("there is no adapter {given:?}. Known: {known}")]
    Adapter { given: String, known: String },
    #[error("{0}")]
    Refused(String),
    /// For the memory that it would take.
    #[error("{0}")]
    TooLarge(String),
    /// Of something that the request names. `code` is OpenAI's for it.
    #[error("{message}")]
    NotFound { code: &'static str, message: String },
    #[error("tokenizer error: {0}")]
    Tokenizer(String),
}

impl Error {
    /// TGI's `error_type`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Validation(_) => "validation",
            Self::Template(_) => "template_error",
            Self::Tool(_) => "tool_error",
            Self::Suffix => "suffix not supported",
            Self::BatchSize(_) => "batch size exceeded",
            Self::Overloaded(_) => "overloaded",
            Self::Generation(_) => "generation",
        }
    }

    /// To be reported as a failure during generation.
    pub fn cause(self) -> String {
        if let Self::Generation(cause) = self { cause } else { self.to_string() }
    }
}

/// A task of the request's panicked.
impl From<tokio::task::JoinError> for Error {
    fn from(panic: tokio::task::JoinError) -> Self {
        Self::Generation(panic.to_string())
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        Self::Generation(format!("the shard did not answer: {}", status.message()))
    }
}

impl ValidationError {
    /// What the shard had against a request's image or adapter.
    pub fn if_problem(problem: Option<Problem>) -> Result<(), Self> {
        problem.map_or(Ok(()), |problem| Err(Self::Refused(problem.to_string())))
    }

    pub fn parameter(name: &'static str, rule: impl Into<String>, given: impl ToString) -> Self {
        Self::Parameter { name, rule: rule.into(), given: given.to_string() }
    }

    pub fn incompatible(one: &str, other: &str) -> Self {
        Self::Refused(format!("{one} cannot be used with {other}"))
    }
}
