//! The routes of embedding models, rerankers and classifiers: OpenAI's, Cohere's and Text Embeddings Inference's.

pub mod cohere;
mod fields;
pub mod openai;
pub mod tei;
mod vectors;
