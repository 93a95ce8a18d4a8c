"""The cuda back end for tests: on a GPU if there is one, and else on CPU tensors with doubles."""

import sys
from pathlib import Path

import pytest
import torch

from shardline.backends.cuda.backend import CudaBackend
from shardline.backends.cuda.program import Program
from shardline.backends.cuda.runtime import Runtime
from shardline.backends.cuda.step import Settings
from shardline.backends.cuda.trace import ShapeTrace

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
if not GPU:
    sys.path.insert(0, str(Path(__file__).parent / "cuda/doubles"))
    import interpreted_dot
    from fake_runtime import FakeRuntime

    interpreted_dot.install()

# The interpreter computes masked lanes too, and has no arithmetic for bfloat16.
MARKS = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")]
HALVES = [torch.float16, *[torch.bfloat16] * GPU]
# Its activations are in the weights' dtype.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def runtime():
    return Runtime(DEVICE) if GPU else FakeRuntime()


class Unchecked(CudaBackend):
    """Without the self-check, whose fallback would hide a wrong kernel, and without graphs."""

    def __init__(self, dtype, cache_dtype=None, deterministic=False, **flash):
        super().__init__(runtime(), dtype)
        self.settings = Settings(dtype, cache_dtype or dtype, deterministic, self._runtime.multiprocessors, **flash)

    def compile(self, forward, cache, pages, limits):
        self._trace = ShapeTrace(forward, cache, self.device)
        self.program = Program(forward, self._trace, pages, self.settings, self._runtime, limits.state_slots)
        self.program.cache.view(torch.uint8).fill_(0xFF)  # NaN in every dtype
        for states in (self.program.states.history, self.program.states.matrices):
            states.fill_(torch.nan)
        return self.program
