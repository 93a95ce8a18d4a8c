"""Attention by FlashInfer: planned once a step for each cache group, and run in each of the group's layers."""

import importlib.util
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.backends.batch import PAGE_TOKENS
from shardline.backends.cuda.inputs import Indices, Layout, ragged_arange
from shardline.backends.cuda.runtime import Runtime
from shardline.backends.cuda.trace import ShapeTrace
from shardline.backends.interface import AttentionSettings

# Given queries, a layer's cache and its settings.
Attend = Callable[[Tensor, Tensor, AttentionSettings], Tensor]

_HEAD_SIZES = (64, 128, 256)
_WORKSPACE_BYTES = 256 << 20
# A decode plan is a few words a row. Left alone, every graph's wrapper would keep 8 MiB, and as much pinned.
_PLAN_BYTES = 1 << 20


def missing() -> str | None:
    """Why this installation cannot run FlashInfer."""
    if importlib.util.find_spec("flashinfer") is None:
        return "it is not installed (pip install 'shardline[cuda]')"
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    compiler = (
        Path(home, "bin/nvcc").exists() if home else shutil.which("nvcc") or Path("/usr/local/cuda/bin/nvcc").exists()
    )
    if not compiler and importlib.util.find_spec("flashinfer_jit_cache") is None:
        return "it needs nvcc at first use (set CUDA_HOME, or run flashinfer download-kernels)"
    return None


def unsupported(trace: ShapeTrace, dtype: torch.dtype) -> str | None:
    if trace.cache.latent_size:
        return "its paged prefill and decode kernels have no latent attention"
    if any(settings.sinks is not None for settings, _ in trace.attentions):
        return "its paged prefill and decode kernels have no attention sinks"
    if sizes := [shape.head_size for shape in trace.cache.shapes if shape.head_size not in _HEAD_SIZES]:
        return f"it has no kernel for a head size of {sizes[0]}"
    if trace.cache.by_group or trace.shares_kv:
        return "the model's layers differ in their heads, or share keys and values"
    return "it has no kernel for float32" if dtype == torch.float32 else None


def supports_image_mask(trace: ShapeTrace) -> bool:
    """The image mask takes no cap, and is slow to compile. Only Gemma 3 needs it, whose windows tell it apart."""
    windowed = any(settings.window for settings in trace.groups)
    is_plain = not any(settings.soft_cap or settings.always_causal for settings in trace.groups)
    return trace.embeds_images and windowed and is_plain


class _Paging(NamedTuple):
    """Some rows' pages in one group, without those that have left its window."""

    starts: Indices
    pages: Indices
    last_page_tokens: Indices
    dropped_tokens: Indices


