//! TGI's `grammar` and OpenAI's `response_format`, in each of their forms.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::config::{JsonSize, Limits};
use crate::types::{Error, Grammar, ValidationError};

/// What the answer must be.
#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = Format)]
pub enum ResponseFormat {
    Text,
    /// `value` is a JSON schema, or a string that holds one. Without it, any object.
    Json {
        value: Option<Value>,
    },
    JsonObject {
        value: Option<Value>,
    },
    /// OpenAI's `json_schema`, or TGI's `value`.
    JsonSchema {
        json_schema: Option<NamedSchema>,
        value: Option<NamedSchema>,
    },
    Regex {
        value: String,
    },
}

#[derive(Deserialize, ToSchema)]
pub struct NamedSchema {
    schema: Value,
    /// Refuse a keyword that cannot be enforced, and allow no keys that an object does not list.
    strict: Option<bool>,
}

/// vLLM's way to say what the answer must be. One of the fields is given.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default)]
pub struct StructuredOutputs {
    pub json: Option<Value>,
    pub regex: Option<String>,
    pub choice: Option<Vec<String>>,
    pub json_object: Option<bool>,
    /// Refused, unless they are null or false.
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Map<String, Value>,
}

impl StructuredOutputs {
    pub fn formats(self) -> Result<Vec<ResponseFormat>, ValidationError> {
        if let Some((name, _)) = self.others.iter().find(|(_, value)| !value.is_null() && **value != false) {
            return Err(ValidationError::Refused(format!(
                "`structured_outputs.{name:.64}` is not supported: send `json`, `regex`, `choice` or `json_object`"
            )));
        }
        if self.choice.as_ref().is_some_and(Vec::is_empty) {
            return Err(ValidationError::Grammar("there is nothing to choose from".into()));
        }
        let choice =
            self.choice.map(|texts| texts.iter().map(|text| regex::escape(text)).collect::<Vec<_>>().join("|"));
        let json = self.json.map(Some).into_iter().chain((self.json_object == Some(true)).then_some(None));
        let regexes = self.regex.into_iter().chain(choice).map(|value| ResponseFormat::Regex { value });
        Ok(json.map(|value| ResponseFormat::Json { value }).chain(regexes).collect())
    }
}

impl ResponseFormat {
    pub fn grammar(self, limits: &Limits) -> Result<Option<Grammar>, Error> {
        let (schema, strict) = match self {
            Self::Text => return Ok(None),
            Self::Regex { value } => return Ok(Some(Grammar::Regex(value))),
            Self::Json { value } | Self::JsonObject { value } => {
                (value.unwrap_or_else(|| json!({"type": "object"})), false)
            }
            Self::JsonSchema { json_schema, value } => {
                let named =
                    json_schema.or(value).ok_or_else(|| ValidationError::Grammar("`json_schema` is missing".into()))?;
                (named.schema, named.strict == Some(true))
            }
        };
        let Value::String(text) = schema else { return Ok(Some(Grammar::Schema { schema, strict })) };
        limits.grammar_bytes.check("a grammar's size", text.len())?;
        let mut size = JsonSize::default();
        size.add(text.as_bytes(), None, limits);
        size.check_depth(limits)?;
        size.admit(limits)?;
        let schema = serde_json::from_str(&text)
            .map_err(|error| ValidationError::Grammar(format!("it is not JSON: {error}")))?;
        Ok(Some(Grammar::Schema { schema, strict }))
    }
}
