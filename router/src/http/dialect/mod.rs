//! What the Responses and Messages APIs share. Both spell a turn as a list of typed blocks, and stream named events.

mod fields;
mod history;
mod object;
mod writer;

pub use fields::{SharedFields, unsupported};
pub use history::{assistant_message, decode_reasoning, encode_reasoning, join_turns};
pub use object::Object;
pub use writer::{Events, Writer, is_whole, respond};
