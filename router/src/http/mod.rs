//! The server and its routes. Each API translates its bodies to `Request` and back.

mod adapters;
mod app;
mod body;
mod listener;
mod openai;
mod response;
mod response_format;
mod routes;
mod sagemaker_vertex;
mod server;
mod status;
mod tgi;
mod tokenize;

pub use server::Server;
