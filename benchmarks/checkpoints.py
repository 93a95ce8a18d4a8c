"""The two checkpoints that both servers read."""

import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TITLES = {"small": "SmolLM2-135M", "large": "Qwen2.5-1.5B's shape"}
_QWEN_SIZES = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
}


def checkpoint(model: str, folder: Path) -> Path:
    """The large one has random weights and the small one's tokenizer, and is written into `folder` once."""
    small = Path(snapshot_download(SMALL, allow_patterns=["*.json", "*.safetensors"]))
    if model == "small":
        return small
    large = folder / "large"
    if not (large / "config.json").exists():
        large.mkdir(parents=True, exist_ok=True)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(small / name, large / name)
        config = json.loads((small / "config.json").read_text()) | _QWEN_SIZES
        save_file(_random_weights(config), large / "model.safetensors")
        (large / "config.json").write_text(json.dumps(config))
    return large


def sizes_of(folder: Path) -> dict[str, int]:
    config = json.loads((folder / "config.json").read_text())
    return {name: config[name] for name in _QWEN_SIZES}


def layer_shapes(config: dict[str, int]) -> dict[str, tuple[int, int]]:
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    attention = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
    mlp = {"gate": (wide, hidden), "up": (wide, hidden), "down": (hidden, wide)}
    blocks = {"self_attn": attention, "mlp": mlp}
    return {f"{block}.{name}_proj": shape for block, shapes in blocks.items() for name, shape in shapes.items()}


def _random_weights(config: dict[str, int]) -> dict[str, torch.Tensor]:
    generator, hidden = torch.Generator().manual_seed(0), config["hidden_size"]
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    for layer in range(config["num_hidden_layers"]):
        own = {**layer_shapes(config), "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    return {
        f"model.{name}.weight": (
            torch.randn(shape, generator=generator).mul_(0.02) if len(shape) == 2 else torch.ones(shape)
        ).bfloat16()
        for name, shape in shapes.items()
    }
