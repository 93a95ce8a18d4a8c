//! Visits the values of a JSON text, valid or not, without recursing and without building them.

use std::ops::{ControlFlow, Range};

/// serde_json reads nothing deeper.
const MAX_DEPTH: usize = 128;

/// A list or an object that is open.
pub struct JsonLevel<'a> {
    /// In an object, the current value's, as it is written.
    pub key: Option<&'a [u8]>,
    /// So far, with the current one.
    pub items: usize,
    is_object: bool,
}

/// Calls `visit` with each value's bytes and the levels around it. Of a list or an object, it gets the opening bracket.
pub fn walk_json<'a>(json: &'a [u8], mut visit: impl FnMut(Range<usize>, &[JsonLevel<'a>]) -> ControlFlow<()>) {
    let (mut levels, mut at) = (Vec::<JsonLevel>::new(), 0);
    while let Some(&byte) = json.get(at).filter(|_| levels.len() <= MAX_DEPTH) {
        let start = at;
        at = match byte {
            b'"' => string_end(json, start),
            _ if is_delimiter(byte) => start + 1,
            _ => json[start..].iter().position(|&byte| is_delimiter(byte)).map_or(json.len(), |length| start + length),
        };
        match (byte, levels.last_mut()) {
            (b'}' | b']', _) => drop(levels.pop()),
            (b',', Some(level)) => level.key = None,
            (b',' | b':' | b' ' | b'\t' | b'\n' | b'\r', _) => {}
            (b'"', Some(level)) if level.is_object && level.key.is_none() => {
                level.key = Some(json.get(start + 1..at - 1).unwrap_or_default());
            }
            (_, level) => {
                level.into_iter().for_each(|level| level.items += 1);
                if visit(start..at, &levels).is_break() {
                    return;
                }
                if matches!(byte, b'{' | b'[') {
                    levels.push(JsonLevel { key: None, items: 0, is_object: byte == b'{' });
                }
            }
        }
    }
}

fn is_delimiter(byte: u8) -> bool {
    matches!(byte, b'{' | b'}' | b'[' | b']' | b',' | b':' | b'"' | b' ' | b'\t' | b'\n' | b'\r')
}

/// After the closing quote of the string that opens at `start`.
fn string_end(json: &[u8], start: usize) -> usize {
    let mut at = start + 1;
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if json[at + found] == b'"' {
            return at + found + 1;
        }
        at += found + 2;
    }
    json.len()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::types::fuzz;

    /// The number of values, and their depth.
    fn size_of(value: &Value) -> (usize, usize) {
        let children: Vec<_> = match value {
            Value::Array(items) => items.iter().collect(),
            Value::Object(fields) => fields.values().collect(),
            _ => return (1, 0),
        };
        children.into_iter().map(size_of).fold((1, 1), |all, child| (all.0 + child.0, all.1.max(child.1 + 1)))
    }

    #[test]
    fn fuzz_a_walk_sees_every_value_that_serde_builds_at_its_depth() {
        fuzz::run(&fuzz::JSON_SAMPLES, |text, _| {
            let (mut values, mut depth, mut keys) = (0, 0, Vec::new());
            walk_json(text.as_bytes(), |value, levels| {
                values += 1;
                depth = depth.max(levels.len() + usize::from(b"[{".contains(&text.as_bytes()[value][0])));
                keys.extend(levels.last().and_then(|level| level.key));
                ControlFlow::Continue(())
            });
            let Ok(built) = serde_json::from_str(text).map(|value| size_of(&value)) else { return };
            // Of a repeated key, serde keeps only the last value.
            keys.sort_unstable();
            if keys.windows(2).any(|pair| pair[0] == pair[1]) || keys.iter().any(|key| key.contains(&b'\\')) {
                assert!(values >= built.0 && depth >= built.1);
            } else {
                assert_eq!((values, depth), built);
            }
        });
    }
}
