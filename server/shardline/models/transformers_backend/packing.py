"""Puts a back end's matmuls in the place of a transformers model's linear layers and experts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardline.backends.interface import EagerBackend
from shardline.backends.packing import pack_stored
from shardline.errors import Problem, some
from shardline.models.transformers_backend.sources import Sources
from shardline.quantization.linear import PackedLinear, is_linear
from shardline.quantization.matrix import Code
from shardline.quantization.rounding import rounded
from shardline.quantization.stored import StoredQuantized, StoredTensor

Matmul = Callable[[Tensor], Tensor]
# The tensors whose rows make up one matrix, [outputs, inputs].
Parts = Sequence[StoredTensor]


@dataclass(frozen=True)
class Packing:
    """What is to be packed. It is planned on a model without values, and applied to the loaded one."""

    rounding: Code | None
    linears: dict[str, StoredTensor] = field(default_factory=dict)  # by module
    # By fused parameter, each expert's matrix. `None` takes them from the parameter, once transformers has made it.
    experts: dict[str, list[Parts] | None] = field(default_factory=dict)
    tied_heads: list[str] = field(default_factory=list)  # each gets a packed copy of the embedding
    unread: dict[str, list[str]] = field(default_factory=dict)  # parameters that need no values, and their tensors

    def added_bytes(self, model: PreTrainedModel, dtype: torch.dtype) -> int:
        """Beyond the model's own parameters in `dtype`. Quantization makes it negative."""
        experts = [part for name in self.experts for parts in self._experts(model, name) for part in parts]
        packed = sum(
            part.held_bytes(dtype) - part.count * dtype.itemsize for part in [*self.linears.values(), *experts]
        )
        return packed + sum(model.get_parameter(f"{head}.weight").numel() * dtype.itemsize for head in self.tied_heads)

    def apply(self, model: PreTrainedModel, backend: EagerBackend[Any], on_packed: Callable[[], object]) -> None:
        heads = {head: _as_stored(head, model.get_submodule(head).weight) for head in self.tied_heads}
        for path, tensor in (self.linears | heads).items():
            bias = dict(model.get_submodule(path).named_parameters()).get("bias")
            matmul = _pack([tensor], backend)
            model.set_submodule(path, PackedLinear(tensor, matmul, bias, backend.dtype, backend.device))
            on_packed()
        for path in dict.fromkeys(name.rpartition(".")[0] for name in self.experts):
            module, matmuls = model.get_submodule(path), []
            for name in _fused_parameters(module):
                matmuls.append([_pack(parts, backend) for parts in self._experts(model, f"{path}.{name}")])
                delattr(module, name)
                on_packed()
            module.forward = partial(_run_experts, module, matmuls[0], matmuls[1])

    def _experts(self, model: PreTrainedModel, name: str) -> list[Parts]:
        is_transposed = bool(model.get_submodule(name.rpartition(".")[0]).is_transposed)
        experts = self.experts[name] or _unstack(_as_stored(name, model.get_parameter(name)), is_transposed)
        return [[_round(part, self.rounding) for part in parts] for parts in experts]


