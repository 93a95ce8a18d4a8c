"""Stored tensor names, in every layout, to canonical ones such as `text.layers.3.attn.q.weight`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

# Left anywhere in a name by torch.compile, FSDP and activation checkpointing.
_INSERTED = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Put in front by DistributedDataParallel, DeepSpeed and peft.
_WRAPPERS = re.compile(r"(module\.|base_model\.model\.)*")
# transformers' own nesting, which depends on its version and on the class that was saved.
_NESTING = re.compile(r"((model|language_model|text_model|backbone|transformer|decoder|bert|roberta)\.)*")
_LAYER = re.compile(r"(?:layers|h|encoder\.layer)\.([0-9]+)\.(.+)")
_EXPERT = re.compile(r"(?<=\bexperts\.)[0-9]+(?=\.)")
# Buffers that older versions of transformers saved, and that follow from the config.
_DERIVED = re.compile(r"(^|\.)(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias|position_ids|token_type_ids)$")
_VISION = re.compile(
    r"(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision|vision_embedder|audio_tower"
    r"|embed_audio|layers\.\d+\.cross_attn\.(k_proj|v_proj|k_norm))\."
)


@dataclass(frozen=True)
class TensorNames:
    """A family's module names, and the canonical ones for them. A `*` stands for an expert's number."""

    outer: Mapping[str, str]
    block: Mapping[str, str]
    layers: str = "layers"
    transposed: bool = False  # a block's matrices are stored as [inputs, outputs]
    transposed_experts: bool = False  # only its experts' are
    experts_either_way: bool = False  # their shapes tell which
    interleaved_experts: bool = False  # in a fused tensor, the outputs of gate and up alternate

    def extended(self, block: Mapping[str, str]) -> "TensorNames":
        return replace(self, block={**self.block, **block})

    def is_transposed(self, canonical: str) -> bool:
        return canonical.startswith("text.layers.") and (
            self.transposed or (self.transposed_experts and ".experts." in canonical)
        )

    def canonical(self, stored: str) -> str | None:
        # A parameter that is no module's weight or bias, such as a gate, counts as the weight of a module of its own.
        module, _, parameter = unprefixed(stored).rpartition(".")
        if module.endswith("LayerNorm"):  # the first BERTs kept TensorFlow's names
            parameter = {"gamma": "weight", "beta": "bias"}.get(parameter, parameter)
        if parameter not in ("weight", "bias"):
            module, parameter = f"{module}.{parameter}", "weight"
        if layer := _LAYER.fullmatch(module):
            pattern, expert = _without_expert(layer[2])
            if pattern in self.block:
                return f"text.layers.{layer[1]}.{self.block[pattern].replace('*', expert)}.{parameter}"
        return f"text.{self.outer[module]}.{parameter}" if module in self.outer else None

    def stored(self, canonical: str) -> str:
        """The name that a user would look for in the checkpoint, less its prefixes."""
        module, _, parameter = canonical.removeprefix("text.").rpartition(".")
        if layer := _LAYER.fullmatch(module):
            pattern, expert = _without_expert(layer[2])
            name = next(stored for stored, ours in self.block.items() if ours == pattern).replace("*", expert)
            return f"{self.layers}.{layer[1]}.{name}.{parameter}"
        return f"{next(stored for stored, ours in self.outer.items() if ours == module)}.{parameter}"


def unwrap(stored: str) -> str:
    """The name as the model itself would have saved it."""
    return _WRAPPERS.sub("", _INSERTED.sub("", stored), count=1)


def is_derived(stored: str) -> bool:
    return _DERIVED.search(stored) is not None


def is_prediction_head(stored: str, layers: range) -> bool:
    """Releases carry layers for multi-token prediction: under a name of their own, or as those further `layers`."""
    name = unprefixed(stored)
    return name.startswith("mtp.") or ((layer := _LAYER.fullmatch(name)) is not None and int(layer[1]) in layers)


def is_vision(stored: str) -> bool:
    return _VISION.match(unprefixed(stored)) is not None


def unprefixed(stored: str) -> str:
    """Without any of the nesting that differs between layouts."""
    return _NESTING.sub("", unwrap(stored), count=1).replace("vision_tower.vision_model.", "vision_tower.")


def _without_expert(module: str) -> tuple[str, str]:
    """The name with a `*` for its expert's number, and that number."""
    expert = _EXPERT.search(module)
    return (_EXPERT.sub("*", module, count=1), expert[0]) if expert else (module, "")
