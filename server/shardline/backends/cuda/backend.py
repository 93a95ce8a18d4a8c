"""Chooses what runs a model on a GPU, checks that it works there, and says what is left."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from loguru import logger
from torch import Tensor

from shardline.backends.batch import Batch, Limits
from shardline.backends.cuda import flash, weights
from shardline.backends.cuda.adapter import PackedAdapter
from shardline.backends.cuda.graphs import LONGEST_DECODED_ROW, Graphs, Shape, graph_sizes, prompt_graph_sizes
from shardline.backends.cuda.kernels.sampling import sample
from shardline.backends.cuda.program import Program
from shardline.backends.cuda.runtime import Runtime
from shardline.backends.cuda.sampler import CudaSampler
from shardline.backends.cuda.self_check import (
    FLASH3,
    FLASH_MASK,
    FLASHINFER,
    SelfCheck,
    compare,
    failure_of,
    replay_probes,
)
from shardline.backends.cuda.step import KERNELS, Settings
from shardline.backends.cuda.trace import Model, ShapeTrace
from shardline.backends.cuda.weights import Matrix
from shardline.backends.interface import AdapterWeights, CacheShape, Draw, Forward, StateShape
from shardline.backends.paged import cache_size
from shardline.backends.reference import ReferenceBackend
from shardline.errors import Problem
from shardline.quantization.matrix import Quantized

# A graph's matmuls have other shapes than the same step's without one, and rounding grows through the layers.
_GRAPH_TOLERANCE = 0.3


class CudaBackend:
    """Serves one model, which may be compiled again with another cache."""

    prefill_tokens = 4096
    pack_int8 = None
    _trace: ShapeTrace
    _program: "weakref.ref[Program]"  # weak, so that the one that was profiled is freed

    def __init__(
        self,
        runtime: Runtime,
        dtype: torch.dtype,
        cache_dtype: torch.dtype | None = None,
        graphs: Sequence[int] | None = None,
        deterministic: bool = False,
    ) -> None:
        self.name = "cuda"
        self.cpu_level: str | None = None
        self.device = runtime.device
        self.dtype = dtype
        self._runtime = runtime
        self._graphs = graphs
        self._prompt_graphs = True
        self._reference = ReferenceBackend(dtype, runtime.device)
        self._settings = Settings(
            dtype,
            cache_dtype or dtype,
            deterministic,
            runtime.multiprocessors,
            tensor_cores=runtime.tensor_cores,
            fp8=runtime.capability >= (8, 9),
        )
        self._checked = False
        self._cache_owner: CudaBackend | None = None

    def pack(self, parts: Iterable[Tensor | Quantized], shape: tuple[int, int], bias: Tensor | None) -> Matrix:
        matrix = weights.pack(parts, bias, self.dtype, self.device)
        if matrix.shape != shape:
            raise ValueError(f"parts of {matrix.shape} in all do not make {shape}")
        return matrix

    def page_bytes(self, cache: CacheShape) -> int:
        return cache_size(cache, 1).numel() * self._settings.cache_dtype.itemsize

    def state_bytes(self, state: StateShape) -> int:
        return self._reference.state_bytes(state)

    def compile(self, forward: Model, cache: CacheShape, pages: int, limits: Limits) -> Forward:
        self._trace = ShapeTrace(forward, cache, self.device)
        with self._runtime.current():
            if not self._checked:
                self._settings, self._checked = self._check(), True
            shared = self._cache_owner._program() if self._cache_owner else None
            program = Program(forward, self._trace, pages, self._settings, self._runtime, limits.state_slots, shared)
            self._program = weakref.ref(program)
            graphs = self._capture(program, limits)
        self.name = _name(self._settings, graphs is not None)
        run = graphs or program

        def step(batch: Batch) -> Tensor:
            with self._runtime.current():
                return run(batch)

        return step

    def for_draft(self, shares_cache: bool) -> "CudaBackend":
        settings = self._settings
        other = CudaBackend(self._runtime, self.dtype, settings.cache_dtype, self._graphs, settings.deterministic)
        other._cache_owner = self if shares_cache else None
        other._prompt_graphs = not shares_cache  # it then reads no prompt
        return other

    def adapter(self, adapter_weights: AdapterWeights[Matrix]) -> PackedAdapter:
        return PackedAdapter(adapter_weights, self._trace.modules, self.device)

    def image_kv(self, keys: Tensor, values: Tensor) -> Tensor:
        return self._reference.image_kv(keys, values).contiguous()

    def upload(self, values: Tensor) -> Tensor:
        with self._runtime.current():
            return self._runtime.upload(values)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[list[int], list[float]]:
        if "sampling" not in self._settings.kernels:
            return self._reference.sample(logits, draws)
        if logits.stride(1) != 1 or len(logits) != len(draws):
            raise ValueError("the logits are not this back end's, or not one row for each draw")
        with self._runtime.current():
            drawn = sample(logits, self._runtime.upload(torch.tensor(draws, dtype=torch.float64))).tolist()
        return [int(token) for token, _ in drawn], [logprob for _, logprob in drawn]

    def batch_sampler(self, limits: Limits) -> CudaSampler | None:
        usable = "sampling" in self._settings.kernels
        return CudaSampler(self._runtime, limits.rows, self._trace.width) if usable else None

    def _check(self) -> Settings:
        settings = self._settings
        kind = self.dtype, settings.cache_dtype, self._runtime.capability
        needless = "--deterministic is given" if settings.deterministic else None
        needless = needless or flash.unsupported(self._trace, *kind)
        # Ranks on other hosts may have other packages.
        lacking = None if needless else _on_any_rank(flash.missing())
        if needless or lacking:
            _log_once(
                "WARNING" if lacking else "INFO", f"Attention runs in Triton, not FlashInfer: {needless or lacking}"
            )
        else:
            _log_once("INFO", "Checking FlashInfer's kernels, which take minutes to compile on a first start")
            masks, flash3 = flash.supports_image_mask(self._trace), flash.supports_flash3(*kind)
            settings = replace(settings, flashinfer=True, flash_mask=masks, flash3=flash3)
        own = SelfCheck(self._trace, settings, self._runtime).failures()
        names = sorted({*KERNELS, FLASHINFER, FLASH3, FLASH_MASK})
        failures = {name: reason for name in names if (reason := _on_any_rank(own.get(name)))}
        if FLASHINFER in failures:  # whose decode kernel its check runs too
            failures.pop(FLASH3, None)
        for name, reason in failures.items():
            if settings.deterministic:
                raise Problem(f"--deterministic needs the {name} kernel, which fails here: {reason}", "Remove the flag")
            what = f"The {name} kernel" if name in KERNELS else name
            instead = "plain torch" if name in KERNELS else "fa2" if name == FLASH3 else "Triton"
            _log_once("WARNING", f"{what} fails its self-check, so {instead} takes its place: {reason}")
        flashinfer = settings.flashinfer and FLASHINFER not in failures
        flash_mask = settings.flash_mask and FLASH_MASK not in failures
        flash3, kernels = settings.flash3 and FLASH3 not in failures, KERNELS - failures.keys()
        return replace(settings, flashinfer=flashinfer, flash_mask=flash_mask, flash3=flash3, kernels=kernels)

    def _capture(self, program: Program, limits: Limits) -> Graphs | None:
        # A graph takes each token as a row of its own.
        if self._trace.bidirectional or not (sizes := graph_sizes(self._graphs, limits)):
            return None
        # Plain torch reads the batch on the host, which a replay would not.
        needed = KERNELS - {
            "sampling",
            *["attention"] * (self._settings.flashinfer and not self._trace.cache.latent_size),
        }
        failure = None if needed <= self._settings.kernels else "plain torch stands in for a kernel"
        if failure is None:
            prompt_sizes = prompt_graph_sizes(self._graphs, limits) if self._prompt_graphs else []
            graphs = Graphs(program, sizes, prompt_sizes, limits)
            # The prompts' graphs are the larger, so they come first, and the others share their memory.
            prompt_failure, failure = (_captures_failure(graphs, prompts) for prompts in (True, False))
            failure = failure or _replay_failure(program, graphs, min(3, sizes[-1], limits.length), limits.length)
            if failure is None and prompt_sizes:
                count = min(LONGEST_DECODED_ROW + 3, prompt_sizes[-1], sizes[-1], limits.length)
                if prompt_failure := prompt_failure or _replay_failure(program, graphs, count, limits.length):
                    _log_once("WARNING", f"CUDA graphs are off for steps with prompts: {prompt_failure}")
                    graphs.drop_prompts()
                    self._prompt_graphs = False
            if failure is None:
                return graphs
        _log_once("WARNING", f"CUDA graphs are off, which slows decoding: {failure}")
        self._graphs = ()
        return None


def _captures_failure(graphs: Graphs, prompts: bool) -> str | None:
    """A capture must launch no kernel for the first time, since loading one may wait for the GPU."""
    for rehearsed, captured in graphs.runs(prompts):
        for shape in rehearsed:
            if failure := _rehearsal_failure(graphs, shape):
                return failure
        for shape in captured:
            if failure := _on_any_rank(failure_of(partial(graphs.capture, shape))):
                return failure
    return None


def _rehearsal_failure(graphs: Graphs, shape: Shape) -> str | None:
    """A rank that failed between two collectives would leave the others waiting, so each first rehearses alone."""
    if failure := _on_any_rank(failure_of(lambda: graphs.rehearse(shape, alone=True))):
        return failure
    if dist.is_initialized():
        graphs.rehearse(shape, alone=False)
    return None


def _replay_failure(program: Program, graphs: Graphs, count: int, length: int) -> str | None:
    for batch in replay_probes(program, count, length):
        expected = program(batch)
        # With other ranks waiting in the graph's collectives, an error here has to end the start.
        replay = partial(graphs, batch) if not dist.is_initialized() else graphs(batch).clone
        if failure := _on_any_rank(failure_of(partial(_compare_replay, replay, expected))):
            return failure
    return None


def _compare_replay(replay: Callable[[], Tensor], expected: Tensor) -> None:
    compare(replay(), expected, _GRAPH_TOLERANCE)


def _on_any_rank(failure: str | None) -> str | None:
    """The first of all ranks' failures. They must give up the same things, or their collectives would not match."""
    if not dist.is_initialized():
        return failure
    failures: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure)
    return next(filter(None, failures), None)


def _log_once(level: str, message: str) -> None:
    """Once for all ranks, which agree."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        logger.log(level, message)


def _name(settings: Settings, graphs: bool) -> str:
    attention = "FlashInfer" if settings.flashinfer else "Triton" if "attention" in settings.kernels else "torch"
    parts = [f"{attention} attention", "graphs" if graphs else "no graphs"]
    if settings.cache_dtype != settings.dtype:
        parts.append(f"{str(settings.cache_dtype).removeprefix('torch.')} cache")
    if settings.deterministic:
        parts.append("deterministic")
    parts += (f"torch {kernel}" for kernel in sorted(KERNELS - settings.kernels - {"attention"}))
    return f"cuda ({', '.join(parts)})"
