//! The flags, and what they mean for the router and the shards.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser, RangedU64ValueParser};
use clap::{ArgAction, Args, value_parser};
use serde_json::{Map, Value};
use shardline_router::config::{ApiKey, ImageLimits, Limit, Limits, ParserFlags, Settings, TokenGap, budget};
use shardline_router::types::Task;
use shardline_router::types::proto::{AdapterSource, SamplingDefaults, Watermark};

use crate::system::resources;

/// A count that, added to another, still fits the 32 bits that the shard is told it in.
fn at_least(min: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min..1 << 31)
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|factor: &f64| factor.is_finite() && *factor >= 1.0).ok_or("must be a number, 1 or more")
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&fraction: &f64| fraction > 0.0 && fraction <= 1.0)
        .ok_or("must be above 0, and at most 1")
}

fn bias(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|bias: &f32| bias.abs() <= 100.0).ok_or("must be a number from -100 to 100")
}

fn origin(text: &str) -> Result<String, &'static str> {
    let valid = text == "*" || (text.contains("://") && text.bytes().all(|byte| byte.is_ascii_graphic()));
    valid.then(|| text.into()).ok_or("must be like https://example.com, or *")
}

fn token_gap(text: &str) -> Result<TokenGap, &'static str> {
    match (text, text.parse::<u32>()) {
        ("auto", _) => Ok(TokenGap::Auto),
        ("off", _) => Ok(TokenGap::Unlimited),
        (_, Ok(milliseconds @ 1..)) => Ok(TokenGap::Target(Duration::from_millis(milliseconds.into()))),
        _ => Err("must be auto, off, or a whole number of milliseconds from 1"),
    }
}

fn object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("must be a JSON object ({error})"))
}

fn sampling_values(text: &str) -> Result<SamplingDefaults, String> {
    let mut values = SamplingDefaults::default();
    for (name, value) in object(text)? {
        let within = |range: std::ops::RangeInclusive<f64>| {
            value.as_f64().filter(|value| range.contains(value)).ok_or(format!("{name} cannot be {value}"))
        };
        match name.as_str() {
            "temperature" => values.temperature = Some(within(0.0..=f64::MAX)?),
            "top_k" => values.top_k = Some(within(-1.0..=u32::MAX.into())? as i64),
            "top_p" => values.top_p = Some(within(0.0..=1.0)?),
            "min_p" => values.min_p = Some(within(0.0..=1.0)?),
            "repetition_penalty" => values.repetition_penalty = Some(within(f64::MIN_POSITIVE..=f64::MAX)?),
            _ => return Err(format!("it takes temperature, top_k, top_p, min_p and repetition_penalty, not {name}")),
        }
    }
    Ok(values)
}

#[derive(Args)]
pub struct Flags {
    /// A hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, a folder or a GGUF file; of a model or a LoRA adapter
    #[arg(long, env, help_heading = "Model", value_name = "MODEL")]
    pub model_id: Option<String>,
    /// What requests call the model; any other `model` then gets a 404; repeatable [default: --model-id]
    #[arg(long, env, help_heading = "Model", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub served_model_name: Vec<String>,
    /// If --model-id is a LoRA adapter, its base [default: the one that it names]
    #[arg(long, env = "SHARDLINE_BASE_MODEL", help_heading = "Model", value_name = "MODEL")]
    base_model: Option<String>,
    /// The hub branch, tag or commit, or an output folder's checkpoint-N [default: main, or the newest]
    #[arg(long, env, help_heading = "Model")]
    revision: Option<String>,
    /// Refuse to start unless the checkpoint is for this task; repeatable [default: whatever its files say]
    #[arg(long, env = "SHARDLINE_TASK", help_heading = "Model", value_parser = Task::FLAG_VALUES)]
    task: Vec<String>,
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
    /// Variables for the chat template, such as `{"enable_thinking": false}`. A request's own win
    #[arg(long, env, help_heading = "Model", value_name = "JSON", value_parser = object)]
    default_chat_template_kwargs: Option<Map<String, Value>>,
    /// Read tool calls in this format, and not in the one that the chat template shows. vLLM's names work too
    #[arg(long, env, help_heading = "Model", value_name = "NAME")]
    tool_call_parser: Option<String>,
    /// Read reasoning in this format, and not in the one that the chat template shows. vLLM's names work too
    #[arg(long, env, help_heading = "Model", value_name = "NAME")]
    reasoning_parser: Option<String>,
    /// Run the Python code that comes with a model whose architecture transformers lacks
    #[arg(long, env, help_heading = "Model", value_parser = BoolishValueParser::new())]
    trust_remote_code: bool,
    /// Settings that replace those in the checkpoint's config.json; repeatable
    #[arg(long, env, help_heading = "Model", value_name = "JSON", value_parser = object)]
    hf_overrides: Vec<Map<String, Value>>,
    /// How --rope-factor stretches the positions [default: linear]
    #[arg(long, env, help_heading = "Model", value_parser = ["linear", "dynamic"])]
    rope_scaling: Option<String>,
    /// Stretch the model's context by this factor [default: 1]
    #[arg(long, env, help_heading = "Model", value_parser = factor)]
    rope_factor: Option<f64>,

