//! The tags around a model's reasoning, and how to find a tag that is still arriving.

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";

/// How many bytes of `tag`, which is ASCII, `text` ends with.
pub fn partial_tag_len(text: &str, tag: &str) -> usize {
    (1..tag.len()).rev().find(|&length| text.ends_with(&tag[..length])).unwrap_or(0)
}
