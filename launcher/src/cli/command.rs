//! Reads the command line: its subcommands, and what its flags may not be together.

use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use shardline_router::types::Problem;

use super::flags::Flags;
use super::vllm::{self, Spellings, Translation};
use super::{adapter_list, api_keys, tgi_flags, usage_error};

/// The variables that SageMaker sets, which count where the flag's own is unset.
const SAGEMAKER: [(&str, &str); 5] = [
    ("model_id", "HF_MODEL_ID"),
    ("revision", "HF_MODEL_REVISION"),
    ("quantize", "HF_MODEL_QUANTIZE"),
    ("trust_remote_code", "HF_MODEL_TRUST_REMOTE_CODE"),
    ("num_shard", "SM_NUM_GPUS"),
];
/// Likewise, if the model is given in vLLM's way.
const VLLM: [(&str, &str); 2] =
    [("api_key", "VLLM_API_KEY"), ("enable_adapter_api", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")];

pub struct Invocation {
    pub action: Action,
    /// What to log about flags that have no effect here, or another name.
    pub notes: Vec<String>,
    pub spellings: Spellings,
}

pub enum Action {
    Serve(Box<Flags>),
    Inspect {
        flags: Box<Flags>,
        json: bool,
    },
    Download(Box<Flags>),
    Bench(Vec<OsString>),
    /// Prints `docs/flags.md`.
    Manual,
}

/// What decides the flags' defaults.
#[derive(Clone, Copy, Default)]
struct Defaults {
    /// Leaves the environment out: it is that of a program which knows nothing of these flags.
    embedded: bool,
    /// vLLM's port and variables.
    vllm: bool,
}

fn is_set(variable: &std::ffi::OsStr) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// With each flag's own variable, whatever the environment holds.
pub fn with_flags(command: Command) -> Command {
    Flags::augment_args(command).args(tgi_flags::arguments()).args_override_self(true)
}

fn command(Defaults { embedded, vllm }: Defaults) -> Command {
    let variable = move |arg: Arg| {
        let mut others = SAGEMAKER.iter().chain(VLLM.iter().filter(|_| vllm));
        let other = others.find(|(id, _)| arg.get_id() == id).map(|(_, variable)| *variable);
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
    let port = move |port: Arg| if vllm { port.default_value("8000") } else { port };
    let serving = |name| with_flags(Command::new(name)).mut_args(variable).mut_arg("port", port);
    let model = || Arg::new("model").value_name("MODEL").help("The same as --model-id");
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print the findings as JSON");
    let args = Arg::new("words").num_args(0..).allow_hyphen_values(true).value_parser(value_parser!(OsString));
    // SageMaker passes a container `serve` alone.
    let sagemaker_port = |port: Arg| if vllm { port } else { port.env("SAGEMAKER_BIND_TO_PORT").default_value("8080") };
    serving("shardline")
        .about("Serves a language model over HTTP, with the flags and routes of Text Generation Inference and vLLM")
        .version(env!("CARGO_PKG_VERSION"))
        .args_conflicts_with_subcommands(true)
        .subcommands([
            serving("start").about("Serve MODEL").arg(model()),
            serving("serve")
                .about("Serve MODEL as `vllm serve` does, on port 8000. `shardline manual` lists vLLM's flags")
                .arg(model())
                .mut_arg("port", sagemaker_port),
            serving("inspect")
                .args([model(), json])
                .about("Say whether MODEL would start with these flags, reading no weights"),
            serving("download-weights")
                .arg(model())
                .args(tgi_flags::download_arguments())
                .about("Fetch all that a start with these flags needs from the hub"),
            Command::new("bench").about("Measure an OpenAI-compatible server").disable_help_flag(true).arg(args),
            Command::new("manual").hide(true),
        ])
}

/// Exits for `--help` and `--version`.
pub fn parse(words: Vec<OsString>) -> Result<Invocation, Problem> {
    let defaults = Defaults { embedded: words.iter().any(|word| word == "--embedded"), vllm: false };
    let names = with_flags(Command::new("shardline"));
    let ours: Vec<_> = names.get_arguments().filter_map(Arg::get_long).map(String::from).collect();
    let Translation { words, mut notes, spellings } = match words.get(1).is_some_and(|word| word == "bench") {
        true => Translation { words, ..Translation::default() },
        false => {
            let words = tgi_flags::split_joined(words);
            let lists = !awaits_model(&words);
            vllm::translate(words, &ours, lists)?
        }
    };
    let matches = |defaults| {
        command(defaults).try_get_matches_from(&words).map_err(|error| match error.use_stderr() {
            true => spellings.reword(usage_error::explain(&error, &ours)),
            false => error.exit(),
        })
    };
    let mut all = matches(defaults)?;
    if spellings.has("model-id") || all.subcommand_matches("serve").is_some_and(|serve| serve.contains_id("model")) {
        all = matches(Defaults { vllm: true, ..defaults })?;
    }
    let (name, matches) = all.subcommand().unwrap_or(("", &all));
    let mut flags = || read_flags(matches, &spellings, &mut notes).map_err(|problem| spellings.reword(problem));
    let action = match name {
        "bench" => Action::Bench(matches.get_many("words").into_iter().flatten().cloned().collect()),
        "manual" => Action::Manual,
        "inspect" => Action::Inspect { flags: flags()?, json: matches.get_flag("json") },
        "download-weights" => Action::Download(flags()?),
        _ => Action::Serve(flags()?),
    };
    Ok(Invocation { action, notes, spellings })
}

/// Whether a subcommand's MODEL is to come after its flags.
fn awaits_model(words: &[OsString]) -> bool {
    let starts = |word: &OsString, start: &str| word.as_encoded_bytes().starts_with(start.as_bytes());
    matches!(words, [_, subcommand, next, ..] if !starts(subcommand, "-") && starts(next, "-"))
        && !words.iter().any(|word| starts(word, "--model"))
}

fn read_flags(matches: &ArgMatches, spellings: &Spellings, notes: &mut Vec<String>) -> Result<Box<Flags>, Problem> {
    let flags = Flags::from_arg_matches(matches).map_err(|error| usage_error::explain(&error, &[]));
    let mut flags = Box::new(flags?);
    if let Ok(Some(model)) = matches.try_get_one::<String>("model") {
        if matches.value_source("model_id") == Some(ValueSource::CommandLine) {
            return Err(Problem::new(
                format!("The model is given twice, as {model} and by --model-id"),
                "Give it once",
            ));
        }
        flags.model_id = Some(model.clone());
    }
    flags.adapters = adapter_list::parse(&flags.lora_adapters)?;
    flags.keys = api_keys::parse(flags.api_key.as_deref(), &flags.api_keys)?;
    check_conflicts(&flags)?;
    notes.extend(tgi_flags::review(matches)?);
    let given = |id: &&str| matches.value_source(id) != Some(ValueSource::DefaultValue);
    // In vLLM a request waits for a place in the batch, however large that is.
    if spellings.has("max-batch-size") && !given(&"max_concurrent_requests") {
        flags.max_concurrent_requests = flags.max_concurrent_requests.max(2 * flags.max_batch_size.unwrap_or(0));
    }
    for id in ["master_addr", "master_port"].into_iter().filter(given).filter(|_| flags.nnodes == 1) {
        notes.push(format!("--{} has no effect: the shards of one host meet without a port", id.replace('_', "-")));
    }
    if given(&"otlp_service_name") && flags.otlp_endpoint.is_none() {
        notes.push("--otlp-service-name has no effect without --otlp-endpoint".into());
    }
    Ok(flags)
}

fn check_conflicts(flags: &Flags) -> Result<(), Problem> {
    let conflicts = [
        (
            flags.model_id.as_ref().is_none_or(String::is_empty),
            "No model is given",
            "Pass --model-id with a hub id or a folder; --help lists the flags",
        ),
        (
            flags.adapters.iter().any(|(name, _)| flags.served_model_name.contains(name)),
            "--served-model-name and --lora-adapters have a name in common",
            "Give the model and each adapter a name of its own",
        ),
        (
            flags.sharded.zip(flags.num_shard).is_some_and(|(sharded, count)| sharded != (count > 1)),
            "--sharded contradicts --num-shard",
            "Give only --num-shard",
        ),
        (flags.node_rank >= flags.nnodes, "--node-rank counts from 0", "Make it less than --nnodes"),
        (
            flags.shards().is_some_and(|count| !count.is_multiple_of(flags.nnodes)),
            "--num-shard counts the shards of all hosts",
            "Make it a multiple of --nnodes",
        ),
    ];
    conflicts
        .into_iter()
        .find(|(found, ..)| *found)
        .map_or(Ok(()), |(_, cause, remedy)| Err(Problem::new(cause, remedy)))
}