    /// Adapters that requests can name: a comma list of PATH, ID=PATH or ID=HUB_ID@REVISION; repeatable
    #[arg(long, env, help_heading = "Adapters", value_name = "LIST")]
    pub lora_adapters: Vec<String>,
    #[arg(skip)]
    pub adapters: Vec<(String, AdapterSource)>,
    /// Serve the routes that load adapters and weights, and that pause the server
    #[arg(long, env, help_heading = "Adapters", value_parser = BoolishValueParser::new())]
    enable_adapter_api: bool,
    /// Room for the tokens that an adapter adds [default: what the given ones need; 256 with --enable-adapter-api]
    #[arg(long, env, help_heading = "Adapters", value_name = "N", value_parser = value_parser!(u32).range(0..=1 << 20))]
    max_added_tokens: Option<u32>,
    /// Beyond this, idle adapters are unloaded until their next use [default: from free memory]
    #[arg(long, env, help_heading = "Adapters", value_name = "MIB")]
    max_adapter_memory: Option<u32>,

    /// Take the image processor from this hub id or folder
    #[arg(long, env, help_heading = "Images", value_name = "MODEL")]
    processor: Option<String>,
    /// Fetch images and videos from private, loopback and link-local addresses too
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
    /// In one request
    #[arg(long, env, help_heading = "Images", value_name = "N", default_value = "4")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(0..=256))]
    max_videos: usize,
    /// Of one video's file
    #[arg(long, env, help_heading = "Images", value_name = "BYTES")]
    #[arg(default_value = "134217728", value_parser = at_least(1))]
    max_video_bytes: usize,
    /// In one video's file
    #[arg(long, env, help_heading = "Images", value_name = "N", default_value = "18000")]
    max_video_frames: u32,
    /// Of all frames that are taken from one video, before the processor scales them
    #[arg(long, env, help_heading = "Images", value_name = "N", default_value = "120000000")]
    max_video_pixels: u64,

