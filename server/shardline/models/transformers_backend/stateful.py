"""The last resort: a state slot holds transformers' own cache object for a sequence, and rows run one at a time."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from shardline.backends.batch import Batch, Row, RowState, StateSave
from shardline.models.interface import CacheNeeds
from shardline.models.transformers_backend.call import ModelCall

# What a model's forward pass may call its cache.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_MEASURED_TOKENS = 16
ONE_AT_A_TIME = "each request has transformers' own cache, and a step runs its requests one after another"


class Stride(Enum):
    """How a sequence goes on from its cache, the fastest first. A value says what that lacks."""

    CHUNK = ""
    TOKEN = "after a prompt's first chunk, its tokens are read one at a time"
    RECOMPUTE = "its cache does not give transformers' own logits, so each token computes the whole sequence again"


@dataclass
class _State:
    length: int = 0
    cache: Any = None


class StatefulRunner:
    def __init__(self, call: ModelCall, stride: Stride, gives_positions: bool) -> None:
        """Some classes count positions from their cache, some from an offset of their own, and some not at all."""
        self._call, self._stride, self._gives_positions = call, stride, gives_positions
        self._name = next((name for name in _CACHE_NAMES if name in call.arguments), _CACHE_NAMES[0])
        self._slots: dict[int, _State] = {}
        self.limitations = tuple(filter(None, (ONE_AT_A_TIME, stride.value)))

    @property
    def cache(self) -> CacheNeeds:
        """Measured early in a sequence, where windows have yet to fill and so count as growing."""
        state, sizes = _State(), []
        for _ in range(2):
            self._extend(state, [0] * _MEASURED_TOKENS, [])
            sizes.append(sum(dict(_tensor_bytes(state.cache, set())).values()))
        return CacheNeeds(0, (), sizes[0], max(0, -((sizes[0] - sizes[1]) // _MEASURED_TOKENS)))

    def allocate(self, pages: int) -> None:
        self._slots = {}

    def drop(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._slots.pop(slot, None)

    def forward(self, batch: Batch) -> Tensor:
        return torch.cat([logits for row in batch.rows for logits in self._run(row, batch)])

    def probe(self, tokens: Sequence[int], sizes: Sequence[int]) -> list[Tensor]:
        """The logits of `tokens` in chunks of `sizes`, each from a copy of its state and after another sequence."""
        found, position = [], 0
        for step, size in enumerate(sizes):
            own = RowState(step if step else None, [StateSave(size, step + 1)])
            rows = [Row(0, 2, 0, []), Row(2, size, position, [], state=own)]
            ids = [tokens[-1 - step]] * 2 + list(tokens[position : position + size])
            found.append(self.forward(Batch(rows, ids, [], range(2, 2 + size))))
            position += size
        return found

    def _run(self, row: Row, batch: Batch) -> Iterator[Tensor]:
        """A pass for the tokens up to each save."""
        source, saves = row.state.source, dict(row.state.saves)
        state = _State() if source is None else self._slots[source]
        if source is not None and source not in saves.values():
            state = copy.deepcopy(state)
        self._call.rotary.runs = [(slice(None), row.rope_length)]
        ends = sorted({*saves, row.size})
        for start, end in zip([0, *ends], ends, strict=False):
            own = range(row.first + start, row.first + end)
            wanted = [token - own.start for token in batch.logit_tokens if token in own]
            yield self._extend(state, batch.tokens[own.start : own.stop], wanted)
            if end in saves:
                self._slots[saves[end]] = state if end == row.size else copy.deepcopy(state)

    def _extend(self, state: _State, tokens: Sequence[int], wanted: Sequence[int]) -> Tensor:
        if self._stride is Stride.RECOMPUTE:
            before = [] if state.cache is None else state.cache.tolist()
            state.cache = torch.tensor([*before, *tokens])
            if not wanted:
                return torch.empty(0, self._call.width, device=self._call.device)
            return self._call([*before, *tokens], [len(before) + index for index in wanted], use_cache=False)[0]
        if self._stride is Stride.TOKEN and state.length and len(tokens) > 1:
            return torch.cat([self._extend(state, [token], [0] * (at in wanted)) for at, token in enumerate(tokens)])
        model: Any = self._call.model
        if not state.length and model._supports_default_dynamic_cache():
            state.cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        inputs = {self._name: state.cache}
        if self._gives_positions:
            inputs["position_ids"] = self._call.ids(range(state.length, state.length + len(tokens)))[None]
        logits, output = self._call(tokens, wanted, use_cache=True, **inputs)
        state.length, state.cache = state.length + len(tokens), output.get(self._name, state.cache)
        return logits


def _tensor_bytes(value: object, seen: set[int]) -> Iterator[tuple[int, int]]:
    """The address and size of the memory of each tensor in a cache object."""
    if isinstance(value, Tensor):
        yield value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
    elif id(value) not in seen:
        seen.add(id(value))
        members = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        for member in members.values() if isinstance(members, Mapping) else members:
            yield from _tensor_bytes(member, seen)
