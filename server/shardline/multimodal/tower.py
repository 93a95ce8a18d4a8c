"""transformers' vision tower and projector, inside a model whose language half is left without values."""

import copy
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModel

from shardline.checkpoint.config import Config
from shardline.checkpoint.names import is_vision, unprefixed
from shardline.checkpoint.weights import Weights
from shardline.errors import Problem, describe
from shardline.lora.module import ModuleAdapter
from shardline.lora.patch import Patch, Patchable
from shardline.multimodal import upcasting
from shardline.multimodal.families import Pixels, VisionFamily
from shardline.quantization import linear
from shardline.quantization.stored import StoredQuantized


class VisionTower:
    def __init__(self, config: Config) -> None:
        try:
            with init_empty_weights(include_buffers=False):
                self._model: Any = AutoModel.from_config(copy.deepcopy(config.whole), dtype=torch.float32).eval()
        except Exception as error:
            raise Problem(
                f"transformers cannot build the vision tower: {describe(error)}", "Correct config.json"
            ) from error
        self._names = {
            f"vision.{unprefixed(name)}": name for name, _ in self._model.named_parameters() if is_vision(name)
        }
        self.shapes = {ours: tuple(self._model.get_parameter(name).shape) for ours, name in self._names.items()}
        self._patchable = Patchable({})
        self._lock = threading.Lock()  # a patch is in place for a whole call

    def load(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        packed = {}
        for ours, name in self._names.items():
            module, _, parameter = name.rpartition(".")
            stored = weights.tensors[ours]
            if isinstance(stored, StoredQuantized) and linear.is_linear(self._model.get_submodule(module)):
                packed[module] = stored
                continue
            values = weights.read(ours).to(device, dtype, copy=True)
            setattr(self._model.get_submodule(module), parameter, nn.Parameter(values, requires_grad=False))
        for module, matrix in packed.items():
            linear.install(self._model, module, matrix, dtype, device)
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self._patchable = Patchable(
            {f"vision.{unprefixed(name)}": module for name, module in self._model.named_modules()}
        )

    def patch(self, modules: Mapping[str, ModuleAdapter]) -> Patch:
        return self._patchable.patch(modules)

    def encode(self, family: VisionFamily, pixels: Pixels, patch: Patch | None) -> tuple[Tensor, ...]:
        """One image at a time, so that its result does not depend on others."""
        tensors = {name: value for name, value in pixels.items() if isinstance(value, Tensor)}
        placed = {
            name: x.to(self._device, self._dtype if x.is_floating_point() else x.dtype) for name, x in tensors.items()
        }
        with self._lock, patch.applied() if patch else nullcontext(), upcasting.where_faster(self._dtype, self._device):
            return family.encode(self._model, placed)
