"""Stands in for `ops/cuda/runtime.py` on the CPU."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = operation in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        assert not waits, f"{operation} would wait for the device inside a graph"
        return operation(*args, **kwargs or {})


class PretendRuntime:
    """A replay calls the captured function again. It gets no arguments, and may neither upload nor wait."""

    device = torch.device("cpu")
    multiprocessors = 3

    def __init__(self):
        self._replaying = False

    def current(self):
        return nullcontext()

    def pinned(self, values):
        assert not self._replaying, "an upload inside a graph would be frozen in it"
        return values.clone()

    upload = pinned

    def fence(self):
        return lambda: None

    def capturer(self):
        return lambda run: lambda: self._replay(run)

    def _replay(self, run):
        self._replaying = True
        try:
            with _NoWaiting():
                run()
        finally:
            self._replaying = False
