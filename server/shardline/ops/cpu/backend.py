"""Packs weights for the kernels, and replays recordings on them."""

from collections.abc import Callable, Iterable, Sequence
from ctypes import addressof, c_float, c_size_t, c_uint32

import torch
from torch import Tensor
from torch.nn import functional

from shardline.ops.batch import Batch, Limits
from shardline.ops.cpu import abi
from shardline.ops.cpu.arena import Arena
from shardline.ops.cpu.inputs import Inputs
from shardline.ops.cpu.recorder import Buffer, Packed, Recorder, slot_bytes
from shardline.ops.interface import CacheShape, Draw, Forward, Ops

# Rows are converted to the served dtype a slice at a time, so that no second copy of a large tensor exists.
_PACK_VALUES = 1 << 22


class CpuBackend:
    device = torch.device("cpu")
    # Products are at full speed well before this, and a longer chunk would only stall the other streams.
    prefill_tokens = 256

    def __init__(self, dtype: torch.dtype, level: str | None, threads: int) -> None:
        level = level or abi.available_levels()[-1]
        self.name = f"cpu ({level}, {threads} thread{'s' * (threads > 1)})"
        self.dtype = dtype
        self._engine = abi.Engine(level, dtype, threads)
        self._arena = Arena()

    def pack(self, parts: Iterable[Tensor], shape: tuple[int, int], bias: Tensor | None) -> Packed:
        outputs, inputs = shape
        memory = self._arena.take(abi.padded(outputs) * abi.padded(inputs), self.dtype)
        panels = abi.Panels(memory.data_ptr(), outputs, inputs)
        first = 0
        for part in parts:
            if part.shape[1] != inputs or first + len(part) > outputs:
                raise ValueError(f"{tuple(part.shape)} does not fit into {shape} from row {first}")
            for rows in part.split(abi.padded(_PACK_VALUES // inputs + 1)):
                source = rows.to(self.dtype).contiguous()
                self._engine.run(abi.Program([abi.Pack(source.data_ptr(), len(source), first, panels)]))
                first += len(source)
        return Packed(panels, None if bias is None else functional.pad(bias, (0, abi.padded(outputs) - outputs)))

    def page_bytes(self, cache: CacheShape) -> int:
        return cache.slots * slot_bytes(cache, self.dtype)

    def compile(
        self, forward: Callable[[Ops[Buffer, Packed]], Buffer], cache: CacheShape, pages: int, limits: Limits
    ) -> Forward:
        return _Replay(self._engine, forward, cache, pages, limits, self.dtype)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[list[int], list[float]]:
        count, width = logits.shape
        if logits.stride(0) != abi.padded(width) or count != len(draws):
            raise ValueError("the logits are not this back end's, or not one row for each draw")
        rows, packed = c_size_t(count), (abi.Draw * count)(*(abi.Draw(*draw) for draw in draws))
        tokens, logprobs = (c_uint32 * count)(), (c_float * count)()
        matrix = abi.Matrix(logits.data_ptr(), addressof(rows), width)
        self._engine.run(abi.Program([abi.Sample(matrix, addressof(packed), addressof(tokens), addressof(logprobs))]))
        return list(tokens), list(logprobs)


class _Replay:
    def __init__(
        self,
        engine: abi.Engine,
        forward: Callable[[Ops[Buffer, Packed]], Buffer],
        cache: CacheShape,
        pages: int,
        limits: Limits,
        dtype: torch.dtype,
    ) -> None:
        self._engine = engine
        self._inputs = Inputs(limits)
        # The program holds bare addresses, so their owners stay here: the recorder, and the model behind `forward`.
        self._recorder, self._forward = Recorder(self._inputs, cache, pages, dtype), forward
        self._result = forward(self._recorder)
        self._values = self._result.memory[:, : self._result.width]
        self._program = abi.Program(self._recorder.operations)

    def __call__(self, batch: Batch) -> Tensor:
        if len(batch.logit_tokens) > self._inputs.limits.rows:
            raise ValueError(f"{len(batch.logit_tokens)} rows of logits exceed {self._inputs.limits}")
        self._inputs.fill(batch)
        self._engine.run(self._program)
        return self._values[: self._result.rows.value]
