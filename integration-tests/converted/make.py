"""Has llama.cpp's converter write the GGUF files in this folder. benchmarks/build-peer fetches its source.

PYTHONPATH=integration-tests:LLAMA_CPP:LLAMA_CPP/gguf-py python integration-tests/converted/make.py [NAME ...]
"""

import copy
import json
import logging
import sys
import tempfile
from pathlib import Path

import conversion
import gguf
import torch

import tiny
import tiny_gguf

# So that the converter's other layouts are covered too.
OPTIONS = {"mistral": {"fuse_qkv": True}, "qwen3.5-moe": {"fuse_gate_up_exps": True}}


def as_released(name, config):
    """The converter knows configs as their makers wrote them, not as transformers saves them now."""
    if name.startswith("granite4"):
        config["layer_types"] = ["attention" if kind == tiny_gguf.FULL else "mamba" for kind in config["layer_types"]]
    if name == "nemotron-h":
        del config["num_experts_per_tok"], config["n_routed_experts"], config["layers_block_type"]
        config |= {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3}
    return config


def convert(name, folder):
    tiny.save(tiny_gguf.model(name), folder)
    if name == "bert":
        tiny_gguf.word_pieces().save_pretrained(folder)
    if name in tiny_gguf.POOLED and (mode := tiny_gguf.POOLED[name][3]):
        (folder / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": "pooling"}]))
        (folder / "pooling").mkdir()
        (folder / "pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))
    if name == "qwen3-reranker":
        tokenizer = copy.deepcopy(tiny.tokenizer())
        tokenizer.add_tokens(["yes", "no"])
        tokenizer.save_pretrained(folder)
    config = as_released(name, json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    converter = conversion.get_model_class(config["architectures"][0])
    # It knows a tokenizer by a hash, and each family has its own kind. These have tiny ones.
    for own in (converter, getattr(converter, "Ministral3Model", converter)):
        own.get_vocab_base_pre = lambda *_: "gpt-2"
        own.set_vocab = own.set_vocab if name in ("bert", "roberta") else conversion.TextModel._set_vocab_gpt2
    converter.no_mtp = True
    options = {"model_name": name, "hparams": config if name == "nemotron-h" else None, **OPTIONS.get(name, {})}
    with torch.inference_mode():
        converter(folder, gguf.LlamaFileType.MOSTLY_Q8_0, tiny_gguf.path(name), eager=True, **options).write()


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name in sys.argv[1:] or tiny_gguf.MODELS | tiny_gguf.POOLED:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, name)).mkdir()
            convert(name, folder)
