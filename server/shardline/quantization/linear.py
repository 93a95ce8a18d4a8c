"""Quantized matrices inside transformers' own modules: vision towers and the transformers back end."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline.quantization.matrix import PackedMatrix
from shardline.quantization.stored import StoredQuantized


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


def is_linear(module: nn.Module) -> bool:
    """Whether a `QuantizedLinear` can take its place. A subclass may do more than multiply."""
    return type(module) in (nn.Linear, Conv1D)


def install(model: nn.Module, module: str, matrix: StoredQuantized, dtype: torch.dtype, device: torch.device) -> None:
    """In place of that module, whose bias is loaded already."""
    bias = dict(model.get_submodule(module).named_parameters()).get("bias")
    model.set_submodule(module, QuantizedLinear(matrix, bias, dtype, device))
