//! Turns a request into a job, or says which limit it breaks and by what value.

use crate::error::Invalid;
use crate::proto::Sampling;
use crate::request::{Job, Parameters};

/// TGI's clients ask for more new tokens than fit, and expect an answer as long as this many do.
const MIN_ROOM_FOR_CLAMPING: usize = 1024;

pub struct Limits {
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    pub max_stop_sequences: usize,
    pub max_top_n_tokens: usize,
    pub vocab_size: u32,
}

/// Checks all that does not depend on the prompt.
pub fn check(parameters: &Parameters, limits: &Limits) -> Result<Valid, Invalid> {
    check_stops(&parameters.stop, limits)?;
    Ok(Valid {
        sampling: sampling(parameters, limits)?,
        max_new_tokens: count("max_new_tokens", parameters.max_new_tokens, 1, None)?,
        truncate: count("truncate", parameters.truncate, 1, Some(limits.max_input_tokens))?,
    })
}

pub struct Valid {
    sampling: Sampling,
    max_new_tokens: Option<usize>,
    pub truncate: Option<usize>,
}

pub fn job(valid: Valid, prompt: Vec<u32>, eos_ids: Vec<u32>, limits: &Limits) -> Result<Job, Invalid> {
    let Valid { sampling, max_new_tokens: asked, .. } = valid;
    check_prompt(&prompt, limits)?;
    let room = limits.max_total_tokens - prompt.len();
    if let Some(new) = asked.filter(|&new| new.min(MIN_ROOM_FOR_CLAMPING) > room) {
        return Err(Invalid::TotalLength { limit: limits.max_total_tokens, input: prompt.len(), new });
    }
    Ok(Job { prompt, max_new_tokens: asked.unwrap_or(room).min(room), eos_ids, sampling, ..Job::default() })
}

fn check_prompt(prompt: &[u32], limits: &Limits) -> Result<(), Invalid> {
    if prompt.is_empty() {
        return Err(Invalid::Empty);
    }
    if prompt.len() > limits.max_input_tokens {
        return Err(Invalid::InputLength { limit: limits.max_input_tokens, given: prompt.len() });
    }
    match prompt.iter().find(|&&token| token >= limits.vocab_size) {
        Some(&given) => Err(Invalid::Token { last: limits.vocab_size - 1, given }),
        None => Ok(()),
    }
}

fn check_stops(stops: &[String], limits: &Limits) -> Result<(), Invalid> {
    if stops.len() > limits.max_stop_sequences {
        let rule = format!("at most {} sequences (--max-stop-sequences)", limits.max_stop_sequences);
        return Err(Invalid::parameter("stop", rule, stops.len()));
    }
    match stops.iter().any(String::is_empty) {
        true => Err(Invalid::parameter("stop", "sequences that are not empty", "\"\"")),
        false => Ok(()),
    }
}

fn sampling(parameters: &Parameters, limits: &Limits) -> Result<Sampling, Invalid> {
    let positive = |name, value| number(name, value, "strictly positive", |value| value > 0.0);
    let share = |name, value| number(name, value, "> 0.0 and < 1.0", |value| value > 0.0 && value < 1.0);
    let penalty = |name, value| number(name, value, ">= -2.0 and <= 2.0", |value| value.abs() <= 2.0);
    let temperature = positive("temperature", parameters.temperature)?.unwrap_or(1.0);
    let top_k = count("top_k", parameters.top_k, 1, None)?.unwrap_or(0);
    Ok(Sampling {
        repetition_penalty: positive("repetition_penalty", parameters.repetition_penalty)?
            .filter(|&penalty| penalty != 1.0)
            .unwrap_or(0.0),
        frequency_penalty: penalty("frequency_penalty", parameters.frequency_penalty)?.unwrap_or(0.0),
        presence_penalty: penalty("presence_penalty", parameters.presence_penalty)?.unwrap_or(0.0),
        temperature: if parameters.sample { temperature } else { 0.0 },
        top_k: top_k.min(limits.vocab_size as usize) as u32,
        top_p: share("top_p", parameters.top_p)?.unwrap_or(0.0),
        typical_p: share("typical_p", parameters.typical_p)?.unwrap_or(0.0),
        seed: parameters.seed.unwrap_or_else(rand::random),
        top_n: count("top_n_tokens", parameters.top_n_tokens, 0, Some(limits.max_top_n_tokens))?.unwrap_or(0) as u32,
    })
}

/// Narrows without reaching zero, which the shard reads as "off", or infinity.
fn number(name: &'static str, value: Option<f64>, rule: &str, holds: fn(f64) -> bool) -> Result<Option<f32>, Invalid> {
    match value {
        Some(value) if !holds(value) => Err(Invalid::parameter(name, rule, value)),
        Some(value) if value > 0.0 => Ok(Some((value as f32).clamp(f32::MIN_POSITIVE, f32::MAX))),
        value => Ok(value.map(|value| value as f32)),
    }
}

pub fn count(
    name: &'static str,
    value: Option<i64>,
    least: usize,
    most: Option<usize>,
) -> Result<Option<usize>, Invalid> {
    let Some(given) = value else { return Ok(None) };
    match (usize::try_from(given), most) {
        (Ok(value), _) if value >= least && most.is_none_or(|most| value <= most) => Ok(Some(value)),
        (_, Some(most)) => Err(Invalid::parameter(name, format!(">= {least} and <= {most}"), given)),
        (_, None) => Err(Invalid::parameter(name, format!(">= {least}"), given)),
    }
}
