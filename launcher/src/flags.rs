//! The command line. Every flag has an environment variable, and an empty variable counts as unset.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches};
use shardline_router::proto::AdapterSource;
use shardline_router::{ImageLimits, Settings, budget};

use crate::{adapter_list, tgi_flags};

#[derive(PartialEq)]
pub enum Action {
    Serve,
    Inspect { json: bool },
}

/// A count that, added to another, still fits the 32 bits that the shard is told it in.
fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..1 << 31)
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|factor: &f64| factor.is_finite() && *factor >= 1.0).ok_or("must be a number, 1 or more")
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&share: &f64| share > 0.0 && share <= 1.0).ok_or("must be above 0, and at most 1")
}

fn origin(text: &str) -> Result<String, &'static str> {
    let valid = text == "*" || (text.contains("://") && text.bytes().all(|byte| byte.is_ascii_graphic()));
    valid.then(|| text.into()).ok_or("must be like https://example.com, or *")
}

#[derive(Args)]
pub struct Flags {
    /// A hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder
    #[arg(long, env, help_heading = "Model", value_name = "MODEL")]
    pub model_id: Option<String>,
    /// The hub branch, tag or commit [default: main]
    #[arg(long, env, help_heading = "Model")]
    revision: Option<String>,
    /// Where hub downloads are kept [default: HF_HUB_CACHE, or under HF_HOME]
    #[arg(long, env, help_heading = "Model", value_name = "FOLDER")]
    huggingface_hub_cache: Option<String>,
    /// Take the tokenizer from this hub id or folder
    #[arg(long, env, help_heading = "Model", value_name = "MODEL")]
    tokenizer: Option<String>,
    /// Use this file as tokenizer_config.json
    #[arg(long, env, help_heading = "Model", value_name = "FILE")]
    tokenizer_config_path: Option<String>,
    /// Use this chat template: a Jinja or JSON file, or the template itself
    #[arg(long, env, help_heading = "Model", value_name = "TEMPLATE")]
    chat_template: Option<String>,
    /// Run the Python code that comes with a model whose architecture transformers lacks
    #[arg(long, env, help_heading = "Model", value_parser = BoolishValueParser::new())]
    trust_remote_code: bool,
    /// How --rope-factor stretches the positions [default: linear]
    #[arg(long, env, help_heading = "Model", value_parser = ["linear", "dynamic"], requires = "rope_factor")]
    rope_scaling: Option<String>,
    /// Stretch the model's context by this factor
    #[arg(long, env, help_heading = "Model", value_parser = factor)]
    rope_factor: Option<f64>,

    /// Adapters that requests can name: a comma list of PATH, ID=PATH or ID=HUB_ID@REVISION; repeatable
    #[arg(long, env, help_heading = "Adapters", value_name = "LIST")]
    lora_adapters: Vec<String>,
    #[arg(skip)]
    adapters: Vec<(String, AdapterSource)>,
    /// Serve /v1/load_lora_adapter and /v1/unload_lora_adapter
    #[arg(long, env, help_heading = "Adapters", value_parser = BoolishValueParser::new())]
    enable_adapter_api: bool,
    /// Beyond this, idle adapters are unloaded until their next use [default: from free memory]
    #[arg(long, env, help_heading = "Adapters", value_name = "MIB")]
    max_adapter_memory: Option<u32>,

    /// Take the image processor from this hub id or folder
    #[arg(long, env, help_heading = "Images", value_name = "MODEL")]
    processor: Option<String>,
    /// Fetch images from private, loopback and link-local addresses too
    #[arg(long, env, help_heading = "Images", value_parser = BoolishValueParser::new())]
    allow_private_image_urls: bool,
    /// In one request
    #[arg(long, env, help_heading = "Images", value_name = "N", default_value = "16")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(0..=256))]
    max_images: usize,
    /// Of one image's file
    #[arg(long, env = "MAX_IMAGE_FETCH_SIZE", help_heading = "Images", value_name = "BYTES")]
    #[arg(default_value = "33554432", value_parser = at_least(1))]
    max_image_bytes: usize,
    /// Of one image, before the processor scales it
    #[arg(long, env, help_heading = "Images", value_name = "N", default_value = "120000000")]
    max_image_pixels: u64,
    /// For encoded images, in use or kept for their next [default: from free memory]
    #[arg(long, env, help_heading = "Images", value_name = "MIB")]
    max_image_memory: Option<u32>,

