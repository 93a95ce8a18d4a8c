"""The one form that every quantized matrix takes between the checkpoint and a back end."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# What a code stands for: itself, from 0 to 15 or to 255; an entry of `NF4`; or the bits of a float8_e4m3fn.
Code = Literal["int4", "int8", "nf4", "fp8"]

# Groups are a multiple of this many inputs.
BLOCK = 32

# The quantiles of a normal distribution that QLoRA rounds to.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclass(frozen=True)
class Quantized:
    """Column `c` holds `(value(code) - zero) * scale`, with the zero and the scale of group `c // group`."""

    code: Code
    codes: Tensor  # uint8, [outputs, columns]: one code a byte, until a back end packs them
    scales: Tensor  # [outputs, groups]: float16, bfloat16 or float32, which a back end keeps
    zeros: Tensor | int  # uint8, [outputs, groups], or one for all; 0 for nf4 and fp8
    group: int  # the last one may be short
    inputs: int
    # int32, [columns]: the input that each column multiplies, or -1 for none. Absent: the inputs in order.
    order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    def dequantize(self) -> Tensor:
        """float32, [outputs, inputs]."""

        def spread(by_group: Tensor) -> Tensor:
            return by_group.float().repeat_interleave(self.group, 1)[:, : self.codes.shape[1]]

        if self.code == "nf4":
            values = torch.tensor(NF4, device=self.codes.device)[self.codes.int()]
        else:
            values = (self.codes.view(torch.float8_e4m3fn) if self.code == "fp8" else self.codes).float()
        columns = (values - (self.zeros if isinstance(self.zeros, int) else spread(self.zeros))) * spread(self.scales)
        if self.order is None:
            return columns
        used = self.order >= 0
        return columns.new_zeros(self.shape).index_copy_(1, self.order[used].long(), columns[:, used])
