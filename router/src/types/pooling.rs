//! A request to embed, rerank or classify texts, whichever route it came by.

use std::sync::Arc;

use super::problem::Problem;
use super::proto::Pooling;

/// What a model is served for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Generate,
    Embed,
    /// A classifier with one label.
    Rerank,
    Classify,
}

impl Task {
    /// Ours and vLLM's.
    pub const FLAG_VALUES: [&str; 7] = ["auto", "generate", "embed", "rerank", "classify", "score", "pooling"];

    pub fn of(pooling: Option<&Pooling>) -> Self {
        match pooling.map(|pooling| pooling.labels.len()) {
            None => Self::Generate,
            Some(0) => Self::Embed,
            Some(1) => Self::Rerank,
            Some(_) => Self::Classify,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Rerank => "rerank",
            Self::Classify => "classify",
        }
    }

    /// Refuses a checkpoint that is not what `--task` says.
    pub fn check(self, expected: &str) -> Result<(), Problem> {
        let fits = match expected {
            "auto" => true,
            "pooling" => self != Self::Generate,
            "score" => matches!(self, Self::Embed | Self::Rerank),
            "classify" => matches!(self, Self::Rerank | Self::Classify),
            name => name == self.name(),
        };
        if fits {
            return Ok(());
        }
        let cause = format!("The flags ask for the task {expected}, but the checkpoint's files say {}", self.name());
        Err(Problem::new(
            cause,
            "Remove --task and --runner, or save the model for that task with sentence-transformers",
        ))
    }

    /// For a request that came by a route of another task.
    pub fn refusal(self) -> String {
        let (what, routes) = match self {
            Self::Generate => ("generates text", "/v1/chat/completions, /v1/completions or /generate (LLM.generate)"),
            Self::Embed => ("embeds text", "/v1/embeddings or /embed (LLM.embed)"),
            Self::Rerank => ("is a reranker", "/v1/rerank, /rerank or /predict (LLM.score)"),
            Self::Classify => ("is a classifier with several labels", "/predict (LLM.classify)"),
        };
        format!("this route does not fit the model, which {what}. Use {routes}")
    }
}

/// The side of an input from which tokens are dropped.
#[derive(Clone, Copy, Debug, Default)]
pub enum Side {
    Left,
    #[default]
    Right,
}

impl Side {
    /// What is left of `tokens` if at most `count` are kept.
    pub fn cut(self, tokens: &[u32], count: usize) -> &[u32] {
        match self {
            Self::Left => &tokens[tokens.len().saturating_sub(count)..],
            Self::Right => &tokens[..tokens.len().min(count)],
        }
    }
}

pub enum PoolingInput {
    /// Read as they are: with no prompt and no special tokens.
    Tokens(Vec<u32>),
    /// A text, or a pair. The pairs of a reranking request share their query.
    Text(Arc<str>, Option<String>),
}

pub struct PoolingRequest {
    /// The tasks that its route serves.
    pub tasks: &'static [Task],
    /// The body's name for the inputs.
    pub field: &'static str,
    pub inputs: Vec<PoolingInput>,
    pub adapter: Option<String>,
    pub priority: i64,
    pub prompt_name: Option<String>,
    /// The length to cut each input to, within the server's limit. Without it, too long an input is refused.
    pub truncate: Option<usize>,
    pub side: Side,
    /// The most tokens that a pair's second text keeps.
    pub second_limit: Option<usize>,
}
