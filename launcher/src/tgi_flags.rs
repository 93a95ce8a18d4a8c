//! TGI's flags that do nothing here. None is ignored in silence: it is noted in the log, or refused if going on
//! without it would change the answers or expose the server.

use clap::{Arg, ArgAction, ArgMatches};

enum Verdict {
    Needless(&'static str),
    /// Unless it has the given value, which asks for what happens anyway.
    Refused(&'static str, &'static str),
}
use Verdict::{Needless, Refused};

const SCHEDULER: Verdict = Needless("prompts join the running batch at every step");
const ONE_SHARD: &str = "a model runs on one device";
const NO_WATERMARK: Verdict = Needless("requests for a watermark are refused");
const NO_TUNNEL: Verdict = Needless("there is no ngrok tunnel");
const NO_TRACES: Verdict = Needless("no traces are exported");

const FLAGS: [(&str, Verdict); 21] = [
    ("num-shard", Refused(ONE_SHARD, "1")),
    ("sharded", Refused(ONE_SHARD, "false")),
    ("weights-cache-override", Refused("give that folder as --model-id", "")),
    ("ngrok", Refused("there is no ngrok tunnel", "false")),
    ("ngrok-authtoken", NO_TUNNEL),
    ("ngrok-edge", NO_TUNNEL),
    ("master-addr", Needless(ONE_SHARD)),
    ("master-port", Needless(ONE_SHARD)),
    ("speculate", Needless("nothing is drafted, and the answers are the same")),
    ("max-waiting-tokens", SCHEDULER),
    ("waiting-served-ratio", SCHEDULER),
    ("max-best-of", Needless("requests with best_of above 1 are refused")),
    ("watermark-gamma", NO_WATERMARK),
    ("watermark-delta", NO_WATERMARK),
    ("disable-grammar-support", Needless("requests with a grammar are refused")),
    ("enable-prefill-logprobs", Needless("requests for prompt logprobs are refused")),
    ("prometheus-port", Needless("/metrics is served on --port")),
    ("otlp-endpoint", NO_TRACES),
    ("otlp-service-name", NO_TRACES),
    ("usage-stats", Needless("no usage statistics are ever sent")),
    ("env", Needless("the start-up log already names the device, the back end and the budgets")),
];

const SWITCHES: [&str; 4] = ["ngrok", "disable-grammar-support", "enable-prefill-logprobs", "env"];

pub fn arguments() -> impl Iterator<Item = Arg> {
    FLAGS.iter().map(|&(name, _)| {
        let arg = Arg::new(name).long(name).action(ArgAction::Set).hide(true);
        let arg = if SWITCHES.contains(&name) { arg.num_args(0).default_missing_value("true") } else { arg };
        if name == "env" { arg.short('e') } else { arg.env(name.to_uppercase().replace('-', "_")) }
    })
}

/// The notes to log, or the refusal.
pub fn review(matches: &ArgMatches) -> Result<Vec<String>, String> {
    let mut notes = Vec::new();
    for (name, verdict) in &FLAGS {
        let Some(value) = matches.get_one::<String>(name) else { continue };
        match verdict {
            Needless(reason) => notes.push(format!("--{name} has no effect: {reason}")),
            Refused(_, harmless) if value.trim_end_matches(".0") == *harmless => {}
            Refused(reason, _) => {
                let variable = name.to_uppercase().replace('-', "_");
                return Err(format!("--{name} is refused: {reason}. Remove the flag, or unset {variable}."));
            }
        }
    }
    Ok(notes)
}
