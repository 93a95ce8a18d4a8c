//! The server and its routes. Each API translates its bodies to `Request` and back.

mod adapters;
mod anthropic;
mod api;
mod app;
mod body;
mod connections;
mod dialect;
mod drain;
mod errors;
mod lenient_json;
mod listener;
mod memory;
mod models;
mod openai;
mod other_fields;
mod pooling;
mod refusals;
mod response;
mod response_format;
mod response_store;
mod responses;
mod routes;
mod sagemaker_vertex;
mod server;
mod status;
mod swap;
mod tgi;
mod tokenize;
mod training;

pub use server::Server;
pub use swap::Swap;
