//! TGI's flags and variables that do nothing here. None is ignored in silence: it is noted in the log, or refused if
//! going on without it would change the answers or expose the server.

use Handling::{Ignored, Refused};
use clap::{Arg, ArgAction, ArgMatches};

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
pub fn review(matches: &ArgMatches) -> Result<Vec<String>, String> {
    let mut notes = Vec::new();
    for (name, handling) in &FLAGS {
        match (matches.get_one::<String>(name), handling) {
            (Some(_), Ignored(reason)) => notes.push(format!("--{name} has no effect: {reason}")),
            (Some(value), Refused(reason)) if value != "false" => {
                return Err(format!("--{name} is refused: {reason}. Remove the flag, or unset {}.", variable_of(name)));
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