    /// What to compute on [default: cuda if torch finds a GPU, else cpu]
    #[arg(long, env = "SHARDLINE_DEVICE", help_heading = "Device", value_parser = ["cpu", "cuda"])]
    device: Option<String>,
    /// Of the weights and the cache [default: the checkpoint's; on a GPU, 16 bits]
    #[arg(long, env, help_heading = "Device", value_parser = ["float32", "float16", "bfloat16"])]
    dtype: Option<String>,
    /// Quantize 16-bit weights as they load: int8 or int4. A quantized checkpoint needs no flag
    #[arg(long, env, help_heading = "Device", value_name = "FORMAT")]
    quantize: Option<String>,
    /// Quantize a vision tower's linear layers as they load, which --quantize leaves alone
    #[arg(long, env, help_heading = "Device", value_parser = ["int8", "int4"])]
    quantize_vision: Option<String>,
    /// Keep keys and values in 8 bits, on a GPU [default: --dtype]
    #[arg(long, env, help_heading = "Device", value_parser = ["fp8_e4m3fn", "fp8_e5m2"])]
    kv_cache_dtype: Option<String>,
    /// The share of each GPU's memory to use [default: 1]
    #[arg(long, env, help_heading = "Device", value_name = "SHARE", value_parser = fraction)]
    cuda_memory_fraction: Option<f64>,
    /// The tokens per step to capture CUDA graphs for, as a comma list; 0 for none [default: up to the largest step]
    #[arg(long, env, help_heading = "Device", value_name = "SIZES", value_delimiter = ',')]
    cuda_graphs: Vec<u16>,
    /// On a GPU, give up some speed so that an answer depends on its request alone, as it always does on the CPU
    #[arg(long, env = "SHARDLINE_DETERMINISTIC", help_heading = "Device", value_parser = BoolishValueParser::new())]
    deterministic: bool,
    /// Use the reference back end: plain torch
    #[arg(long, env, help_heading = "Device", value_parser = BoolishValueParser::new())]
    disable_custom_kernels: bool,
    /// The CPU kernels' vector level [default: the highest that the CPU has; on Intel at most avx512-vnni]
    #[arg(long, env = "SHARDLINE_CPU_LEVEL", help_heading = "Device", value_name = "LEVEL")]
    #[arg(value_parser = ["portable", "avx2", "avx512", "avx512-vnni", "avx512-bf16", "neon"])]
    cpu_level: Option<String>,
    /// The CPU kernels' threads, up to one for each CPU in the process's affinity mask [default: the physical cores that the process may use]
    #[arg(long, env = "SHARDLINE_CPU_THREADS", help_heading = "Device", value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    cpu_threads: Option<usize>,

    /// Split the model over so many devices, on all hosts together [default: the GPUs or NUMA nodes that divide it]
    #[arg(long, env, help_heading = "Shards", value_name = "N", value_parser = value_parser!(u32).range(1..1000))]
    pub num_shard: Option<u32>,
    /// `false` is the same as --num-shard 1
    #[arg(long, env, help_heading = "Shards", value_parser = BoolishValueParser::new())]
    pub sharded: Option<bool>,
    /// The hosts that share the model
    #[arg(long, env, help_heading = "Shards", value_name = "N", default_value = "1")]
    #[arg(value_parser = value_parser!(u32).range(1..1000))]
    pub nnodes: u32,
    /// Which of them this is. Host 0 serves HTTP
    #[arg(long, env, help_heading = "Shards", value_name = "N", default_value = "0")]
    pub node_rank: u32,
    /// Where the other hosts reach host 0
    #[arg(long, env, help_heading = "Shards", value_name = "HOST", default_value = "localhost")]
    pub master_addr: String,
    /// The port that host 0 waits for them on
    #[arg(long, env, help_heading = "Shards", value_name = "PORT", default_value = "29500")]
    pub master_port: u16,

