"""Runs a few operations as a model on any back end, and compares the result with the reference's."""

import random
from array import array
from functools import cache, partial

import torch
from cases import VOCABULARY, randn

from shardline.backends.batch import PAGE_TOKENS, Batch, Limits, Row
from shardline.backends.cpu.bindings import WeightType
from shardline.backends.interface import CacheShape
from shardline.backends.reference import ReferenceBackend

# Enough for four sequences in two cache groups.
PAGES, LENGTH = 192, 704
LIMITS = Limits(tokens=LENGTH, rows=LENGTH, length=LENGTH)


def identity(ops, x, weight):
    return x


def linear(ops, x, weight):
    return ops.linear(x, weight)


@cache
def page_tables(sequence):
    """Scattered, for each of two cache groups."""
    pages = random.Random(0).sample(range(PAGES), PAGES)[sequence::4]
    return [array("I", pages[group::2]) for group in range(2)]


@cache
def _tokens(sequence):
    return random.Random(sequence).choices(range(VOCABULARY), k=LENGTH)


def make_batch(parts, extras=None, wanted=None, tokens=None):
    """`parts` are (sequence, start, end), and `extras` holds more of `Row`'s fields for some sequences."""
    rows, own_tokens, positions = [], [], []
    for sequence, start, end in parts:
        tables = [table[: -(-end // PAGE_TOKENS)] for table in page_tables(sequence)]
        rows.append(Row(len(positions), end - start, start, tables, **(extras or {}).get(sequence, {})))
        own_tokens += _tokens(sequence)[start:end]
        positions += range(start, end)
    return Batch(rows, tokens or own_tokens, positions, range(len(positions)) if wanted is None else wanted)


class Rig:
    """Embeds tokens in `table`, or in a random one `width` wide, and applies `body(ops, x, weight)`.

    `head` is applied to the logit tokens after that. A matrix is a list of parts; plain ones are rounded to `stored`.
    With `matrices`, pairs of a matrix and its bias, `weight` is the list of them all.
    """

    def __init__(
        self, backend, width=None, body=identity, weight=None, bias=None,
        *, table=None, scale=1, head=identity, cache=None, stored=None, limits=LIMITS, matrices=(),
    ):  # fmt: skip
        def pack(parts, bias, method=backend.pack):
            parts = [part.to(stored or backend.dtype) if torch.is_tensor(part) else part for part in parts]
            return method(parts, (sum(part.shape[0] for part in parts), parts[0].shape[1]), bias)

        def model(ops):
            x = body(ops, ops.embed_tokens(table, scale), weight)
            return head(ops, ops.logit_tokens(x), weight)

        self.backend = backend
        # The CPU kernels would round a plain table, and so the input of every operation under test.
        exact = partial(backend.packer.pack_as, WeightType.DENSE) if backend.cpu_level else backend.pack
        self.table = table = pack(table or [randn(VOCABULARY, width, device=backend.device)], None, exact)
        self.weight = weight = pack(weight, bias) if weight else [pack(*matrix) for matrix in matrices]
        self.forward = backend.compile(model, cache or CacheShape(1, 1, 1), PAGES, limits)

    def step(self, *args, **kwargs):
        """Takes the arguments of `make_batch`."""
        return self.forward(make_batch(*args, **kwargs)).clone()


class Comparison:
    """The same `Rig` on back ends of one dtype and device, and on the reference in float32 with the same weights."""

    def __init__(self, backends, *args, **kwargs):
        self.rigs = [Rig(backend, *args, **kwargs) for backend in backends]
        reference = ReferenceBackend(torch.float32, backends[0].device)
        self.reference = Rig(reference, *args, stored=backends[0].dtype, **kwargs)

    def assert_close(self, parts, tolerance, extras=lambda rig: None, rtol=None, **batch):
        """`tolerance` is absolute, and relative too unless there is an `rtol`. Returns each back end's result."""
        expected = self.reference.step(parts, extras(self.reference), **batch)
        results = [rig.step(parts, extras(rig), **batch) for rig in self.rigs]
        bounds = {"atol": tolerance, "rtol": tolerance if rtol is None else rtol}
        for rig, found in zip(self.rigs, results, strict=True):
            torch.testing.assert_close(found, expected, **bounds, msg=f"{rig.backend.name}: {{}}".format)
        return results
