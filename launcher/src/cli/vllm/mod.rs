//! Rewrites vLLM's flags as ours, before the command line is parsed. None is ignored in silence: it maps to one of ours,
//! is noted in the log as needless, or is refused if going on without it would change the answers or expose the server.

mod table;
mod values;

use std::ffi::OsString;

use serde_json::Value;
use shardline_router::types::Problem;

use table::{FLAGS, Flag, Handling, SHORT, Takes};
use values::Outcome;

/// A command line in our own flags.
#[derive(Default)]
pub struct Translation {
    pub words: Vec<OsString>,
    /// For the log.
    pub notes: Vec<String>,
    pub spellings: Spellings,
}

/// Our flags that were given under vLLM's names, each with that name.
#[derive(Default)]
pub struct Spellings(Vec<(&'static str, String)>);

impl Spellings {
    pub fn has(&self, ours: &str) -> bool {
        self.0.iter().any(|(name, _)| *name == ours)
    }

    /// Names each flag as the user did.
    pub fn reword(&self, Problem { cause, remedy }: Problem) -> Problem {
        let reword = |text: String| -> String {
            let is_in_name = |char: char| char.is_ascii_alphanumeric() || char == '-';
            let piece = |piece: &str| {
                let name = piece.trim_end_matches(|char| !is_in_name(char));
                let given = self.0.iter().find(|(ours, _)| name.strip_prefix("--") == Some(ours));
                given.map_or(piece.into(), |(_, theirs)| piece.replacen(name, theirs, 1))
            };
            text.split_inclusive(|char| !is_in_name(char)).map(piece).collect()
        };
        Problem { cause: reword(cause), remedy: reword(remedy) }
    }
}

/// One of vLLM's flags, as it was given.
struct Given {
    flag: Flag,
    spelling: String,
    /// A switch in its `--no-` form.
    is_negated: bool,
    values: Vec<String>,
}

enum Word {
    Ours(OsString),
    Theirs(Given),
}

pub fn names() -> impl Iterator<Item = &'static str> {
    flags().map(|flag| flag.name)
}

fn flags() -> impl Iterator<Item = Flag> {
    FLAGS.iter().flat_map(|&(names, takes, handling)| names.split(' ').map(move |name| Flag { name, takes, handling }))
}

/// `ours` has the long names of our own flags. Without `lists`, a flag takes one value at most, so that the model may
/// follow it.
pub fn translate(words: Vec<OsString>, ours: &[String], lists: bool) -> Result<Translation, Problem> {
    let mut translation = Translation::default();
    for word in read(words, ours, lists)? {
        match word {
            Word::Ours(word) => translation.words.push(word),
            Word::Theirs(given) => translation.apply(given)?,
        }
    }
    Ok(translation)
}

/// As vLLM does, it reads `_` as `-`, takes a name's unambiguous start, and joins `--flag.key value` into one object.
fn read(words: Vec<OsString>, ours: &[String], lists: bool) -> Result<Vec<Word>, Problem> {
    let (mut read, mut words) = (Vec::new(), words.into_iter().peekable());
    while let Some(word) = words.next_if(|word| word != "--") {
        let Some(text) = word.to_str().filter(|text| text.starts_with('-')) else {
            read.push(Word::Ours(word));
            continue;
        };
        let (head, inline) = match text.strip_prefix("-O").filter(|level| level.parse::<u8>().is_ok()) {
            Some(level) => ("-O", Some(level)),
            None => text.split_once('=').map_or((text, None), |(head, value)| (head, Some(value))),
        };
        let (spelling, path) = head.split_once('.').map_or((head, None), |(name, path)| (name, Some(path)));
        let dashed = spelling.replace('_', "-");
        let Some((flag, is_negated)) = find(&dashed, ours) else {
            let is_ours = ours.iter().any(|name| dashed.strip_prefix("--") == Some(name));
            read.push(Word::Ours(if is_ours { text.replacen(spelling, &dashed, 1).into() } else { word }));
            continue;
        };
        let mut values: Vec<_> = inline.map(String::from).into_iter().collect();
        let wanted = match flag.takes {
            Takes::Nothing => 0,
            Takes::List if lists && inline.is_none() => usize::MAX,
            _ => 1,
        };
        let is_value = |word: &OsString| word.to_str().is_some_and(|word| !word.starts_with('-') || word == "-1");
        while let Some(value) = words.next_if(|word| values.len() < wanted && is_value(word)) {
            values.push(value.to_string_lossy().into());
        }
        let mut given = Given { flag, spelling: spelling.into(), is_negated, values };
        given.check_count()?;
        if let Some(path) = path {
            given.nest(path, &mut read)?;
        }
        read.push(Word::Theirs(given));
    }
    read.extend(words.map(Word::Ours));
    Ok(read)
}

/// With whether it is negated.
fn find(spelling: &str, ours: &[String]) -> Option<(Flag, bool)> {
    let short = SHORT.iter().find(|(short, _)| *short == spelling).map(|(_, name)| *name);
    let name = short.or(spelling.strip_prefix("--"))?;
    let named = |name| flags().find(|flag| flag.name == name);
    let negated = || named(name.strip_prefix("no-")?).filter(|flag| flag.takes == Takes::Nothing);
    let abbreviated = || {
        let mut found = flags().filter(|flag| flag.name.starts_with(name));
        found.next().filter(|_| found.next().is_none() && !ours.iter().any(|own| own.starts_with(name)))
    };
    named(name).or_else(abbreviated).map(|flag| (flag, false)).or_else(|| Some((negated()?, true)))
}

impl Given {
    fn check_count(&self) -> Result<(), Problem> {
        let spelling = &self.spelling;
        match (self.flag.takes, self.values.is_empty()) {
            _ if matches!(self.flag.handling, Handling::Refused(..)) => Ok(()),
            (Takes::Nothing, false) => Err(Problem::new(format!("{spelling} takes no value"), "Give it alone")),
            (Takes::Value | Takes::List, true) => Err(Problem::new(format!("{spelling} has no value"), "Give it one")),
            _ => Ok(()),
        }
    }

    /// Makes its value the one at the dotted `path` of an object, which takes in this flag's `earlier` object.
    fn nest(&mut self, path: &str, earlier: &mut Vec<Word>) -> Result<(), Problem> {
        let (mut object, name) = (Value::Null, self.flag.name);
        earlier.retain(|word| match word {
            Word::Theirs(given) if given.flag.name == name => {
                object = serde_json::from_str(&given.values.concat()).unwrap_or(Value::Bool(false));
                false
            }
            _ => true,
        });
        let place = path
            .split('.')
            .try_fold(&mut object, |place, key| (place.is_null() || place.is_object()).then(|| &mut place[key]));
        let clash = || Problem::new(format!("{}.{path} clashes with its earlier value", self.spelling), "Give one");
        let value = self.values.concat();
        *place.ok_or_else(clash)? = serde_json::from_str(&value).unwrap_or(value.into());
        self.values = vec![object.to_string()];
        Ok(())
    }
}

impl Translation {
    fn apply(&mut self, Given { flag, spelling, is_negated, values }: Given) -> Result<(), Problem> {
        let refuse = |reason: &str, remedy: &str| Problem::new(format!("{spelling} is refused: {reason}"), remedy);
        let (ours, outcome) = match flag.handling {
            Handling::Needless(reason) => ("", Outcome::Needless(reason)),
            _ if is_negated => ("", Outcome::Needless("it is the default")),
            Handling::Sets(words) => {
                self.notes.push(format!("{spelling} is {words} here"));
                self.words.extend(words.split(' ').map(OsString::from));
                return Ok(());
            }
            Handling::Refused(reason, remedy) => return Err(refuse(reason, remedy)),
            Handling::Only(allowed, reason, _) if allowed.contains(&values[0].as_str()) => {
                ("", Outcome::Needless(reason))
            }
            Handling::Only(allowed, reason, remedy) => {
                return Err(refuse(&format!("{reason}, so it can only be {}", allowed.join(" or ")), remedy));
            }
            Handling::Maps(ours, convert) => {
                let invalid = |rule| Problem::new(format!("{spelling} has an invalid value"), format!("Give {rule}"));
                (ours, convert(&values).map_err(invalid)?)
            }
        };
        match outcome {
            Outcome::Needless(reason) => self.notes.push(format!("{spelling} has no effect: {reason}")),
            Outcome::Values(values) => self.set(ours, flag.name, spelling, values),
            Outcome::Other(ours, values) => self.set(ours, flag.name, spelling, values),
            Outcome::Several(flags) => {
                flags.into_iter().for_each(|(ours, value)| self.set(ours, flag.name, spelling.clone(), vec![value]));
            }
        }
        Ok(())
    }

    fn set(&mut self, ours: &'static str, theirs: &str, spelling: String, values: Vec<String>) {
        self.words.extend(values.iter().map(|value| format!("--{ours}={value}").into()));
        if ours != theirs {
            self.notes.push(format!("{spelling} is --{ours} here"));
            self.spellings.0.push((ours, spelling));
        }
    }
}

/// For the manual: each group of flags, and what becomes of it. Those that are ours too have a row of their own there.
pub fn descriptions() -> impl Iterator<Item = (String, String)> {
    FLAGS.iter().filter_map(|&(names, _, handling)| {
        let what = match handling {
            Handling::Maps(ours, _) if ours == names => return None,
            Handling::Maps(ours, _) => format!("`--{ours}`"),
            Handling::Sets(words) => format!("`{words}`"),
            Handling::Needless(reason) => format!("Logged as needless: {reason}"),
            Handling::Refused(reason, remedy) => format!("Refused: {reason}. {remedy}"),
            Handling::Only(allowed, reason, _) => format!("Only `{}`: {reason}", allowed.join("`, `")),
        };
        let spellings = names.split(' ').flat_map(|name| {
            let short = SHORT.iter().filter(move |(_, long)| *long == name).map(|(short, _)| format!("`{short}`"));
            std::iter::once(format!("`--{name}`")).chain(short)
        });
        Some((spellings.collect::<Vec<_>>().join(", "), what))
    })
}
