"""llama.cpp's architectures that have a native family. Each is a function that undoes the converter's work."""

from collections.abc import Callable

from shardline.checkpoint.gguf.architectures import dense, encoders, experts, gemma, hybrids
from shardline.checkpoint.gguf.model import Config, GgufModel

ARCHITECTURES: dict[str, Callable[[GgufModel], Config]] = {
    "bert": encoders.bert,
    "deepseek2": experts.deepseek,
    "gemma-embedding": gemma.embedding_gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4moe": experts.glm4_moe,
    "gpt-oss": experts.gpt_oss,
    "gpt2": dense.gpt2,
    "granite": hybrids.granite,
    "granitehybrid": hybrids.granite,
    "granitemoe": hybrids.granite,
    "lfm2": hybrids.lfm2,
    "lfm2moe": hybrids.lfm2,
    "llama": dense.llama,
    "minimax-m2": experts.minimax_m2,
    "mistral3": dense.mistral3,
    "modern-bert": encoders.modern_bert,
    "nemotron_h": hybrids.nemotron_h,
    "nemotron_h_moe": hybrids.nemotron_h,
    "olmo2": dense.olmo,
    "phi2": dense.phi2,
    "phi3": dense.phi3,
    "qwen2": dense.qwen2,
    "qwen2vl": dense.qwen2,
    "qwen3": dense.qwen3,
    "qwen35": hybrids.qwen3_5,
    "qwen35moe": hybrids.qwen3_5,
    "qwen3moe": experts.qwen3_moe,
    "qwen3next": hybrids.qwen3_next,
    "qwen3vl": dense.qwen3,
    "qwen3vlmoe": experts.qwen3_moe,
    "smollm3": dense.smollm3,
}
