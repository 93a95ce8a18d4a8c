"""Attention by FlashInfer: planned once a step for each cache group, and run in each of the group's layers."""

import importlib.util
import os
import shutil
from collections.abc import Callable
from functools import partial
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
# Given some rows' queries, the two parts of a layer's cache, its settings, and where the result goes.
_Run = Callable[[Tensor, tuple[Tensor, Tensor], AttentionSettings, Tensor], object]

_HEAD_SIZES = (64, 128, 256)
_LATENT_SIZES, _ROPE_KEY_SIZE = (128, 256, 512), 64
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


def unsupported(trace: ShapeTrace, dtype: torch.dtype, cache_dtype: torch.dtype, gpu: tuple[int, int]) -> str | None:
    layers = [settings for settings, _ in trace.attentions]
    if any(one.sinks is not None for one in layers) and any(one.sinks is None or one.soft_cap for one in layers):
        return "it takes attention sinks only in every layer, and without a soft cap"
    if latent := trace.cache.latent_size:
        plain = all(not (one.window or one.soft_cap) and one.sinks is None for one in layers)
        fits = latent in _LATENT_SIZES and trace.cache.head_size == latent + _ROPE_KEY_SIZE
        if not (plain and fits and len({one.scale for one in layers}) == 1):
            return "it has no kernel for this shape of latent attention"
        usable = dtype == cache_dtype != torch.float32 and gpu >= (8, 0)
        return None if usable else "its latent attention needs 16-bit floats and compute capability 8.0"
    if sizes := [shape.head_size for shape in trace.cache.shapes if shape.head_size not in _HEAD_SIZES]:
        return f"it has no kernel for a head size of {sizes[0]}"
    if trace.cache.by_group or trace.shares_kv:
        return "the model's layers differ in their heads, or share keys and values"
    return "it has no kernel for float32" if dtype == torch.float32 else None


def supports_flash3(dtype: torch.dtype, cache_dtype: torch.dtype, gpu: tuple[int, int]) -> bool:
    """Its fa3 kernels take an 8-bit cache only with 8-bit queries."""
    return gpu == (9, 0) and dtype == cache_dtype


