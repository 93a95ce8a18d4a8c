"""Checkpoints without a native family: transformers' class for them, and whether it can be served."""

import copy
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import torch
from loguru import logger
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from shardline.checkpoint import mismatch
from shardline.checkpoint.config import Config
from shardline.checkpoint.names import is_derived, unprefixed, unwrap
from shardline.checkpoint.progress import loading_weights
from shardline.checkpoint.storage import Storage
from shardline.errors import Problem, describe, some
from shardline.quantization import linear
from shardline.quantization.matrix import Code
from shardline.quantization.rounding import rounded
from shardline.quantization.stored import Shape, StoredQuantized, StoredTensor

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# These use the interface, and fail the probe that follows loading. Naming them here lets `inspect` know.
_OWN_MASKS = ("bert-generation", "doge")
_OTHER_SERVER = "Serve a decoder whose layers are attention alone"


@dataclass(frozen=True)
class _Lazy:
    """transformers takes anything that `[...]` turns into a tensor."""

    stored: StoredTensor
    dtype: torch.dtype | None  # None leaves the values out
    is_placeholder: bool  # it takes no memory, and is replaced after loading
    on_read: Callable[[], object]

    def __getitem__(self, _: EllipsisType) -> Tensor:
        if self.dtype is None:
            return torch.empty(self.stored.shape, dtype=self.stored.dtype, device="meta")
        self.on_read()
        if self.is_placeholder:
            return torch.zeros((), dtype=self.dtype).expand(self.stored.shape)
        # Vectors keep their width: transformers holds some of them in float32.
        dtype = self.dtype if len(self.stored.shape) > 1 and self.stored.dtype.is_floating_point else self.stored.dtype
        return self.stored.read().to(dtype).contiguous()