class FlashInfer:
    def __init__(
        self, trace: ShapeTrace, runtime: Runtime, dtype: torch.dtype, cache_dtype: torch.dtype, masks: bool
    ) -> None:
        import flashinfer  # optional, and slow to import

        self._library = flashinfer
        self._trace = trace
        self._runtime = runtime
        self._masks = masks
        self._dtypes = {"q_data_type": dtype, "kv_data_type": cache_dtype}
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=runtime.device)
        self._wrappers: dict[tuple[str | int, int], Any] = {}  # by kind or graph size, and group
        self._graph_pages: dict[int, Tensor] = {}
        self._planned = runtime.fence()

    def reserve(self, pages: int) -> None:
        """For the graphs, whose tokens together read at most so many pages of a group."""
        self._graph_pages = {group: self._integers(pages) for group in range(len(self._trace.groups))}

    def plan(self, layout: Layout, graph: bool = False) -> Attend | None:
        """None if the step needs a mask that FlashInfer lacks. The result holds until the next plan."""
        inputs, sizes, groups = layout.inputs, layout.sizes, self._trace.groups
        bidirectional = bool((inputs.last_keys != inputs.positions).any())
        if bidirectional and not self._masks:
            return None
        # The decode wrapper stages each plan in the same pinned memory. The last one's copy is long done, as a rule.
        self._planned()
        # Running sequences come first in a step, and their single tokens suit the decode kernel's tiles.
        decoded = len(sizes) if sizes.max() == 1 else int((sizes > 1).argmax())
        runs = []
        for settings in groups:
            decode = self._decode(layout, decoded, settings, graph) if decoded else None
            prefill = self._prefill(layout, decoded, settings, bidirectional) if decoded < len(sizes) else None
            runs.append([(slice(decoded), decode), (slice(decoded, None), prefill)])
        self._planned = self._runtime.fence()

        def attend(queries: Tensor, cache: Tensor, settings: AttentionSettings) -> Tensor:
            out = torch.empty_like(queries)
            for tokens, run in runs[settings.group]:
                if run is not None:
                    # Plans have a scale of 1, since GPT-2's differs from layer to layer.
                    run(queries[tokens], (cache[0], cache[1]), q_scale=settings.scale, out=out[tokens])
            return out

        return attend

    def _decode(self, layout: Layout, rows: int, settings: AttentionSettings, graph: bool) -> Any:
        key = rows if graph else "decode", settings.group
        if key not in self._wrappers:
            fixed = {}
            if graph:
                fixed = {
                    "paged_kv_indptr_buffer": self._integers(rows + 1),
                    "paged_kv_indices_buffer": self._graph_pages[settings.group],
                    "paged_kv_last_page_len_buffer": self._integers(rows),
                }
            # With tensor cores, any number of query heads may share a key head.
            self._wrappers[key] = self._library.BatchDecodeWithPagedKVCacheWrapper(
                self._workspace, "NHD", use_cuda_graph=graph, use_tensor_cores=True, backend="fa2", **fixed
            )
            self._wrappers[key].reset_workspace_buffer(self._workspace, self._workspace.new_empty(_PLAN_BYTES))
        paging = self._paging(layout, slice(rows), settings)
        self._wrappers[key].plan(*self._plan_arguments(paging, settings), **self._options(settings))
        return self._wrappers[key].run

    def _prefill(self, layout: Layout, first: int, settings: AttentionSettings, bidirectional: bool) -> Any:
        key, size = ("bidirectional" if bidirectional else "prefill", settings.group), self._trace.cache.head_size
        if key not in self._wrappers:
            self._wrappers[key] = (
                self._library.BatchPrefillWithCausalBidirectionalRangesWrapper(
                    self._workspace, "NHD", head_dim_qk=size, head_dim_vo=size, **self._dtypes
                )
                if bidirectional
                else self._library.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "NHD", backend="fa2")
            )
        wrapper, sizes = self._wrappers[key], layout.sizes[first:]
        paging = self._paging(layout, slice(first, None), settings)
        arguments = self._pinned(np.concatenate([[0], sizes.cumsum()])), *self._plan_arguments(paging, settings)
        if not bidirectional:
            wrapper.plan(*arguments, causal=True, **self._options(settings))
            return wrapper.run
        wrapper.plan(*arguments, sm_scale=1.0, **self._dtypes)
        # Beside the causal window, each token sees from itself to its last key.
        ranges = np.stack([layout.inputs.positions, layout.inputs.last_keys], 1)[first:]
        placed = self._uploaded(ranges - paging.dropped_tokens.repeat(sizes)[:, None])
        return lambda q, cache, **more: wrapper.run(q, cache, placed, causal_window_left=_window_left(settings), **more)

    def _paging(self, layout: Layout, rows: slice, settings: AttentionSettings) -> _Paging:
        inputs, sizes = layout.inputs, layout.sizes
        firsts = (sizes.cumsum() - sizes)[rows]
        positions = inputs.positions[firsts]
        lasts = positions + sizes[rows] - 1
        dropped = np.maximum(positions - _window_left(settings), 0) // PAGE_TOKENS if settings.window else 0 * positions
        counts = lasts // PAGE_TOKENS + 1 - dropped
        entries = (inputs.table_starts[firsts] + dropped).repeat(counts) + ragged_arange(counts)
        pages = inputs.words[entries * len(self._trace.groups) + settings.group]
        return _Paging(np.concatenate([[0], counts.cumsum()]), pages, lasts % PAGE_TOKENS + 1, dropped * PAGE_TOKENS)

    def _plan_arguments(self, paging: _Paging, settings: AttentionSettings) -> tuple[object, ...]:
        """A plan reads the starts and lengths on the host, but would wait for its copy of pages from there."""
        arrays = self._pinned(paging.starts), self._uploaded(paging.pages), self._pinned(paging.last_page_tokens)
        return *arrays, settings.heads, self._trace.cache.kv_heads, self._trace.cache.head_size, PAGE_TOKENS

    def _options(self, settings: AttentionSettings) -> dict[str, object]:
        return {
            "sm_scale": 1.0,
            "window_left": _window_left(settings),
            "logits_soft_cap": settings.soft_cap,
            **self._dtypes,
        }

    def _pinned(self, values: Indices) -> Tensor:
        return self._runtime.pinned(torch.from_numpy(values.astype(np.int32)))

    def _uploaded(self, values: Indices) -> Tensor:
        return self._runtime.upload(torch.from_numpy(values.astype(np.int32)))

    def _integers(self, count: int) -> Tensor:
        return self._workspace.new_zeros(count, dtype=torch.int32)


def _window_left(settings: AttentionSettings) -> int:
    """FlashInfer's window does not count the token's own key."""
    return settings.window - 1 if settings.window else -1
