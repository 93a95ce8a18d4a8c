//! Shardline's router: it owns every request, from the socket to the last token, and sends the shards steps.
//!
//! A module imports only from those to its left, which `launcher/tests/layout.rs` checks:
//!
//! `types  config  telemetry  text  grammar  scheduler  shards  assets  engine  pipeline  chat  http`
//!
//! This crate is private to the `shardline` command; its interface may change in any release.

mod assets;
mod chat;
pub mod config;
mod engine;
pub mod grammar;
pub mod http;
mod pipeline;
mod scheduler;
pub mod shards;
pub mod telemetry;
mod text;
pub mod types;
