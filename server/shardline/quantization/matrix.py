"""The one form that every quantized matrix takes between the checkpoint and a back end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

# What a code stands for: an entry of `NF4` or `FP4`, the bits of a float8_e4m3fn, or else itself, from 0 up.
Code = Literal["int4", "int5", "int8", "nf4", "fp4", "fp8", "q4_k", "q5_k", "q6_k"]

# GGUF's K-quants have a second level of scales, with one for each block of so many columns.
K_BLOCKS: dict[Code, int] = {"q4_k": 32, "q5_k": 32, "q6_k": 16}
BITS: dict[Code, int] = {"int4": 4, "int5": 5, "int8": 8, "nf4": 4, "fp4": 4, "fp8": 8, "q4_k": 4, "q5_k": 5, "q6_k": 6}

# Groups are a multiple of this many inputs. Those of fp4 may also be half of it, as NVFP4's are.
BLOCK = 32

_DEQUANTIZED_VALUES = 1 << 20
# The fields of `Quantized` that, where they are tensors, have a row for each output.
_BY_OUTPUT = ("codes", "scales", "zeros", "block_scales", "minimums", "minimum_scales")

# The quantiles of a normal distribution that QLoRA rounds to.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# The E2M1 floats of MXFP4 and NVFP4.
FP4 = tuple(sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))

LEVELS: dict[Code, tuple[float, ...]] = {"nf4": NF4, "fp4": FP4}


@dataclass(frozen=True)
class Quantized:
    """Column `c` holds `(value(code) - zero) * scale * factor`, with the zero and the scale of group `c // group`.

    In a K-quant it holds `(code - zero) * scale * block_scale - minimum * minimum_scale`.
    """

    code: Code
    codes: Tensor  # uint8, [outputs, columns]: one code a byte, until a back end packs them
    scales: Tensor  # [outputs, groups]: float16, bfloat16 or float32, which a back end keeps
    zeros: Tensor | int  # uint8, [outputs, groups], or one for all, as in int5 and K-quants; 0 for codes of floats
    group: int  # the last one may be short
    inputs: int
    # int32, [columns]: the input that each column multiplies, or -1 for none. Absent: the inputs in order.
    order: Tensor | None = None
    factor: float = 1  # NVFP4's scale for the whole tensor; 1 for all other codes than fp4
    # A K-quant's scales are float16, and its columns a multiple of `BLOCK`. q6_k has no minimums, the others no zero.
    block_scales: Tensor | None = None  # int8, [outputs, blocks], as are the minimums
    minimums: Tensor | None = None
    minimum_scales: Tensor | None = None  # float16, [outputs, groups]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    def dequantize(self) -> Tensor:
        """float32, [outputs, inputs]."""

        def spread(by_group: Tensor, size: int = self.group) -> Tensor:
            return by_group.float().repeat_interleave(size, 1)[:, : self.codes.shape[1]]

        if self.code in LEVELS:
            values = torch.tensor(LEVELS[self.code], device=self.codes.device)[self.codes.int()]
        else:
            values = (self.codes.view(torch.float8_e4m3fn) if self.code == "fp8" else self.codes).float()
        columns = (values - (self.zeros if isinstance(self.zeros, int) else spread(self.zeros))) * spread(self.scales)
        columns *= self.factor if self.block_scales is None else spread(self.block_scales, K_BLOCKS[self.code])
        if self.minimums is not None and self.minimum_scales is not None:
            columns -= spread(self.minimums, BLOCK) * spread(self.minimum_scales)
        if self.order is None:
            return columns
        used = self.order >= 0
        return columns.new_zeros(self.shape).index_copy_(1, self.order[used].long(), columns[:, used])

    def rows(self, index: slice | Tensor) -> "Quantized":
        return self._with_arrays(lambda name: getattr(self, name)[index])

    @staticmethod
    def joined(parts: Sequence["Quantized"]) -> "Quantized":
        """Rows of one matrix."""
        if len(parts) == 1:
            return parts[0]
        return parts[0]._with_arrays(lambda name: torch.cat([getattr(part, name) for part in parts]))

    def for_inputs(self, inputs: range) -> "Quantized":
        """The same values, for those inputs alone."""
        if len(inputs) == self.inputs:
            return self
        columns = torch.arange(self.codes.shape[1])
        order = (columns if self.order is None else self.order) - inputs.start
        if self.code in K_BLOCKS:
            return self.reordered(order.where((order >= 0) & (order < len(inputs)), -1), len(inputs))
        kept = columns[(order >= 0) & (order < len(inputs))]
        kept = kept[order[kept].argsort()]
        return replace(self, inputs=len(inputs)).regrouped(kept // self.group, kept)

    def reordered(self, order: Tensor, inputs: int) -> "Quantized":
        """With another `order`, for whole runs of `BLOCK` columns. Runs move so as to need none, where they can."""
        runs = order.view(-1, BLOCK)
        kept = (runs >= 0).any(1).nonzero()[:, 0]
        kept = kept[runs[kept].amax(1).argsort()]
        groups = kept * BLOCK // self.group
        sizes = groups.unique_consecutive(return_counts=True)[1].tolist()
        size, order = math.gcd(*sizes), runs[kept].flatten()

        def moved(name: str) -> Tensor:
            values: Tensor = getattr(self, name)
            if name in ("scales", "zeros", "minimum_scales"):
                return _columns(values, groups[::size])
            return torch.unflatten(values, 1, (len(runs), -1)).index_select(1, kept).flatten(1)

        in_order = torch.equal(order, torch.arange(inputs).to(order.dtype))
        return replace(
            self._with_arrays(moved), group=size * BLOCK, inputs=inputs, order=None if in_order else order.int()
        )

    def regrouped(self, groups: Tensor, columns: Tensor | None = None) -> "Quantized":
        """Input `i` takes its codes from column `columns[i]`, and its scale and zero from group `groups[i]`.

        Whatever `group` and `order` were, the result keeps to their rules, with padding only where it must.
        """
        order = groups.argsort(stable=True)
        used, sizes = groups[order].unique_consecutive(return_counts=True)
        block = BLOCK // 2 if self.code == "fp4" and sizes.max() <= BLOCK // 2 else BLOCK
        spans = (sizes + block - 1) // block * block
        group = math.gcd(*spans.tolist())
        if len(sizes) > 1 and spans[-1] <= (whole := math.gcd(*spans[:-1].tolist())):
            group, spans[-1] = whole, whole
        gaps = (spans - sizes).cumsum(0) - (spans - sizes)
        places = torch.arange(len(order)) + gaps.repeat_interleave(sizes)
        padded = torch.full((int(places[-1]) + 1,), -1).index_copy_(0, places, order)
        used = used.repeat_interleave(spans // group)
        return replace(
            self,
            codes=_columns(self.codes, padded.clamp(min=0) if columns is None else columns[padded]),
            scales=_columns(self.scales, used),
            zeros=self.zeros if isinstance(self.zeros, int) else _columns(self.zeros, used),
            group=group,
            order=None if _is_run(padded) and padded[0] == 0 else padded.int(),
        )

    def to(self, device: torch.device) -> "Quantized":
        moved = self._with_arrays(lambda name: getattr(self, name).to(device))
        return replace(moved, order=None if self.order is None else self.order.to(device))

    def _with_arrays(self, array: Callable[[str], Tensor]) -> "Quantized":
        arrays: dict[str, Any] = {name: array(name) for name in _BY_OUTPUT if isinstance(getattr(self, name), Tensor)}
        return replace(self, **arrays)


class PackedMatrix:
    """A `Quantized` at rest, for code without kernels of its own: 4-bit codes lie two to a byte."""

    def __init__(self, matrix: Quantized, device: torch.device) -> None:
        self.shape = matrix.shape
        self._columns = matrix.codes.shape[1]
        if BITS[matrix.code] == 4:
            low, high = functional.pad(matrix.codes, (0, self._columns % 2)).chunk(2, 1)
            matrix = replace(matrix, codes=low | high << 4)
        self._matrix = matrix.to(device)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        """float32."""
        part = self._matrix.rows(rows)
        if BITS[part.code] == 4:
            part = replace(part, codes=torch.cat([part.codes & 15, part.codes >> 4], 1)[:, : self._columns])
        return part.dequantize()

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ self.T` in the dtype of `x`, with few rows dequantized at a time."""
        step = max(1, _DEQUANTIZED_VALUES // self._columns)
        pieces = (self[first : first + step].to(x.dtype) for first in range(0, len(self), step))
        return torch.cat([functional.linear(x, piece) for piece in pieces], -1)


def _is_run(index: Tensor) -> bool:
    return bool((index.diff() == 1).all())


def _columns(values: Tensor, index: Tensor) -> Tensor:
    if _is_run(index):
        return values[:, int(index[0]) : int(index[-1]) + 1].contiguous()
    return values.gather(1, index.expand(len(values), -1))
