"""What the architectures share in turning a GGUF file's metadata into a config, and its tensors into transformers'."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from gguf import GGMLQuantizationType

from shardline.checkpoint.gguf.header import Metadata
from shardline.checkpoint.gguf.tensor import GgufTensor
from shardline.quantization.stored import StoredTensor

Config = dict[str, Any]
SLIDING, FULL = "sliding_attention", "full_attention"

_IN_LAYER = re.compile(r"blk\.([0-9]+)\.(.+)")
_PROJECTIONS = ("gate", "up", "down")
# A `*` stands for an expert's number. A key with an ending is a parameter that transformers gives a name of its own.
_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{name}_exps": f"mlp.experts.*.{name}_proj" for name in (*_PROJECTIONS, "gate_up")},
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in _PROJECTIONS},
}


class Unsupported(Exception):
    """Names a variant of an architecture that has no native family."""


@dataclass
class GgufModel:
    """An architecture's function edits its `tensors` and `names`, and gives the config."""

    metadata: Metadata  # within the architecture
    tensors: dict[str, GgufTensor]
    read_now: Callable[[GgufTensor], torch.Tensor]  # a small one, before the file is downloaded
    names: dict[str, str] = field(default_factory=_NAMES.copy)

    @property
    def layers(self) -> int:
        """Without those for multi-token prediction."""
        count = self.metadata.size("block_count") - self.metadata.size("nextn_predict_layers", 0)
        if not 0 < count <= len(self.tensors):
            raise ValueError(f"it has {len(self.tensors)} tensors for {count} layers")
        return count

    @property
    def hidden_size(self) -> int:
        return self.metadata.size("embedding_length")

    @property
    def heads(self) -> int:
        return self.metadata.size("attention.head_count")

    @property
    def kv_heads(self) -> int:
        return self.metadata.size("attention.head_count_kv", self.heads)

    @property
    def head_size(self) -> int:
        return self.metadata.size("attention.key_length", self.hidden_size // self.heads)

    @property
    def eps(self) -> float:
        """The converter chooses its key by the config's name for it, whatever the kind of norm."""
        stated = self.metadata.optional("attention.layer_norm_epsilon", float)
        return self.metadata.get("attention.layer_norm_rms_epsilon", float, stated)

    def config(self, model_type: str, **settings: Any) -> Config:
        """What nearly all families have, with their own `settings` over it. `...` removes one."""
        if (context := self.metadata.get("context_length", int)) < 2 or not self.head_size:
            raise ValueError(f"it has {context} positions, and heads of {self.head_size} values")
        usual = {
            "model_type": model_type,
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "hidden_size": self.hidden_size,
            "intermediate_size": self.metadata.size("feed_forward_length", 0) or ...,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "max_position_embeddings": context,
            "rms_norm_eps": self.eps,
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": self.has("attn_q.bias") or self.has("attn_qkv.bias"),
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }
        return {key: value for key, value in (usual | settings).items() if value is not ...}

    def expert_count(self) -> int:
        count, tensor = self.metadata.size("expert_count"), self.first("ffn_down_exps.weight")
        if count != tensor.shape[0]:
            raise ValueError(f"{tensor.name} does not hold {count} experts")
        return count

    def layer_types(self, period: int) -> list[str]:
        """Unless the file has a pattern of its own, the last of each `period` layers has no sliding window."""
        if not self.metadata.size("attention.sliding_window", 0):
            return [FULL] * self.layers
        pattern = self.metadata.get("attention.sliding_window_pattern", object, period)
        if isinstance(pattern, int):
            pattern = [not pattern or (index + 1) % pattern for index in range(self.layers)]
        else:
            pattern = self.metadata.sizes("attention.sliding_window_pattern", self.layers)
        return [SLIDING if slides else FULL for slides in pattern[: self.layers]]

    def in_layers(self, *names: str) -> list[str]:
        """The whole names of those tensors or modules, in all layers."""
        own = ((name, found[2]) for name in self.tensors if (found := _IN_LAYER.fullmatch(name)))
        return [name for name, end in own if end in names or end.rpartition(".")[0] in names]

    def has(self, name: str, layer: int | None = None) -> bool:
        return bool(self.in_layers(name)) if layer is None else f"blk.{layer}.{name}" in self.tensors

    def first(self, name: str) -> GgufTensor:
        if not (found := self.in_layers(name)):
            raise ValueError(f"no layer has {name}")
        return self.tensors[found[0]]

    def edit(self, change: Callable[[GgufTensor], GgufTensor], *names: str) -> None:
        for name in self.in_layers(*names):
            self.tensors[name] = change(self.tensors[name])

    def split(self, module: str, parts: Mapping[str, torch.Tensor]) -> None:
        """Into modules of those rows."""
        for name in self.in_layers(module):
            whole = self.tensors.pop(name)
            if whole.shape[0] != sum(map(len, parts.values())):
                raise ValueError(f"{name} has {whole.shape[0]} rows")
            self.tensors |= {name.replace(module, part): whole.take(rows) for part, rows in parts.items()}

    def split_qkv(self, layers: range | list[int] | None = None) -> None:
        """The converter fuses them on request. Each layer's sizes show in its output projection."""
        for layer in range(self.layers) if layers is None else layers:
            for ending in ("weight", "bias"):
                if whole := self.tensors.pop(f"blk.{layer}.attn_qkv.{ending}", None):
                    kv = self._kv_size(layer)
                    parts = torch.arange(whole.shape[0]).split([whole.shape[0] - 2 * kv, kv, kv])
                    self.tensors |= {
                        f"blk.{layer}.attn_{name}.{ending}": whole.take(rows)
                        for name, rows in zip("qkv", parts, strict=True)
                    }

    def _kv_size(self, layer: int) -> int:
        head_size = self.tensors[f"blk.{layer}.attn_output.weight"].shape[1] // self.heads
        return head_size * self.metadata.sizes("attention.head_count_kv", self.layers, self.heads)[layer]

    def undo_rotary_pairs(self) -> None:
        """llama.cpp rotates neighbours in these families' heads, and transformers one value from each half."""

        def halves(tensor: GgufTensor) -> GgufTensor:
            return tensor.take(torch.arange(tensor.shape[0]).view(-1, self.head_size // 2, 2).mT.flatten())

        self.edit(halves, "attn_q", "attn_k")

    def undo_norm_offsets(self, *but: str) -> None:
        """These families store a norm's weights less one, and the converter adds it."""
        for name, tensor in self.tensors.items():
            if name.endswith("norm.weight") and not name.endswith(but):
                self.tensors[name] = tensor.computed(lambda weights: weights - 1)

    def drop_prediction_layers(self) -> None:
        unused = range(self.layers, self.metadata.size("block_count"))
        for name in [name for name in self.tensors if (found := _IN_LAYER.fullmatch(name)) and int(found[1]) in unused]:
            del self.tensors[name]

    def attach_factors(self) -> None:
        """NVFP4 has a tensor with each matrix's scale, and one for its inputs, which the back ends round otherwise."""
        for name, tensor in list(self.tensors.items()):
            if tensor.type == GGMLQuantizationType.NVFP4:
                module = name.removesuffix("weight")
                self.tensors.pop(f"{module}input_scale", None)
                # Gemma 4's learned scale for each expert has that name, and takes the factor in.
                is_learned = self.metadata.prefix == "gemma4." and "ffn_down_exps" in name
                if not is_learned and (factor := self.tensors.pop(f"{module}scale", None)):
                    if factor.shape != (tensor.shape[:-2] or (1,)):
                        raise ValueError(f"{factor.name} does not fit {name}")
                    self.tensors[name] = replace(tensor, factor=factor)

    def stored(self) -> Iterator[tuple[GgufTensor, StoredTensor]]:
        """By transformers' names, with experts one by one. A tensor without such a name keeps its own."""
        for name, tensor in self.tensors.items():
            found = _IN_LAYER.fullmatch(name)
            prefix, own = (f"layers.{found[1]}.", found[2]) if found else ("", name)
            module, _, ending = own.rpartition(".")
            if own in self.names:
                name = f"{prefix}{self.names[own]}.weight"
            elif module in self.names and ending in ("weight", "bias"):
                name = f"{prefix}{self.names[module]}.{ending}"
            if ".*." not in name or len(tensor.shape) < 2:
                yield tensor, tensor.stored(name)
                continue
            for expert in range(tensor.shape[0]):
                yield (entry := tensor.entry(expert)), entry.stored(name.replace("*", str(expert)))
