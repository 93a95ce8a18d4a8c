//! Measures JSON before it is parsed. A parsed value takes up to a hundred times the bytes of its text.

use std::ops::ControlFlow;

use super::limits::Limits;
use crate::types::{Account, Error, ValidationError, walk_json};

/// Estimates that cover the parser's buffer, the value itself, and its copies on the way to the chat template.
const VALUE_BYTES: usize = 384;
const CONTAINER_BYTES: usize = 512;
const TOKEN_ID_BYTES: usize = 48;

/// One list or object may hold this part of all values.
const LIST_DIVISOR: usize = 10;

/// Of one or more texts, valid or not.
#[derive(Default)]
pub struct JsonSize {
    pub depth: usize,
    pub values: usize,
    /// Of the values, the lists and objects.
    containers: usize,
    longest: usize,
    token_ids: usize,
}

impl JsonSize {
    /// Numbers under the top-level key `token_field` are token ids, which are not counted as values. Counting stops
    /// once there are too many values.
    pub fn add(&mut self, json: &[u8], token_field: Option<&str>, limits: &Limits) {
        let (token_field, max) = (token_field.map(str::as_bytes), limits.json_values.max);
        walk_json(json, |value, levels| {
            let first = json[value.start];
            if first.is_ascii_digit()
                && token_field.is_some()
                && levels.first().is_some_and(|top| top.key == token_field)
            {
                self.token_ids += 1;
                return ControlFlow::Continue(());
            }
            let opens = usize::from(matches!(first, b'{' | b'['));
            self.values += 1;
            self.containers += opens;
            self.depth = self.depth.max(levels.len() + opens);
            self.longest = self.longest.max(levels.last().map_or(0, |level| level.items));
            if self.values > max || self.longest > max / LIST_DIVISOR {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
    }

    pub fn check_depth(&self, limits: &Limits) -> Result<(), ValidationError> {
        limits.json_depth.check("the nesting of JSON", self.depth)
    }

    /// Checks the number of values, and charges the request for them.
    pub fn admit(&self, limits: &Limits) -> Result<(), Error> {
        let (max, flag) = (limits.json_values.max, limits.json_values.flag);
        let refusal = if self.values > max {
            format!("a request's JSON must hold at most {max} values ({flag})")
        } else if self.longest > max / LIST_DIVISOR {
            format!("a JSON list or object must hold at most {} values (a tenth of {flag})", max / LIST_DIVISOR)
        } else {
            let bytes = self.values * VALUE_BYTES + self.containers * CONTAINER_BYTES + self.token_ids * TOKEN_ID_BYTES;
            return Account::current().charge(bytes);
        };
        Err(ValidationError::TooLarge(refusal).into())
    }
}
