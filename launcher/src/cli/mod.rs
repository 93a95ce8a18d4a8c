//! The command line: flags, subcommands and their manual.

mod adapter_list;
pub mod command;
mod flags;
pub mod manual;
mod tgi_flags;

pub use command::Action;
pub use flags::Flags;
