//! Reads a JSON object whose `type` decides its fields, so that a type that is not served can be refused by name.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::types::ValidationError;

pub struct Object {
    /// Where it stands in the body, such as `input[2].content[0]`.
    path: String,
    fields: Map<String, Value>,
}

impl Object {
    pub fn new(path: impl Into<String>, value: Value) -> Result<Self, ValidationError> {
        let path = path.into();
        let Value::Object(mut fields) = value else {
            return Err(ValidationError::Refused(format!("`{path}` must be an object")));
        };
        // Clients send nulls for absent fields.
        fields.retain(|_, value| !value.is_null());
        Ok(Self { path, fields })
    }

    /// The objects of a list. A string stands for one block of text.
    pub fn list(path: &str, value: Value) -> Result<Vec<Self>, ValidationError> {
        match value {
            Value::Null => Ok(Vec::new()),
            Value::String(text) => {
                let fields = Map::from_iter([("type".into(), "text".into()), ("text".into(), text.into())]);
                Ok(vec![Self { path: path.into(), fields }])
            }
            Value::Array(values) => {
                values.into_iter().enumerate().map(|(at, value)| Self::new(format!("{path}[{at}]"), value)).collect()
            }
            _ => Err(ValidationError::Refused(format!("`{path}` must be a string or a list"))),
        }
    }

    /// Empty if it has no `type`.
    pub fn kind(&self) -> String {
        self.get("type").as_str().unwrap_or_default().into()
    }

    pub fn get(&self, key: &str) -> &Value {
        self.fields.get(key).unwrap_or(&Value::Null)
    }

    pub fn optional<T: Field>(&mut self, key: &str) -> Result<Option<T>, ValidationError> {
        // serde's own message would repeat the value, which may be a prompt.
        let read = self.fields.swap_remove(key).map(serde_json::from_value).transpose();
        read.map_err(|_| self.must_be(key, T::KIND))
    }

    pub fn required<T: Field>(&mut self, key: &str) -> Result<T, ValidationError> {
        self.optional(key)?.ok_or_else(|| self.must_be(key, T::KIND))
    }

    pub fn child(&mut self, key: &str) -> Result<Self, ValidationError> {
        Self::new(format!("{}.{key}", self.path), self.fields.swap_remove(key).unwrap_or_default())
    }

    /// As [`Self::list`] reads them. None, if the field is absent.
    pub fn children(&mut self, key: &str) -> Result<Vec<Self>, ValidationError> {
        Self::list(&format!("{}.{key}", self.path), self.fields.swap_remove(key).unwrap_or_default())
    }

    pub fn must_be(&self, key: &str, rule: &str) -> ValidationError {
        ValidationError::Refused(format!("`{}.{key}` must be {rule}", self.path))
    }

    pub fn unsupported(&self, key: &str, reason: &str) -> ValidationError {
        super::fields::unsupported(&format!("{}.{key}", self.path), reason)
    }

    pub fn unsupported_kind(&self, reason: &str) -> ValidationError {
        let kind = format!("{:.80}", self.kind());
        ValidationError::Refused(format!("`{}` has the type {kind:?}, which is not supported: {reason}", self.path))
    }
}

pub trait Field: DeserializeOwned {
    const KIND: &str;
}

impl Field for String {
    const KIND: &str = "a string";
}

impl Field for bool {
    const KIND: &str = "true or false";
}

impl Field for i64 {
    const KIND: &str = "an integer";
}

impl Field for Map<String, Value> {
    const KIND: &str = "an object";
}

impl Field for Vec<String> {
    const KIND: &str = "a list of strings";
}