    /// Draft up to so many tokens a step; 0 turns all drafts off. The answers stay the same [default: 8 with
    /// --draft-model, 3 if the checkpoint has a multi-token prediction head, else 7 for a native family without
    /// recurrent layers on the CPU kernels, else 0]
    #[arg(long, env, help_heading = "Generation", value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(0..=32))]
    speculate: Option<usize>,
    /// Draft with a smaller model of the same tokenizer, by folder or hub id; or `self`, for a 4-bit copy of the model
    #[arg(long, env = "SHARDLINE_DRAFT_MODEL", help_heading = "Generation", value_name = "MODEL")]
    draft_model: Option<String>,
    /// Reuse the keys and values of prompts that start alike
    #[arg(long, env, help_heading = "Generation", default_value = "true", action = ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new())]
    prefix_caching: bool,
    /// With auto, the sampling values in the checkpoint's generation_config.json are the defaults on the /v1 routes
    #[arg(long, env, help_heading = "Generation", value_name = "SOURCE", default_value = "auto")]
    #[arg(value_parser = ["auto", "none", "vllm"])]
    generation_config: String,
    /// Sampling values that replace those defaults, such as `{"temperature": 0.6}`
    #[arg(long, env, help_heading = "Generation", value_name = "JSON", value_parser = sampling_values)]
    override_generation_config: Option<SamplingDefaults>,
    /// Report logprobs after the penalties, the temperature and the filters, or as the model gives them
    #[arg(long, env, help_heading = "Generation", value_name = "MODE", default_value = "processed_logprobs")]
    #[arg(value_parser = ["processed_logprobs", "raw_logprobs"])]
    logprobs_mode: String,
    /// Refuse grammars, response formats and forced tool calls, and leave strict tools unconstrained
    #[arg(long, env, help_heading = "Generation", value_parser = BoolishValueParser::new())]
    disable_grammar_support: bool,
    /// The share of the vocabulary that a watermark favours at each token
    #[arg(long, env, help_heading = "Generation", value_name = "SHARE", default_value = "0.5", value_parser = fraction)]
    watermark_gamma: f64,
    /// What a watermark adds to their logits
    #[arg(long, env, help_heading = "Generation", value_name = "BIAS", default_value = "2.0", value_parser = bias)]
    watermark_delta: f32,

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
    /// Shrink those chunks while others decode, toward this gap between tokens; also auto or off [default: auto]
    #[arg(long, env, help_heading = "Budgets", value_name = "MS", value_parser = token_gap)]
    target_token_gap: Option<TokenGap>,
    /// The size of the key-value cache [default: from free memory]
    #[arg(long, env, help_heading = "Budgets", value_name = "N", value_parser = at_least(2))]
    max_batch_total_tokens: Option<usize>,
    /// Requests in one step [default: --max-concurrent-requests]
    #[arg(long, env, help_heading = "Budgets", value_name = "N", value_parser = at_least(1))]
    pub max_batch_size: Option<usize>,

