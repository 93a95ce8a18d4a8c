//! Turns a request into a job, or says which limit it breaks and by what value.

use serde_json::{Map, Value};

use crate::config::Limits;
use crate::types::proto::{SamplingDefaults, SamplingParams, Watermark};
use crate::types::{Job, Parameters, ValidationError};

/// TGI's clients ask for more new tokens than fit, and expect an answer as long as this many do.
const MIN_ROOM_FOR_CLAMPING: usize = 1024;

#[derive(Clone)]
pub struct Validator {
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    pub clamp_max_new_tokens: bool,
    pub vocab_size: u32,
    pub watermark: Watermark,
    pub defaults: SamplingDefaults,
    pub template_variables: Map<String, Value>,
    pub raw_logprobs: bool,
    pub limits: Limits,
}

pub struct ValidParameters {
    sampling: SamplingParams,
    max_new_tokens: Option<usize>,
    clamp_max_new_tokens: bool,
    pub truncate: Option<usize>,
    stop_token_ids: Vec<u32>,
    wants_prompt_logprobs: bool,
    priority: i64,
}

impl SamplingDefaults {
    /// Each value that is absent here comes from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            temperature: self.temperature.or(other.temperature),
            top_k: self.top_k.or(other.top_k),
            top_p: self.top_p.or(other.top_p),
            min_p: self.min_p.or(other.min_p),
            repetition_penalty: self.repetition_penalty.or(other.repetition_penalty),
        }
    }
}

impl Validator {
    /// Reads sampling values as the `/v1` routes mean them: an absent one is the checkpoint's, a temperature of 0 is
    /// greedy, and a filter can be off.
    pub fn with_defaults(&self, given: Parameters) -> Parameters {
        let (temperature, top_p) =
            (given.temperature.or(self.defaults.temperature), given.top_p.or(self.defaults.top_p));
        let top_k = given.top_k.or(self.defaults.top_k).filter(|count| ![-1, 0].contains(count));
        Parameters {
            sample: temperature != Some(0.0),
            temperature: temperature.filter(|&temperature| temperature != 0.0),
            // The smallest share is the likeliest token.
            top_k: if top_p == Some(0.0) { Some(1) } else { top_k },
            top_p: top_p.filter(|share| ![0.0, 1.0].contains(share)),
            min_p: given.min_p.or(self.defaults.min_p),
            repetition_penalty: given.repetition_penalty.or(self.defaults.repetition_penalty),
            stop: given.stop.into_iter().filter(|stop| !stop.is_empty()).collect(),
            ..given
        }
    }

    /// Checks all that does not depend on the prompt.
    pub fn check(&self, parameters: &Parameters) -> Result<ValidParameters, ValidationError> {
        self.check_stops(parameters)?;
        let sampling = self.sampling(parameters)?;
        let max_new_tokens = count("max_new_tokens", parameters.max_new_tokens, 1, None)?;
        count("min_tokens", parameters.min_tokens, 0, max_new_tokens)?;
        if parameters.grammar.is_some() && (parameters.ignore_eos || sampling.min_tokens > 0) {
            return Err(ValidationError::incompatible(
                "a grammar, which decides where the answer ends,",
                "`ignore_eos` or `min_tokens`",
            ));
        }
        Ok(ValidParameters {
            sampling,
            max_new_tokens,
            clamp_max_new_tokens: self.clamp_max_new_tokens || parameters.clamp_max_new_tokens,
            truncate: count("truncate", parameters.truncate, 1, Some(self.max_input_tokens))?,
            stop_token_ids: parameters.stop_token_ids.clone(),
            priority: parameters.priority,
            wants_prompt_logprobs: parameters.wants_prompt_logprobs,
        })
    }

    pub fn job(
        &self,
        valid: ValidParameters,
        prompt: Vec<u32>,
        eos_tokens: impl Iterator<Item = u32>,
    ) -> Result<Job, ValidationError> {
        let ValidParameters { mut sampling, max_new_tokens: asked, stop_token_ids, wants_prompt_logprobs, .. } = valid;
        if prompt.is_empty() {
            return Err(ValidationError::Empty);
        }
        if prompt.len() > self.max_input_tokens {
            return Err(ValidationError::InputLength { limit: self.max_input_tokens, given: prompt.len() });
        }
        self.check_tokens("inputs", prompt.iter().copied())?;
        let room = self.max_total_tokens - prompt.len();
        if let Some(new) = asked.filter(|&new| !valid.clamp_max_new_tokens && new.min(MIN_ROOM_FOR_CLAMPING) > room) {
            return Err(ValidationError::TotalLength { limit: self.max_total_tokens, input: prompt.len(), new });
        }
        let eos_ids: Vec<u32> = eos_tokens.chain(stop_token_ids).collect();
        if sampling.min_tokens > 0 {
            sampling.eos_ids = eos_ids.clone();
        }
        let max_new_tokens = asked.unwrap_or(room).min(room);
        Ok(Job {
            prompt,
            max_new_tokens,
            eos_ids,
            sampling,
            wants_prompt_logprobs,
            priority: valid.priority,
            ..Job::default()
        })
    }

