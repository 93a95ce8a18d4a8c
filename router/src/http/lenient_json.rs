//! Repairs what clients write and serde refuses: a byte order mark, half a surrogate pair, and `16.0` for an integer.

use std::ops::ControlFlow;

use crate::types::{JsonLevel, walk_json};

const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();
const ESCAPE_BYTES: usize = r"\ufffd".len();

/// Beside the body itself, the objects whose fields are settings. Others, such as a tool's schema, are the user's own
/// JSON, which reaches the prompt as it is written.
const SETTINGS: [&str; 4] = ["parameters", "instances", "reasoning", "thinking"];

/// Beyond this, a float stands for several integers.
const MAX_EXACT_INTEGER: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// Keeps each value's place where it can, since errors give a line and a column.
pub fn repair(mut json: Vec<u8>) -> Vec<u8> {
    if json.starts_with(BYTE_ORDER_MARK) {
        json[..BYTE_ORDER_MARK.len()].fill(b' ');
    }
    replace_lone_surrogates(&mut json);
    with_integers(&json).unwrap_or(json)
}

/// The name of the setting that a value belongs to, itself or as an item of a list.
pub fn setting<'a>(levels: &[JsonLevel<'a>]) -> Option<&'a [u8]> {
    let mut keys = levels.iter().filter_map(|level| level.key);
    let name = keys.next_back()?;
    keys.all(|key| SETTINGS.iter().any(|known| known.as_bytes() == key)).then_some(name)
}

/// JavaScript cuts strings between the halves of an emoji. Such a half becomes U+FFFD.
fn replace_lone_surrogates(json: &mut [u8]) {
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += found;
        at += match unit(json, at) {
            Some(0xD800..=0xDBFF) if matches!(unit(json, at + ESCAPE_BYTES), Some(0xDC00..=0xDFFF)) => 2 * ESCAPE_BYTES,
            Some(0xD800..=0xDFFF) => {
                json[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                ESCAPE_BYTES
            }
            _ => 2,
        };
    }
}

/// With each setting that is a whole number written as an integer; `None` if all are.
fn with_integers(json: &[u8]) -> Option<Vec<u8>> {
    let (mut repaired, mut copied) = (Vec::new(), 0);
    walk_json(json, |value, levels| {
        let text = &json[value.clone()];
        let is_float = matches!(text[0], b'-' | b'0'..=b'9') && text.iter().any(|byte| b".eE".contains(byte));
        if is_float
            && setting(levels).is_some()
            && let Ok(number) = serde_json::from_slice::<f64>(text)
            && number.fract() == 0.0
            && number.abs() < MAX_EXACT_INTEGER
        {
            repaired.extend_from_slice(&json[copied..value.start]);
            repaired.extend_from_slice((number as i64).to_string().as_bytes());
            repaired.resize(repaired.len().max(value.end), b' ');
            copied = value.end;
        }
        ControlFlow::Continue(())
    });
    (copied > 0).then(|| {
        repaired.extend_from_slice(&json[copied..]);
        repaired
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::repair;
    use crate::types::fuzz;

    fn read(text: &str) -> Value {
        serde_json::from_slice(&repair(text.into())).unwrap()
    }

    #[test]
    fn half_a_surrogate_pair_is_replaced_and_a_whole_one_is_kept() {
        let text = "\u{FEFF}".to_owned() + r#"{"\udc00": "\ud83d\ud83d\ude00 \\ud83d \ud83d\n\uD83D"}"#;
        assert_eq!(read(&text), json!({"\u{FFFD}": "\u{FFFD}😀 \\ud83d \u{FFFD}\n\u{FFFD}"}));
    }

    #[test]
    fn a_whole_number_is_an_integer_in_a_setting_and_stays_as_written_in_a_schema() {
        let text = r#"{"n": 2.0, "top_p": 0.5, "seed": 1e300, "stop_token_ids": [1e+05, -3.0], "prompt": "4.0",
            "instances": [{"parameters": {"top_k": 5.0}}], "tools": [{"parameters": {"default": 1.0}}]}"#;
        let expected = json!({"n": 2, "top_p": 0.5, "seed": 1e300, "stop_token_ids": [100_000, -3], "prompt": "4.0",
            "instances": [{"parameters": {"top_k": 5}}], "tools": [{"parameters": {"default": 1.0}}]});
        assert_eq!(read(text), expected);
    }

    fn with_floats(value: Value) -> Value {
        match value {
            Value::Number(number) => number.as_f64().into(),
            Value::Array(items) => items.into_iter().map(with_floats).collect(),
            Value::Object(fields) => fields.into_iter().map(|(key, value)| (key, with_floats(value))).collect(),
            other => other,
        }
    }

    #[test]
    fn fuzz_repairing_json_changes_no_valid_text_and_no_text_twice() {
        fuzz::run(&fuzz::JSON_SAMPLES, |text, _| {
            let repaired = repair(text.into());
            assert_eq!(repair(repaired.clone()), repaired);
            if let Ok(valid) = serde_json::from_str(text) {
                assert_eq!(with_floats(serde_json::from_slice(&repaired).unwrap()), with_floats(valid));
            }
        });
    }
}