def plan_packing(
    model: PreTrainedModel,
    unused: tuple[str, ...],
    tensors: Mapping[str, StoredTensor],
    sources: Mapping[str, Sources],
    rounding: Code | None,
    kernels: bool,
) -> Packing:
    """Whatever is quantized, or is to be; and with `kernels`, which are faster than torch, the plain matrices too."""
    packing, head = Packing(rounding), model.get_output_embeddings()
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    exact = tuple(model._keep_in_fp32_modules_strict or ())
    for path, module in model.named_modules():
        if f"{path}.".startswith(unused):
            continue
        if is_linear(module) and uses[id(module.weight)] > 1:
            packing.tied_heads.extend([path] * (kernels and module is head and not isinstance(module, Conv1D)))
        elif is_linear(module) and (name := sources.get(f"{path}.weight", Sources()).unchanged):
            tensor = tensors[name]
            # Rounding a router would change the choice of experts.
            is_exact = path.endswith((".gate", ".router")) or any(part in path for part in exact)
            if isinstance(tensor, StoredQuantized) or ((kernels or rounding) and not is_exact):
                turned = isinstance(module, Conv1D) and not tensor.outputs_first
                sensitive = module is head or path.endswith(".v_proj")
                packing.linears[path] = _round(tensor.transposed() if turned else tensor, rounding, sensitive)
                packing.unread[f"{path}.weight"] = [name]
        elif "is_concatenated" in vars(module):  # the mark of a class that follows transformers' experts interface
            fused = {name: sources.get(name, Sources()) for name in (f"{path}.{n}" for n in _fused_parameters(module))}
            stored = [tensors[name] for own in fused.values() for name in own.names]
            if kernels or rounding or any(isinstance(tensor, StoredQuantized) for tensor in stored):
                for name, own in fused.items():
                    packing.experts[name] = _stored_experts(own, tensors, bool(module.is_transposed))
                    packing.unread.update({name: own.names} if packing.experts[name] else {})
    if rounding and not (packing.linears or packing.experts):
        raise Problem(f"--quantize finds no plain linear layer in {type(model).__name__}", "Remove the flag")
    unread = {name for names in packing.unread.values() for name in names}
    if plain := [
        name for name, tensor in tensors.items() if isinstance(tensor, StoredQuantized) and name not in unread
    ]:
        logger.warning(f"transformers can hold these only unquantized, which takes more memory: {some(plain, 2)}")
    return packing


def _fused_parameters(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _stored_experts(sources: Sources, tensors: Mapping[str, StoredTensor], is_transposed: bool) -> list[Parts] | None:
    if sources.unchanged:
        return _unstack(tensors[sources.unchanged], is_transposed)
    if sources.experts and not is_transposed:
        return [[tensors[name] for name in names] for names in sources.experts]
    return None


def _unstack(fused: StoredTensor, is_transposed: bool) -> list[Parts]:
    experts = map(fused.select, range(fused.shape[0]))
    return [[expert.transposed() if is_transposed else expert] for expert in experts]


def _as_stored(name: str, values: Any) -> StoredTensor:
    return StoredTensor(name, tuple(values.shape), values.dtype, values.detach, lambda rows: values[rows].cpu())


def _round(tensor: StoredTensor, code: Code | None, sensitive: bool = False) -> StoredTensor:
    return rounded(tensor, code, sensitive) if code else tensor


def _pack(parts: Parts, backend: EagerBackend[Any]) -> Matmul:
    return backend.matmul(pack_stored(backend, parts, None))


def _run_experts(
    module: Any,
    up: Sequence[Matmul],
    down: Sequence[Matmul],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """transformers' experts interface: the model has routed, and its module knows the activation."""
    experts, order = top_k_index.flatten().sort(stable=True)
    chosen, counts = (values.tolist() for values in experts.unique_consecutive(return_counts=True))
    tokens = order // top_k_index.shape[-1]

    def multiply(x: Tensor, matmuls: Sequence[Matmul], name: str) -> Tensor:
        x = torch.cat([matmuls[expert](rows) for expert, rows in zip(chosen, x.split(counts), strict=True)])
        return x + module.get_parameter(f"{name}_bias")[experts] if module.has_bias else x

    x = multiply(hidden_states[tokens], up, _fused_parameters(module)[0])
    x = multiply(module._apply_gate(x) if module.has_gate else module.act_fn(x), down, "down_proj")
    if module.has_post_expert_norm:
        x = module._apply_post_expert_norm(x, experts)
    weighted: Tensor = (x * top_k_weights.flatten()[order, None].float())[order.argsort()]
    return weighted.view(*top_k_index.shape, -1).sum(1).to(hidden_states.dtype)
