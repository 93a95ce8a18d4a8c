"""What an adapter does to one module, and the arithmetic that turns it into something to run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.backends.interface import Delta
from shardline.quantization.stored import Shape, StoredTensor

# The module's own "weight", as [outputs, inputs], or "bias"; None if it has none.
Base = Callable[[str], Tensor | None]


@dataclass(frozen=True)
class ModuleAdapter:
    # By role: LoRA's "a", "b" and "b_bias", or "embedding_a" and "embedding_b"; DoRA's "magnitude"; and a
    # "weight" or "bias", or some "rows" of the weight, in place of the module's own.
    tensors: Mapping[str, StoredTensor]
    shape: Shape  # of the module's weight
    scale: float
    transposed: bool
    rows: Sequence[int]
    # For an embedding or a head, the rows of the served one. `shape` has those of the adapter's own vocabulary.
    served_rows: int | None = None

    @property
    def values(self) -> int:
        """How many it holds once loaded, at most."""
        whole = math.prod(self.shape) if self.rows or "embedding_a" in self.tensors or len(self.shape) > 2 else 0
        return max(whole, sum(tensor.count for tensor in self.tensors.values()))

    def mismatches(self, has_bias: bool) -> list[str]:
        outputs, *inputs = self.shape or (1,)
        rank, ones = rank_of(self.tensors), (1,) * (len(inputs) - 1)
        expected = {"weight": self.shape[:: -1 if self.transposed else 1]} | ({"bias": (outputs,)} if has_bias else {})
        if self.rows and all(0 <= row < outputs for row in self.rows):
            expected["rows"] = (len(self.rows), *inputs)
        if rank and len(inputs) == 1 and {"embedding_a", "embedding_b"} <= self.tensors.keys():
            expected |= {"embedding_a": (rank, outputs), "embedding_b": (inputs[0], rank), "magnitude": (inputs[0],)}
        elif rank and inputs and {"a", "b"} <= self.tensors.keys():
            expected |= {"a": (rank, *inputs), "b": (outputs, rank, *ones), "b_bias": (outputs,)}
            expected["magnitude"] = (1, outputs, *ones) if ones else (outputs,)
        return [
            f"{tensor.name} is {list(tensor.shape)} where {list(expected[role])} is expected"
            if role in expected
            else f"{tensor.name} is empty, lacks its other half, or has no place in that module"
            for role, tensor in self.tensors.items()
            if tensor.shape != expected.get(role)
        ]

    def merged(self, base: Base) -> tuple[Tensor, Tensor | None]:
        """The whole weight and bias, in float32: for embeddings, norms and convolutions."""
        weight, bias = self._merged(self._as_trained(base))
        return self._as_served(weight), None if bias is None else self._as_served(bias)

    def _merged(self, base: Base) -> tuple[Tensor, Tensor | None]:
        weight, bias = _float(self._own("weight", base)), self._own("bias", base)
        if self.rows:
            weight = weight.index_copy(0, torch.tensor(self.rows), self._read("rows"))
        if "embedding_a" in self.tensors:
            weight = weight + self._read("embedding_a").T @ self._read("embedding_b").T * self.scale
            if "magnitude" in self.tensors:
                weight = weight * (self._read("magnitude") / weight.norm(dim=0))
        elif "a" in self.tensors:
            flat = weight.flatten(1) + self._read("b").flatten(1) @ self._read("a").flatten(1) * self.scale
            if "magnitude" in self.tensors:
                flat = flat * (self._read("magnitude").flatten() / flat.norm(dim=1))[:, None]
            weight = flat.reshape(weight.shape)
        if "b_bias" in self.tensors:
            bias = self._read("b_bias") * self.scale + (0 if bias is None else bias)
        return weight, bias

    def delta(self, base: Base, dtype: torch.dtype, device: torch.device, column: int = 0) -> Delta:
        """For a linear layer. The base's weight is read only if DoRA or a saved copy of it calls for that."""
        (outputs, inputs), base = self.shape, self._as_trained(base)
        keep, shift, up = None, None, None
        if self.rows or ("weight" in self.tensors and not self._repeats(base)):
            (down, shift), keep = self._merged(base), torch.zeros(outputs)
        else:
            down, up = torch.zeros(0, inputs), torch.zeros(outputs, 0)
            if "a" in self.tensors:
                down, up = self._read("a"), self._read("b") * self.scale
            if "magnitude" in self.tensors:
                keep = self._read("magnitude") / (up @ down).add_(_float(base("weight"))).norm(dim=1)
                up = up * keep[:, None]
            # The linear layer has already added the base's bias, which `keep` must not scale nor a saved one add to.
            if (keep is not None or "bias" in self.tensors) and (bias := base("bias")) is not None:
                shift = _float(self._own("bias", base)) - bias.float() * (1 if keep is None else keep)
            if "b_bias" in self.tensors:
                shift = self._read("b_bias") * self.scale + (0 if shift is None else shift)

        def placed(values: Tensor | None, dtype: torch.dtype) -> Tensor | None:
            return None if values is None else self._as_served(values).to(device, dtype)

        down = self._as_served(down) if up is None else down
        vectors = placed(keep, torch.float32), placed(shift, torch.float32)
        return Delta(down.to(device, dtype), placed(up, dtype), *vectors, column)

    def _as_trained(self, base: Base) -> Base:
        def resized(role: str) -> Tensor | None:
            return None if (values := base(role)) is None else _with_rows(values, self.shape[0])

        return base if self.served_rows is None else resized

    def _as_served(self, values: Tensor) -> Tensor:
        return values if self.served_rows is None else _with_rows(values, self.served_rows)

    def _repeats(self, base: Base) -> bool:
        """peft saves the base's own embedding and head beside an adapter that targets them."""
        return torch.equal(self._read("weight"), _float(base("weight")))

    def _own(self, role: str, base: Base) -> Tensor | None:
        values = self._read(role) if role in self.tensors else base(role)
        return None if values is None else _float(values)

    def _read(self, role: str) -> Tensor:
        values = self.tensors[role].read().float()
        return values.T if role == "weight" and self.transposed and values.dim() == 2 else values


def rank_of(tensors: Mapping[str, StoredTensor]) -> int:
    """Of a module's tensors, by role; zero if they have no low-rank part."""
    down = tensors.get("a") or tensors.get("embedding_a")
    return down.shape[0] if down and down.shape else 0


def _with_rows(values: Tensor, rows: int) -> Tensor:
    """Cut off, or filled up with zeros."""
    missing = rows - len(values)
    return values[:rows] if missing <= 0 else torch.cat([values, values.new_zeros(missing, *values.shape[1:])])


def _float(values: Tensor | None) -> Tensor:
    if values is None:
        raise ValueError("the module has no such parameter")
    return values.to("cpu", torch.float32)
