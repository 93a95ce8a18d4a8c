"""Packed matrices inside transformers' own modules: vision towers and the transformers back end."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from shardline.quantization.matrix import PackedMatrix
from shardline.quantization.stored import StoredQuantized, StoredTensor


class QuantizedLinear(nn.Module):
    """Stays packed, and is dequantized for each matmul."""

    def __init__(self, matrix: StoredQuantized, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.out_features, self.in_features = matrix.shape
        self.dtype, self.device = dtype, device
        self.matrix = PackedMatrix(matrix.unpack(range(self.out_features)), device)
        self.bias = None if bias is None else nn.Parameter(bias.to(device), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        """Some models reach past their modules."""
        return self.matrix[:].to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.matrix.multiply(x)
        return outputs if self.bias is None else outputs + self.bias.to(x.dtype)


class PackedLinear(nn.Module):
    """Multiplies by a back end's packed copy of `stored`."""

    def __init__(
        self,
        stored: StoredTensor,
        matmul: Callable[[Tensor], Tensor],
        bias: Tensor | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = stored.shape
        self.dtype, self.device = dtype, device
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self._stored, self._matmul, self._plain = stored, matmul, False
        self._values = torch.empty(0)

    @property
    def weight(self) -> Tensor:
        """A model that reaches past its module may change what it gets, as RWKV does. So from then on that is used."""
        if not self._plain:
            self._values, self._plain = self._read(), True
        return self._values

    def parameter(self, name: str) -> Tensor | None:
        """The "weight" or the "bias", for an adapter."""
        return self.bias if name == "bias" else self._read()

    def forward(self, x: Tensor) -> Tensor:
        outputs = functional.linear(x, self._values.to(x.dtype)) if self._plain else self._matmul(x)
        return outputs if self.bias is None else outputs + self.bias.to(x.dtype)

    def _read(self) -> Tensor:
        stored, rows = self._stored, range(self.out_features)
        values = stored.unpack(rows).dequantize() if isinstance(stored, StoredQuantized) else stored.read()
        return values.to(self.device, self.dtype)


def is_linear(module: nn.Module) -> bool:
    """Whether one of these can take its place. A subclass may do more than multiply."""
    return type(module) in (nn.Linear, Conv1D)


def install(model: nn.Module, module: str, matrix: StoredQuantized, dtype: torch.dtype, device: torch.device) -> None:
    """In place of that module, whose bias is loaded already."""
    bias = dict(model.get_submodule(module).named_parameters()).get("bias")
    model.set_submodule(module, QuantizedLinear(matrix, bias, dtype, device))