    /// [default: cuda if torch finds a GPU, else cpu]
    #[arg(long, env = "SHARDLINE_DEVICE", help_heading = "Device", value_parser = ["cpu", "cuda"])]
    device: Option<String>,
    /// Of the weights and the cache [default: the checkpoint's; on a GPU, 16 bits]
    #[arg(long, env, help_heading = "Device", value_parser = ["float32", "float16", "bfloat16"])]
    dtype: Option<String>,
    /// Quantize 16-bit weights as they load: int8 or int4. A quantized checkpoint needs no flag
    #[arg(long, env, help_heading = "Device", value_name = "FORMAT")]
    quantize: Option<String>,
    /// Keep keys and values in 8 bits, on a GPU [default: --dtype]
    #[arg(long, env, help_heading = "Device", value_parser = ["fp8_e4m3fn", "fp8_e5m2"])]
    kv_cache_dtype: Option<String>,
    /// The share of each GPU's memory to use [default: 1]
    #[arg(long, env, help_heading = "Device", value_name = "SHARE", value_parser = share)]
    cuda_memory_fraction: Option<f64>,
    /// The batch sizes to capture CUDA graphs for, as a comma list; 0 for none [default: up to --max-batch-size]
    #[arg(long, env, help_heading = "Device", value_name = "SIZES", value_delimiter = ',')]
    cuda_graphs: Vec<u16>,
    /// On a GPU, give up some speed so that an answer depends on its request alone, as it always does on the CPU
    #[arg(long, env = "SHARDLINE_DETERMINISTIC", help_heading = "Device", value_parser = BoolishValueParser::new())]
    deterministic: bool,
    /// Use the reference back end: plain torch
    #[arg(long, env, help_heading = "Device", value_parser = BoolishValueParser::new())]
    disable_custom_kernels: bool,
    /// The CPU kernels' vector level [default: the highest that the CPU has]
    #[arg(long, env = "SHARDLINE_CPU_LEVEL", help_heading = "Device", value_name = "LEVEL")]
    #[arg(value_parser = ["portable", "avx2", "avx512", "avx512-bf16"])]
    cpu_level: Option<String>,
    /// [default: the physical cores that the process may use]
    #[arg(long, env = "SHARDLINE_CPU_THREADS", help_heading = "Device", value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    cpu_threads: Option<usize>,

    /// Of a request, prompt and answer together [default: the model's context length]
    #[arg(long, env, help_heading = "Budgets", value_name = "N", value_parser = at_least(2))]
    max_total_tokens: Option<usize>,
    /// Of a prompt [default: one less than --max-total-tokens]
    #[arg(long, env, help_heading = "Budgets", value_name = "N", value_parser = at_least(1))]
    max_input_tokens: Option<usize>,
    /// The old name of --max-input-tokens
    #[arg(long, env, hide = true, value_parser = at_least(1), conflicts_with = "max_input_tokens")]
    max_input_length: Option<usize>,
    /// Prompt tokens in one step; longer prompts are read in chunks [default: the back end's]
    #[arg(long, env, help_heading = "Budgets", value_name = "N", value_parser = at_least(1))]
    max_batch_prefill_tokens: Option<usize>,
    /// The size of the key-value cache [default: from free memory]
    #[arg(long, env, help_heading = "Budgets", value_name = "N", value_parser = at_least(2))]
    max_batch_total_tokens: Option<usize>,
    /// Requests in one step [default: --max-concurrent-requests]
    #[arg(long, env, help_heading = "Budgets", value_name = "N", value_parser = at_least(1))]
    max_batch_size: Option<usize>,

