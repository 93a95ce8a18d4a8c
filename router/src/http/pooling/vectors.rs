//! What the routes make of a model's vectors: shorter or normalized embeddings, and scores from logits.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::pipeline::count;
use crate::types::ValidationError;
use crate::types::proto::Pooling;

#[derive(Clone, Copy, Default, Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum EncodingFormat {
    #[default]
    Float,
    /// Of little-endian float32 values.
    Base64,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

#[derive(Deserialize, ToSchema)]
pub struct EmbeddingFields {
    /// Keeps so many leading values. A vector is normalized after that.
    dimensions: Option<i64>,
    /// Whether to scale each vector to length 1. By default, as the model's files say.
    normalize: Option<bool>,
    encoding_format: Option<EncodingFormat>,
}

pub struct EmbeddingFormat {
    dimensions: usize,
    normalize: bool,
    encoding: EncodingFormat,
}

impl EmbeddingFields {
    pub fn check(&self, model: &Pooling) -> Result<EmbeddingFormat, ValidationError> {
        let all = model.dimensions as usize;
        Ok(EmbeddingFormat {
            dimensions: count("dimensions", self.dimensions, 1, Some(all))?.unwrap_or(all),
            normalize: self.normalize.unwrap_or(model.normalized),
            encoding: self.encoding_format.unwrap_or_default(),
        })
    }
}

impl EmbeddingFormat {
    pub fn numbers(&self, vectors: usize) -> usize {
        vectors * self.dimensions
    }

    pub fn apply(&self, mut vector: Vec<f32>) -> Vector {
        vector.truncate(self.dimensions);
        if self.normalize {
            let length = length(&vector);
            vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
        }
        match self.encoding {
            EncodingFormat::Float => Vector::Float(vector),
            EncodingFormat::Base64 => {
                let bytes: Vec<u8> = vector.iter().flat_map(|value| value.to_le_bytes()).collect();
                Vector::Base64(BASE64_STANDARD.encode(bytes))
            }
        }
    }
}

fn dot(one: &[f32], other: &[f32]) -> f64 {
    one.iter().zip(other).map(|(&one, &other)| f64::from(one) * f64::from(other)).sum()
}

/// Never zero, as in torch's `normalize`.
fn length(vector: &[f32]) -> f64 {
    dot(vector, vector).sqrt().max(1e-12)
}

pub fn cosine(one: &[f32], other: &[f32]) -> f32 {
    (dot(one, other) / (length(one) * length(other))) as f32
}

/// What turns a classifier's logits into scores.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ScoreFunction {
    Sigmoid,
    Softmax,
    None,
}

impl ScoreFunction {
    pub fn of(model: &Pooling, raw_scores: Option<bool>) -> Self {
        match raw_scores {
            Some(true) => Self::None,
            _ if model.regression => Self::None,
            _ if model.labels.len() == 1 || model.multi_label => Self::Sigmoid,
            _ => Self::Softmax,
        }
    }

    pub fn apply(self, logits: &[f32]) -> Vec<f32> {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let weight = |logit: f32| f64::from(logit - largest).exp();
        let total: f64 = logits.iter().copied().map(weight).sum();
        let score = |&logit: &f32| match self {
            Self::Sigmoid => (1.0 + f64::from(-logit).exp()).recip() as f32,
            Self::Softmax => (weight(logit) / total) as f32,
            Self::None => logit,
        };
        logits.iter().map(score).collect()
    }

    /// Each of `logits` with its index and its score, the best first. Logits still differ where their scores round alike.
    pub fn rank(self, logits: &[f32]) -> Vec<(usize, f32)> {
        let mut ranked: Vec<_> = self.apply(logits).into_iter().enumerate().collect();
        ranked.sort_by(|(one, _), (other, _)| logits[*other].total_cmp(&logits[*one]));
        ranked
    }
}
