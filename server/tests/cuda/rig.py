"""The cuda back end beside the reference: on a GPU if there is one, and else on CPU tensors with doubles."""

import random
import sys
from array import array
from functools import partial
from pathlib import Path

import cases
import pytest
import torch

from shardline.backends.batch import PAGE_TOKENS, Batch, Limits, Row
from shardline.backends.cuda.backend import CudaBackend
from shardline.backends.cuda.program import Program
from shardline.backends.cuda.runtime import Runtime
from shardline.backends.cuda.step import Settings
from shardline.backends.cuda.trace import ShapeTrace
from shardline.backends.interface import CacheShape
from shardline.backends.reference import ReferenceBackend
from shardline.quantization.matrix import Quantized

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
if not GPU:
    sys.path.insert(0, str(Path(__file__).with_name("doubles")))
    from fake_runtime import FakeRuntime

# The interpreter computes masked lanes too, and has no arithmetic for bfloat16.
MARKS = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")]
HALVES = [torch.float16, *[torch.bfloat16] * GPU]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}
VOCABULARY, PAGES, LIMITS = 97, 64, Limits(tokens=300, rows=300, length=256)
randn, norm, attention = (partial(case, device=DEVICE) for case in (cases.randn, cases.norm, cases.attention))


def runtime():
    return Runtime(DEVICE) if GPU else FakeRuntime()


def quantized(code, outputs, inputs, group, zeros=0, shuffled=False):
    """`zeros` of None are random. A `shuffled` matrix has an order, with columns that belong to no input."""
    generator = torch.Generator().manual_seed(outputs)
    columns, levels = inputs + 9 * shuffled, 16 if code in ("int4", "nf4") else 256

    def codes(width):
        return torch.randint(levels, (outputs, width), generator=generator, dtype=torch.uint8)

    values, groups = codes(columns), -(-columns // group)
    if code == "fp8":
        values[values % 128 == 127] = 0  # NaN
    scales = (
        (0.5 + torch.rand(outputs, groups, generator=generator)) / inputs**0.5 / (1 if code == "nf4" else levels / 2)
    )
    order = (torch.randperm(columns, generator=generator) - 9).clamp(min=-1).int() if shuffled else None
    return Quantized(code, values, scales.half(), codes(groups) if zeros is None else zeros, group, inputs, order)


class Unchecked(CudaBackend):
    """Without the self-check, whose fallback would hide a wrong kernel, and without graphs."""

    def __init__(self, dtype, cache_dtype=None, deterministic=False, **flash):
        super().__init__(runtime(), dtype)
        self.settings = Settings(dtype, cache_dtype or dtype, deterministic, self._runtime.multiprocessors, **flash)

    def compile(self, forward, cache, pages, limits):
        self._trace = ShapeTrace(forward, cache)
        self.program = Program(forward, self._trace, pages, self.settings, self._runtime)
        self.program.cache.view(torch.uint8).fill_(0xFF)  # NaN in every dtype
        return self.program


class Rig:
    """Feeds rows of a `table`, or of a random one `width` wide, to `body(ops, x, weight)`."""

    def __init__(self, backend, width, body, weight=(), bias=None, table=None, cache=None, stored=None, limits=LIMITS):
        def pack(parts, bias):
            parts = [part.to(stored or backend.dtype) if torch.is_tensor(part) else part for part in parts]
            return backend.pack(parts, (sum(part.shape[0] for part in parts), parts[0].shape[1]), bias)

        self.backend, self.table = backend, pack(table or [randn(VOCABULARY, width)], None)
        self.weight = pack(weight, bias) if weight else None
        self.forward = backend.compile(
            lambda ops: ops.logit_tokens(body(ops, ops.embed_tokens(self.table, 1), self.weight)),
            *(cache or CacheShape(1, 1, 1), PAGES, limits),
        )

    def tables(self, number):
        pages = random.Random(0).sample(range(PAGES), PAGES)[number::4]
        return [array("I", pages[group::2]) for group in range(2)]

    def step(self, parts, extras=None, wanted=None):
        """`parts` are (sequence number, start, end). A sequence's tokens and scattered pages follow from its number."""
        rows, tokens, positions = [], [], []
        for number, start, end in parts:
            tables = [table[: -(-end // PAGE_TOKENS)] for table in self.tables(number)]
            rows.append(Row(len(tokens), end - start, start, tables, **(extras or {}).get(number, {})))
            tokens += random.Random(number).choices(range(VOCABULARY), k=end)[start:]
            positions += range(start, end)
        return self.forward(Batch(rows, tokens, positions, range(len(tokens)) if wanted is None else wanted)).clone()


class Pair:
    """A back end, and the reference in float32 on the same rounded weights."""

    def __init__(self, backend, *args, **kwargs):
        self.ours = Rig(backend, *args, **kwargs)
        self.reference = Rig(ReferenceBackend(torch.float32, DEVICE), *args, stored=backend.dtype, **kwargs)

    def assert_same(self, parts, extras=lambda rig: None, tolerance=None, wanted=None):
        tolerance = tolerance or TOLERANCES[self.ours.backend.dtype]
        found, expected = (rig.step(parts, extras(rig), wanted) for rig in (self.ours, self.reference))
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
