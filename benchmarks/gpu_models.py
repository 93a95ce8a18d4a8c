"""Writes a checkpoint with a real model's shapes and random weights, without the network."""

from copy import deepcopy
from enum import StrEnum
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
import typer
from safetensors.torch import save_file

from workloads import WORDS


class Shape(StrEnum):
    LLAMA = "llama-3.1-8b"
    QWEN = "qwen2.5-vl-3b"
    EXPERTS = "qwen3-30b-a3b"
    HYBRID = "qwen3.5-9b"


DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VISION_TOKENS = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
SPECIAL = ["<unk>", "</s>", *VISION_TOKENS.values(), "<|video_pad|>"]
TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    f"{{{{ '{''.join(VISION_TOKENS.values())}' if part.type == 'image' else part.text }}}}"
    "{% endfor %}{% endif %}{% endfor %}"
)
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 2,
    "intermediate_size": 256,
    "vocab_size": 1000,
}


def configure(shape: Shape, small: bool) -> Any:
    text: dict[str, Any] = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 1}
    if shape == Shape.LLAMA:
        rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 8192}
        text |= {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
        text |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
        text |= {"rope_parameters": rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}, "rms_norm_eps": 1e-5}
        text |= SMALL | {"num_key_value_heads": 1} if small else {}
        return transformers.AutoConfig.for_model("llama", **text)
    if shape == Shape.EXPERTS:  # a quarter of its layers, so that transformers' copy fits on the GPU too
        text |= {"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 12, "head_dim": 128}
        text |= {"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 40960}
        text |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
        text |= SMALL | {"num_key_value_heads": 1, "num_experts": 12, "moe_intermediate_size": 32} if small else {}
        return transformers.AutoConfig.for_model("qwen3_moe", **text)
    if shape == Shape.HYBRID:
        text |= {"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32}
        text |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
        text |= {"linear_num_key_heads": 1 if small else 16, "linear_num_value_heads": 2 if small else 32}
        text |= SMALL | {"num_key_value_heads": 1, "num_hidden_layers": 4} if small else {}
        return transformers.AutoConfig.for_model("qwen3_5_text", **text)
    text |= {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 2, "max_position_embeddings": 128000}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048}
    ids = {f"{name}_token_id": SPECIAL.index(token) for name, token in (VISION_TOKENS | {"video": SPECIAL[-1]}).items()}
    if small:
        text |= SMALL
        vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 256}
    return transformers.AutoConfig.for_model(
        "qwen2_5_vl", text_config=text, vision_config=vision, tie_word_embeddings=True, **ids
    )


def tokenizer(size: int) -> Any:
    """One token a word, and a word for every id."""
    words = [*SPECIAL, *WORDS]
    words += (f"w{number}" for number in range(len(words), size))
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="</s>", chat_template=TEMPLATE
    )


def write(shape: Shape, folder: Path, small: bool = False) -> Any:
    """Gives transformers' model, on the device. A `small` one has two thin layers, for trying the commands out."""
    config = configure(shape, small)
    kind: Any = transformers.AutoModelForImageTextToText if shape == Shape.QWEN else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with DEVICE:
        model = kind.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    words = tokenizer(config.get_text_config().vocab_size)
    words.save_pretrained(folder)
    if shape == Shape.QWEN:
        transformers.Qwen2VLImageProcessor().save_pretrained(folder)
    return model


def write_fp8(model: Any, folder: Path) -> None:
    """A text model whose layers' matrices are FP8, with a scale for each output."""
    tensors = {}
    for name, values in model.state_dict().items():
        if name.endswith("_proj.weight"):
            scales = values.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max
            tensors[f"{name}_scale"], values = scales.cpu(), (values / scales).to(torch.float8_e4m3fn)
        tensors[name] = values.cpu()
    config = deepcopy(model.config)
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    tokenizer(config.vocab_size).save_pretrained(folder)


def main(shape: Shape, folder: Path, small: bool = False) -> None:
    write(shape, folder, small)


if __name__ == "__main__":
    typer.run(main)
