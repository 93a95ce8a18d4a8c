//! The fields of a body that nothing reads. One that would change the answer is refused, and any other is logged once.

use std::collections::BTreeSet;
use std::sync::Mutex;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tracing::warn;

use crate::types::{ValidationError, lock};

/// So many unknown names are logged, since clients choose them.
const MAX_LOGGED: usize = 256;

/// Each with the JSON of the value that asks for nothing, if that is not an empty one; and what to do instead.
const REFUSED: [(&str, &str, &str); 31] = [
    ("functions", "", "send `tools`"),
    ("function_call", "\"none\"", "send `tool_choice`"),
    ("modalities", "[\"text\"]", "only text is generated"),
    ("audio", "", "only text is generated"),
    ("web_search_options", "null", "the server runs no tools itself"),
    ("verbosity", "\"medium\"", "ask for a length in the prompt"),
    ("chat_template", "", "start the server with --chat-template"),
    ("prompt_logprobs", "", "only /v1/completions and /v1/chat/completions have them"),
    ("prompt_embeds", "", "send text or token ids"),
    ("bad_words", "", "send `logit_bias`"),
    ("allowed_token_ids", "", "send `logit_bias`, or a regex"),
    ("logits_processors", "", "the server runs no code of a request's"),
    ("guided_grammar", "", "send a JSON schema or a regex"),
    ("guided_whitespace_pattern", "", "the white space in JSON is fixed"),
    ("structural_tag", "", "send `tools` with `strict`"),
    ("grammar", "", "send `response_format`"),
    ("use_beam_search", "false", "there is no beam search"),
    ("length_penalty", "1", "there is no beam search"),
    ("best_of", "1", "only /v1/completions has it"),
    ("echo", "false", "only /v1/completions has it"),
    ("add_special_tokens", "", "send token ids to /v1/completions"),
    ("mm_processor_kwargs", "", "start the server with --processor"),
    ("max_new_tokens", "", "send `max_tokens`"),
    ("max_output_tokens", "", "send `max_tokens`"),
    ("system", "", "put it in the prompt, or in a message with the role `system`"),
    ("instructions", "", "put them in the system prompt"),
    ("documents", "", "only /v1/chat/completions has them"),
    ("stop_sequences", "", "send `stop`"),
    ("enable_thinking", "", "put it in `chat_template_kwargs`"),
    ("tools", "", "only chat has them"),
    ("cache_salt", "", "only /v1/completions and /v1/chat/completions have it"),
];
/// OpenAI's, which change nothing in an answer.
const HARMLESS: [&str; 9] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
];

#[derive(Deserialize)]
pub struct OtherFields(pub Map<String, Value>);

/// The unknown names that have been logged.
#[derive(Default)]
pub struct LoggedNames(Mutex<BTreeSet<String>>);

impl LoggedNames {
    /// The start of `name`, if it is yet to be logged.
    pub fn first_use(&self, name: &str) -> Option<String> {
        let (name, mut logged) = (format!("{name:.64}"), lock(&self.0));
        (logged.len() < MAX_LOGGED && logged.insert(name.clone())).then_some(name)
    }
}

impl OtherFields {
    /// `adds_special_tokens` is what the route does to a prompt.
    pub fn check(&self, adds_special_tokens: bool, logged: &LoggedNames) -> Result<(), ValidationError> {
        for (name, value) in
            self.0.iter().filter(|(name, value)| !value.is_null() && !HARMLESS.contains(&name.as_str()))
        {
            let Some((_, neutral, remedy)) = REFUSED.iter().find(|(refused, ..)| refused == name) else {
                if let Some(name) = logged.first_use(name) {
                    warn!("A request has the unknown field {name:?}, which is ignored");
                }
                continue;
            };
            let asks_nothing = match serde_json::from_str::<Value>(neutral) {
                _ if name == "add_special_tokens" => *value == adds_special_tokens,
                Ok(neutral) => *value == neutral || neutral.as_f64().is_some_and(|number| *value == number),
                Err(_) => [json!(""), json!([]), json!({})].contains(value),
            };
            if !asks_nothing {
                return Err(ValidationError::Refused(format!("`{name}` is not supported: {remedy}")));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value};

    use super::{LoggedNames, OtherFields};

    #[test]
    fn another_apis_prompt_or_limit_is_refused_by_name() {
        let check = |name: &str, value| {
            OtherFields(Map::from_iter([(name.into(), value)])).check(false, &LoggedNames::default())
        };
        for (name, value) in
            [("system", Value::from("A")), ("instructions", "A".into()), ("max_output_tokens", 3.into())]
        {
            assert!(check(name, value).unwrap_err().to_string().contains(&format!("`{name}`")));
            assert!(check(name, Value::Null).is_ok() && check(name, "".into()).is_ok());
        }
    }
}
