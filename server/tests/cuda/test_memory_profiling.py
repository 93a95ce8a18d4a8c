"""The memory that is left for the KV cache, measured on the cuda back end against a model of torch's allocator."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cases import VOCABULARY, randn
from cuda_rig import MARKS, runtime
from rig import PAGES, make_batch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardline.backends.batch import Limits
from shardline.backends.batch_sampler import Column, SamplingStep
from shardline.backends.cuda.backend import CudaBackend
from shardline.backends.cuda.self_check import SelfCheck
from shardline.backends.interface import AttentionSettings, CacheShape
from shardline.models.interface import CacheNeeds
from shardline.startup import memory_profiling

pytestmark = [*MARKS, pytest.mark.usefixtures("one_torch_thread")]

CAPACITY = 64 << 20
LIMITS = Limits(tokens=100, rows=7, length=40)
SHAPE, WINDOWS = CacheShape(slots=1, kv_heads=1, head_size=16), (None, 9)


class Allocator(TorchDispatchMode):
    """Counts the bytes of the tensors that are made. Like torch on a GPU, it keeps freed ones until `empty_cache`."""

    def __init__(self):
        super().__init__()
        self.reserved = 0
        self._live = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if function is not torch.ops.aten.set_.source_Storage_storage_offset and storage.data_ptr() not in given:
                self._live[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, storage.data_ptr(), None)
        self.reserved = max(self.reserved, sum(self._live.values()))
        return result

    def empty_cache(self):
        self.reserved = sum(self._live.values())


def make_model(backend):
    """The feed-forward layer's memory grows with a step's tokens, and the head's with its logits."""
    table, up, down, head = (
        backend.pack([randn(*shape) / shape[1] ** 0.5], shape, None)
        for shape in [(VOCABULARY, 48), (512, 16), (16, 512), (4096, 16)]
    )

    def forward(ops):
        qkv = ops.embed_tokens(table, 1)
        full, sliding = (
            ops.attention(qkv, None, AttentionSettings(1, 0.25, window, None, None, None, group, 0))
            for group, window in enumerate(WINDOWS)
        )
        hidden = ops.linear(ops.add(full, sliding), up)
        return ops.linear(ops.logit_tokens(ops.linear(hidden, down)), head)

    cache = CacheNeeds(backend.page_bytes(SHAPE), WINDOWS)
    return SimpleNamespace(cache=cache, compile=lambda pages, limits: backend.compile(forward, SHAPE, pages, limits))


def test_a_towers_peak_is_measured_and_given_back(monkeypatch):
    allocator, cpu = Allocator(), torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "empty_cache", allocator.empty_cache)
    monkeypatch.setattr(memory_profiling, "free_memory", lambda _: CAPACITY - allocator.reserved)

    def too_large():
        torch.empty(9000, dtype=torch.uint8)
        raise torch.OutOfMemoryError

    with allocator:
        torch.empty(CAPACITY // 2, dtype=torch.uint8)  # as loading leaves behind
        assert memory_profiling.profile_image_memory(lambda: torch.ones(1000, dtype=torch.uint8) + 1, cpu) == 2000
        assert allocator.reserved == 0
        assert memory_profiling.profile_image_memory(too_large, cpu) == 0


def test_the_largest_steps_just_fit_into_what_profiling_does_not_call_free(monkeypatch):
    allocator, backend = Allocator(), CudaBackend(runtime(), torch.float32, graphs=())
    monkeypatch.setattr(torch.cuda, "empty_cache", allocator.empty_cache)
    monkeypatch.setattr(memory_profiling, "free_memory", lambda _: CAPACITY - allocator.reserved)
    monkeypatch.setattr(SelfCheck, "failures", lambda _: {})  # its probes would outweigh so small a model
    with allocator:
        model = make_model(backend)
        allocator.empty_cache()
        weights = allocator.reserved
        torch.empty(CAPACITY // 2, dtype=torch.uint8)  # as loading leaves behind

        needed = CAPACITY - memory_profiling.profile_free_memory(model, backend, LIMITS)
        assert allocator.reserved == weights, "profiling keeps memory that the KV cache will need"

        forward, sampler = model.compile(PAGES, LIMITS), backend.batch_sampler(LIMITS)
        steps = [
            ([(0, 0, 40), (1, 0, 40), (2, 0, 20)], range(93, 100)),
            ([(sequence, 0, 25) for sequence in range(4)], range(0, 100, 15)),
            ([(sequence, 25, 26) for sequence in range(4)], range(4)),
        ]
        for parts, wanted in steps:
            batch, rows = make_batch(parts, wanted=wanted), np.arange(len(wanted))
            step = SamplingStep(np.zeros((len(rows), len(Column))), raw_rows=rows, top_rows=rows, top_n=1)
            assert (sampler.launch(forward(batch), sampler.fill_in(batch.tokens), step)().logprobs < 0).all()

    used = allocator.reserved - (PAGES - len(WINDOWS)) * model.cache.page_bytes
    assert needed - weights == pytest.approx(used - weights, rel=0.01)
