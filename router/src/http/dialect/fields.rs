//! The top-level fields that both APIs take: the model, sampling values, and those that are refused.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::chat::{ChatRequest, TemplateOptions};
use crate::http::app::AppState;
use crate::http::models::ServedModel;
use crate::http::other_fields::OtherFields;
use crate::types::{Parameters, ValidationError};

/// They change an answer on `/v1/chat/completions`, so a client that sends one here would expect the same.
/// An API that has one of them itself has taken it out of the body by now.
const CHAT_ONLY: &str = "continue_final_message documents guided_choice guided_json guided_regex ignore_eos \
    include_stop_str_in_output logit_bias logprobs max_completion_tokens max_tokens messages min_tokens n \
    reasoning reasoning_effort response_format return_token_ids stop stop_token_ids structured_outputs thinking \
    thinking_budget thinking_token_budget tool_prompt top_logprobs truncate_prompt_tokens typical_p";
/// Likewise, but true by default.
const CHAT_ONLY_SWITCHES: [&str; 4] =
    ["add_generation_prompt", "include_reasoning", "parallel_tool_calls", "skip_special_tokens"];
const NEUTRAL_NUMBERS: [(&str, i64); 4] =
    [("n", 1), ("top_logprobs", 0), ("thinking_budget", -1), ("thinking_token_budget", -1)];

/// The two APIs' fields for billing, caching and tracking, and those that only hosted tools read.
const HARMLESS: &str = "access_programs background_options billing_policy cache_control diagnostics \
    fallback_credit_token fallbacks image inference_geo max_tool_calls server_timeout_minutes speed storage_routing \
    stream_options user_profile_id workspace_id";

#[derive(Deserialize, ToSchema)]
pub struct SharedFields {
    /// A name from `/v1/models`. Without --served-model-name, any other means the base model.
    model: Option<String>,
    /// An adapter's name. Any other is refused.
    adapter_id: Option<String>,
    /// Among the requests of one API key, the lowest goes first. The default is 0.
    priority: Option<i64>,
    pub stream: Option<bool>,
    /// 0 is greedy.
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    top_k: Option<i64>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    presence_penalty: Option<f64>,
    /// Any 64 bits, signed or not.
    #[schema(value_type = Option<i64>)]
    seed: Option<serde_json::Number>,
    /// More variables for the chat template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    others: Map<String, Value>,
}

pub fn unsupported(field: &str, reason: &str) -> ValidationError {
    ValidationError::Refused(format!("`{field}` is not supported: {reason}"))
}

impl SharedFields {
    pub fn model(&self, app: &AppState) -> Result<ServedModel, ValidationError> {
        ServedModel::of(app, self.model.as_deref(), self.adapter_id.as_deref())
    }

    /// A request without messages. `refused` has the API's own fields that cannot be obeyed, each with the reason.
    pub fn translate(self, app: &AppState, refused: &[(&str, &str)]) -> Result<ChatRequest, ValidationError> {
        let (adapter, mut others) = (self.model(app)?.adapter, self.others);
        take_refused(&mut others, refused)?;
        HARMLESS.split(' ').for_each(|name| drop(others.swap_remove(name)));
        OtherFields(others).check(false, &app.logged_fields)?;

        let seed = self.seed.map(|seed| {
            let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
            bits.ok_or_else(|| ValidationError::parameter("seed", "a 64-bit integer", seed))
        });
        let parameters = Parameters {
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            seed: seed.transpose()?,
            priority: self.priority.unwrap_or(0),
            adapter,
            ..Parameters::default()
        };
        let variables = self.chat_template_kwargs.unwrap_or_default();
        let template = TemplateOptions { variables, ..TemplateOptions::default() };
        Ok(ChatRequest { parameters, template, ..ChatRequest::default() })
    }
}

/// Fails on the first that asks for something.
fn take_refused(others: &mut Map<String, Value>, refused: &[(&str, &str)]) -> Result<(), ValidationError> {
    let chat_only = CHAT_ONLY.split(' ').chain(CHAT_ONLY_SWITCHES);
    let chat_only = chat_only.map(|name| (name, "it is a field of /v1/chat/completions"));
    for (name, reason) in refused.iter().copied().chain(chat_only) {
        let asks_nothing = match others.swap_remove(name) {
            None | Some(Value::Null) => true,
            Some(Value::Bool(on)) => on == CHAT_ONLY_SWITCHES.contains(&name),
            Some(Value::Array(list)) => list.is_empty(),
            Some(Value::Object(fields)) if name == "reasoning" => fields.values().all(Value::is_null),
            Some(value) => NEUTRAL_NUMBERS.iter().any(|&(field, number)| field == name && value == number),
        };
        if !asks_nothing {
            return Err(unsupported(name, reason));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::take_refused;

    #[test]
    fn a_field_of_chat_completions_is_refused_only_if_it_asks_for_something() {
        for (name, set, neutral) in [
            ("documents", json!([{"text": "A"}]), json!([])),
            ("thinking_budget", json!(0), json!(-1)),
            ("thinking", json!({"type": "disabled"}), json!(null)),
            ("reasoning", json!({"effort": "low"}), json!({})),
            ("parallel_tool_calls", json!(false), json!(true)),
            ("top_logprobs", json!(1), json!(0)),
        ] {
            let check = |value| take_refused(&mut Map::from_iter([(name.into(), value)]), &[]);
            assert!(check(set).unwrap_err().to_string().contains(&format!("`{name}`")));
            assert!(check(neutral).is_ok(), "{name}");
        }
    }
}
