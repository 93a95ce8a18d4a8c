"""Spreads a test of `test_conformance.py` over the back ends, and keeps track of the operations that have one."""

from dataclasses import dataclass, field

import cuda_rig
import pytest
import torch
from rig import Comparison

from shardline.backends.cpu.abi import available_levels
from shardline.backends.cpu.backend import CpuBackend

FLOAT32, HALVES = [torch.float32], [torch.float16, torch.bfloat16]
KINDS = ("cpu", "cuda")


class _Spy:
    """Notes the names of the methods that are called on a back end, and on the `Ops` that it gives a model."""

    def __init__(self, subject, called):
        self._subject, self._called = subject, called

    def __getattr__(self, name):
        if not callable(value := getattr(self._subject, name)):
            return value
        self._called.add(name)
        if name == "compile":
            return lambda model, *rest: value(lambda ops: model(_Spy(ops, self._called)), *rest)
        return value


@dataclass
class Target:
    """A kind of back end in one dtype, with the operations that a test must call on it."""

    kind: str
    dtype: torch.dtype
    operations: frozenset[str]
    called: set[str] = field(default_factory=set)

    @property
    def device(self):
        return self.choose(cpu=torch.device("cpu"), cuda=cuda_rig.DEVICE)

    def choose(self, *, cpu, cuda):
        return cpu if self.kind == "cpu" else cuda

    def tolerance(self, cpu, cuda=None):
        """Each is a number, or one for each dtype."""
        bound = self.choose(cpu=cpu, cuda=cuda or cuda_rig.TOLERANCES)
        return bound[self.dtype] if isinstance(bound, dict) else bound

    def backends(self, threads=2, deterministic=False):
        """New ones: the cpu back end at every vector level that this machine has, or the cuda one."""
        if self.kind == "cpu":
            backends = [CpuBackend(self.dtype, level, threads) for level in available_levels()]
        else:
            backends = [cuda_rig.Unchecked(self.dtype, deterministic=deterministic)]
        return [_Spy(backend, self.called) for backend in backends]

    def compare(self, *args, **kwargs):
        """Takes the arguments of a `Rig`."""
        return Comparison(self.backends(), *args, **kwargs)


def conformance(operations, cases=None, *, large=None, dtypes=FLOAT32 + HALVES, on_cuda=lambda name, dtype: True):
    """Runs a test with each `target`, and with each `case` if there are any. It must call all of `operations`.

    Triton's interpreter is slow. So the `large` cases are for the cpu back end alone, and `on_cuda` can leave out more.
    """
    named = {"": None} if cases is None and large is None else (cases or {}) | (large or {})
    parameters = [
        pytest.param(
            Target(kind, dtype, frozenset(operations.split())),
            *([case] if name else []),
            id="-".join(filter(None, [kind, str(dtype).removeprefix("torch."), name])),
            marks=cuda_rig.MARKS if kind == "cuda" else (),
        )
        for kind in KINDS
        for name, case in named.items()
        for dtype in dtypes
        if kind == "cpu" or (name not in (large or {}) and dtype in FLOAT32 + cuda_rig.HALVES and on_cuda(name, dtype))
    ]

    def decorate(test):
        test.targets = [parameter.values[0] for parameter in parameters]
        return pytest.mark.parametrize(
            ["target"] if "" in named else ["target", "case"], parameters, indirect=["target"]
        )(test)

    return decorate
