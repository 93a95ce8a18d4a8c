//! The fields that chat and completions bodies share, and what they ask for.

use std::collections::BTreeMap;
use std::iter::once;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use utoipa::ToSchema;

use crate::http::app::AppState;
use crate::http::models::ServedModel;
use crate::http::response_format::{ResponseFormat, StructuredOutputs};
use crate::pipeline::{TokenOutput, TokenizedPrompt, count};
use crate::text::Tokenizer;
use crate::types::proto::Token;
use crate::types::{Error, Grammar, Parameters, ValidationError};

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "`stop` must be a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "`logit_bias` must be an object that maps token ids to numbers")]
enum LogitBias {
    ById(BTreeMap<String, f64>),
    /// How PHP and some others write an empty map.
    Empty([f64; 0]),
}

#[derive(Deserialize, ToSchema)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = Common)]
pub struct CommonFields {
    /// A name from `/v1/models`. Without --served-model-name, any other means the base model.
    model: Option<String>,
    /// An adapter's name. Any other is refused.
    adapter_id: Option<String>,
    /// Only requests with the same one share cached prefixes.
    cache_salt: Option<String>,
    /// Among the requests of one API key, the lowest goes first. The default is 0.
    priority: Option<i64>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    /// By default, to the end of the context.
    #[schema(example = 64)]
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    min_tokens: Option<i64>,
    pub n: Option<i64>,
    /// 0 is greedy.
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    typical_p: Option<f64>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    presence_penalty: Option<f64>,
    /// By token id.
    logit_bias: Option<LogitBias>,
    /// Any 64 bits, signed or not.
    #[schema(value_type = Option<i64>)]
    seed: Option<serde_json::Number>,
    stop: Option<Stop>,
    stop_token_ids: Option<Vec<u32>>,
    include_stop_str_in_output: Option<bool>,
    ignore_eos: Option<bool>,
    skip_special_tokens: Option<bool>,
    /// Keep only so many of the prompt's last tokens. -1 is as many as fit.
    truncate_prompt_tokens: Option<i64>,
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    /// Give the prompt's logprobs, each with so many of the likeliest tokens.
    prompt_logprobs: Option<i64>,
    return_token_ids: Option<bool>,
    /// Give each generated token's place, from 1, among all tokens by logprob.
    return_token_ranks: Option<bool>,
    /// Spell the tokens of logprobs as `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,
}

impl CommonFields {
    pub fn model(&self, app: &AppState) -> Result<ServedModel, ValidationError> {
        ServedModel::of(app, self.model.as_deref(), self.adapter_id.as_deref())
    }

    /// Takes the fields that it uses.
    pub fn parameters(&mut self, app: &AppState, top_n_tokens: Option<i64>) -> Result<Parameters, Error> {
        let seed = self.seed.as_ref().map(|seed| {
            let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
            bits.ok_or_else(|| ValidationError::parameter("seed", "a 64-bit integer", seed))
        });
        let bias = |(token, bias): (String, f64)| match token.parse() {
            Ok(id) => Ok((id, bias)),
            Err(_) => Err(ValidationError::parameter("logit_bias", "keyed by token ids", format!("{token:.40}"))),
        };
        let prompt_top_n = count("prompt_logprobs", self.prompt_logprobs, 0, None)?;
        app.settings.limits.top_tokens.check("`prompt_logprobs`", prompt_top_n.unwrap_or(0))?;
        if prompt_top_n.is_some() && self.stream == Some(true) {
            return Err(ValidationError::incompatible("`prompt_logprobs`", "streaming").into());
        }
        Ok(Parameters {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            typical_p: self.typical_p.filter(|&share| share != 1.0),
            logit_bias: match self.logit_bias.take() {
                Some(LogitBias::ById(biases)) => biases.into_iter().map(bias).collect::<Result<_, _>>()?,
                Some(LogitBias::Empty([])) | None => Vec::new(),
            },
            grammar: self.grammar(app)?.map(Arc::new),
            truncate: self
                .truncate_prompt_tokens
                .map(|count| if count == -1 { app.budgets.input.tokens as i64 } else { count }),
            seed: seed.transpose()?,
            priority: self.priority.unwrap_or(0),
            max_new_tokens: self.max_completion_tokens.or(self.max_tokens),
            min_tokens: self.min_tokens,
            top_n_tokens,
            wants_prompt_text: self.return_token_ids == Some(true),
            wants_prompt_logprobs: prompt_top_n.is_some(),
            prompt_top_n,
            wants_ranks: prompt_top_n.is_some() || self.return_token_ranks == Some(true),
            adapter: self.model(app)?.adapter,
            cache_salt: self.cache_salt.take().map(|salt| blake3::hash(salt.as_bytes()).into()).unwrap_or_default(),
            ignore_eos: self.ignore_eos == Some(true),
            stop_token_ids: self.stop_token_ids.take().unwrap_or_default(),
            stop: match self.stop.take() {
                Some(Stop::One(stop)) => vec![stop],
                Some(Stop::Many(stops)) => stops,
                None => Vec::new(),
            },
            keep_stop: self.include_stop_str_in_output == Some(true),
            keep_special: self.skip_special_tokens == Some(false),
            ..Parameters::default()
        })
    }

