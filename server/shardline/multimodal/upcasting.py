"""Takes a tower's 16-bit matmuls in float32 where torch has no fast ones."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class Upcasting(TorchFunctionMode):
    """Weights and results keep their dtype. It applies to the thread that enters it."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is not functional.linear or kwargs:
            return function(*args, **(kwargs or {}))
        return function(*(x.float() if isinstance(x, Tensor) else x for x in args)).to(args[0].dtype)


def where_faster(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[object]:
    """With AVX2 alone, torch multiplies in 16 bits five to seven times slower."""
    slow = device.type == "cpu" and dtype != torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return Upcasting() if slow else nullcontext()
