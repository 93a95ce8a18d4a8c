"""Runs a tower's own forward pass on the cpu back end's kernels, with a result that no thread count changes.

Activations are float32. Linear layers and convolutions are swapped for packed ones. Attention, layer norms,
activations and sums are caught as the model calls torch for them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, wrap_torch_function

from shardline.backends.cpu.tower import TowerKernels
from shardline.backends.interface import Norm
from shardline.multimodal.fixed_threads import FixedThreads
from shardline.quantization.linear import PackedLinear
from shardline.quantization.stored import StoredTensor

# About so many rows go through a layer or an MLP at a time, so that its activations stay in the cache.
_CHUNK_ROWS = 1152
# Those that take [tiles, patches, width] and give the same, each tile by itself.
_TILE_LAYERS = tuple(f"{name}EncoderLayer" for name in ("CLIP", "Idefics2", "Idefics3", "Siglip", "SmolVLM"))


class TowerLinear(PackedLinear):
    def __init__(self, stored: StoredTensor, bias: Tensor | None, kernels: TowerKernels) -> None:
        super().__init__(stored, kernels.stored_linear(stored, bias), bias, torch.float32, torch.device("cpu"))

    @cached_property
    def weight(self) -> Tensor:
        """Towers ask for its dtype, and never change it."""
        return self._read()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = _multiply(self._matmul, x)
        return result


@wrap_torch_function(lambda matmul, x: (x,))
def _multiply(matmul: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`OnKernels` sees this as one call, and is spared those inside it."""
    return matmul(x)


def speed_up(module: nn.Module, kernels: TowerKernels) -> None:
    """If it is a convolution, an encoder layer or an MLP. Its values are loaded, and its linear layers swapped."""
    if (type(module) is nn.Conv2d or type(module) is nn.Conv3d) and _is_matmul(module):
        matrix = module.weight.detach().flatten(1)
        matmul = kernels.linear([matrix], (matrix.shape[0], matrix.shape[1]), module.bias)
        module.forward = partial(_convolve, module, module.weight, module.bias, matmul)  # type: ignore[method-assign]
    elif type(module).__name__.upper().endswith("MLP") and _takes_rows_alone(module):
        module.forward = partial(_by_rows, module.forward, kernels)
    elif type(module).__name__ in _TILE_LAYERS:
        module.forward = partial(_by_tiles, module.forward, kernels)


