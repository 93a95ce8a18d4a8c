//! transformers' `tojson` filter, which is Python's `json.dumps` and not Jinja's HTML-safe one.

use std::fmt::Write;

use minijinja::value::{Kwargs, Value, ValueKind};
use minijinja::{Error, ErrorKind};

/// Deeper than a request's JSON can be; only a template that builds a cycle gets here.
const MAX_DEPTH: usize = 200;

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

pub fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |n| " ".repeat(n.min(100))));
    let (item_separator, key_separator) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([item, key]) => (item.clone(), key.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let style = Style {
        ensure_ascii: ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        item_separator,
        key_separator,
    };
    options.assert_all_used()?;
    let mut out = String::new();
    style.write(&mut out, value, 0)?;
    Ok(out)
}

impl Style {
    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => *out += "null",
            ValueKind::Bool => *out += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => *out += &value.to_string(),
            ValueKind::Number => *out += &float(f64::try_from(value.clone())?),
            ValueKind::String => self.write_string(out, &value.to_string()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map if depth < MAX_DEPTH => {
                self.write_container(out, value, depth)?;
            }
            kind => return Err(Error::new(ErrorKind::InvalidOperation, format!("{kind} is not JSON serializable"))),
        }
        Ok(())
    }

    fn write_container(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        let new_line = |depth| self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth)));
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            *out += if index > 0 { &self.item_separator } else { "" };
            out.extend(new_line(depth + 1));
            if is_map {
                self.write_string(out, &item.to_string());
                *out += &self.key_separator;
                self.write(out, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(out, item, depth + 1)?;
            }
        }
        out.extend(new_line(depth).filter(|_| !items.is_empty()));
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_string(&self, out: &mut String, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    let _ = write!(out, "\\u{unit:04x}");
                }
            } else {
                out.push(character);
            }
        }
    }
}

/// Python's `repr`: like Rust's `Debug`, but an exponent has a sign and two digits.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
