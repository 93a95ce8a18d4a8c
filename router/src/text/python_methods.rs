//! Python's string methods, where minijinja's `pycompat` lacks one or answers otherwise.

use minijinja::value::{Value, from_args};
use minijinja::{Error, ErrorKind, State};
use minijinja_contrib::pycompat;

pub fn call(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return pycompat::unknown_method_callback(state, value, method, args) };
    let argument = || from_args::<(&str,)>(args).map(|(argument,)| argument);
    let triple = |parts: [&str; 3]| Value::from(minijinja::value::Tuple::from(parts.map(Value::from).to_vec()));
    Ok(match method {
        "title" => capitalize_words(text, |previous| !previous.is_uppercase() && !previous.is_lowercase()).into(),
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "partition" => {
            let separator = argument()?;
            triple(text.split_once(separator).map_or([text, "", ""], |(before, after)| [before, separator, after]))
        }
        "rpartition" => {
            let separator = argument()?;
            triple(text.rsplit_once(separator).map_or(["", "", text], |(before, after)| [before, separator, after]))
        }
        "rsplit" => {
            let (separator, most): (&str, Option<i64>) = from_args(args)?;
            let count = most.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
            text.rsplitn(count, separator).collect::<Vec<_>>().into_iter().rev().collect()
        }
        // In characters, as slices count.
        "find" | "index" | "rfind" | "rindex" => {
            match if method.starts_with('r') { text.rfind(argument()?) } else { text.find(argument()?) } {
                Some(byte) => text[..byte].chars().count().into(),
                None if method.ends_with("find") => (-1).into(),
                None => return Err(Error::new(ErrorKind::InvalidOperation, "substring not found")),
            }
        }
        _ => return pycompat::unknown_method_callback(state, value, method, args),
    })
}

/// Jinja's `title` filter, whose words are not those of `str.title`.
pub fn jinja_title(text: String) -> String {
    capitalize_words(&text, |previous| previous.is_whitespace() || "-({[<".contains(previous))
}

fn capitalize_words(text: &str, starts_word: fn(char) -> bool) -> String {
    let mut out = String::with_capacity(text.len());
    for (previous, character) in std::iter::once(' ').chain(text.chars()).zip(text.chars()) {
        if starts_word(previous) { out.extend(character.to_uppercase()) } else { out.extend(character.to_lowercase()) }
    }
    out
}