    fn grammar(&mut self, app: &AppState) -> Result<Option<Grammar>, Error> {
        let (json, regex, choice) = (self.guided_json.take(), self.guided_regex.take(), self.guided_choice.take());
        let mut formats = StructuredOutputs { json, regex, choice, ..StructuredOutputs::default() }.formats()?;
        formats.extend(self.structured_outputs.take().unwrap_or_default().formats()?);
        formats.extend(self.response_format.take().filter(|format| !matches!(format, ResponseFormat::Text)));
        if formats.len() > 1 {
            let fields = "`response_format`, `structured_outputs`, `guided_json`, `guided_regex` and `guided_choice`";
            return Err(ValidationError::Refused(format!(
                "an answer has one format, but {fields} give {}",
                formats.len()
            ))
            .into());
        }
        formats.pop().map_or(Ok(None), |format| format.grammar(&app.settings.limits))
    }

    pub fn formatter(&self) -> TokenFormatter {
        TokenFormatter {
            as_ids: self.return_tokens_as_token_ids == Some(true),
            with_ids: self.return_token_ids == Some(true),
            with_ranks: self.return_token_ranks == Some(true),
            prompt_top_n: self.prompt_logprobs.map(|count| count as usize),
        }
    }
}

/// Formats tokens as text or as ids, as the request asked.
pub struct TokenFormatter {
    as_ids: bool,
    with_ids: bool,
    with_ranks: bool,
    prompt_top_n: Option<usize>,
}

/// For each of a prompt's tokens, by token id: that token and the likeliest ones. Null for the first.
#[derive(Serialize, ToSchema)]
#[schema(value_type = Vec<Option<Object>>)]
pub struct PromptLogprobs(Vec<Option<RankedTokens>>);

struct RankedTokens(Vec<(u32, RankedToken)>);

/// In order: evaluators take the first entry for the prompt's own token.
impl Serialize for RankedTokens {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(id, token)| (id, token)))
    }
}

#[derive(Serialize)]
struct RankedToken {
    logprob: f64,
    rank: u32,
    decoded_token: String,
}

/// With `return_token_ids`. In a stream, only the first chunk has the prompt's.
#[derive(Serialize, ToSchema)]
pub struct Ids {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Vec<u32>>,
    /// With `return_token_ranks`.
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ranks: Option<Vec<u32>>,
}

impl TokenFormatter {
    pub fn chosen(&self, output: &TokenOutput) -> String {
        self.spell(output.token.id, output.token_text.clone())
    }

    pub fn spell(&self, id: u32, text: String) -> String {
        if self.as_ids { format!("token_id:{id}") } else { text }
    }

    pub fn other(&self, id: u32, tokenizer: &Tokenizer) -> String {
        self.spell(id, if self.as_ids { String::new() } else { tokenizer.token_text(id) })
    }

    pub fn ids(&self, prompt: Option<&TokenizedPrompt>, outputs: &[TokenOutput]) -> Ids {
        Ids {
            token_ids: self.with_ids.then(|| outputs.iter().map(|output| output.token.id).collect()),
            prompt_token_ids: prompt.filter(|_| self.with_ids).map(|prompt| prompt.tokens.clone()),
            token_ranks: self.with_ranks.then(|| outputs.iter().map(|output| output.token.rank).collect()),
        }
    }

    /// If they were asked for. `first` is the answer's first token.
    pub fn prompt_logprobs(&self, first: &TokenOutput, tokenizer: &Tokenizer) -> Option<PromptLogprobs> {
        let top_n = self.prompt_top_n?;
        let entry = |id, logprob: f32, rank| {
            (id, RankedToken { logprob: logprob.into(), rank, decoded_token: tokenizer.token_text(id) })
        };
        let position = |token: &Token| {
            let others = token.top.iter().take(top_n).zip(1..).filter(|(other, _)| other.id != token.id);
            let others = others.map(|(other, rank)| entry(other.id, other.logprob, rank));
            Some(RankedTokens(once(entry(token.id, token.logprob, token.rank)).chain(others).collect()))
        };
        Some(PromptLogprobs(once(None).chain(first.prompt_logprobs.iter().map(position)).collect()))
    }
}
