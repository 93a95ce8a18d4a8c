//! Python's string methods, where minijinja's `pycompat` lacks one or answers otherwise.

use minijinja::value::{Kwargs, Value, from_args};
use minijinja::{Error, ErrorKind, State};
use minijinja_contrib::pycompat;

pub fn call(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let Some(text) = value.as_str() else {
        return match (method, args) {
            // Nothing can be changed in place, so a value is its own copy.
            ("copy", []) => Ok(value.clone()),
            ("index", [item]) => Ok(value.try_iter()?.position(|other| other == *item).ok_or_else(not_found)?.into()),
            _ => pycompat::unknown_method_callback(state, value, method, args),
        };
    };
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
        "split" | "rsplit" => {
            let (separator, max, named): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
            let (separator, max) = (separator.or(named.get("sep")?), max.or(named.get("maxsplit")?));
            let cuts = max.and_then(|max| usize::try_from(max).ok()).unwrap_or(text.len());
            split(text, separator, cuts, method == "rsplit").into_iter().collect()
        }
        "zfill" => format!("{text:0>0$}", from_args::<(u16,)>(args)?.0.into()).into(),
        // In characters, as slices count.
        "find" | "index" | "rfind" | "rindex" => {
            let (needle, skip): (&str, Option<usize>) = from_args(args)?;
            let start = text.char_indices().nth(skip.unwrap_or(0)).map_or(text.len(), |(byte, _)| byte);
            match if method.starts_with('r') { text[start..].rfind(needle) } else { text[start..].find(needle) } {
                Some(byte) => text[..start + byte].chars().count().into(),
                None if method.ends_with("find") => (-1).into(),
                None => return Err(not_found()),
            }
        }
        _ => return pycompat::unknown_method_callback(state, value, method, args),
    })
}

fn not_found() -> Error {
    Error::new(ErrorKind::InvalidOperation, "`index` did not find the value")
}

/// At `separator` or at runs of white space, `cuts` times at most.
fn split<'a>(text: &'a str, separator: Option<&str>, cuts: usize, from_right: bool) -> Vec<&'a str> {
    let trim = |text: &'a str| match (separator, from_right) {
        (Some(_), _) => text,
        (None, false) => text.trim_start(),
        (None, true) => text.trim_end(),
    };
    let cut = |text: &'a str| match (separator, from_right) {
        (Some(separator), false) => text.split_once(separator),
        (Some(separator), true) => text.rsplit_once(separator).map(|(rest, part)| (part, rest)),
        (None, false) => text.split_once(char::is_whitespace),
        (None, true) => text.rsplit_once(char::is_whitespace).map(|(rest, part)| (part, rest)),
    };
    let (mut parts, mut rest) = (Vec::new(), trim(text));
    while let Some((part, after)) = cut(rest).filter(|_| parts.len() < cuts) {
        parts.push(part);
        rest = trim(after);
    }
    parts.extend(Some(rest).filter(|rest| separator.is_some() || !rest.is_empty()));
    if from_right {
        parts.reverse();
    }
    parts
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
