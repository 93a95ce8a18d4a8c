"""Has transformers load a checkpoint into its own class: first without values, to check it, and then in earnest."""

import copy
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from shardline.backends.interface import EagerBackend
from shardline.checkpoint import mismatch
from shardline.checkpoint.config import Config
from shardline.checkpoint.names import is_derived, is_vision, unprefixed, unwrap
from shardline.checkpoint.progress import loading_weights
from shardline.checkpoint.storage import Storage
from shardline.errors import Problem, describe
from shardline.lora.vocabulary import Vocabulary
from shardline.models.transformers_backend.classes import towers
from shardline.models.transformers_backend.packing import Packing, plan_packing
from shardline.models.transformers_backend.sources import find_sources
from shardline.quantization.stored import Shape, StoredTensor

_META = torch.device("meta")


@dataclass(frozen=True)
class _Lazy:
    """transformers takes anything that `[...]` turns into a tensor."""

    stored: StoredTensor
    dtype: torch.dtype
    device: torch.device
    is_placeholder: bool  # it takes no memory, and is replaced after loading
    on_read: Callable[[], object]

    def __getitem__(self, _: EllipsisType) -> "Tensor | _Lazy":
        if self.device == _META:
            return self
        if self.is_placeholder:
            return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.stored.shape)
        self.on_read()
        return self.stored.read().contiguous()

    def to(self, device: object, dtype: torch.dtype | None) -> Tensor:
        """Without values, even where a conversion asks for them on the CPU."""
        return torch.empty(self.stored.shape, dtype=dtype or self.stored.dtype, device=_META)


@dataclass(frozen=True)
class TransformersCheckpoint:
    """A checkpoint whose tensors fit transformers' class."""

    model_class: type[PreTrainedModel]
    config: PreTrainedConfig
    tensors: dict[str, StoredTensor]
    placeholders: set[str]  # those of them that transformers need not read: towers, and what is packed
    packing: Packing
    held_bytes: int
    shapes: dict[str, Shape]  # of the parameters that an adapter can change, with matrices as [outputs, inputs]
    transposed: set[str]  # the modules that store theirs the other way round, by unprefixed name
    tied: tuple[str, ...]  # the embedding and what shares its tensor, by unprefixed name
    hidden_size: int
    vocab_size: int
    learned_positions: int | None  # if fewer can be used than the config states
    vocabulary: Vocabulary | None

    def load(self, backend: EagerBackend[Any]) -> PreTrainedModel:
        packed = len(self.packing.linears) + len(self.packing.experts) + len(self.packing.tied_heads)
        with loading_weights(len(self.tensors) - len(self.placeholders) + packed, "tensors") as progress:
            model, _ = _instantiate(
                self.model_class,
                self.config,
                self.tensors,
                backend.dtype,
                backend.device,
                self.placeholders,
                progress.update,
            )
            for tower in towers(model):
                _put_aside(model, tower)
            self.packing.apply(model, backend, progress.update)
        return model


def check_weights(
    found: type[PreTrainedModel], config: Config, storage: Storage, tokenizer_size: int, backend: EagerBackend[Any]
) -> TransformersCheckpoint:
    """Lets transformers load tensors without values, as only it knows how it renames and fuses them."""
    tensors = {unwrap(tensor.name): tensor for tensor in storage.tensors}
    whole = copy.deepcopy(config.text if found.config_class is type(config.text) else config.whole)
    stated = whole.get_text_config().vocab_size
    model, report = _instantiate(found, whole, tensors, storage.dtype, _META)

    modules = {f"{unprefixed(name)}.weight": module for name, module in model.named_modules()}
    owners = {name: modules[unprefixed(name)] for name in tensors if unprefixed(name) in modules}
    spare = {tensors[name].name: tensors[name] for name in tensors if _lacks_bias(name, owners)}
    dropped = spare.keys() - mismatch.drop_spare_biases(tensors, spare)
    matrices = {name: tensor for name, tensor in tensors.items() if tensor.name not in dropped}
    turned = [name for name, module in owners.items() if isinstance(module, Conv1D) and tensors[name].outputs_first]
    tensors = matrices | {name: tensors[name].transposed() for name in turned}
    if dropped or turned:
        model, report = _instantiate(found, whole, tensors, storage.dtype, _META)

    embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    rows = {name: stored[0] for name, stored, _ in report["mismatched_keys"]}.get(f"{embedding}.weight", stated)
    if rows > stated:
        whole.get_text_config().vocab_size = rows
        model, report = _instantiate(found, whole, tensors, storage.dtype, _META)
    unused = tuple(f"{tower}." for tower in towers(model))
    # A bare encoder has a pooler for its classifiers, whose result nothing here reads.
    optional = (*unused, "pooler.") if model.base_model is model else unused
    mismatch.check_fit(
        missing=[name for name in report["missing_keys"] if not (name.startswith(optional) or is_vision(name))],
        extra=[name for name in report["unexpected_keys"] if not (name.startswith(unused) or is_derived(name))],
        misshapen=report["mismatched_keys"],
    )
    parameters = {name: value for name, value in model.named_parameters() if not name.startswith(unused)}
    floats = {name for name, value in parameters.items() if value.is_floating_point()}
    sources = find_sources(model, tensors)
    mismatch.check_plain_floats([tensors[name] for own in floats & sources.keys() for name in sources[own].names])

    in_towers = {name for own in sources if own.startswith(unused) for name in sources[own].names}
    in_text = {name: tensor for name, tensor in matrices.items() if name not in in_towers}
    packing = plan_packing(model, unused, in_text, sources, storage.rounding, kernels=backend.cpu_level is not None)
    placeholders = in_towers | _stand_in(packing, parameters, tensors)
    table, dtype = model.get_parameter(f"{embedding}.weight"), backend.dtype
    shapes = parameter_shapes(model).items()
    return TransformersCheckpoint(
        model_class=found,
        config=whole,
        tensors=tensors,
        placeholders=placeholders,
        packing=packing,
        held_bytes=sum(value.numel() for value in parameters.values()) * dtype.itemsize
        + packing.added_bytes(model, dtype),
        shapes={name: shape for name, shape in shapes if name not in packing.experts and not name.startswith(unused)},
        transposed={unprefixed(name) for name, module in model.named_modules() if isinstance(module, Conv1D)},
        tied=tuple(
            unprefixed(name) for name, value in model.named_parameters(remove_duplicate=False) if value is table
        ),
        hidden_size=table.shape[1],
        vocab_size=mismatch.served_vocabulary(stated, rows, tokenizer_size),
        learned_positions=_learned_positions(model),
        vocabulary=_vocabulary(model, embedding, mismatch.served_vocabulary(stated, rows, tokenizer_size)),
    )