    /// Requests open at once; more get a 429
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "128", value_parser = at_least(1))]
    pub max_concurrent_requests: usize,
    /// Further requests that wait and get no 429 [default: 0; 16384 with --enable-adapter-api]
    #[arg(long, env, help_heading = "Limits", value_name = "N", value_parser = at_least(0))]
    max_queued_requests: Option<usize>,
    /// Stop strings in a request, and likewise stop tokens
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "64")]
    max_stop_sequences: usize,
    /// Of one stop string
    #[arg(long, env, help_heading = "Limits", value_name = "BYTES", default_value = "4096")]
    max_stop_bytes: usize,
    /// Likeliest tokens that a request may ask to see
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "20", value_parser = at_least(0))]
    max_top_n_tokens: usize,
    /// Tokens in a `logit_bias`
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "8192")]
    max_logit_bias: usize,
    /// Prompts in one /v1/completions or /vertex request [default: 32; 16384 with --enable-adapter-api]
    #[arg(long, env, help_heading = "Limits", value_name = "N", value_parser = at_least(1))]
    max_client_batch_size: Option<usize>,
    /// Texts in one request to embed, rerank or classify
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "16384", value_parser = at_least(1))]
    max_embedding_inputs: usize,
    /// `best_of` on TGI's routes
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "2", value_parser = at_least(1))]
    max_best_of: usize,
    /// `n` and `best_of` on OpenAI's routes
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "128", value_parser = at_least(1))]
    max_choices: usize,
    /// In a conversation
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "10000", value_parser = at_least(1))]
    max_messages: usize,
    /// In a request
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "512")]
    max_tools: usize,
    /// Of a request's body
    #[arg(long, env, help_heading = "Limits", value_name = "BYTES", default_value = "33554432")]
    payload_limit: usize,
    /// The nesting of a body, and of a schema that it holds as a string
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "100")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(4..=127))]
    max_json_depth: usize,
    /// In a body, apart from token ids; a tenth as many in one list or object
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "200000", value_parser = at_least(1000))]
    max_json_values: usize,
    /// For all open requests in the router, from their bodies to their answers; one request may have half [default: 1024]
    #[arg(long, env, help_heading = "Limits", value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    max_request_memory: Option<u32>,
    /// Of a schema or a regex, or of all tools' schemas if a call is required
    #[arg(long, env, help_heading = "Limits", value_name = "BYTES", default_value = "1048576")]
    max_grammar_bytes: usize,
    /// Of compiling a grammar; the limits on its work for each token are in proportion
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "1000000", value_parser = at_least(1000))]
    max_grammar_cost: usize,
    /// Instructions that the chat template may run for one conversation
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "20000000")]
    max_template_steps: u64,
    /// For a client to send its headers, to send its body, and to read on when its connection is full
    #[arg(long, env, help_heading = "Limits", value_name = "SECONDS", default_value = "120")]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    client_timeout: u32,
    /// For the responses that `previous_response_id` continues; the least recently used are dropped, and 0 stores none
    #[arg(long, env, help_heading = "Limits", value_name = "MIB", default_value = "256")]
    max_response_memory: u32,
    /// Requests of a similar size that are tokenized at once, or half as many over 64 KiB; likewise for compiling grammars
    #[arg(long, env, help_heading = "Limits", value_name = "N", default_value = "2", value_parser = at_least(1))]
    validation_workers: usize,

    /// The IP address to listen on, or localhost; anything else, such as a container's name, means 0.0.0.0
    #[arg(long, env, help_heading = "Network", default_value = "0.0.0.0")]
    pub hostname: String,
    /// 0 takes any free port, which the log names
    #[arg(long, short, env, help_heading = "Network", default_value = "3000")]
    pub port: u16,
    /// Serve /metrics on this port too
    #[arg(long, env, help_heading = "Network", value_name = "PORT")]
    pub prometheus_port: Option<u16>,
    /// Send traces to this OpenTelemetry collector, over gRPC
    #[arg(long, env, help_heading = "Network", value_name = "URL")]
    pub otlp_endpoint: Option<String>,
    /// The service that traces name
    #[arg(
        long,
        env,
        help_heading = "Network",
        value_name = "NAME",
        default_value = "text-generation-inference.router"
    )]
    pub otlp_service_name: String,
    /// What the x-compute-type header says [default: cpu, or gpu+optimized]
    #[arg(long, env, help_heading = "Network", value_name = "NAME")]
    compute_type: Option<String>,
    /// Set by a container image.
    #[arg(long, env, hide = true)]
    docker_label: Option<String>,
    /// Require `Authorization: Bearer KEY` on every POST; /v1/messages also takes `x-api-key: KEY`
    #[arg(long, env, help_heading = "Network", value_name = "KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// Keys that share the server fairly, each with a label for the metrics: a comma list of LABEL=KEY; repeatable
    #[arg(long, env, help_heading = "Network", value_name = "LIST", hide_env_values = true)]
    pub api_keys: Vec<String>,
    #[arg(skip)]
    pub keys: Vec<ApiKey>,
    /// Give every client OpenAI's error object under /v1/, which TGI's clients cannot read
    #[arg(long, env, help_heading = "Network", value_parser = BoolishValueParser::new())]
    openai_errors: bool,
    /// An origin that browsers may call from; repeatable [default: any]
    #[arg(long, env, help_heading = "Network", value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    cors_allow_origin: Vec<String>,

    /// How long open requests may take after SIGTERM
    #[arg(long, short, env, help_heading = "Process", value_name = "SECONDS", default_value = "90")]
    graceful_termination_timeout: u32,
    /// Give up once so many restarts of a lost shard have failed in a row; 0 never restarts one
    #[arg(long, env, help_heading = "Process", value_name = "N", default_value = "3")]
    pub max_shard_restarts: u32,
    /// A shard that takes longer over one step counts as lost
    #[arg(long, env, help_heading = "Process", value_name = "SECONDS", default_value = "300")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    step_timeout: u32,
    /// The prefix of the shard's private socket folder [default: shardline in the temporary folder]
    #[arg(long, env, help_heading = "Process", value_name = "PATH")]
    pub shard_uds_path: Option<PathBuf>,
    /// Log one JSON object a line
    #[arg(long, env, help_heading = "Process", value_parser = BoolishValueParser::new())]
    pub json_output: bool,
    /// Private to the Python API: serve it alone, on a Unix socket, until standard input ends.
    #[arg(long, hide = true)]
    pub embedded: bool,
}

