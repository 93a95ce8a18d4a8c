"""Calls functions of torch so that no thread count changes a bit of their results.

With other threads, torch may sum in another order, or take a thread's last values without vector instructions.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

# These move values, round each one exactly, or give each task whole rows.
_ANY_THREADS = frozenset(
    """
    __get__ __getitem__ __setitem__ __len__ size dim numel stride is_contiguous is_floating_point data_ptr
    view reshape flatten unflatten transpose permute squeeze unsqueeze expand split chunk unbind dropout
    to float type_as contiguous clone copy_ cat stack pad empty embedding where masked_fill masked_scatter
    add add_ sub mul mul_ div neg clamp layer_norm scaled_dot_product_attention
    """.split()
)
_MATMULS = ("matmul", "__matmul__", "linear")
_ROWS_PER_TASK = 512
# torch splits no work on fewer values.
_FEW_VALUES = 256


class FixedThreads:
    """Has workers in each of which torch has one thread."""

    def __init__(self, threads: int) -> None:
        self._workers = ThreadPoolExecutor(threads, "tower", _keep_one_thread, (torch.get_num_threads(),))

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = function.__name__
        if name in _ANY_THREADS or _is_part_of_rms_norm(name, args) or not _is_large([*args, *kwargs.values()]):
            return function(*args, **kwargs)
        if name in _MATMULS and len(args) > 1 and args[0].dim() >= args[1].dim() == 2:  # such as an adapter's
            x, rest = args[0], args[1:]
            parts = self._workers.map(
                lambda rows: function(rows, *rest, **kwargs), x.flatten(0, -2).split(_ROWS_PER_TASK)
            )
            return torch.cat([*parts]).unflatten(0, x.shape[:-1])
        return self._workers.submit(function, *args, **kwargs).result()


def _keep_one_thread(usual: int) -> None:
    torch.set_grad_enabled(False)
    torch.get_num_threads()  # or its first use would bring the default back
    torch.set_num_threads(1)
    # That has also become the default of new threads. Only another thread can undo this and leave ours.
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.set_num_threads, usual).result()


def _is_part_of_rms_norm(name: str, args: Sequence[Any]) -> bool:
    """A square is exact, and torch shares the means of several rows out by rows."""
    if name not in ("pow", "mean") or len(args) != 2 or not isinstance(args[1], int):
        return False
    return (
        args[1] == 2 if name == "pow" else args[1] == -1 and args[0].is_contiguous() and args[0].shape[:-1].numel() > 1
    )


def _is_large(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_large, value))
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > _FEW_VALUES