def _put_aside(model: PreTrainedModel, tower: str) -> None:
    """Without values, and after its siblings: a model's `device` is that of its first parameter."""
    path, _, name = tower.rpartition(".")
    parent, module = model.get_submodule(path), model.get_submodule(tower)
    delattr(parent, name)
    parent.add_module(name, torch.nn.Module.to(module, _META))


def _vocabulary(model: PreTrainedModel, embedding: str, size: int) -> Vocabulary | None:
    """`None` unless the embedding and the head are all that has a row for each token."""
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        return None
    name = next(name for name, module in model.named_modules() if module is head)
    by_token = {
        own.rpartition(".")[0]
        for own, value in model.named_parameters(remove_duplicate=False)
        if size in value.shape[:1]
    }
    found = Vocabulary(unprefixed(embedding), unprefixed(name), size, head.bias is not None)
    return found if by_token == {embedding, name} else None


def _stand_in(packing: Packing, parameters: Mapping[str, Tensor], tensors: dict[str, StoredTensor]) -> set[str]:
    """Gives the placeholders of what is packed. Single experts make way for a fused one, as stacking takes memory."""
    placeholders = set()
    for parameter, names in packing.unread.items():
        if len(names) > 1:
            removed = [tensors.pop(name) for name in names]
            tensors[parameter] = replace(removed[0], shape=tuple(parameters[parameter].shape))
        placeholders.add(parameter if len(names) > 1 else names[0])
    return placeholders


def _learned_positions(model: PreTrainedModel) -> int | None:
    """RoBERTa and its kin count positions from just after their padding token's id."""
    for name, table in model.named_modules():
        if name.endswith(".position_embeddings") and isinstance(table, torch.nn.Embedding) and table.padding_idx:
            return table.num_embeddings - table.padding_idx - 1
    return None


def _lacks_bias(name: str, owners: Mapping[str, torch.nn.Module]) -> bool:
    owner = owners.get(name.removesuffix("bias") + "weight")
    if owner is None:  # transformers fuses experts, and has no place for a bias of each
        return ".experts." in name and name.endswith(".bias")
    return "bias" not in dict(owner.named_parameters())


def parameter_shapes(model: torch.nn.Module) -> dict[str, Shape]:
    shapes = {}
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            shapes[name] = tuple(parameter.shape)[:: -1 if isinstance(module, Conv1D) else 1]
    return shapes


def _instantiate(
    found: type[PreTrainedModel],
    config: PreTrainedConfig,
    tensors: dict[str, StoredTensor],
    dtype: torch.dtype,
    device: torch.device,
    placeholders: Container[str] = (),
    on_read: Callable[[], object] = lambda: None,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    logging.disable_progress_bar()
    try:
        loaded: Any = found.from_pretrained(
            None,
            config=config,
            state_dict={
                name: _Lazy(tensor, dtype, device, name in placeholders, on_read) for name, tensor in tensors.items()
            },
            dtype=dtype,
            device_map={"": device},
            attn_implementation="eager",
            experts_implementation="eager",  # the grouped one fails on sizes that are no multiple of 16 bytes
            use_kernels=False,  # they are code, fetched from the hub
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:
        if device != _META:
            raise
        raise Problem(
            f"transformers cannot build {found.__name__} from this checkpoint: {describe(error)}",
            "Use the config.json that was saved with these weights, and check that all of their files are there",
        ) from error
    return loaded[0], loaded[1]
