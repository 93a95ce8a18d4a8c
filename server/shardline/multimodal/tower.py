"""transformers' whole image-text model, with values only for what an image passes through.

A forward pass stops where it calls the language model. So each model's own code runs its tower, merges the result into
the prompt, and makes the positions and the mask.
"""

import copy
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from shardline.backends.cpu.backend import CpuBackend
from shardline.backends.interface import Backend
from shardline.checkpoint.config import Config
from shardline.checkpoint.names import unprefixed
from shardline.errors import Problem, describe
from shardline.lora.module import ModuleAdapter
from shardline.lora.patch import Patch, Patchable
from shardline.models.transformers_backend.classes import language_model
from shardline.multimodal import upcasting
from shardline.multimodal.tower_kernels import OnKernels, TowerLinear, speed_up
from shardline.multimodal.tower_weights import split_weights
from shardline.quantization import linear
from shardline.quantization.matrix import Code
from shardline.quantization.rounding import rounded
from shardline.quantization.stored import Shape, StoredQuantized, StoredTensor

_Result = TypeVar("_Result")
# What a processor gives, and a model's forward pass takes.
Inputs = Mapping[str, Any]


class VisionTower:
    def __init__(self, config: Config, stored: Iterable[StoredTensor]) -> None:
        self._model = _build(config)
        self.weights = split_weights(self._model, stored)
        self._dtype, self._device = torch.float32, torch.device("cpu")
        self._mode: AbstractContextManager[object] = nullcontext()
        self._blank_parameters()
        inner = language_model(self._model)
        inner.forward = partial(_stop, inspect.signature(inner.forward))
        self._patchable = Patchable({})
        self._lock = threading.Lock()  # a patch is in place for a whole call

    @property
    def shapes(self) -> dict[str, Shape]:
        """By canonical name."""
        return {f"vision.{unprefixed(name)}": tensor.shape for name, tensor in self.weights.tensors.items()}

    def quantize(self, code: Code) -> None:
        """Its linear layers, before they are loaded. Those that the checkpoint has quantized stay as they are."""
        tensors = self.weights.tensors
        plain = [name for name in self._matrices() if not isinstance(tensors[name], StoredQuantized)]
        if not plain:
            raise Problem("--quantize-vision finds no plain linear layer in the vision tower", "Remove the flag")
        changed = {name: rounded(tensors[name], code) for name in plain}
        self.weights = replace(self.weights, tensors=tensors | changed)

    def held_bytes(self, backend: Backend[Any]) -> int:
        matrices, others = self._matrices(), torch.float32 if isinstance(backend, CpuBackend) else backend.dtype
        tensors = self.weights.tensors.items()
        return sum(tensor.held_bytes(backend.dtype if name in matrices else others) for name, tensor in tensors)

    def load(self, backend: Backend[Any]) -> None:
        kernels, device = backend.tower_kernels() if isinstance(backend, CpuBackend) else None, backend.device
        dtype = torch.float32 if kernels else backend.dtype
        self._dtype, self._device = dtype, device
        self._mode = OnKernels(kernels) if kernels else upcasting.where_faster(dtype, device)
        self._blank_parameters()
        matrices, packed = self._matrices(), {}
        for name, stored in self.weights.tensors.items():
            path, _, attribute = name.rpartition(".")
            module = self._model.get_submodule(path)
            if name in matrices and (kernels or isinstance(stored, StoredQuantized)):
                packed[path] = stored
                continue
            values = stored.read().to(device, dtype if stored.dtype.is_floating_point else None, copy=True)
            is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
            setattr(module, attribute, nn.Parameter(values, requires_grad=False) if is_parameter else values)
        for path, matrix in packed.items():
            if kernels:
                bias = dict(self._model.get_submodule(path).named_parameters()).get("bias")
                self._model.set_submodule(path, TowerLinear(matrix, bias, kernels))
            elif isinstance(matrix, StoredQuantized):
                linear.install(self._model, path, matrix, dtype, device)
        for path, module in self._model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
            if kernels and any(name.startswith(f"{path}.") for name in self.weights.tensors):
                speed_up(module, kernels)
        self._patchable = Patchable(
            {f"vision.{unprefixed(name)}": module for name, module in self._model.named_modules()}
        )

    def patch(self, modules: Mapping[str, ModuleAdapter]) -> Patch:
        return self._patchable.patch(modules)

    def run(self, function: Callable[[Any, Inputs], _Result], inputs: Inputs, patch: Patch | None = None) -> _Result:
        """Calls `function` with the model. One image at a time, so that its result does not depend on others."""
        placed = {name: self._place(value) for name, value in inputs.items()}
        with self._lock, patch.applied() if patch else nullcontext(), self._mode:
            return function(self._model, placed)

    def _matrices(self) -> set[str]:
        """The weights of its plain linear layers."""
        modules = self._model.named_modules()
        return {f"{path}.weight" for path, module in modules if type(module) is nn.Linear} & self.weights.tensors.keys()

    def _place(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._place(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        # A vector, such as the seconds between frames, is no input of the tower, and needs its precision.
        return value.to(self._device, self._dtype if value.is_floating_point() and value.dim() > 1 else value.dtype)

    def _blank_parameters(self) -> None:
        """They take no memory. Whatever depends on one that is never loaded, such as a text's embedding, is NaN."""
        blank = torch.full((), torch.nan, dtype=self._dtype, device=self._device)
        for module in self._model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, nn.Parameter(blank.expand(parameter.shape), requires_grad=False))


def language_model_arguments(model: Any, inputs: Inputs) -> dict[str, Any]:
    """For `VisionTower.run`: those that the model gives its language model, and that it has names for."""
    try:
        model(**inputs, use_cache=False)
    except _Stopped as stopped:
        return stopped.arguments
    raise ValueError("the model does not call its language model")


class _Stopped(Exception):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


def _stop(signature: inspect.Signature, *args: Any, **kwargs: Any) -> NoReturn:
    named = {name for name, parameter in signature.parameters.items() if parameter.kind != parameter.VAR_KEYWORD}
    given = dict(zip(signature.parameters, args, strict=False)) | kwargs
    raise _Stopped({name: value for name, value in given.items() if name in named and value is not None})


def _build(config: Config) -> Any:
    """Without values for its parameters, but with the buffers that follow from the config."""
    try:
        with torch.device("meta"):
            kind: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config.whole)]
            model = kind._from_config(copy.deepcopy(config.whole), dtype=torch.float32, experts_implementation="eager")
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        model.initialize_weights()
    except Exception as error:
        raise Problem(
            f"transformers cannot build the vision tower: {describe(error)}",
            "Correct config.json, or install the package that is named",
        ) from error
    return model.eval()
