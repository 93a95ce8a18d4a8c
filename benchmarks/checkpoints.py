"""The checkpoints that both servers read: SmolLM2-135M, and random weights in the shapes of real models."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TITLES = {
    "small": "SmolLM2-135M",
    "large": "Qwen2.5-1.5B's shape",
    "dense": "Qwen3-0.6B's shape",
    "experts": "Qwen3-MoE at Granite 3.1 1B-A400M's sizes",
    "hybrid": "Qwen3.5-0.8B's shape",
}
# Those that transformers writes: each one's model type and sizes.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("qwen3", {
        "num_hidden_layers": 28, "intermediate_size": 3072,
        "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
    }),
    "experts": ("qwen3_moe", {
        "num_hidden_layers": 24, "num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "norm_topk_prob": True, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64,
    }),
    # Three gated delta layers to each attention layer.
    "hybrid": ("qwen3_5_text", {
        "num_hidden_layers": 24, "intermediate_size": 3584,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    }),
}  # fmt: skip
_QWEN_SIZES = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
}


def checkpoint(model: str, folder: Path) -> Path:
    """All but the small one have random weights and its tokenizer, and are written into `folder` once."""
    small = Path(snapshot_download(SMALL, allow_patterns=["*.json", "*.safetensors"]))
    if model == "small":
        return small
    if model in SHAPES:
        if not (folder / model).exists():
            _write_shape(model, small, folder / f"{model}.part").rename(folder / model)
        return folder / model
    large = folder / "large"
    if not (large / "config.json").exists():
        large.mkdir(parents=True, exist_ok=True)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(small / name, large / name)
        config = json.loads((small / "config.json").read_text()) | _QWEN_SIZES
        save_file(_random_weights(config), large / "model.safetensors")
        (large / "config.json").write_text(json.dumps(config))
    return large


def _write_shape(model: str, small: Path, folder: Path) -> Path:
    tokenizer, (model_type, sizes) = transformers.AutoTokenizer.from_pretrained(small), SHAPES[model]
    common = {"hidden_size": 1024, "max_position_embeddings": 32768, "tie_word_embeddings": True}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **common, **tokens, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _layer_shapes(config: dict[str, int]) -> dict[str, tuple[int, int]]:
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    attention = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
    mlp = {"gate": (wide, hidden), "up": (wide, hidden), "down": (hidden, wide)}
    blocks = {"self_attn": attention, "mlp": mlp}
    return {f"{block}.{name}_proj": shape for block, shapes in blocks.items() for name, shape in shapes.items()}


def weight_shapes(config: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """Of a Llama with a tied head."""
    hidden = config["hidden_size"]
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    for layer in range(config["num_hidden_layers"]):
        own = {**_layer_shapes(config), "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def _random_weights(config: dict[str, int]) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {
        name: (torch.randn(shape, generator=generator).mul_(0.02) if len(shape) == 2 else torch.ones(shape)).bfloat16()
        for name, shape in weight_shapes(config).items()
    }
