"""Packs weights for the kernels, and replays recordings on them."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from ctypes import addressof

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.batch import PAGE_TOKENS, Batch, Limits
from shardline.backends.cpu import abi, bindings
from shardline.backends.cpu.adapter import ModuleIds, PackedAdapter
from shardline.backends.cpu.arena import Arena
from shardline.backends.cpu.bindings import ALIGN
from shardline.backends.cpu.eager import EagerMatmuls, attend
from shardline.backends.cpu.inputs import Inputs
from shardline.backends.cpu.packing import PackedWeight, Packer
from shardline.backends.cpu.recorder import Buffer, Recorder, paged
from shardline.backends.cpu.recurrent import state_bytes
from shardline.backends.cpu.sampler import Sampler
from shardline.backends.cpu.spans import Span, Spans
from shardline.backends.cpu.tower import TowerKernels
from shardline.backends.interface import AdapterWeights, CacheShape, Draw, Forward, Ops, StateShape
from shardline.quantization.matrix import Quantized


class CpuBackend:
    device = torch.device("cpu")
    # Matmuls are at full speed well before this, and a longer chunk would only stall the other streams.
    prefill_tokens = 256
    _memory: tuple[Tensor, Tensor]  # the KV cache, and the state slots

    def __init__(self, dtype: torch.dtype, level: str | None, threads: int) -> None:
        level = level or abi.fastest_level()
        self.name = f"cpu ({level}, {threads} thread{'s' * (threads > 1)})"
        self.cpu_level: str | None = level
        self.dtype = dtype
        self._engine = abi.Engine(level, dtype, threads)
        self._level = level
        self.packer = Packer(self._engine, dtype)
        self.pack_int8 = self.packer.pack_int8
        self._modules = ModuleIds()
        self._sampler = Sampler(self._engine)
        self._eager = EagerMatmuls(self._engine)
        self._cache_owner: CpuBackend | None = None

    def pack(self, parts: Iterable[Tensor | Quantized], shape: tuple[int, int], bias: Tensor | None) -> PackedWeight:
        return self.packer.pack(parts, shape, bias)

    def page_bytes(self, cache: CacheShape) -> int:
        return self._engine.page_bytes(cache)

    def state_bytes(self, state: StateShape) -> int:
        return state_bytes(state)

    def compile(
        self, forward: Callable[[Ops[Buffer, PackedWeight]], Buffer], cache: CacheShape, pages: int, limits: Limits
    ) -> Forward:
        if self._cache_owner is None:
            take, slots = Arena(chunk_bytes=0).take, limits.state_slots * state_bytes(cache.state)
            self._memory = take(pages * self.page_bytes(cache), torch.uint8), take(slots, torch.uint8)
        memory, states = (self._cache_owner or self)._memory
        inputs = Inputs(limits, cache.state, states)
        return _Replay(self._engine, forward, inputs, Recorder(inputs, self._modules, cache, memory, self._engine))

    def for_draft(self, shares_cache: bool) -> "CpuBackend":
        other = copy(self)
        other._modules, other._cache_owner = ModuleIds(), self if shares_cache else None
        return other

    def adapter(self, adapter_weights: AdapterWeights[PackedWeight]) -> PackedAdapter:
        return PackedAdapter(adapter_weights, self._modules)

    def image_kv(self, keys: Tensor, values: Tensor) -> Tensor:
        """Pages like the cache's, in order. The steps have our engine, so this brings its own."""
        slots, tokens, kv_heads, head_size = keys.shape
        shape, width = CacheShape(slots, kv_heads, head_size), 2 * kv_heads * head_size
        table = torch.arange(-(-tokens // PAGE_TOKENS), dtype=torch.int32)
        state = torch.zeros(len(table) * self.page_bytes(shape), dtype=torch.uint8)
        engine, rows, spans = abi.Engine(self._level, self.dtype, 1), bindings.Rows(count=tokens), Spans(tokens)
        spans.fill([[Span(0, tokens, 0, 0, 0)]])
        for slot in range(slots):
            both = functional.pad(torch.cat([keys[slot], values[slot]], 1).flatten(1).float(), (0, -width % ALIGN))
            target = paged(
                bindings.Matrix(data=both.data_ptr(), rows=addressof(rows), width=width), spans, shape, 0, engine
            )
            target.tables, target.cache = table.data_ptr(), state.data_ptr() + slot * engine.slot_bytes(shape)
            engine.run(abi.Program([bindings.WriteKV(paged=target)]))
        return state

    def matmul(self, weight: PackedWeight) -> Callable[[Tensor], Tensor]:
        return self._eager.matmul(weight)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float, window: int | None = None
    ) -> Tensor:
        return attend(self._engine, q, k, v, lengths, scale, window)

    def tower_kernels(self) -> TowerKernels:
        return TowerKernels(self._level, self.dtype, self._engine.threads)

    def empty_logits(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, abi.padded(width))[:, :width]

    def upload(self, values: Tensor) -> Tensor:
        return values

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[list[int], list[float]]:
        return self._sampler(logits, draws)

    def batch_sampler(self, limits: Limits) -> None:
        return None


class _Replay:
    def __init__(
        self,
        engine: abi.Engine,
        forward: Callable[[Ops[Buffer, PackedWeight]], Buffer],
        inputs: Inputs,
        recorder: Recorder,
    ) -> None:
        self._engine = engine
        self._inputs = inputs
        # The program holds bare addresses, so their owners stay here: the recorder, and the model behind `forward`.
        self._recorder, self._forward = recorder, forward
        self._result = forward(recorder)
        self._views: dict[int, Tensor] = {}  # of the result, for each row count
        self.segments = recorder.segments()

    def __call__(self, batch: Batch) -> Tensor:
        self._inputs.fill(batch)
        for segment in self.segments:
            if isinstance(segment, abi.Program):
                self._engine.run(segment)
            else:
                segment()
        if (count := self._result.rows.struct.count) not in self._views:
            self._views[count] = self._result.memory[:count, : self._result.width]
        return self._views[count]