    /// Requests open at once; more get a 429
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "128", value_parser = at_least(1))]
    max_concurrent_requests: usize,
    /// Stop strings in a request
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "4")]
    max_stop_sequences: usize,
    /// Likeliest tokens that a request may ask to see
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "5", value_parser = at_least(0))]
    max_top_n_tokens: usize,
    /// Prompts in one /v1/completions request
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "4", value_parser = at_least(1))]
    max_client_batch_size: usize,
    /// Of a request's body
    #[arg(long, env, help_heading = "Limits", value_name = "BYTES", default_value = "33554432")]
    payload_limit: usize,
    /// Requests that are tokenized at once
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "2", value_parser = at_least(1))]
    validation_workers: usize,

    /// The IP address to listen on; anything else, such as a container's name, means 0.0.0.0
    #[arg(long, env, help_heading = "Network", default_value = "0.0.0.0")]
    pub hostname: String,
    /// 0 takes any free port, which the log names
    #[arg(long, short, env, help_heading = "Network", default_value = "3000")]
    pub port: u16,
    /// Require `Authorization: Bearer KEY` on every POST
    #[arg(long, env, help_heading = "Network", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// An origin that browsers may call from; repeatable [default: any]
    #[arg(long, env, help_heading = "Network", value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    cors_allow_origin: Vec<String>,

    /// How long open requests may take after SIGTERM
    #[arg(long, short, env, help_heading = "Process", value_name = "SECONDS", default_value = "90")]
    pub graceful_termination_timeout: u32,
    /// The prefix of the shard's private socket folder [default: shardline in the temporary folder]
    #[arg(long, env, help_heading = "Process", value_name = "PATH")]
    pub shard_uds_path: Option<PathBuf>,
    /// Log one JSON object a line
    #[arg(long, env, help_heading = "Process", value_parser = BoolishValueParser::new())]
    pub json_output: bool,
}

impl Flags {
    pub fn settings(&self) -> Settings {
        Settings {
            model_id: self.model_id.clone().unwrap_or_default(),
            budgets: budget::Flags {
                max_total_tokens: self.max_total_tokens,
                max_input_tokens: self.max_input_tokens.or(self.max_input_length),
                max_batch_prefill_tokens: self.max_batch_prefill_tokens,
                max_batch_total_tokens: self.max_batch_total_tokens,
                max_batch_size: self.max_batch_size,
                max_concurrent_requests: self.max_concurrent_requests,
            },
            max_stop_sequences: self.max_stop_sequences,
            max_top_n_tokens: self.max_top_n_tokens,
            max_client_batch_size: self.max_client_batch_size,
            validation_workers: self.validation_workers,
            payload_limit: self.payload_limit,
            adapters: self.adapters.clone(),
            adapter_api: self.enable_adapter_api,
            max_adapter_bytes: self.max_adapter_memory.map(|mebibytes| u64::from(mebibytes) << 20),
            images: ImageLimits {
                max_count: self.max_images,
                max_bytes: self.max_image_bytes,
                max_pixels: self.max_image_pixels,
                allow_private_urls: self.allow_private_image_urls,
            },
            max_encoded_image_bytes: self.max_image_memory.map(|mebibytes| u64::from(mebibytes) << 20),
            api_key: self.api_key.clone(),
            cors_allow_origins: self.cors_allow_origin.clone(),
        }
    }

