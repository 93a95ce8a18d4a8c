//! What becomes of each of vLLM's flags. One that has our name and our values needs no entry.

use Handling::{Maps, Needless, Only, Refused, Sets};
use Takes::{List, Nothing, Value};

use super::values::{self, Convert};

#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    Nothing,
    Value,
    List,
}

#[derive(Clone, Copy)]
pub enum Handling {
    /// To this flag of ours.
    Maps(&'static str, Convert),
    /// A switch that stands for these words of ours.
    Sets(&'static str),
    Needless(&'static str),
    /// With the reason and the remedy.
    Refused(&'static str, &'static str),
    /// Needless with one of these values, and refused with any other.
    Only(&'static [&'static str], &'static str, &'static str),
}

#[derive(Clone, Copy)]
pub struct Flag {
    pub name: &'static str,
    pub takes: Takes,
    pub handling: Handling,
}

pub const SHORT: [(&str, &str); 11] = [
    ("-tp", "tensor-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-dcp", "decode-context-parallel-size"),
    ("-ep", "enable-expert-parallel"),
    ("-q", "quantization"),
    ("-n", "nnodes"),
    ("-r", "node-rank"),
    ("-sc", "speculative-config"),
    ("-cc", "compilation-config"),
    ("-O", "optimization-level"),
];

const REMOVE: &str = "Remove the flag";
const KERNELS: Handling = Needless("kernels and CUDA graphs are chosen for the device and the model");
const ADAPTERS: Handling = Needless("adapters of any rank and number are always served");
const CACHE: Handling = Needless("the KV cache has pages of 32 tokens, and a preempted request is recomputed");
const CHUNKS: Handling = Needless("prompts are always prefilled in chunks, short prompts first");
const SHARDS: Handling = Needless("the launcher starts the shards, and every layer is split by tensor parallelism");
const LOG: Handling = Needless("the log has one line for each request, without its text; LOG_LEVEL sets how much");
const ENCODER: Handling = Needless("encoded images are kept within --max-image-memory");
const AHEAD: Handling = Needless("a step is scheduled while the one before it runs");
const DRAFTS: Handling = Needless("drafts change no answer, and --draft-model and --speculate choose them");
const ROUTER: Handling = Needless("one router serves all connections, on several threads");
const NO_CODE: Handling = Refused("the server loads no plug-ins", REMOVE);
const NO_TLS: Handling = Refused("the server does not speak TLS", "Put a proxy that does in front of it");

/// The names in an entry are separated by spaces.
pub const FLAGS: &[(&str, Takes, Handling)] = &[
    ("model", Value, Maps("model-id", values::same)),
    ("served-model-name", List, Maps("served-model-name", values::same)),
    ("host", Value, Maps("hostname", values::host)),
    ("api-key", List, Maps("api-key", values::api_keys)),
    ("allowed-origins", Value, Maps("cors-allow-origin", values::json_list)),
    ("otlp-traces-endpoint", Value, Maps("otlp-endpoint", values::same)),
    ("download-dir", Value, Maps("huggingface-hub-cache", values::same)),
    ("max-model-len", Value, Maps("max-total-tokens", values::context_length)),
    ("max-num-seqs", Value, Maps("max-batch-size", values::same)),
    ("max-num-batched-tokens", Value, Maps("max-batch-prefill-tokens", values::count)),
    ("max-logprobs", Value, Maps("max-top-n-tokens", values::max_logprobs)),
    ("tensor-parallel-size", Value, Maps("num-shard", values::same)),
    ("nnodes", Value, Maps("nnodes", values::same)),
    ("node-rank", Value, Maps("node-rank", values::same)),
    ("gpu-memory-utilization", Value, Maps("cuda-memory-fraction", values::same)),
    ("device", Value, Maps("device", values::unless_auto)),
    ("dtype", Value, Maps("dtype", values::dtype)),
    ("kv-cache-dtype", Value, Maps("kv-cache-dtype", values::kv_cache_dtype)),
    ("quantization", Value, Maps("quantize", values::quantization)),
    ("hf-overrides", Value, Maps("hf-overrides", values::same)),
    ("rope-scaling", Value, Maps("rope-scaling", values::rope_scaling)),
    ("rope-theta", Value, Maps("hf-overrides", values::rope_theta)),
    ("override-generation-config", Value, Maps("override-generation-config", values::same)),
    ("default-chat-template-kwargs", Value, Maps("default-chat-template-kwargs", values::same)),
    ("lora-modules", List, Maps("lora-adapters", values::lora_modules)),
    ("limit-mm-per-prompt", Value, Maps("max-images", values::media_limits)),
    ("speculative-config", Value, Maps("speculate", values::speculation)),
    ("cudagraph-capture-sizes cuda-graph-sizes", List, Maps("cuda-graphs", values::same)),
    ("enforce-eager", Nothing, Sets("--cuda-graphs 0")),
    ("language-model-only", Nothing, Sets("--max-images 0 --max-videos 0")),
    ("enable-prefix-caching", Nothing, Sets("--prefix-caching true")),
    ("no-enable-prefix-caching", Nothing, Sets("--prefix-caching false")),
    ("no-trust-remote-code", Nothing, Needless("it is the default")),
    ("enable-auto-tool-choice enable-reasoning", Nothing, Needless("tool calls and reasoning are always parsed")),
    ("exclude-tools-when-tool-choice-none", Nothing, Needless("the prompt then never has the tools")),
    ("chat-template-content-format", Value, Needless("the form of a message's content is learned from the template")),
    ("enable-lora fully-sharded-loras enable-tower-connector-lora", Nothing, ADAPTERS),
    ("max-loras max-lora-rank max-cpu-loras lora-dtype lora-extra-vocab-size", Value, ADAPTERS),
    ("seed", Value, Needless("a request's own seed decides its tokens, and one without a seed gets a random one")),
    ("scheduling-policy", Value, Needless("a request's priority is always obeyed")),
    ("enable-chunked-prefill disable-chunked-mm-input", Nothing, CHUNKS),
    ("max-num-partial-prefills max-long-partial-prefills long-prefill-token-threshold", Value, CHUNKS),
    ("async-scheduling disable-async-output-proc", Nothing, AHEAD),
    ("num-scheduler-steps", Value, AHEAD),
    ("speculative-model num-speculative-tokens ngram-prompt-lookup-max ngram-prompt-lookup-min", Value, DRAFTS),
    ("stream-interval", Value, Needless("each token is sent at once")),
    ("block-size swap-space prefix-caching-hash-algo preemption-mode", Value, CACHE),
    ("disable-hybrid-kv-cache-manager use-v2-block-manager", Nothing, CACHE),
    (
        "mamba-cache-mode mamba-cache-dtype mamba-ssm-cache-dtype mamba-block-size",
        Value,
        Needless("recurrent states need no setting"),
    ),
    ("attention-backend moe-backend compilation-config optimization-level model-impl", Value, KERNELS),
    ("max-seq-len-to-capture max-cudagraph-capture-size", Value, KERNELS),
    ("attention-config mm-encoder-attn-backend performance-mode", Value, KERNELS),
    ("disable-cascade-attn disable-custom-all-reduce enable-flashinfer-autotune", Nothing, KERNELS),
    ("guided-decoding-backend", Value, Needless("structured output always uses llguidance")),
    ("distributed-executor-backend all2all-backend max-parallel-loading-workers", Value, SHARDS),
    ("enable-expert-parallel enable-eplb enable-dbo worker-use-ray", Nothing, SHARDS),
    ("api-server-count tokenizer-pool-size", Value, ROUTER),
    ("disable-frontend-multiprocessing", Nothing, ROUTER),
    ("ignore-patterns", List, Needless("only the files that a start reads are fetched")),
    ("mm-processor-cache-gb mm-processor-cache-type mm-encoder-tp-mode", Value, ENCODER),
    ("disable-mm-preprocessor-cache skip-mm-profiling", Nothing, ENCODER),
    ("allowed-local-media-path", Value, Needless("a file: URL is always refused, so send the file as a data: URL")),
    ("safetensors-load-strategy model-loader-extra-config", Value, Needless("weights are always read piece by piece")),
    ("disable-log-requests enable-log-requests disable-log-stats disable-uvicorn-access-log", Nothing, LOG),
    ("enable-log-outputs log-error-stack use-tqdm-on-load", Nothing, LOG),
    ("uvicorn-log-level max-log-len disable-access-log-for-endpoints", Value, LOG),
    ("enable-prompt-tokens-details enable-request-id-headers", Nothing, Needless("responses always have that")),
    (
        "load-format",
        Value,
        Only(
            &["auto", "safetensors", "fastsafetensors", "pt", "hf", "mistral", "bitsandbytes", "gguf"],
            "the format of the weights is found from the checkpoint's files",
            REMOVE,
        ),
    ),
    (
        "tokenizer-mode config-format",
        Value,
        Only(&["auto", "hf", "slow", "mistral"], "the tokenizer and the config are read by transformers", REMOVE),
    ),
    ("runner", Value, Maps("task", values::unless_auto)),
    (
        "convert pooler-config override-pooler-config",
        Value,
        Refused("sentence-transformers' files decide the pooling", "Save the model with sentence-transformers"),
    ),
    (
        "pipeline-parallel-size decode-context-parallel-size prefill-context-parallel-size",
        Value,
        Only(&["1"], "a model is split by tensor parallelism alone", "Raise --tensor-parallel-size instead"),
    ),
    ("data-parallel-size", Value, Only(&["1"], "a server runs one copy of the model", "Start a server for each copy")),
    ("cpu-offload-gb", Value, Only(&["0"], "weights stay on the device", "Use --quantization int4, or more GPUs")),
    ("response-role", Value, Only(&["assistant"], "an answer always has that role", REMOVE)),
    ("config", Value, Refused("flags are not read from a file", "Give them on the command line")),
    ("hf-token", Value, Refused("other users can read a command line", "Set HF_TOKEN instead")),
    (
        "tokenizer-revision code-revision hf-config-path",
        Value,
        Refused("all files come from one --revision", "Use --tokenizer with a folder, or --hf-overrides"),
    ),
    (
        "kv-cache-memory-bytes num-gpu-blocks-override",
        Value,
        Refused("the KV cache is sized in tokens", "Use --max-batch-total-tokens"),
    ),
    ("calculate-kv-scales", Nothing, Refused("an 8-bit KV cache is not calibrated at run time", REMOVE)),
    ("disable-sliding-window", Nothing, Refused("a model's sliding windows are always used", "Use --max-model-len")),
    (
        "mm-processor-kwargs media-io-kwargs",
        Value,
        Refused("the processor's settings come from its files", "Give --processor a folder with changed ones"),
    ),
    ("allowed-media-domains", List, Refused("there is no list of domains to fetch from", "Use a firewall")),
    ("structured-outputs-config", Value, Refused("structured output has no settings", "Use --reasoning-parser alone")),
    (
        "return-tokens-as-token-ids enable-force-include-usage",
        Nothing,
        Refused("each request decides that", "Send the field that asks for it"),
    ),
    ("skip-tokenizer-init", Nothing, Refused("the router always has a tokenizer, and takes token ids too", REMOVE)),
    ("enable-prompt-embeds enable-mm-embeds", Nothing, Refused("a prompt cannot be given as embeddings", REMOVE)),
    ("trust-request-chat-template", Nothing, Refused("a request cannot bring a template", "Use --chat-template")),
    ("enable-sleep-mode", Nothing, Refused("the server keeps its memory for as long as it runs", REMOVE)),
    (
        "kv-transfer-config kv-events-config kv-offloading-size",
        Value,
        Refused("the KV cache never leaves the server", REMOVE),
    ),
    ("tool-server", Value, Refused("the server runs no tools itself", REMOVE)),
    ("tool-parser-plugin reasoning-parser-plugin worker-extension-cls middleware", Value, NO_CODE),
    ("logits-processors", List, NO_CODE),
    ("ssl-keyfile ssl-certfile ssl-ca-certs ssl-cert-reqs", Value, NO_TLS),
    (
        "allow-credentials allowed-methods allowed-headers",
        Value,
        Refused("only the origins that browsers may call from can be set", "Use --allowed-origins, or a proxy"),
    ),
    ("disable-fastapi-docs", Nothing, Refused("/docs is always served", "Block it in a proxy")),
    ("headless", Nothing, Refused("--node-rank says which hosts serve no HTTP", REMOVE)),
    ("default-mm-loras", Value, Refused("a request names its adapter", "Use --lora-modules")),
    ("video-pruning-rate", Value, Refused("the model reads all of a video's tokens", REMOVE)),
    ("uds root-path", Value, Refused("the routes are served on a TCP port, with no prefix", "Use a proxy for that")),
];
