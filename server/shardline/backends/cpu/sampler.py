"""The sampling kernel's call. It is built once: a step leaves Python's caches cold, and each line counts."""

from collections.abc import Sequence
from ctypes import addressof, c_float, c_uint32

from torch import Tensor

from shardline.backends.cpu import abi, bindings, ffi
from shardline.backends.interface import Draw

ffi.check_fields(bindings.SamplingParams, Draw._fields)


class Sampler:
    def __init__(self, engine: abi.Engine) -> None:
        self._engine = engine
        self._rows = bindings.Rows()
        self._operation = bindings.Sample(logits=bindings.Matrix(rows=addressof(self._rows)))
        self._logits = self._operation.logits
        self._program = abi.Program([self._operation])
        self._make_room(1)

    def __call__(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[list[int], list[float]]:
        count, width = logits.shape
        if logits.stride(0) != abi.padded(width) or count != len(draws):
            raise ValueError("the logits are not this back end's, or not one row for each draw")
        if count > len(self._params):
            self._make_room(count)
        for index, draw in enumerate(draws):
            self._params[index] = draw  # type: ignore[call-overload]  # ctypes makes a struct of a tuple
        self._rows.count, self._logits.data, self._logits.width = count, logits.data_ptr(), width
        self._engine.run(self._program)
        return self._tokens[:count], self._logprobs[:count]

    def _make_room(self, count: int) -> None:
        self._params, self._tokens, self._logprobs = (
            (bindings.SamplingParams * count)(),
            (c_uint32 * count)(),
            (c_float * count)(),
        )
        self._operation.params = addressof(self._params)
        self._operation.tokens, self._operation.logprobs = addressof(self._tokens), addressof(self._logprobs)