    /// For `shardline/cli.py`.
    pub fn shard_arguments(&self) -> Vec<String> {
        let graphs: Vec<_> = self.cuda_graphs.iter().map(u16::to_string).collect();
        let options = [
            ("model-id", self.model_id.clone()),
            ("revision", self.revision.clone()),
            ("huggingface-hub-cache", self.huggingface_hub_cache.clone()),
            ("tokenizer", self.tokenizer.clone()),
            ("tokenizer-config-path", self.tokenizer_config_path.clone()),
            ("processor", self.processor.clone()),
            ("chat-template", self.chat_template.clone()),
            ("rope-scaling", self.rope_scaling.clone()),
            ("rope-factor", self.rope_factor.map(|factor| factor.to_string())),
            ("device", self.device.clone()),
            ("dtype", self.dtype.clone()),
            ("cpu-level", self.cpu_level.clone()),
            ("cpu-threads", self.cpu_threads.map(|threads| threads.to_string())),
            ("quantize", self.quantize.clone()),
            ("kv-cache-dtype", self.kv_cache_dtype.clone()),
            ("cuda-memory-fraction", self.cuda_memory_fraction.map(|share| share.to_string())),
            ("cuda-graphs", (!graphs.is_empty()).then(|| graphs.join(","))),
        ];
        let switches = [
            ("--trust-remote-code", self.trust_remote_code),
            ("--disable-custom-kernels", self.disable_custom_kernels),
            ("--deterministic", self.deterministic),
        ];
        let options = options.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
        options.chain(switches.into_iter().filter(|(_, on)| *on).map(|(name, _)| name.into())).collect()
    }
}

fn with_flags(command: Command) -> Command {
    let unless_empty = |arg: Arg| match arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty()) {
        true => arg.env(None),
        false => arg.hide_env_values(true),
    };
    Flags::augment_args(command).args(tgi_flags::arguments()).mut_args(unless_empty).args_override_self(true)
}

fn command() -> Command {
    let model = || Arg::new("model").value_name("MODEL").help("The same as --model-id");
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print the findings as JSON");
    let start = with_flags(Command::new("start")).about("Serve MODEL").arg(model());
    let inspect = with_flags(Command::new("inspect")).args([model(), json]);
    with_flags(Command::new("shardline"))
        .about("Serves a language model over HTTP, with the flags and routes of Text Generation Inference")
        .version(env!("CARGO_PKG_VERSION"))
        .args_conflicts_with_subcommands(true)
        .subcommands([start, inspect.about("Say whether MODEL would start with these flags, reading no weights")])
}

/// Also gives what to log about flags that have no effect here. Exits on a bad flag, and for `--help`.
pub fn parse() -> (Action, Flags, Vec<String>) {
    try_parse(std::env::args_os()).unwrap_or_else(|error| error.exit())
}

fn try_parse(words: impl IntoIterator<Item = OsString>) -> Result<(Action, Flags, Vec<String>), clap::Error> {
    let all = command().try_get_matches_from(words)?;
    let (name, matches) = all.subcommand().unwrap_or(("", &all));
    let refuse = |message: String| clap::Error::raw(ErrorKind::InvalidValue, message + "\n");
    let mut flags = Flags::from_arg_matches(matches)?;
    if let Ok(Some(model)) = matches.try_get_one::<String>("model") {
        if matches.value_source("model_id") == Some(clap::parser::ValueSource::CommandLine) {
            return Err(refuse(format!("The model is given twice, as {model} and by --model-id. Give it once.")));
        }
        flags.model_id = Some(model.clone());
    }
    if flags.model_id.as_ref().is_none_or(String::is_empty) {
        return Err(refuse(
            "No model is given. Pass --model-id with a hub id or a folder; --help lists the flags.".into(),
        ));
    }
    if flags.api_key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| matches!(byte, b' '..=b'~')))
    {
        return Err(refuse("--api-key is empty or cannot be sent in a header. Use printable ASCII.".into()));
    }
    flags.adapters = adapter_list::parse(&flags.lora_adapters).map_err(refuse)?;
    let notes = tgi_flags::review(matches).map_err(refuse)?;
    let action = if name == "inspect" { Action::Inspect { json: matches.get_flag("json") } } else { Action::Serve };
    Ok((action, flags, notes))
}
