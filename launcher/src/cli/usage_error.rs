//! The parser's errors as a cause and a remedy, like those of any other failed start.

use clap::error::{ContextKind, ErrorKind};
use shardline_router::types::Problem;

use super::vllm;

/// The parser's own suggestions are too eager: they offer any flag that starts alike.
const MAX_TYPOS: usize = 3;

/// `ours` has the long names of our own flags.
pub fn explain(error: &clap::Error, ours: &[String]) -> Problem {
    let text = error.to_string();
    let first_paragraph = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    let cause = first_paragraph.split_whitespace().collect::<Vec<_>>().join(" ");
    let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let remedy = match (error.kind(), context(ContextKind::InvalidArg).strip_prefix("--")) {
        (ErrorKind::UnknownArgument, Some(given)) => {
            let known = vllm::names().map(String::from).chain(ours.iter().cloned());
            let nearest = known.map(|name| (strsim::damerau_levenshtein(given, &name), name)).min();
            match nearest.filter(|&(typos, _)| typos <= MAX_TYPOS.min(given.len() / 3)) {
                Some((_, name)) => format!("The nearest flag is --{name}"),
                None => "Remove it; `shardline manual` lists the flags, with those of TGI and vLLM".into(),
            }
        }
        (ErrorKind::InvalidSubcommand, _) => "To serve a model, run `shardline serve MODEL`".into(),
        (_, Some(_)) => "Correct the flag or its environment variable; --help describes both".into(),
        _ => "See --help".into(),
    };
    Problem::new(cause, remedy)
}