class OnKernels(TorchFunctionMode):
    """For one forward pass at a time. It applies to the thread that enters it."""

    def __init__(self, kernels: TowerKernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._torch = FixedThreads(kernels.threads)
        self._last_mask: tuple[Tensor, list[int] | None] | None = None  # which all layers share
        self._caught: dict[object, Callable[..., Tensor | None]] = {
            _multiply: lambda matmul, x: matmul(x),
            functional.scaled_dot_product_attention: self._attend,
            functional.layer_norm: self._layer_norm,
            functional.gelu: lambda x, approximate="none": kernels.activate(
                x, "gelu_tanh" if approximate == "tanh" else "gelu"
            ),
            functional.silu: lambda x, inplace=False: None if inplace else kernels.activate(x, "silu"),
            torch.sigmoid: lambda x: kernels.activate(x, "sigmoid"),
            Tensor.add: lambda x, y, alpha=1: kernels.add(x, y) if isinstance(y, Tensor) and alpha == 1 else None,
        }

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self._kernels.memory.release()
        self._last_mask = None

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function in self._caught and (result := self._caught[function](*args, **kwargs)) is not None:
            return result
        return self._torch.call(function, args, kwargs)

    def _layer_norm(
        self, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor | None:
        vectors = [vector for vector in (weight, bias) if vector is not None]
        fit = all(v.shape == x.shape[-1:] and v.dtype == torch.float32 and v.is_contiguous() for v in vectors)
        return self._kernels.norm(x, Norm(weight, bias, eps, centered=True)) if weight is not None and fit else None

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """Self-attention without a mask, or with one that hides only padding at the end."""
        if is_causal or dropout_p or query.dim() != 4:
            return None
        batch, _, length, size = query.shape
        if not (key.shape == value.shape == (batch, key.shape[1], length, size) and query.numel()):
            return None
        if attn_mask is not None and (self._last_mask is None or self._last_mask[0] is not attn_mask):
            self._last_mask = attn_mask, _leading_keys(attn_mask, batch, length)
        keys = self._last_mask[1] if self._last_mask and attn_mask is not None else [length] * batch
        if keys is None:
            return None
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        result = self._kernels.attend(q, k, v, length, keys, size**-0.5 if scale is None else scale)
        return torch.unflatten(result, 0, (batch, length)).transpose(1, 2)


def _leading_keys(mask: Tensor, batch: int, length: int) -> list[int] | None:
    """How many of its first keys each sequence sees, if that is all that the mask says."""
    if mask.dim() != 4 or mask.shape[-1] != length:
        return None
    first = mask[:, :1, :1]
    visible = first if mask.dtype == torch.bool else first == 0
    hidden = ~first if mask.dtype == torch.bool else first <= torch.finfo(mask.dtype).min
    counts = visible.sum(-1, keepdim=True)
    is_padding = counts.all() and torch.equal(hidden, torch.arange(length) >= counts)
    return counts.flatten().expand(batch).tolist() if is_padding and torch.equal(mask, first.expand_as(mask)) else None


def _is_matmul(conv: Any) -> bool:
    return conv.groups == 1 and set(conv.dilation) == {1} and conv.padding != "same" and conv.padding_mode == "zeros"


def _convolve(conv: Any, weight: Tensor, bias: Tensor | None, matmul: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if conv.weight is not weight or conv.bias is not bias or x.dim() != weight.dim():  # as with an adapter's weights
        result: Tensor = type(conv).forward(conv, x)
        return result
    if conv.padding != "valid" and any(conv.padding):
        x = functional.pad(x, [side for side in reversed(conv.padding) for _ in range(2)])
    for axis, (size, step) in enumerate(zip(conv.kernel_size, conv.stride, strict=True), 2):
        x = x.unfold(axis, size, step)
    axes = len(conv.kernel_size)
    return matmul(x.movedim(1, axes + 1).flatten(axes + 1)).movedim(-1, 1)


def _takes_rows_alone(module: nn.Module) -> bool:
    """Tried on two rows, since some modules of that name also merge patches or take more arguments."""
    first = next((own for own in module.modules() if isinstance(own, TowerLinear)), None)
    if first is None:
        return False
    x = torch.randn(1, 2, first.in_features, generator=torch.Generator().manual_seed(0))
    try:
        return torch.allclose(module(x)[0], torch.cat([module(row) for row in x[0].split(1)]), rtol=1e-3, atol=1e-5)
    except Exception:  # each fails in its own way
        return False


def _by_rows(forward: Callable[..., Tensor], kernels: TowerKernels, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1 or (x := args[0]).shape[:-1].numel() <= _CHUNK_ROWS:
        return forward(*args, **kwargs)
    return torch.unflatten(_in_chunks(forward, kernels, x.flatten(0, -2), _CHUNK_ROWS), 0, x.shape[:-1])


def _by_tiles(forward: Callable[..., Tensor], kernels: TowerKernels, *args: Any, **kwargs: Any) -> Tensor:
    has_mask = any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values()))
    if has_mask or len(x := args[0]) <= (tiles := max(1, _CHUNK_ROWS // x.shape[1])):
        return forward(*args, **kwargs)
    return _in_chunks(lambda chunk: forward(chunk, *args[1:], **kwargs), kernels, x, tiles)


def _in_chunks(forward: Callable[[Tensor], Tensor], kernels: TowerKernels, x: Tensor, size: int) -> Tensor:
    chunks = x.split(size)
    first = forward(chunks[0])
    result = kernels.memory.empty((len(x), *first.shape[1:]))
    for index, part in enumerate(result.split(size)):
        part.copy_(forward(chunks[index]) if index else first)
    return result