@dataclass(frozen=True)
class TransformersCheckpoint:
    """A checkpoint whose tensors fit transformers' class."""

    model_class: type[PreTrainedModel]
    config: PreTrainedConfig
    tensors: dict[str, StoredTensor]
    packed: dict[str, tuple[str, StoredQuantized]]  # those of them that stay quantized, each with its module
    shapes: dict[str, Shape]  # of the class's own parameters, with matrices as [outputs, inputs]
    transposed: set[str]  # the modules that store theirs the other way round, by unprefixed name
    tied: tuple[str, ...]  # the embedding and what shares its tensor, by unprefixed name
    parameters: int
    hidden_size: int
    vocab_size: int

    def held_bytes(self, dtype: torch.dtype) -> int:
        saved = sum(matrix.count * dtype.itemsize - matrix.packed_bytes for _, matrix in self.packed.values())
        return self.parameters * dtype.itemsize - saved

    def load(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        first = torch.device("cpu") if self.packed else device  # moving a placeholder would fill it
        with loading_weights(len(self.tensors), "tensors") as progress:
            model, _ = _instantiate(
                self.model_class, self.config, self.tensors, dtype, first, self.packed, progress.update
            )
        for module, matrix in self.packed.values():
            linear.install(model, module, matrix, dtype, device)
        return torch.nn.Module.to(model, device)


def model_class(config: Config) -> type[PreTrainedModel]:
    """Refuses by name what cannot run on a paged cache of keys and values."""
    name = f"{config.name} ({config.model_type})"
    if (
        config.whole.is_encoder_decoder
        or config.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    ):
        raise Problem(f"{name} is an encoder-decoder model", "Serve a decoder-only language model")
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_encoder or getattr(config.text, "use_bidirectional_attention", None) in (True, "all"):
        raise Problem(f"{name} is an encoder, which does not generate text", "Serve a decoder-only language model")
    if others := set(getattr(config.text, "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise Problem(
            f"{name} has state-space or other layers with a state of their own: {some(others)}", _OTHER_SERVER
        )

    found = _find_class(config, name)
    if (
        not found._can_set_attn_implementation()
        or getattr(config.text, "alibi", False)
        or config.model_type in _OWN_MASKS
    ):
        raise Problem(
            f"{name} computes attention itself, not through transformers' attention interface",
            "Upgrade transformers, in case the model has moved to it, or serve another one",
        )
    return found


def _find_class(config: Config, name: str) -> type[PreTrainedModel]:
    found: Any = None
    if config.remote_code and (reference := config.whole.auto_map.get("AutoModelForCausalLM")):
        try:
            found = get_class_from_dynamic_module(reference, config.folder)
        except Exception as error:
            raise Problem(f"The code of {name} does not load: {describe(error)}", "Install what it needs") from error
    elif type(config.whole) in MODEL_FOR_CAUSAL_LM_MAPPING:
        found = MODEL_FOR_CAUSAL_LM_MAPPING[type(config.whole)]
    if not isinstance(found, type) or not issubclass(found, PreTrainedModel):
        kind = (
            "a multimodal model that is not supported"
            if config.text is not config.whole
            else "no causal language model"
        )
        raise Problem(f"{name} is {kind}", "Serve a decoder-only language model")
    return found


def check_weights(
    found: type[PreTrainedModel], config: Config, storage: Storage, tokenizer_size: int
) -> TransformersCheckpoint:
    """Lets transformers load tensors without values, as only it knows how it renames and fuses them."""
    tensors = {unwrap(tensor.name): tensor for tensor in storage.tensors}
    whole = copy.deepcopy(config.text if found.config_class is type(config.text) else config.whole)
    stated = whole.get_text_config().vocab_size
    model, report = _instantiate(found, whole, tensors, storage.dtype, torch.device("meta"))

    modules = {f"{unprefixed(name)}.weight": (name, module) for name, module in model.named_modules()}
    owners = {name: modules[unprefixed(name)] for name in tensors if unprefixed(name) in modules}
    spare = {tensors[name].name: tensors[name] for name in tensors if _lacks_bias(name, owners)}
    dropped = spare.keys() - mismatch.drop_spare_biases(tensors, spare)
    matrices = {name: tensor for name, tensor in tensors.items() if tensor.name not in dropped}
    turned = [
        name for name, (_, module) in owners.items() if isinstance(module, Conv1D) and tensors[name].outputs_first
    ]
    tensors = matrices | {name: tensors[name].transposed() for name in turned}
    if dropped or turned:
        model, report = _instantiate(found, whole, tensors, storage.dtype, torch.device("meta"))

    embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    rows = {name: stored[0] for name, stored, _ in report["mismatched_keys"]}.get(f"{embedding}.weight", stated)
    if rows > stated:
        whole.get_text_config().vocab_size = rows
        model, report = _instantiate(found, whole, tensors, storage.dtype, torch.device("meta"))
    mismatch.check_fit(
        missing=report["missing_keys"],
        extra=[name for name in report["unexpected_keys"] if not is_derived(name)],
        misshapen=report["mismatched_keys"],
    )
    parameters = dict(model.named_parameters())
    mismatch.check_plain_floats([tensor for name, tensor in tensors.items() if name in parameters])
    table = model.get_parameter(f"{embedding}.weight")
    return TransformersCheckpoint(
        model_class=found,
        config=whole,
        tensors=tensors,
        packed=_packed(model, matrices, owners, storage.rounding),
        shapes=parameter_shapes(model),
        transposed={unprefixed(name) for name, module in model.named_modules() if isinstance(module, Conv1D)},
        tied=tuple(
            unprefixed(name) for name, value in model.named_parameters(remove_duplicate=False) if value is table
        ),
        parameters=sum(parameter.numel() for parameter in parameters.values()),
        hidden_size=table.shape[1],
        vocab_size=mismatch.served_vocabulary(stated, rows, tokenizer_size),
    )


def _lacks_bias(name: str, owners: Mapping[str, tuple[str, torch.nn.Module]]) -> bool:
    owner = owners.get(name.removesuffix("bias") + "weight")
    if owner is None:  # transformers fuses experts, and has no place for a bias of each
        return ".experts." in name and name.endswith(".bias")
    return "bias" not in dict(owner[1].named_parameters())


def _packed(
    model: PreTrainedModel,
    tensors: Mapping[str, StoredTensor],
    owners: Mapping[str, tuple[str, torch.nn.Module]],
    rounding: Code | None,
) -> dict[str, tuple[str, StoredQuantized]]:
    """Only a linear layer can stay quantized. transformers fuses others, such as experts, as it loads them."""
    head, packed = model.get_output_embeddings(), {}
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    for name, (path, module) in owners.items():
        if not linear.is_linear(module) or (module is head and is_tied):
            continue
        if isinstance(tensor := tensors[name], StoredQuantized):
            packed[name] = path, tensor
        elif rounding and not path.endswith((".gate", ".router")):  # rounding would change the choice of experts
            outputs_first = tensor.transposed() if isinstance(module, Conv1D) else tensor
            packed[name] = path, rounded(outputs_first, rounding, sensitive=module is head or path.endswith(".v_proj"))
    plain = [
        name
        for name, tensor in tensors.items()
        if name not in packed and (isinstance(tensor, StoredQuantized) or (rounding and ".experts." in name))
    ]
    if rounding and not packed:
        raise Problem(f"--quantize finds no plain linear layer in {type(model).__name__}", "Remove the flag")
    if plain:
        logger.warning(f"transformers can hold these only unquantized, which takes more memory: {some(plain, 2)}")
    return packed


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
                name: _Lazy(tensor, None if device.type == "meta" else dtype, name in placeholders, on_read)
                for name, tensor in tensors.items()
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
        if device.type != "meta":
            raise
        raise Problem(
            f"transformers cannot build {found.__name__} from this checkpoint: {describe(error)}",
            "Use the config.json that was saved with these weights, and check that all of their files are there",
        ) from error
    return loaded[0], loaded[1]
