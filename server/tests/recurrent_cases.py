"""Seeded recurrent layers for the tests of the back ends, and steps that use state slots in every allowed way."""

from dataclasses import replace

from cases import randn
from rig import LIMITS

from shardline.backends.batch import RowState, StateSave
from shardline.backends.interface import CacheShape, ConvSettings, Decay, DeltaSettings, ScanSettings, StateShape

SLOTS = 8
CONV = {"rule": None, "channels": 530, "taps": 3}
DELTA = {"rule": "delta", "heads": 2, "key_heads": 1, "key_size": 10, "value_size": 35}
SCAN = {"rule": "scan", "heads": 2, "key_heads": 2, "key_size": 7, "value_size": 6, "taps": 2}
REAL_SIZES = {"heads": 4, "key_heads": 2, "key_size": 128, "value_size": 64}


def recurrent(rule, heads=0, key_heads=0, key_size=0, value_size=0, channels=0, taps=4, device="cpu"):
    """Arguments for a `Rig`: two layers of a convolution and then the rule, on inputs that start in odd columns."""
    channels = channels or 2 * key_heads * key_size + heads * value_size
    weight, bias = randn(taps, channels, device=device) / taps**0.5, randn(channels, device=device)
    # From states that last for hundreds of tokens to some that vanish at once.
    decay = Decay(channels + 3, randn(heads, device=device), -(4 * randn(heads, seed=4, device=device) + 1).exp())
    decay.rates[:1] = -0.01

    def layer(ops, x, index):
        mixed = ops.causal_conv(x, ConvSettings(weight, bias, rule is not None, 3 - index, index))
        if rule == "delta":
            return ops.gated_delta(mixed, x, DeltaSettings(key_heads, decay, decay.column + heads, index))
        if rule == "scan":
            skip = randn(heads, seed=2, device=device)
            return ops.selective_scan(mixed, x, ScanSettings(key_heads, decay, skip, (0.1, 2.0), index))
        return mixed

    return {
        "width": 3 + channels + 2 * heads,
        "body": lambda ops, x, _: ops.add(layer(ops, x, 0), layer(ops, x, 1)),
        "cache": CacheShape(1, 1, 1, state=StateShape(2, channels, taps, heads, key_size, value_size)),
        "limits": replace(LIMITS, state_slots=SLOTS),
    }


def states(*rows):
    """The arguments of a step, from each row's start, end, source, and slots by position. Each row is a sequence."""
    parts = [(sequence, start, end) for sequence, (start, end, _, _) in enumerate(rows)]
    extras = {
        sequence: {"state": RowState(source, [StateSave(position - start, slot) for position, slot in saves.items()])}
        for sequence, (start, _, source, saves) in enumerate(rows)
    }
    return parts, extras


def state_steps(length):
    return [
        # Prompts, one with a checkpoint.
        states((0, length, None, {5: 0, length: 1}), (0, 1, None, {1: 2})),
        # In place; a draft whose first save overwrites its source; two rows from one checkpoint.
        states(
            (length, length + 1, 1, {length + 1: 1}), (1, 4, 2, {2: 2, 3: 3, 4: 4}), (5, 7, 0, {7: 5}), (5, 6, 0, {})
        ),
        # From the middle of the draft, from its start, and from the checkpoint, which is unchanged.
        states((length + 1, length + 2, 1, {}), (3, 5, 3, {5: 3}), (2, 3, 2, {3: 6}), (5, 6, 0, {6: 7})),
    ]
