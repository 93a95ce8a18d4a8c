"""peft's `target_parameters` on fused experts, as the LoRA matrices of single experts.

peft wraps the experts' module once for each parameter that it targets, so a tensor's name gives only its depth among
the wrappers. A is stored as [experts, rank, inputs] and B as [outputs, rank, experts], both flattened to matrices.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from shardline.checkpoint.experts import gate_and_up, take_rows
from shardline.quantization.stored import StoredTensor

_WRAPPED = re.compile(r"(.+\.experts)((?:\.base_layer)*)\.lora_([AB])(?:\.default)?\.weight")
# In the order of wrapping: the last is the outermost.
_PARAMETERS = ("gate_up_proj", "up_proj", "down_proj")


def targeted_parameter(name: str, targets: Sequence[str]) -> str | None:
    """The fused parameter that a tensor of that name adapts, if any."""
    if (found := _WRAPPED.fullmatch(name)) is None:
        return None
    parameters = [f"{found[1]}.{parameter}" for parameter in _PARAMETERS]
    wrapped = [parameter for parameter in parameters if is_targeted(parameter, targets)]
    depth = found[2].count(".")
    return wrapped[-1 - depth] if depth < len(wrapped) else None


def is_targeted(parameter: str, targets: Sequence[str]) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in targets)


def by_expert(
    tensor: StoredTensor, parameter: str, count: int, interleaved: bool
) -> Iterator[tuple[str, StoredTensor]]:
    """Each expert's part, with the name that it would have in an adapter of single experts."""
    module, _, projection = parameter.rpartition(".")
    tensor, is_a = replace(tensor, read=cache(tensor.read)), ".lora_A." in tensor.name
    for expert in range(count):
        if is_a:
            rank = tensor.shape[0] // count
            part = take_rows(tensor, slice(expert * rank, (expert + 1) * rank))
        else:
            part = take_rows(tensor.transposed(), slice(expert, None, count)).transposed()
        parts = {projection: part}
        if projection == "gate_up_proj":
            parts["gate_proj"], parts["up_proj"] = (part, part) if is_a else gate_and_up(part, interleaved)
            del parts[projection]
        for name, values in parts.items():
            yield f"{module}.{expert}.{name}.lora_{'A' if is_a else 'B'}.weight", values
