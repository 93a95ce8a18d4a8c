//! Reads the command line: its subcommands, and what its flags may not be together.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches, value_parser};

use super::flags::Flags;
use super::{adapter_list, tgi_flags};

/// The variables that SageMaker sets, which count where the flag's own is unset.
const SAGEMAKER: [(&str, &str); 5] = [
    ("model_id", "HF_MODEL_ID"),
    ("revision", "HF_MODEL_REVISION"),
    ("quantize", "HF_MODEL_QUANTIZE"),
    ("trust_remote_code", "HF_MODEL_TRUST_REMOTE_CODE"),
    ("num_shard", "SM_NUM_GPUS"),
];

pub enum Action {
    /// With what to log about flags that have no effect here.
    Serve(Box<Flags>, Vec<String>),
    Inspect {
        flags: Box<Flags>,
        json: bool,
    },
    Bench(Vec<OsString>),
    /// Prints `docs/flags.md`.
    Manual,
}

fn is_set(variable: &std::ffi::OsStr) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// With each flag's own variable, whatever the environment holds.
pub fn with_flags(command: Command) -> Command {
    Flags::augment_args(command).args(tgi_flags::arguments()).args_override_self(true)
}

/// `embedded` leaves the environment out: it is that of a program which knows nothing of these flags.
fn command(embedded: bool) -> Command {
    let variable = move |arg: Arg| {
        let other = SAGEMAKER.iter().find(|(id, _)| arg.get_id() == id).map(|(_, variable)| *variable);
        let other =
            other.filter(|name| is_set(name.as_ref()) && std::env::var_os(name).is_some_and(|value| value != "0"));
        let is_empty = arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
        match other.filter(|_| !arg.get_env().is_some_and(is_set)) {
            _ if embedded => arg.env(None),
            Some(other) => arg.env(other),
            None if is_empty => arg.env(None),
            None => arg,
        }
        .hide_env_values(true)
    };
    let serving = |name| with_flags(Command::new(name)).mut_args(variable);
    let model = || Arg::new("model").value_name("MODEL").help("The same as --model-id");
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print the findings as JSON");
    let args = Arg::new("words").num_args(0..).allow_hyphen_values(true).value_parser(value_parser!(OsString));
    let sagemaker_port = |port: Arg| port.env("SAGEMAKER_BIND_TO_PORT").default_value("8080");
    serving("shardline")
        .about("Serves a language model over HTTP, with the flags and routes of Text Generation Inference")
        .version(env!("CARGO_PKG_VERSION"))
        .args_conflicts_with_subcommands(true)
        .subcommands([
            serving("start").about("Serve MODEL").arg(model()),
            serving("inspect")
                .args([model(), json])
                .about("Say whether MODEL would start with these flags, reading no weights"),
            Command::new("bench").about("Measure an OpenAI-compatible server").disable_help_flag(true).arg(args),
            // What SageMaker passes to a container.
            serving("serve").hide(true).mut_arg("port", sagemaker_port),
            Command::new("manual").hide(true),
        ])
}

/// Exits on a bad flag, and for `--help`.
pub fn parse() -> Action {
    try_parse(std::env::args_os().collect()).unwrap_or_else(|error| error.exit())
}

fn try_parse(args: Vec<OsString>) -> Result<Action, clap::Error> {
    let all = command(args.iter().any(|word| word == "--embedded")).try_get_matches_from(args)?;
    let (name, matches) = all.subcommand().unwrap_or(("", &all));
    match name {
        "bench" => return Ok(Action::Bench(matches.get_many("words").into_iter().flatten().cloned().collect())),
        "manual" => return Ok(Action::Manual),
        _ => {}
    }
    let refuse = |message: String| clap::Error::raw(ErrorKind::InvalidValue, message + "\n");
    let mut flags = Box::new(Flags::from_arg_matches(matches)?);
    if let Ok(Some(model)) = matches.try_get_one::<String>("model") {
        if matches.value_source("model_id") == Some(clap::parser::ValueSource::CommandLine) {
            return Err(refuse(format!("The model is given twice, as {model} and by --model-id. Give it once.")));
        }
        flags.model_id = Some(model.clone());
    }
    if let Some(conflict) = conflict(&flags) {
        return Err(refuse(conflict.into()));
    }
    flags.adapters = adapter_list::parse(&flags.lora_adapters).map_err(refuse)?;
    let mut notes = tgi_flags::review(matches).map_err(refuse)?;
    let given = |id: &&str| matches.value_source(id) != Some(clap::parser::ValueSource::DefaultValue);
    for id in ["master_addr", "master_port"].into_iter().filter(given).filter(|_| flags.nnodes == 1) {
        notes.push(format!("--{} has no effect: the shards of one host meet without a port", id.replace('_', "-")));
    }
    if given(&"otlp_service_name") && flags.otlp_endpoint.is_none() {
        notes.push("--otlp-service-name has no effect without --otlp-endpoint".into());
    }
    Ok(match name {
        "inspect" => Action::Inspect { flags, json: matches.get_flag("json") },
        _ => Action::Serve(flags, notes),
    })
}

fn conflict(flags: &Flags) -> Option<&'static str> {
    let is_sendable = |key: &String| !key.is_empty() && key.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    let conflicts = [
        (
            flags.model_id.as_ref().is_none_or(String::is_empty),
            "No model is given. Pass --model-id with a hub id or a folder; --help lists the flags.",
        ),
        (
            !flags.api_key.as_ref().is_none_or(is_sendable),
            "--api-key is empty or cannot be sent in a header. Use printable ASCII.",
        ),
        (
            flags.sharded.zip(flags.num_shard).is_some_and(|(sharded, count)| sharded != (count > 1)),
            "--sharded contradicts --num-shard. Give only --num-shard.",
        ),
        (flags.node_rank >= flags.nnodes, "--node-rank counts from 0, so it must be less than --nnodes."),
        (
            flags.shards().is_some_and(|count| !count.is_multiple_of(flags.nnodes)),
            "--num-shard counts the shards of all hosts, so it must be a multiple of --nnodes.",
        ),
    ];
    conflicts.into_iter().find_map(|(found, conflict)| found.then_some(conflict))
}