    pub fn check_tokens(
        &self,
        name: &'static str,
        mut tokens: impl Iterator<Item = u32>,
    ) -> Result<(), ValidationError> {
        let beyond = tokens.find(|&token| token >= self.vocab_size);
        beyond.map_or(Ok(()), |given| Err(ValidationError::Token { name, last: self.vocab_size - 1, given }))
    }

    fn check_stops(&self, Parameters { stop, stop_token_ids, .. }: &Parameters) -> Result<(), ValidationError> {
        self.limits.stops.check("the number of `stop` sequences", stop.len())?;
        self.limits.stops.check("the number of `stop_token_ids`", stop_token_ids.len())?;
        self.check_tokens("stop_token_ids", stop_token_ids.iter().copied())?;
        stop.iter().try_for_each(|stop| match stop.is_empty() {
            true => Err(ValidationError::parameter("stop", "sequences that are not empty", "\"\"")),
            false => self.limits.stop_bytes.check("a `stop` sequence's size", stop.len()),
        })
    }

    fn sampling(&self, parameters: &Parameters) -> Result<SamplingParams, ValidationError> {
        let positive = |name, value| number(name, value, "strictly positive", |value| value > 0.0);
        let share = |name, value| number(name, value, "> 0.0 and < 1.0", |value| value > 0.0 && value < 1.0);
        let penalty = |name, value| number(name, value, ">= -2.0 and <= 2.0", |value| value.abs() <= 2.0);
        let bias = |&(token, bias): &(u32, f64)| {
            let bias = number("logit_bias", Some(bias), ">= -100 and <= 100", |bias| bias.abs() <= 100.0)?;
            Ok((token, bias.unwrap_or(0.0)))
        };
        let temperature = positive("temperature", parameters.temperature)?.unwrap_or(1.0);
        let top_k = count("top_k", parameters.top_k, 1, None)?.unwrap_or(0);
        let top_n = count("top_n_tokens", parameters.top_n_tokens, 0, None)?.unwrap_or(0);
        self.limits.top_tokens.check("`top_n_tokens`", top_n)?;
        self.limits.biases.check("the size of `logit_bias`", parameters.logit_bias.len())?;
        self.check_tokens("logit_bias", parameters.logit_bias.iter().map(|(token, _)| *token))?;
        let min_p = number("min_p", parameters.min_p, ">= 0.0 and <= 1.0", |share| (0.0..=1.0).contains(&share))?;
        Ok(SamplingParams {
            watermark: parameters.watermark.then_some(self.watermark),
            repetition_penalty: positive("repetition_penalty", parameters.repetition_penalty)?
                .filter(|&penalty| penalty != 1.0)
                .unwrap_or(0.0),
            frequency_penalty: penalty("frequency_penalty", parameters.frequency_penalty)?.unwrap_or(0.0),
            presence_penalty: penalty("presence_penalty", parameters.presence_penalty)?.unwrap_or(0.0),
            logit_bias: parameters.logit_bias.iter().map(bias).collect::<Result<_, ValidationError>>()?,
            min_tokens: count("min_tokens", parameters.min_tokens, 0, Some(self.max_total_tokens))?.unwrap_or(0) as u32,
            eos_ids: Vec::new(),
            temperature: if parameters.sample { temperature } else { 0.0 },
            min_p: min_p.filter(|_| parameters.sample).unwrap_or(0.0),
            top_k: top_k.min(self.vocab_size as usize) as u32,
            top_p: share("top_p", parameters.top_p)?.unwrap_or(0.0),
            typical_p: share("typical_p", parameters.typical_p)?.unwrap_or(0.0),
            seed: parameters.seed.unwrap_or_else(rand::random),
            top_n: top_n as u32,
            prompt_top_n: parameters.prompt_top_n.unwrap_or(top_n) as u32,
            ranks: parameters.wants_ranks,
            raw_logprobs: self.raw_logprobs,
        })
    }
}

/// Narrows without reaching zero, which the shard reads as "off", or infinity.
fn number(
    name: &'static str,
    value: Option<f64>,
    rule: &str,
    holds: fn(f64) -> bool,
) -> Result<Option<f32>, ValidationError> {
    match value {
        Some(value) if !holds(value) => Err(ValidationError::parameter(name, rule, value)),
        Some(value) if value > 0.0 => Ok(Some((value as f32).clamp(f32::MIN_POSITIVE, f32::MAX))),
        value => Ok(value.map(|value| value as f32)),
    }
}

pub fn count(
    name: &'static str,
    value: Option<i64>,
    min: usize,
    max: Option<usize>,
) -> Result<Option<usize>, ValidationError> {
    let Some(given) = value else { return Ok(None) };
    match (usize::try_from(given), max) {
        (Ok(value), _) if value >= min && max.is_none_or(|max| value <= max) => Ok(Some(value)),
        (_, Some(max)) => Err(ValidationError::parameter(name, format!(">= {min} and <= {max}"), given)),
        (_, None) => Err(ValidationError::parameter(name, format!(">= {min}"), given)),
    }
}
