"""The warm-up's self-check: each kernel, and FlashInfer, against plain torch on the model's own shapes."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.backends.batch import (
    PAGE_TOKENS,
    Batch,
    CrossAttentionSpan,
    ImageKV,
    MultimodalInputs,
    Row,
    RowState,
    StateSave,
)
from shardline.backends.batch_sampler import Column, SamplingStep
from shardline.backends.cuda import weights
from shardline.backends.cuda.adapter import PackedAdapter
from shardline.backends.cuda.grouped import MatrixGroup
from shardline.backends.cuda.kernels.matmul import FEW_ROWS, MANY_ROWS
from shardline.backends.cuda.kernels.sampling import sample
from shardline.backends.cuda.program import Program
from shardline.backends.cuda.runtime import Runtime
from shardline.backends.cuda.sampler import CudaSampler
from shardline.backends.cuda.step import Settings
from shardline.backends.cuda.trace import Experts, Model, ShapeTrace
from shardline.backends.cuda.weights import Matrix
from shardline.backends.interface import (
    Activation,
    AdapterWeights,
    AttentionSettings,
    BidirectionalSettings,
    CacheShape,
    ConvSettings,
    Delta,
    DeltaSettings,
    Draw,
    GatedNormSettings,
    Norm,
    Ops,
    ScanSettings,
)
from shardline.backends.reference import ReferenceBackend
from shardline.errors import describe

_Steps = Sequence[Sequence[tuple[int, int, int]]]

# Of a token's result, by its length. Rounding to bfloat16 or fp8 stays well below; a wrong key or weight does not.
_TOLERANCE = 0.1
_TOKENS = 211  # in the table of noise: a prime beyond the longest attention probe, so that no two keys are alike
_WINDOW = 20  # stands in for any, so that a short probe passes it
# Rows of each step, as (sequence, start, end): prompts; a chunk behind a decoded token; decoding alone.
_STEPS = ([(0, 0, 37), (1, 0, 2)], [(1, 2, 3), (0, 37, 67)], [(0, 67, 68), (1, 3, 4)])
# The same for recurrent layers, which go token by token. The rows of one token are shorter than a convolution.
_STATE_STEPS = ([(0, 0, 6), (1, 0, 1)], [(1, 1, 3), (0, 6, 7)])
_CHUNKED_STEPS = ([(0, 0, 21), (1, 0, 1)], [(0, 21, 22)])
# FlashInfer splits a row's keys, and merges the parts, only past 128: a long prompt, decoding, and a short chunk.
_LONG = 200
_LONG_STEPS = ([(0, 0, _LONG), (1, 0, 2)], [(0, _LONG, _LONG + 1), (1, 2, 3)], [(0, _LONG + 1, _LONG + 4)])
_LONG_WINDOW = 170
_SEQUENCE_PAGES = 7

# The mask is checked apart, since it is not among the kernels that FlashInfer ships compiled.
FLASHINFER, FLASH_MASK = "FlashInfer", "FlashInfer's image mask"
FLASH3 = "FlashInfer's fa3"


class Mismatch(Exception):
    pass


def compare(found: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> None:
    """Row by row, wherever `expected` is finite."""
    finite = expected.isfinite().all(1)
    errors = ((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6))[finite]
    if not bool((errors <= tolerance).all()):
        raise Mismatch(f"it differs from the reference by {float(errors.max()):.0%}")


def failure_of(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except Mismatch as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and libraries have no common class
        return describe(error)
    return None


class SelfCheck:
    """Runs no collective, and none of the model's layers in a row: rounding has no depth to grow in."""

    def __init__(self, trace: ShapeTrace, settings: Settings, runtime: Runtime) -> None:
        self._trace = trace
        self._settings = settings
        self._runtime = runtime
        self._generator = torch.Generator().manual_seed(0)

    def failures(self) -> dict[str, str]:
        """Why, for each of `KERNELS`, `FLASHINFER`, `FLASH3` and `FLASH_MASK` that must not be used."""
        checks: dict[str, Callable[[], None]] = {
            "norm": self._norms,
            "activation": self._activations,
            "linear": self._linears,
            "grouped-linear": self._grouped_linears,
            "experts": self._expert_layers,
            "adapter": self._adapters,
            "attention": partial(self._attentions, False, self._trace.embeds_images, _STEPS),
            "bidirectional-attention": self._bidirectional_attentions,
            "cross-attention": self._cross_attention,
            "recurrent": self._recurrent,
            "sampling": self._sampling,
        }
        if self._settings.flashinfer:
            checks[FLASHINFER] = SelfCheck(
                self._trace, replace(self._settings, flash3=False), self._runtime
            )._flashinfer
        if self._settings.flash3:
            checks[FLASH3] = self._flashinfer
        if self._settings.flash_mask:
            checks[FLASH_MASK] = partial(self._attentions, True, True, _STEPS[:1])
        return {name: reason for name, check in checks.items() if (reason := failure_of(check))}

    def _norms(self) -> None:
        norms = [module for _, module in self._trace.modules if isinstance(module, Norm)]
        for real in {(len(norm.weight), norm.bias is None): norm for norm in norms}.values():
            self._norm(self._like(real))

    def _norm(self, norm: Norm) -> None:
        model = self._on_noise(len(norm.weight), lambda ops, x: ops.norm(ops.add(x, ops.norm(x, norm)), norm))
        for adapter_weights in (None, AdapterWeights[Matrix](norms={norm: self._like(norm)})):
            self._compare("norm", model, _STEPS[2:], adapter_weights)

    def _activations(self) -> None:
        for width, function, gated in self._trace.activations:
            self._activation(width, function, gated)

    def _activation(self, width: int, function: Activation, gated: bool) -> None:
        self._compare("activation", self._on_noise(width, lambda ops, x: ops.activate(x, function, gated)), _STEPS[2:])

    def _linears(self) -> None:
        steps = [*_STEPS[1:], [(0, 0, MANY_ROWS + 1)]]
        for role, matrix in self._matrices():
            packed = any(not isinstance(part, Tensor) for part in matrix.parts)
            if packed or (role == "linear" and self._settings.deterministic):
                self._compare("linear", self._using(role, matrix), steps)

    def _grouped_linears(self) -> None:
        for group in {group.kind: group for group in self._trace.grouped_linears}.values():
            self._grouped_linear(group)

    def _grouped_linear(self, group: MatrixGroup) -> None:
        model = self._on_noise(
            len(group.matrices) * group.shape[1], lambda ops, x: ops.grouped_linear(x, group.matrices)
        )
        self._compare("grouped-linear", model, [[(0, 0, FEW_ROWS + 1)]])
        self._compare("grouped-linear", model, _STEPS[2:], self._adapting(group))

    def _expert_layers(self) -> None:
        kinds = {(one.up.kind, one.down.kind, one.settings.activation): one for one in self._trace.expert_layers}
        for layer in kinds.values():
            self._experts(layer)

    def _experts(self, layer: Experts) -> None:
        up, down, settings = layer
        count, logits = len(up.matrices), self._table(len(up.matrices))
        model = self._on_noise(
            up.shape[1],
            lambda ops, x: ops.experts(x, ops.embed_tokens(logits, 1), up.matrices, down.matrices, settings),
        )
        # Enough tokens for the taller tiles.
        self._compare("experts", model, [[(0, 0, FEW_ROWS * count // settings.routing.top_k + 1)]])
        self._compare("experts", model, _STEPS[2:], self._adapting(up, down))

    def _adapters(self) -> None:
        dtype = self._settings.dtype
        for role, matrix in self._matrices():
            outputs, inputs = matrix.shape
            adapter_weights = AdapterWeights(embeddings={matrix: self._noise(min(outputs, _TOKENS), inputs).to(dtype)})
            if role == "linear":
                adapter_weights = AdapterWeights({matrix: [self._delta(matrix.shape)]})
            self._compare("adapter", self._using(role, matrix), _STEPS[2:], adapter_weights)

    def _flashinfer(self) -> None:
        self._attentions(True, False, _STEPS)
        self._attentions(True, False, _LONG_STEPS, _LONG_WINDOW)

    def _attentions(self, flashinfer: bool, image: bool, steps: _Steps, window: int = _WINDOW) -> None:
        kinds = {}
        for one, cos_sin in self._trace.attentions:
            shape, kind = self._trace.cache.of_group(one.group), (one.window is None, one.soft_cap, one.sinks is None)
            kinds[*kind, one.query_scaling, cos_sin, shape] = one, shape, cos_sin
        for real, shape, cos_sin in kinds.values():
            self._attention(self._probing(real, window), shape, cos_sin // 2, flashinfer, image, steps)

    def _attention(
        self, settings: AttentionSettings, shape: CacheShape, pairs: int, flashinfer: bool, image: bool, steps: _Steps
    ) -> None:
        frequencies = np.geomspace(1, 0.01, pairs, dtype=np.float32)
        model = self._on_noise(
            (settings.heads + shape.halves * shape.kv_heads) * shape.head_size,
            lambda ops, x: ops.attention(x, ops.cos_sin(lambda _: frequencies, 1) if pairs else None, settings),
        )
        multimodal = MultimodalInputs(bidirectional=[range(3, 33)]) if image else None
        self._compare("attention", model, steps, first_multimodal=multimodal, flashinfer=flashinfer, cache=shape)

    def _bidirectional_attentions(self) -> None:
        kinds = {(one.window is None, cos_sin): (one, cos_sin) for one, cos_sin in self._trace.bidirectional}
        for real, cos_sin in kinds.values():
            self._bidirectional_attention(real, cos_sin // 2)

    def _bidirectional_attention(self, real: BidirectionalSettings, pairs: int) -> None:
        query_norm, key_norm = (norm and self._like(norm) for norm in (real.query_norm, real.key_norm))
        settings = replace(real, window=real.window and _WINDOW, query_norm=query_norm, key_norm=key_norm)
        frequencies = np.geomspace(1, 0.01, pairs, dtype=np.float32)

        def body(ops: Ops[Any, Matrix], x: Any) -> Any:
            return ops.bidirectional_attention(x, ops.cos_sin(lambda _: frequencies, 1) if pairs else None, settings)

        model = self._on_noise((real.heads + 2 * real.kv_heads) * real.head_size, body)
        self._compare("bidirectional-attention", model, [[(0, 0, 70), (1, 0, 3)]])

    def _cross_attention(self) -> None:
        if self._trace.cross is None:
            return
        shape, settings = self._trace.cross[0], self._probing(self._trace.cross[1])
        state = self._noise(1, 2, 70, shape.kv_heads, shape.head_size).to(self._settings.dtype)
        multimodal = MultimodalInputs(
            cross_attention_spans=[
                CrossAttentionSpan(0, [ImageKV(state, 70), ImageKV(state, 9)], False),
                CrossAttentionSpan(5, [ImageKV(state, 33)], True),
            ]
        )
        model = self._on_noise(settings.heads * shape.head_size, lambda ops, x: ops.cross_attention(x, shape, settings))
        for steps in (_STEPS[:1], _STEPS[2:]):
            self._compare("cross-attention", model, steps, first_multimodal=multimodal)

    def _recurrent(self) -> None:
        if self._trace.conv:
            self._conv(*self._trace.conv)
        if self._trace.recurrence:
            self._recurrence(*self._trace.recurrence)
        if self._trace.gated:
            self._gated_norm(*self._trace.gated)

    def _conv(self, real: ConvSettings, width: int) -> None:
        settings = replace(real, weight=self._noise(*real.weight.shape), layer=0)
        self._compare("recurrent", self._on_noise(width, lambda ops, x: ops.causal_conv(x, settings)), _STATE_STEPS)

    def _recurrence(self, real: DeltaSettings | ScanSettings, width: int) -> None:
        """With states that last, so that a lost one shows."""
        heads = self._trace.cache.state.heads
        decay = replace(real.decay, bias=self._noise(heads), rates=-self._noise(heads).abs() / 8)
        settings = replace(real, decay=decay, layer=0)

        def body(ops: Ops[Any, Matrix], gates: Any) -> Any:
            x = ops.columns([(gates, range(self._trace.cache.state.channels))])
            if isinstance(settings, DeltaSettings):
                return ops.gated_delta(x, gates, settings)
            return ops.selective_scan(x, gates, settings)

        for steps in (_STATE_STEPS, *[_CHUNKED_STEPS] * self._settings.chunked_scan):
            self._compare("recurrent", self._on_noise(width, body), steps)

    def _gated_norm(self, real: GatedNormSettings, width: int, outputs: int) -> None:
        settings, columns = replace(real, norm=self._like(real.norm)), range(width - outputs, width)
        model = self._on_noise(width, lambda ops, x: ops.gated_norm(ops.columns([(x, columns)]), x, settings))
        for adapter_weights in (None, AdapterWeights[Matrix](norms={settings.norm: self._like(real.norm)})):
            self._compare("recurrent", model, _STEPS[2:], adapter_weights)

    def _sampling(self) -> None:
        draws = [Draw(0, 0, 0, 0, 0), Draw(0.7, 20, 0.9, 0.9, 0.6)]
        found = 3 * self._noise(len(draws), self._trace.width)
        expected = found.clone()
        ours = sample(found, self._runtime.upload(torch.tensor(draws, dtype=torch.float64)))
        tokens, logprobs = ReferenceBackend(torch.float32, self._runtime.device).sample(expected, draws)
        compare(found.softmax(1), expected.softmax(1))
        compare(ours.cpu().view(-1, 1), torch.tensor([tokens, logprobs], dtype=torch.float64).T.reshape(-1, 1), 1e-3)
        self._batch_sampling()

    def _batch_sampling(self) -> None:
        """A greedy row with every setting. It runs twice, so that its first token has been counted."""
        width, device = self._trace.width, self._runtime.device
        sampler, table = CudaSampler(self._runtime, 1, width), np.zeros((1, len(Column)))
        table[0, Column.REPETITION : Column.FIRST_BIAS], table[0, Column.SLOT] = (2, 0.5, 0.25, 0, 1, 1), 1
        ids, top_n, rows = torch.arange(width, device=device), min(2, width // 2), np.zeros(1, np.int64)
        step = SamplingStep(table, (), [b"\xfd" * -(-width // 8)], [np.array([[2.0, 3.0]])], rows[:0], rows, top_n or 1)
        history = [0, 2, 2]
        sampler.count(1, history, 1)
        for _ in range(2):
            logits = self._noise(1, width) + 8 * (ids < 4)
            times = sum((ids == token).float() for token in history[1:])
            expected = torch.where((times > 0) | (ids == 0), torch.minimum(logits / 2, logits * 2), logits)
            expected = expected - times * 0.5 - (times > 0) * 0.25 + 3 * (ids == 2)
            expected = expected.masked_fill(ids % 8 == 1, -torch.inf).log_softmax(1)
            found, best = sampler.launch(logits, sampler.fill_in([0]), step)(), expected.cpu().topk(step.top_n)
            compare(logits.softmax(1), expected.exp(), 1e-3)
            compare(torch.from_numpy(found.top_logprobs).exp(), best.values.exp(), 1e-3)
            history += sampler.fill_in([-1]).tolist()
            if found.top_ids.tolist() != best.indices.tolist() or history[-1] != found.top_ids[0, 0]:
                raise Mismatch("it chooses other tokens than the reference")

    def _compare(
        self,
        kernel: str,
        model: Model,
        steps: _Steps,
        adapter_weights: AdapterWeights[Matrix] | None = None,
        first_multimodal: MultimodalInputs | None = None,
        flashinfer: bool = False,
        cache: CacheShape | None = None,
    ) -> None:
        cache = cache or self._trace.cache
        cache = replace(cache, slots=1, state=replace(cache.state, layers=min(cache.state.layers, 1)), by_group=())
        trace = ShapeTrace(model, cache, self._runtime.device)
        adapter = (
            None if adapter_weights is None else PackedAdapter(adapter_weights, trace.modules, self._runtime.device)
        )
        fast = replace(self._settings, kernels={kernel}, flashinfer=flashinfer)
        ours, plain = (
            Program(model, trace, 2 * _SEQUENCE_PAGES, settings, self._runtime, state_slots=2)
            for settings in (fast, replace(fast, kernels=set(), flashinfer=False))
        )
        tokens = min(
            module.shape[0] for role, module in trace.modules if role == "embedding" and isinstance(module, Matrix)
        )
        for index, parts in enumerate(steps):
            batch = _probe(parts, min(tokens, _TOKENS), adapter, first_multimodal if index == 0 else None)
            compare(ours(batch), plain(batch))

    def _matrices(self) -> Iterator[tuple[str, Matrix]]:
        """One of each role, shape and format."""
        seen = set()
        for role, module in self._trace.modules:
            if isinstance(module, Matrix):
                formats = tuple(None if isinstance(part, Tensor) else (part.code, part.group) for part in module.parts)
                if (kind := (role, module.shape, formats)) not in seen:
                    seen.add(kind)
                    yield role, module

    def _using(self, role: str, matrix: Matrix) -> Model:
        if role == "linear":
            return self._on_noise(matrix.shape[1], lambda ops, x: ops.linear(x, matrix))
        return lambda ops: ops.embed_tokens(matrix, 1)

    def _probing(self, real: AttentionSettings, window: int = _WINDOW) -> AttentionSettings:
        """Trained norms can make scores so large that rounding alone would fail the check."""
        query_norm, key_norm = (norm and self._like(norm) for norm in (real.query_norm, real.key_norm))
        return replace(
            real,
            window=real.window and window,
            query_norm=query_norm,
            key_norm=key_norm,
            group=0,
            slot=0,
            sinks=None if real.sinks is None else 2 + self._noise(real.heads),
            query_scaling=real.query_scaling and real.query_scaling._replace(length=_WINDOW),
        )

    def _delta(self, shape: tuple[int, int], size: float = 1) -> Delta:
        (outputs, inputs), column, dtype = shape, shape[0] // 3, self._settings.dtype
        down, up = self._noise(8, inputs) / inputs**0.5, size * self._noise(outputs - column, 8)
        return Delta(down.to(dtype), up.to(dtype), self._noise(len(up)), size * self._noise(len(up)), column)

    def _adapting(self, *groups: MatrixGroup) -> AdapterWeights[Matrix]:
        """Neighbours get different changes, so that a wrong matrix's would show."""
        linears: dict[Matrix, list[Delta]] = {}
        for group in groups:
            deltas = [self._delta(group.shape, 0.3) for _ in range(3)]
            linears |= {matrix: [deltas[index % 3]] for index, matrix in enumerate(group.matrices)}
        return AdapterWeights(linears)

    def _like(self, norm: Norm) -> Norm:
        width = len(norm.weight)
        return replace(
            norm, weight=1 + self._noise(width) / 4, bias=None if norm.bias is None else self._noise(width) / 4
        )

    def _on_noise(self, width: int, body: Callable[[Ops[Any, Matrix], Any], Any]) -> Model:
        table = self._table(width)
        return lambda ops: body(ops, ops.embed_tokens(table, 1))

    def _table(self, width: int) -> Matrix:
        return weights.pack([self._noise(_TOKENS, width)], None, self._settings.dtype, self._runtime.device)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._runtime.device)


def replay_probes(program: Program, count: int, length: int) -> list[Batch]:
    """Steps of `count` tokens for the whole model: at a sequence's start, far into it, and there with an adapter.

    The cache may have a single page for each group. So that page is filled with noise, and a table repeats it.
    """
    trace, device, generator = program.trace, program.runtime.device, torch.Generator().manual_seed(0)
    groups, far = max(1, len(trace.groups)), min(_LONG, length - count)
    pages = program.cache[:, :, :groups]
    pages.copy_(torch.randn(pages.shape, generator=generator))

    def probe(position: int, first_token: int, adapter: PackedAdapter | None = None) -> Batch:
        tables = [array("I", [group] * -(-(position + count) // PAGE_TOKENS)) for group in range(groups)]
        tokens, positions = range(first_token, first_token + count), range(position, position + count)
        return Batch([Row(0, count, position, tables, adapter=adapter)], tokens, positions, range(count))

    probes = [probe(0, 1), probe(far, 2)]
    if linears := [module for role, module in trace.modules if role == "linear" and isinstance(module, Matrix)]:
        # On the last matrix, and large, so that its absence would show in the logits.
        (outputs, inputs), dtype = linears[-1].shape, program.settings.dtype
        down, up = (torch.randn(shape, generator=generator) for shape in ((8, inputs), (outputs, 8)))
        delta = Delta((down / inputs**0.5).to(device, dtype), (3 * up).to(device, dtype))
        probes.append(probe(far, 3, PackedAdapter(AdapterWeights({linears[-1]: [delta]}), trace.modules, device)))
    return probes


def _probe(
    parts: Sequence[tuple[int, int, int]], vocabulary: int, adapter: Any, multimodal: MultimodalInputs | None
) -> Batch:
    """Sequence 0 has the adapter and the multimodal inputs. The sequences' pages alternate, and run backwards."""
    rows: list[Row] = []
    positions: list[int] = []
    tokens: list[int] = []
    for sequence, start, end in parts:
        table = array("I", reversed(range(sequence, 2 * _SEQUENCE_PAGES, 2)))
        state = RowState(sequence if start else None, [StateSave(end - start, sequence)])
        row = Row(len(tokens), end - start, start, [table], state=state)
        rows.append(row if sequence else row._replace(adapter=adapter, multimodal=multimodal))
        positions += range(start, end)
        tokens += ((7 * position + 11 * sequence) % vocabulary for position in range(start, end))
    return Batch(rows, tokens, positions, [])
