//! TGI's ways of writing a command line, and its flags and variables that do nothing here. None is ignored in silence: it
//! is noted in the log, or refused if going on without it would change the answers or expose the server.

use std::ffi::OsString;

use Handling::{Ignored, Refused};
use clap::{Arg, ArgAction, ArgMatches};
use shardline_router::types::Problem;

enum Handling {
    Ignored(&'static str),
    /// Unless it is `false`.
    Refused(&'static str),
}

const SCHEDULER: Handling = Ignored("prompts join the running batch at every step");
const NO_TUNNEL: &str = "there is no ngrok tunnel";

const FLAGS: [(&str, Handling); 9] = [
    ("weights-cache-override", Refused("give that folder as --model-id")),
    ("ngrok", Refused(NO_TUNNEL)),
    ("ngrok-authtoken", Ignored(NO_TUNNEL)),
    ("ngrok-edge", Ignored(NO_TUNNEL)),
    ("max-waiting-tokens", SCHEDULER),
    ("waiting-served-ratio", SCHEDULER),
    ("enable-prefill-logprobs", Ignored("a prompt's logprobs are always available")),
    ("usage-stats", Ignored("no usage statistics are ever sent")),
    ("env", Ignored("the start-up log already names the device, the back end and the budgets")),
];

const SWITCHES: [&str; 3] = ["ngrok", "enable-prefill-logprobs", "env"];

/// These have no flag in TGI either.
const VARIABLES: [(&str, &str); 4] = [
    ("ATTENTION", "the attention kernel is chosen for the device and the model"),
    ("PREFILL_CHUNKING", "prompts are always read in chunks, of --max-batch-prefill-tokens"),
    ("TGI_WIGGLE_ROOM", "--cuda-memory-fraction and --max-batch-total-tokens size the cache"),
    ("HF_HUB_ENABLE_HF_TRANSFER", "huggingface_hub downloads in parallel by itself"),
];

/// Of `download-weights`, each with whether it is a switch.
const DOWNLOAD_FLAGS: [(&str, bool, &str); 5] = [
    ("extension", false, "the files that a start would read are fetched"),
    ("auto-convert", true, "PyTorch's files are read as they are"),
    ("no-auto-convert", true, "nothing is ever converted"),
    ("merge-lora", true, "an adapter is served beside its base model"),
    ("logger-level", false, "LOG_LEVEL sets how much is logged"),
];

/// TGI's image splits its arguments at white space, so manifests hold words such as `"--model-id x"`.
pub fn split_joined(words: Vec<OsString>) -> Vec<OsString> {
    let split = |word: OsString| {
        let pieces: Vec<_> = word.to_str().unwrap_or_default().split_whitespace().collect();
        match pieces[..] {
            // After `=`, white space may be the value's own.
            [flag, next, ..] if flag.starts_with('-') && (!flag.contains('=') || next.starts_with("--")) => {
                pieces.into_iter().map(OsString::from).collect()
            }
            _ => vec![word],
        }
    };
    words.into_iter().flat_map(split).collect()
}

pub fn download_arguments() -> impl Iterator<Item = Arg> {
    DOWNLOAD_FLAGS.into_iter().map(|(name, is_switch, _)| {
        let arg = Arg::new(name).long(name).action(ArgAction::Set).hide(true);
        if is_switch { arg.num_args(0).default_missing_value("true") } else { arg }
    })
}

pub fn arguments() -> impl Iterator<Item = Arg> {
    let flags = FLAGS.iter().map(|&(name, _)| {
        let arg = Arg::new(name).long(name);
        let arg = if SWITCHES.contains(&name) { arg.num_args(0).default_missing_value("true") } else { arg };
        if name == "env" { arg.short('e') } else { arg.env(variable_of(name)) }
    });
    let variables = VARIABLES.iter().map(|&(name, _)| Arg::new(name).long(name).env(name));
    flags.chain(variables).map(|arg| arg.action(ArgAction::Set).hide(true))
}

/// The notes to log, or the refusal.
pub fn review(matches: &ArgMatches) -> Result<Vec<String>, Problem> {
    let given = DOWNLOAD_FLAGS.iter().filter(|(name, ..)| matches.ids().any(|id| id == name));
    let mut notes: Vec<_> = given.map(|(name, _, reason)| format!("--{name} has no effect: {reason}")).collect();
    for (name, handling) in &FLAGS {
        match (matches.get_one::<String>(name), handling) {
            (Some(_), Ignored(reason)) => notes.push(format!("--{name} has no effect: {reason}")),
            (Some(value), Refused(reason)) if value != "false" => {
                let remedy = format!("Remove the flag, or unset {}", variable_of(name));
                return Err(Problem::new(format!("--{name} is refused: {reason}"), remedy));
            }
            _ => {}
        }
    }
    let set = VARIABLES.iter().filter(|(name, _)| matches.contains_id(name));
    Ok(notes.into_iter().chain(set.map(|(name, reason)| format!("{name} has no effect: {reason}"))).collect())
}

/// For the manual.
pub fn descriptions() -> impl Iterator<Item = (String, String)> {
    let flags = FLAGS.iter().map(|(name, handling)| match handling {
        Ignored(reason) => (format!("--{name}"), format!("Logged as needless: {reason}")),
        Refused(reason) => (format!("--{name}"), format!("Refused: {reason}")),
    });
    flags.chain(VARIABLES.iter().map(|&(name, reason)| (name.into(), format!("Logged as needless: {reason}"))))
}

fn variable_of(flag: &str) -> String {
    flag.to_uppercase().replace('-', "_")
}
