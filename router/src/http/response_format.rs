//! TGI's `grammar` and OpenAI's `response_format`, in each of their forms.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::config::Limits;
use crate::types::{Grammar, ValidationError};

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
}

impl ResponseFormat {
    pub fn grammar(self, limits: &Limits) -> Result<Option<Grammar>, ValidationError> {
        let schema = match self {
            Self::Text => return Ok(None),
            Self::Regex { value } => return Ok(Some(Grammar::Regex(value))),
            Self::Json { value } | Self::JsonObject { value } => value.unwrap_or_else(|| json!({"type": "object"})),
            Self::JsonSchema { json_schema, value } => {
                json_schema.or(value).ok_or_else(|| ValidationError::Grammar("`json_schema` is missing".into()))?.schema
            }
        };
        let Value::String(text) = schema else { return Ok(Some(Grammar::Schema { schema, strict: false })) };
        limits.grammar_bytes.check("a grammar's size", text.len())?;
        limits.json_depth.check_depth(text.as_bytes())?;
        let schema = serde_json::from_str(&text)
            .map_err(|error| ValidationError::Grammar(format!("it is not JSON: {error}")))?;
        Ok(Some(Grammar::Schema { schema, strict: false }))
    }
}