impl Flags {
    /// `None` leaves the choice to the first shard.
    pub fn shards(&self) -> Option<u32> {
        self.num_shard.or((self.sharded == Some(false)).then_some(1))
    }

    pub fn step_timeout(&self) -> Duration {
        Duration::from_secs(self.step_timeout.into())
    }

    pub fn shutdown_timeout(&self) -> Duration {
        Duration::from_secs(self.graceful_termination_timeout.into())
    }

    /// The answers that a trainer asks for at once, if one may be a client.
    fn trainer_batch(&self) -> usize {
        if self.enable_adapter_api && !self.embedded { 16384 } else { 0 }
    }

    fn limits(&self) -> Limits {
        let limit = |max, flag| Limit { max, flag };
        Limits {
            body_bytes: limit(self.payload_limit, "--payload-limit"),
            json_depth: limit(self.max_json_depth, "--max-json-depth"),
            json_values: limit(self.max_json_values, "--max-json-values"),
            prompts: limit(
                self.max_client_batch_size.unwrap_or(self.trainer_batch().max(32)),
                "--max-client-batch-size",
            ),
            pooled_inputs: limit(self.max_embedding_inputs, "--max-embedding-inputs"),
            choices: limit(self.max_choices, "--max-choices"),
            best_of: limit(self.max_best_of, "--max-best-of"),
            messages: limit(self.max_messages, "--max-messages"),
            tools: limit(self.max_tools, "--max-tools"),
            stops: limit(self.max_stop_sequences, "--max-stop-sequences"),
            stop_bytes: limit(self.max_stop_bytes, "--max-stop-bytes"),
            top_tokens: limit(self.max_top_n_tokens, "--max-top-n-tokens"),
            biases: limit(self.max_logit_bias, "--max-logit-bias"),
            grammar_bytes: limit(self.max_grammar_bytes, "--max-grammar-bytes"),
            grammars: !self.disable_grammar_support,
            grammar_cost: limit(self.max_grammar_cost, "--max-grammar-cost"),
            template_steps: self.max_template_steps,
            client_timeout: Duration::from_secs(self.client_timeout.into()),
        }
    }