def supports_image_mask(trace: ShapeTrace) -> bool:
    """The image mask takes no cap, and is slow to compile. Only Gemma 3 needs it, whose windows tell it apart."""
    windowed = any(settings.window and settings.sinks is None for settings in trace.groups)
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
        self, trace: ShapeTrace, runtime: Runtime, dtype: torch.dtype, cache_dtype: torch.dtype, masks: bool, fa3: bool
    ) -> None:
        import flashinfer  # optional, and slow to import

        self._library = flashinfer
        self._trace = trace
        self._runtime = runtime
        self._masks = masks
        self._backend = "fa3" if fa3 else "fa2"  # of all but the decode kernel, where fa2 splits the keys better
        # Its plans for latent attention refuse some prompts' lengths, and loop over their tiles in Python.
        self.takes_prompts = not trace.cache.latent_size
        self._dtypes = {"q_data_type": dtype, "kv_data_type": cache_dtype}
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=runtime.device)
        self._wrappers: dict[tuple[str | int, int], Any] = {}  # by kind or graph size, and group
        self._graph_pages: dict[int, Tensor] = {}
        self._staged: dict[int, Tensor] = {}  # by the count of heads: [2, tokens, heads, size], queries and results
        self._pauses: list[list[tuple[_Run, Tensor, Tensor]]] = []  # for each group
        self._planned = runtime.fence()

    def reserve(self, pages: int, prompt_tokens: int) -> None:
        """For the graphs. A decode graph's tokens together read at most so many pages of a group."""
        self._graph_pages = {group: self._integers(pages) for group in range(len(self._trace.groups))}
        for heads in {settings.heads for settings in self._trace.groups if self.takes_prompts}:
            shape = 2, prompt_tokens, heads, self._trace.cache.head_size
            self._staged[heads] = self._workspace.new_zeros(shape, dtype=self._dtypes["q_data_type"])

    def plan(self, layout: Layout, graph: bool = False) -> Attend | None:
        """None if FlashInfer has no kernel for this step. The result holds until the next plan."""
        bidirectional = bool((layout.inputs.last_keys != layout.inputs.positions).any())
        if (bidirectional and not self._masks) or not (self.takes_prompts or layout.sizes.max() == 1):
            return None
        runs = self._plan(layout, graph, bidirectional)

        def attend(queries: Tensor, cache: Tensor, settings: AttentionSettings) -> Tensor:
            out, parts = queries.new_empty(*queries.shape[:2], self._trace.cache.value_size), self._parts(cache)
            for tokens, run in runs[settings.group]:
                run(queries[tokens], parts, settings, out[tokens])
            return out

        return attend

    def plan_pauses(self, layout: Layout) -> None:
        """For the next replay of a graph that was captured with `attend_in_pause`."""
        runs = self._plan(layout, graph=False, bidirectional=False)
        self._pauses = [
            [
                (run, self._staged[settings.heads][0, tokens], self._staged[settings.heads][1, tokens])
                for tokens, run in own
            ]
            for settings, own in zip(self._trace.groups, runs, strict=True)
        ]

    def attend_in_pause(self, queries: Tensor, cache: Tensor, settings: AttentionSettings) -> Tensor:
        """An `Attend` for a graph whose rows vary. All layers pass their queries and results through one buffer."""
        staged = self._staged[settings.heads][:, : len(queries)]
        staged[0].copy_(queries)
        self._runtime.pause(partial(self._run_in_pause, self._parts(cache), settings))
        return staged[1].clone()

    def _run_in_pause(self, parts: tuple[Tensor, Tensor], settings: AttentionSettings) -> None:
        for run, queries, out in self._pauses[settings.group]:
            run(queries, parts, settings, out)

    def _plan(self, layout: Layout, graph: bool, bidirectional: bool) -> list[list[tuple[slice, _Run]]]:
        """For each group: which tokens each kernel takes."""
        sizes, runs = layout.sizes, []
        # The decode wrapper stages each plan in the same pinned memory. The last one's copy is long done, as a rule.
        self._planned()
        # Running sequences come first in a step, and their single tokens suit the decode kernel's tiles.
        decoded = int(np.append(sizes > 1, True).argmax())
        decode = self._decode_latent if self._trace.cache.latent_size else self._decode
        for settings in self._trace.groups:
            own = [(slice(decoded), decode(layout, decoded, settings, graph))] if decoded else []
            if decoded < len(sizes):
                own.append((slice(decoded, int(sizes.sum())), self._prefill(layout, decoded, settings, bidirectional)))
            runs.append(own)
        self._planned = self._runtime.fence()
        return runs

    def _decode(self, layout: Layout, rows: int, settings: AttentionSettings, graph: bool) -> _Run:
        key = rows if graph else "decode", settings.group
        if key not in self._wrappers:
            options: dict[str, Any] = {"use_cuda_graph": graph, "backend": "fa2"}
            if graph:
                options["paged_kv_indptr_buffer"] = self._integers(rows + 1)
                options["paged_kv_indices_buffer"] = self._graph_pages[settings.group]
                options["paged_kv_last_page_len_buffer"] = self._integers(rows)
            # With tensor cores, any number of query heads may share a key head. The wrapper for sinks always has them.
            self._wrappers[key] = (
                self._library.BatchDecodeWithPagedKVCacheWrapper(
                    self._workspace, "NHD", use_tensor_cores=True, **options
                )
                if settings.sinks is None
                else self._library.BatchDecodeWithAttentionSinkWrapper(
                    self._workspace, "NHD", window_left=_window_left(settings), **self._variant(), **options
                )
            )
            self._wrappers[key].reset_workspace_buffer(self._workspace, self._workspace.new_empty(_PLAN_BYTES))
        paging = self._paging(layout, slice(rows), settings)
        self._wrappers[key].plan(*self._plan_arguments(paging, settings), **self._options(settings))
        return partial(_run, self._wrappers[key].run)

    def _decode_latent(self, layout: Layout, rows: int, settings: AttentionSettings, graph: bool) -> _Run:
        key, paging = (rows if graph else "decode", settings.group), self._paging(layout, slice(rows), settings)
        if key not in self._wrappers:
            fixed = {}
            if graph:
                fixed = {name: self._integers(rows + 1) for name in ("qo_indptr", "kv_indptr")}
                fixed |= {"kv_indices": self._graph_pages[settings.group], "kv_len_arr": self._integers(rows)}
            self._wrappers[key] = self._library.BatchMLAPagedAttentionWrapper(
                self._workspace, use_cuda_graph=graph, backend=self._backend, **fixed
            )
        wrapper, lengths = self._wrappers[key], layout.inputs.positions[:rows] + 1
        # This plan reads the pages on the host too.
        arrays = map(self._pinned, (np.arange(rows + 1), paging.starts, paging.pages, lengths))
        wrapper.plan(
            metadata=self._library.mla.MLAPlanMetadata.csr(*arrays),
            num_heads=settings.heads,
            head_dim_ckv=self._trace.cache.latent_size,
            head_dim_kpe=_ROPE_KEY_SIZE,
            page_size=PAGE_TOKENS,
            causal=False,
            sm_scale=settings.scale,
            query_layout="split",
            kv_cache_layout="split",
            **self._dtypes,
        )
        return lambda queries, parts, _, out: wrapper.run(query=_latent_and_rope(queries), kv_cache=parts, out=out)

    def _prefill(self, layout: Layout, first: int, settings: AttentionSettings, bidirectional: bool) -> _Run:
        key = "bidirectional" if bidirectional else "prefill", settings.group
        if key not in self._wrappers:
            self._wrappers[key] = self._prefill_wrapper(settings, bidirectional)
        wrapper, sizes = self._wrappers[key], layout.sizes[first:]
        paging = self._paging(layout, slice(first, None), settings)
        arguments = self._pinned(np.concatenate([[0], sizes.cumsum()])), *self._plan_arguments(paging, settings)
        if not bidirectional:
            wrapper.plan(*arguments, causal=True, **self._options(settings))
            return partial(_run, wrapper.run)
        wrapper.plan(*arguments, sm_scale=1.0, **self._dtypes)
        # Beside the causal window, each token sees from itself to its last key.
        ranges = np.stack([layout.inputs.positions, layout.inputs.last_keys], 1)[first:]
        placed = self._uploaded(ranges - paging.dropped_tokens.repeat(sizes)[:, None])
        return partial(
            _run, partial(wrapper.run, bidirectional_ranges=placed, causal_window_left=_window_left(settings))
        )

    def _prefill_wrapper(self, settings: AttentionSettings, bidirectional: bool) -> Any:
        library, buffers = self._library, (self._workspace, "NHD")
        if bidirectional:
            return library.BatchPrefillWithCausalBidirectionalRangesWrapper(*buffers, **self._variant())
        if settings.sinks is None:
            return library.BatchPrefillWithPagedKVCacheWrapper(*buffers, backend=self._backend)
        return library.BatchAttentionWithAttentionSinkWrapper(
            *buffers, backend=self._backend, window_left=_window_left(settings), **self._variant()
        )

    def _variant(self) -> dict[str, object]:
        """For the wrappers that compile their kernel when they are made."""
        size = self._trace.cache.head_size
        return {"head_dim_qk": size, "head_dim_vo": size, **self._dtypes}

    def _parts(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        return _latent_and_rope(cache[0, :, :, 0]) if self._trace.cache.latent_size else (cache[0], cache[1])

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


def _run(
    run: Callable[..., object], queries: Tensor, parts: tuple[Tensor, Tensor], settings: AttentionSettings, out: Tensor
) -> None:
    """Plans have a scale of 1, since GPT-2's differs from layer to layer."""
    if settings.sinks is None:
        run(queries, parts, q_scale=settings.scale, out=out)
    else:
        run(queries, parts, settings.sinks, settings.scale, out=out)


def _latent_and_rope(heads: Tensor) -> tuple[Tensor, Tensor]:
    return heads[..., _ROPE_KEY_SIZE:], heads[..., :_ROPE_KEY_SIZE]


def _window_left(settings: AttentionSettings) -> int:
    """FlashInfer's window does not count the token's own key."""
    return settings.window - 1 if settings.window else -1
