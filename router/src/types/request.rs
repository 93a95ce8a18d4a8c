//! The one request that every HTTP API translates to.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::job::Digest;
use super::proto::{Modality, Vision};

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
    /// A text or tokens that hold the model's own placeholder for each of these images and videos.
    WithImages(Box<Prompt>, Vec<MediaUrl>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MediaKind {
    Image,
    Video,
}

impl MediaKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::Video => "video",
        }
    }

    /// How the model takes this kind, or why it does not.
    pub fn of(self, vision: Option<&Vision>) -> Result<&Modality, &str> {
        let own =
            vision.and_then(|vision| if self == Self::Image { vision.image.as_ref() } else { vision.video.as_ref() });
        let own = own.ok_or("this is a model of text alone")?;
        own.error.as_deref().map_or(Ok(own), Err)
    }
}

/// An http, https or data URL.
pub type MediaUrl = (MediaKind, String);

impl Prompt {
    /// A template writes them itself, and tokens have theirs.
    pub fn needs_special_tokens(&self) -> bool {
        match self {
            Self::Text(_) => true,
            Self::Tokens(_) | Self::Chat(_) => false,
            Self::WithImages(prompt, _) => prompt.needs_special_tokens(),
        }
    }

    pub fn characters(&self) -> usize {
        match self {
            Self::Text(text) => text.chars().count(),
            Self::Tokens(_) => 0,
            Self::WithImages(prompt, _) => prompt.characters(),
            Self::Chat(chat) => {
                chat.messages.iter().filter_map(|message| message["content"].as_str()).flat_map(str::chars).count()
            }
        }
    }
}

#[derive(Default)]
pub struct Conversation {
    /// Each has a `role`, and a `content` that is text or a list of parts.
    pub messages: Vec<Map<String, Value>>,
    /// In OpenAI's form.
    pub tools: Vec<Value>,
    pub tool_prompt: Option<String>,
    /// Whether the last message is continued rather than answered.
    pub continued: bool,
    /// More variables for the template.
    pub variables: Map<String, Value>,
    pub reasoning: Reasoning,
}

#[derive(Clone, Default)]
pub struct Reasoning {
    /// Thinking on or off. By default, as `effort` or else the template has it.
    pub enabled: Option<bool>,
    /// `none`, `minimal`, `low`, `medium`, `high` and so on.
    pub effort: Option<String>,
    /// The most tokens of reasoning, after which the model has to answer.
    pub budget: Option<i64>,
}

impl Reasoning {
    pub fn is_enabled(&self) -> Option<bool> {
        self.enabled.or(self.effort.as_ref().map(|effort| effort != "none"))
    }
}

/// As given: numbers are wide and signed, so that validation can quote a bad one.
#[derive(Clone, Default)]
pub struct Parameters {
    /// Otherwise greedy.
    pub sample: bool,
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub logit_bias: Vec<(u32, f64)>,
    pub watermark: bool,
    pub grammar: Option<Arc<Grammar>>,
    pub repetition_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub seed: Option<u64>,
    pub max_new_tokens: Option<i64>,
    /// Whether `max_new_tokens` is lowered to fit the context, however little room there is.
    pub clamp_max_new_tokens: bool,
    pub min_tokens: Option<i64>,
    pub truncate: Option<i64>,
    pub top_n_tokens: Option<i64>,
    pub wants_prompt_logprobs: bool,
    /// In the place of `top_n_tokens`, for the prompt's tokens.
    pub prompt_top_n: Option<usize>,
    /// Whether each token's rank is wanted beside its logprob.
    pub wants_ranks: bool,
    /// Whether each answer repeats the prompt's text.
    pub wants_prompt_text: bool,
    pub adapter: Option<String>,
    /// Only requests with the same one share pages of the prefix cache.
    pub cache_salt: Digest,
    pub priority: i64,
    pub ignore_eos: bool,
    pub stop_token_ids: Vec<u32>,
    pub stop: Vec<String>,
    /// Whether the text ends with the stop string, or before it.
    pub keep_stop: bool,
    /// Whether special tokens are part of the text.
    pub keep_special: bool,
}

pub struct Request {
    pub prompt: Prompt,
    pub parameters: Parameters,
}

pub enum Grammar {
    /// With `strict`, a keyword that cannot be enforced is refused, and objects have only the keys that they name.
    Schema {
        schema: Value,
        strict: bool,
    },
    Regex(String),
    /// In the model's own syntax.
    ToolCalls(ToolCalls),
}

impl Grammar {
    /// Whether it holds from the answer's first token to its last.
    pub fn covers_answer(&self) -> bool {
        !matches!(self, Self::ToolCalls(ToolCalls { mode: CallMode::Auto, .. }))
    }
}

#[derive(Clone)]
pub struct ToolCalls {
    pub functions: Arc<[Function]>,
    pub mode: CallMode,
    /// Whether an answer may hold several.
    pub parallel: bool,
}

pub struct Function {
    pub name: String,
    /// A JSON schema.
    pub parameters: Value,
    /// Whether a call's arguments always fit `parameters`, even if the call was not forced.
    pub strict: bool,
}

#[derive(Clone)]
pub enum CallMode {
    /// The model writes freely, but for the arguments of strict functions.
    Auto,
    Required,
    /// One call to the only function.
    Named,
    /// Calls, or else an answer in this response format.
    Or(Arc<Grammar>),
}
