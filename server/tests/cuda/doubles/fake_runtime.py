"""Stands in for `backends/cuda/runtime.py` on the CPU."""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime import interpreter

_WAITING = ("item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")


class _NoWaiting(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in _WAITING, f"{function.__name__} would wait for the device inside a graph"
        return function(*args, **kwargs or {})


def _hurry_the_interpreter():
    """It patches Triton's language anew in every call from a kernel, which takes a third of its time. Once will do."""
    first_call, patched = interpreter.InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return first_call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call


def _allow_loops_over_tensors():
    """Triton 3.6's interpreter takes `int` of an array of one element, which numpy refuses from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_index_too


_hurry_the_interpreter()
_allow_loops_over_tensors()


class FakeRuntime:
    """A replay calls the captured function again. It gets no arguments, and may neither upload nor wait."""

    device = torch.device("cpu")
    multiprocessors = 3
    capability = 9, 0
    tensor_cores = True

    def __init__(self):
        self._replaying = False

    def current(self):
        return nullcontext()

    def pinned(self, values):
        assert not self._replaying, "an upload inside a graph would be frozen in it"
        return values.clone()

    upload = download = pinned

    def fence(self):
        return lambda: None

    def capturer(self):
        return lambda run: lambda: self._replay(run)

    def pause(self, launch):
        replaying, self._replaying = self._replaying, False
        with torch._C.DisableTorchFunction():
            launch()
        self._replaying = replaying

    def _replay(self, run):
        self._replaying = True
        try:
            with _NoWaiting():
                run()
        finally:
            self._replaying = False
