//! The command line: flags, subcommands and their manual.

mod adapter_list;
mod api_keys;
pub mod command;
mod flags;
pub mod manual;
#[cfg(test)]
mod tests;
mod tgi_flags;
mod usage_error;
mod vllm;

pub use command::{Action, Invocation};
pub use flags::Flags;
