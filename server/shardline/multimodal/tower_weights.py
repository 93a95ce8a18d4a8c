"""Tells the tensors of a checkpoint's towers from those of its language model, by transformers' own renamings."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shardline.checkpoint import mismatch
from shardline.checkpoint.names import unprefixed, unwrap
from shardline.errors import Problem, describe
from shardline.models.transformers_backend.classes import text_modules
from shardline.models.transformers_backend.sources import Sources, find_sources, renamer
from shardline.quantization.stored import StoredTensor

# Parts beside the language model that no image passes through: those that hear, speak or draw.
_UNUSED = re.compile(r"audio|sound|speech|talker|token2wav|generation_|vqmodel\.decoder")
# Llama 3.2 Vision's keys and values depend on the image alone, so they are computed with it.
_CROSS_ATTENTION = re.compile(r"\.cross_attn\.(k_proj|v_proj|k_norm)\.")


@dataclass(frozen=True)
class TowerWeights:
    tensors: dict[str, StoredTensor]  # of all that an image passes through, by transformers' names; or none at all
    text: list[tuple[StoredTensor, str]]  # the remaining ones, each with transformers' name for it
    beside_text: frozenset[str]  # the unprefixed parameters and modules of all towers, used or not


def split_weights(model: PreTrainedModel, stored: Iterable[StoredTensor]) -> TowerWeights:
    by_name = {unwrap(tensor.name): tensor for tensor in stored}
    text_prefixes = tuple(f"{name}." for name in text_modules(model))
    beside = {
        name: tuple(value.shape)
        for name, value in model.state_dict().items()
        if not name.startswith(text_prefixes) or _CROSS_ATTENTION.search(name)
    }
    own_names = {unprefixed(name): name for name in beside}
    roots = {name.partition(".")[0] for name in own_names} - {"layers"}
    found: dict[str, StoredTensor] = {}
    text, extra, rename = [], [], renamer(model)
    for target, sources in find_sources(model, by_name).items():
        name = own_names.get(unprefixed(target))
        if name is None and unprefixed(target).partition(".")[0] not in roots:
            text += [(by_name[source], rename(source)) for source in sources.names]
        elif _UNUSED.search(target) or target.endswith(("position_ids", "inv_freq")):
            continue
        elif name is None or (sources.converter is None and not sources.unchanged):
            extra += [by_name[source].name for source in sources.names]
        elif sources.unchanged:
            found[name] = by_name[sources.unchanged]
        else:
            found |= _converted(model, name, sources, by_name)
    if found:
        needed = (name for name, _ in model.named_parameters() if name in beside and not _UNUSED.search(name))
        spare = {tensor.name: tensor for tensor in by_name.values() if tensor.name in extra}
        mismatch.check_fit(
            missing=[unprefixed(name) for name in needed if name not in found],
            extra=mismatch.drop_spare_biases(found, spare),
            misshapen=[(t.name, t.shape, beside[name]) for name, t in found.items() if t.shape != beside[name]],
        )
        floats = (name for name, value in model.named_parameters() if value.is_floating_point())
        mismatch.check_plain_floats([found[name] for name in floats if name in found])
    return TowerWeights(found, text, frozenset(own_names.keys() | {name.rpartition(".")[0] for name in own_names}))


def _converted(
    model: PreTrainedModel, target: str, sources: Sources, stored: Mapping[str, StoredTensor]
) -> Iterator[tuple[str, StoredTensor]]:
    """The parameters that transformers splits, joins or permutes out of `sources`."""

    def convert(with_values: bool) -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(sources.converter)
        for pattern, names in sources.by_pattern.items():
            for name, tensor in ((name, stored[name]) for name in names):
                values = tensor.read() if with_values else torch.empty(tensor.shape, device="meta")
                converter.add_tensor(target, name, pattern, values)
        made = converter.convert(target, model=model, config=model.config)
        return {name: values[0] if isinstance(values, list) else values for name, values in made.items()}

    def read(name: str) -> Tensor:
        return convert(with_values=True)[name]

    first = stored[sources.names[0]]
    try:
        shapes = convert(with_values=False)
    except Exception as error:  # each conversion fails in its own way
        raise Problem(
            f"transformers cannot convert {first.name}: {describe(error)}",
            "Use the config.json that was saved with these weights",
        ) from error
    for name, values in shapes.items():
        yield name, StoredTensor(first.name, tuple(values.shape), first.dtype, partial(read, name))
