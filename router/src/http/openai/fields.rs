//! The fields that chat and completions bodies share, and what they ask for.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::http::app::AppState;
use crate::http::response_format::{ResponseFormat, StructuredOutputs};
use crate::pipeline::{TokenOutput, TokenizedPrompt};
use crate::text::Tokenizer;
use crate::types::{Grammar, Parameters, ValidationError};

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
    /// An adapter's name. Any other means the base model.
    pub model: Option<String>,
    /// An adapter's name. Any other is refused.
    adapter_id: Option<String>,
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
    return_token_ids: Option<bool>,
    /// Spell the tokens of logprobs as `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,
}

impl CommonFields {
    /// Takes the fields that it uses.
    pub fn parameters(&mut self, app: &AppState, top_n_tokens: Option<i64>) -> Result<Parameters, ValidationError> {
        let seed = self.seed.as_ref().map(|seed| {
            let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
            bits.ok_or_else(|| ValidationError::parameter("seed", "a 64-bit integer", seed))
        });
        let bias = |(token, bias): (String, f64)| match token.parse() {
            Ok(id) => Ok((id, bias)),
            Err(_) => Err(ValidationError::parameter("logit_bias", "keyed by token ids", format!("{token:.40}"))),
        };
        // Any other `model` is the base: clients have to send something, and send "tgi" or "dummy".
        let named = self.model.clone().filter(|name| app.generator.preprocessor.adapters.was_registered(name));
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
            max_new_tokens: self.max_completion_tokens.or(self.max_tokens),
            min_tokens: self.min_tokens,
            top_n_tokens,
            adapter: self.adapter_id.take().or(named),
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

    fn grammar(&mut self, app: &AppState) -> Result<Option<Grammar>, ValidationError> {
        let (json, regex, choice) = (self.guided_json.take(), self.guided_regex.take(), self.guided_choice.take());
        let mut formats = StructuredOutputs { json, regex, choice, ..StructuredOutputs::default() }.formats()?;
        formats.extend(self.structured_outputs.take().unwrap_or_default().formats()?);
        formats.extend(self.response_format.take().filter(|format| !matches!(format, ResponseFormat::Text)));
        if formats.len() > 1 {
            let fields = "`response_format`, `structured_outputs`, `guided_json`, `guided_regex` and `guided_choice`";
            return Err(ValidationError::Refused(format!(
                "an answer has one format, but {fields} give {}",
                formats.len()
            )));
        }
        formats.pop().map_or(Ok(None), |format| format.grammar(&app.settings.limits))
    }

    pub fn formatter(&self, app: &AppState) -> TokenFormatter {
        let (as_ids, with_ids) = (self.return_tokens_as_token_ids == Some(true), self.return_token_ids == Some(true));
        TokenFormatter { tokenizer: app.generator.preprocessor.tokenizer.clone(), as_ids, with_ids }
    }
}

/// Formats tokens as text or as ids, as the request asked.
pub struct TokenFormatter {
    pub tokenizer: Arc<Tokenizer>,
    as_ids: bool,
    with_ids: bool,
}

/// With `return_token_ids`. In a stream, only the first chunk has the prompt's.
#[derive(Serialize, ToSchema)]
pub struct Ids {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Vec<u32>>,
}

impl TokenFormatter {
    pub fn chosen(&self, output: &TokenOutput) -> String {
        if self.as_ids { self.other(output.token.id) } else { output.token_text.clone() }
    }

    pub fn spell(&self, id: u32, text: String) -> String {
        if self.as_ids { self.other(id) } else { text }
    }

    pub fn other(&self, id: u32) -> String {
        if self.as_ids { format!("token_id:{id}") } else { self.tokenizer.token_text(id) }
    }

    pub fn ids(&self, prompt: Option<&TokenizedPrompt>, outputs: &[TokenOutput]) -> Ids {
        Ids {
            token_ids: self.with_ids.then(|| outputs.iter().map(|output| output.token.id).collect()),
            prompt_token_ids: prompt.filter(|_| self.with_ids).map(|prompt| prompt.tokens.clone()),
        }
    }
}
