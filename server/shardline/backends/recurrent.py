"""The recurrent operations in plain torch, token by token, over a pool of state slots."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.batch import Batch
from shardline.backends.interface import ConvSettings, Decay, DeltaSettings, ScanSettings, StateShape

# Added to the squared length of the delta rule's queries and keys before they are normalized.
LENGTH_EPS = 1e-6


@dataclass(frozen=True)
class StatePool:
    """All state slots, in float32."""

    history: Tensor  # [layers, slots, taps - 1, channels]
    matrices: Tensor  # [layers, slots, heads, key size, value size]

    @staticmethod
    def of(shape: StateShape, slots: int, device: torch.device) -> "StatePool":
        """Without touching the memory."""
        history, matrices = (shape.taps - 1, shape.channels), (shape.heads, shape.key_size, shape.value_size)
        return StatePool(*(torch.empty(shape.layers, slots, *own, device=device) for own in (history, matrices)))

    @staticmethod
    def slot_bytes(shape: StateShape) -> int:
        pool = StatePool.of(shape, 1, torch.device("meta"))
        return pool.history.nbytes + pool.matrices.nbytes

    def causal_conv(self, batch: Batch, x: Tensor, settings: ConvSettings) -> Tensor:
        x = x[:, settings.column :][:, : settings.weight.shape[1]]

        def step(history: Tensor, token: int) -> tuple[Tensor, Tensor]:
            window = torch.cat([history, x[token, None]])
            return window[1:], (window * settings.weight).sum(0)

        out = _scan(batch, self.history[settings.layer], step) + settings.bias
        return functional.silu(out) if settings.silu else out

    def gated_delta(self, batch: Batch, qkv: Tensor, gates: Tensor, settings: DeltaSettings) -> Tensor:
        heads, key_size, value_size = self.matrices.shape[2:]
        queries, keys, values = qkv.split([settings.key_heads * key_size] * 2 + [heads * value_size], 1)
        queries, keys = (_unit_length(self._per_head(x)) for x in (queries, keys))
        queries, values = queries * key_size**-0.5, values.unflatten(1, (heads, -1))
        decays = (_time_steps(gates, settings.decay) * settings.decay.rates).exp()
        betas = gates[:, settings.beta_column :][:, :heads].sigmoid()

        def step(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
            key, state = keys[token, :, :, None], state * decays[token, :, None, None]
            update = (values[token] - (key * state).sum(1)) * betas[token, :, None]
            state = state + key * update[:, None]
            return state, (queries[token, :, :, None] * state).sum(1).flatten()

        return _scan(batch, self.matrices[settings.layer], step)

    def selective_scan(self, batch: Batch, xbc: Tensor, gates: Tensor, settings: ScanSettings) -> Tensor:
        heads, key_size, value_size = self.matrices.shape[2:]
        x, b, c = xbc.split([heads * value_size] + [settings.groups * key_size] * 2, 1)
        x, b, c = x.unflatten(1, (heads, -1)), self._per_head(b), self._per_head(c)
        steps = _time_steps(gates, settings.decay).clamp(*settings.step_limits)
        decays, updates = (steps * settings.decay.rates).exp(), x * steps[..., None]

        def step(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
            state = state * decays[token, :, None, None] + b[token, :, :, None] * updates[token, :, None]
            return state, (c[token, :, :, None] * state).sum(1).flatten()

        skipped: Tensor = (x * settings.skip[:, None]).flatten(1)
        return _scan(batch, self.matrices[settings.layer], step) + skipped

    def _per_head(self, keys: Tensor) -> Tensor:
        """[tokens, heads, key size], from keys that consecutive heads share."""
        heads, key_size, _ = self.matrices.shape[2:]
        keys = keys.unflatten(1, (-1, key_size))
        return keys.repeat_interleave(heads // keys.shape[1], 1)


def _scan(batch: Batch, slots: Tensor, step: Callable[[Tensor, int], tuple[Tensor, Tensor]]) -> Tensor:
    """`step(state, token)` gives a new state, and the token's result."""
    results = []
    for row in batch.rows:
        state = slots.new_zeros(slots.shape[1:]) if row.state.source is None else slots[row.state.source]
        saves = {save.tokens: save.slot for save in row.state.saves}
        for done in range(1, row.size + 1):
            state, result = step(state, row.first + done - 1)
            results.append(result)
            if done in saves:
                slots[saves[done]] = state
    return torch.stack(results)


def _time_steps(gates: Tensor, decay: Decay) -> Tensor:
    return functional.softplus(gates[:, decay.column :][:, : len(decay.bias)] + decay.bias)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + LENGTH_EPS)