    pub fn settings(&self) -> Settings {
        Settings {
            model_id: self.model_id.clone().unwrap_or_default(),
            served_model_names: self.served_model_name.clone(),
            expected_tasks: self.task.clone(),
            budgets: budget::BudgetFlags {
                max_total_tokens: self.max_total_tokens,
                max_input_tokens: self.max_input_tokens.or(self.max_input_length),
                max_batch_prefill_tokens: self.max_batch_prefill_tokens,
                max_batch_total_tokens: self.max_batch_total_tokens,
                max_batch_size: self.max_batch_size,
                max_concurrent_requests: self.max_concurrent_requests,
            },
            limits: self.limits(),
            validation_workers: self.validation_workers,
            // Nobody watches the Python API's tokens arrive.
            token_gap: self.target_token_gap.unwrap_or(if self.embedded {
                TokenGap::Unlimited
            } else {
                TokenGap::Auto
            }),
            speculate: self.speculate,
            prefix_caching: self.prefix_caching,
            parsers: ParserFlags {
                tool_calls: self.tool_call_parser.clone(),
                reasoning: self.reasoning_parser.clone(),
            },
            // The Python API's `SamplingParams` has defaults of its own.
            generation_config: self.generation_config == "auto" && !self.embedded,
            sampling_overrides: self.override_generation_config.unwrap_or_default(),
            template_variables: self.default_chat_template_kwargs.clone().unwrap_or_default(),
            raw_logprobs: self.logprobs_mode == "raw_logprobs",
            watermark: Watermark { gamma: self.watermark_gamma, delta: self.watermark_delta },
            step_timeout: self.step_timeout(),
            embedded: self.embedded,
            adapters: self.adapters.clone(),
            adapter_api: self.enable_adapter_api,
            max_added_tokens: self.max_added_tokens.unwrap_or(if self.enable_adapter_api { 256 } else { 0 }),
            max_queued_requests: self.max_queued_requests.unwrap_or(self.trainer_batch()),
            max_adapter_bytes: self.max_adapter_memory.map(|mebibytes| u64::from(mebibytes) << 20),
            images: ImageLimits {
                max_count: self.max_images,
                max_bytes: self.max_image_bytes,
                max_pixels: self.max_image_pixels,
                allow_private_urls: self.allow_private_image_urls,
                max_videos: self.max_videos,
                max_video_bytes: self.max_video_bytes,
                max_video_frames: self.max_video_frames,
                max_video_pixels: self.max_video_pixels,
            },
            max_encoded_image_bytes: self.max_image_memory.map(|mebibytes| u64::from(mebibytes) << 20),
            // The Python API's one client holds all of its prompts and answers anyway.
            max_request_bytes: match self.max_request_memory {
                None if self.embedded => usize::MAX,
                mebibytes => (mebibytes.unwrap_or(1024) as usize) << 20,
            },
            max_connections: resources::files_for_clients(),
            max_response_bytes: (self.max_response_memory as usize) << 20,
            // The Python API reads TGI's errors.
            openai_errors: self.openai_errors && !self.embedded,
            api_keys: self.keys.clone(),
            cors_allow_origins: self.cors_allow_origin.clone(),
            compute_type: self.compute_type.clone(),
            docker_label: self.docker_label.clone(),
        }
    }

    /// For `shardline/cli.py`.
    pub fn shard_arguments(&self) -> Vec<String> {
        let graphs: Vec<_> = self.cuda_graphs.iter().map(u16::to_string).collect();
        let overrides: Map<_, _> =
            self.hf_overrides.iter().flatten().map(|(key, value)| (key.clone(), value.clone())).collect();
        let options = [
            ("model-id", self.model_id.clone()),
            ("base-model", self.base_model.clone()),
            ("revision", self.revision.clone()),
            ("huggingface-hub-cache", self.huggingface_hub_cache.clone()),
            ("tokenizer", self.tokenizer.clone()),
            ("tokenizer-config-path", self.tokenizer_config_path.clone()),
            ("processor", self.processor.clone()),
            ("chat-template", self.chat_template.clone()),
            ("hf-overrides", (!overrides.is_empty()).then(|| Value::from(overrides).to_string())),
            ("rope-scaling", self.rope_scaling.clone()),
            (
                "rope-factor",
                self.rope_factor.or(self.rope_scaling.as_ref().and(Some(1.0))).map(|factor| factor.to_string()),
            ),
            ("device", self.device.clone()),
            ("dtype", self.dtype.clone()),
            ("cpu-level", self.cpu_level.clone()),
            ("cpu-threads", self.cpu_threads.map(|threads| threads.to_string())),
            ("quantize", self.quantize.clone()),
            ("quantize-vision", self.quantize_vision.clone()),
            ("draft-model", self.draft_model.clone()),
            ("kv-cache-dtype", self.kv_cache_dtype.clone()),
            ("cuda-memory-fraction", self.cuda_memory_fraction.map(|fraction| fraction.to_string())),
            ("cuda-graphs", (!graphs.is_empty()).then(|| graphs.join(","))),
        ];
        let switches = [
            ("--trust-remote-code", self.trust_remote_code),
            ("--disable-custom-kernels", self.disable_custom_kernels),
            ("--deterministic", self.deterministic),
            ("--no-drafts", self.speculate == Some(0)),
        ];
        let options = options.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
        options.chain(switches.into_iter().filter(|(_, on)| *on).map(|(name, _)| name.into())).collect()
    }
}
