"""Applies an adapter to transformers' own modules, in a vision tower or on the transformers back end, for one call."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline.backends.interface import Delta
from shardline.lora.module import ModuleAdapter
from shardline.quantization.linear import PackedLinear, QuantizedLinear


@dataclass(frozen=True, eq=False)
class Patch:
    deltas: dict[nn.Module, Delta] = field(default_factory=dict)
    parameters: dict[tuple[nn.Module, str], Tensor] = field(default_factory=dict)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for module, delta in self.deltas.items():
                undo.enter_context(module.register_forward_hook(partial(_adapt, delta)))
            for (module, name), values in self.parameters.items():
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, nn.Parameter(values, requires_grad=False))
            yield


class Patchable:
    """A model's modules by canonical name."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        # Kept apart, since one patch may be in place while another is made.
        self._originals = {module: dict(module.named_parameters(recurse=False)) for module in modules.values()}

    def patch(self, modules: Mapping[str, ModuleAdapter]) -> Patch:
        patch = Patch()
        for name, adapter in modules.items():
            owner, _, weight = (name, "", "weight") if name in self._modules else name.rpartition(".")
            module = self._modules[owner]
            if isinstance(module, PackedLinear | QuantizedLinear):
                read = module.parameter if isinstance(module, PackedLinear) else partial(getattr, module)
                patch.deltas[module] = adapter.delta(read, module.dtype, module.device)
                continue
            like = self._originals[module][weight]
            base = {
                "weight": like.T if isinstance(module, Conv1D) else like,
                "bias": self._originals[module].get("bias"),
            }
            if isinstance(module, nn.Linear | Conv1D):
                patch.deltas[module] = adapter.delta(base.get, like.dtype, like.device)
                continue
            for parameter, values in zip((weight, "bias"), adapter.merged(base.get), strict=True):
                if values is not None:
                    patch.parameters[module, parameter] = values.to(like)
        return patch


def _adapt(delta: Delta, _: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    if added := delta.width - outputs.shape[-1]:  # a head, with room for added tokens
        outputs = nn.functional.pad(outputs, (0, added))
    return delta.apply(inputs[0], outputs)
