"""Finds the fastest way to run a loaded model that gives the logits of transformers' own pass without a cache."""

import torch
from loguru import logger
from torch import Tensor, nn

from shardline.errors import Problem, describe
from shardline.models.transformers_backend.attention import AttentionHooks
from shardline.models.transformers_backend.call import ModelCall
from shardline.models.transformers_backend.classes import DECODER_ONLY
from shardline.models.transformers_backend.paged import PagedRunner, may_be_paged
from shardline.models.transformers_backend.stateful import StatefulRunner, Stride

Runner = PagedRunner | StatefulRunner

# Short chunks, so that most tokens depend on what a cache has kept.
_CHUNKS = (2, 1, 3, 2, 2, 2)
_TOKENS = sum(_CHUNKS)
# The share of the logits' spread by which rounding may set two ways of running the probe apart.
_TOLERANCE = {torch.float32: 0.001, torch.float16: 0.1, torch.bfloat16: 0.3}
# That is too wide to tell a state that is lost between chunks, which this ratio to single tokens' error does.
_CHUNK_RATIO, _NEGLIGIBLE = 2, 2e-5
# Two passes of one shape round alike, so they may differ by no more than this.
_SAME_SHAPE_TOLERANCE = 0.002
# What a model's code raises when it is called in a way that it does not expect.
_MISUSE = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def choose_runner(call: ModelCall, dtype: torch.dtype) -> Runner:
    probe = _Probe(call, dtype)
    if probe.takes_positions() and (runner := probe.paged() or probe.stateful(gives_positions=True)):
        return runner
    if runner := probe.stateful(gives_positions=False):
        return runner
    runner = StatefulRunner(call, Stride.RECOMPUTE, gives_positions=False)
    if probe.error(runner) is None:
        raise Problem(
            f"{probe.name} is not causal: a token's logits change with the tokens that follow it", DECODER_ONLY
        )
    return runner


def _keeps_more(module: nn.Module) -> bool:
    """Than keys and values, in a way that the probe could miss: it is too short for an indexer to leave out a key,
    and rounding in 16 bits could hide a convolution.
    """
    return type(module).__name__.endswith("Indexer") or (isinstance(module, nn.Conv1d) and not module.weight.is_meta)


class _Probe:
    def __init__(self, call: ModelCall, dtype: torch.dtype) -> None:
        self.name = call.model.config.model_type
        self._call, self._dtype, self._tolerance = call, dtype, _TOLERANCE[dtype]
        self._tokens = [(7 + 13 * index) % call.vocab_size for index in range(_TOKENS)]
        try:
            self._expected: Tensor = call(self._tokens, range(_TOKENS), use_cache=False)[0]
        except torch.OutOfMemoryError:
            raise
        except _MISUSE as error:
            cause = f"transformers cannot run {self.name} on text alone ({describe(error)})"
            raise Problem(cause, DECODER_ONLY) from error
        if not self._expected.isfinite().any():
            raise Problem(f"The logits of {self.name} are not finite", "Check its weights, or try a wider --dtype")

    def takes_positions(self) -> bool:
        """Whether positions that count from zero are those that it would use itself."""
        positions = self._call.ids(range(_TOKENS))[None]
        try:
            found = self._call(self._tokens, range(_TOKENS), use_cache=False, position_ids=positions)[0]
        except _MISUSE:
            return False
        return _difference(found, self._expected) <= _SAME_SHAPE_TOLERANCE

    def paged(self) -> PagedRunner | None:
        model = self._call.model
        if any(map(_keeps_more, model.modules())) or not may_be_paged(type(model), model.config):
            return None
        hooks = AttentionHooks(model, self._dtype, self._call.device)
        try:
            runner = PagedRunner(self._call, hooks)
            behind, ahead = (torch.cat(runner.probe(self._tokens, _CHUNKS, leads)) for leads in (False, True))
            is_close = _difference(behind, self._expected) <= self._tolerance
            if is_close and _difference(ahead, behind) <= _SAME_SHAPE_TOLERANCE:
                return runner
        except _MISUSE as error:
            logger.debug(f"{self.name} cannot run on the paged KV cache: {describe(error)}")
        hooks.remove()
        return None

    def stateful(self, gives_positions: bool) -> StatefulRunner | None:
        by_token = StatefulRunner(self._call, Stride.TOKEN, gives_positions)
        if (rounding := self.error(by_token)) is None:
            return None
        by_chunk = StatefulRunner(self._call, Stride.CHUNK, gives_positions)
        error = self.error(by_chunk)
        return by_chunk if error is not None and error <= _CHUNK_RATIO * rounding + _NEGLIGIBLE else by_token

    def error(self, runner: StatefulRunner) -> float | None:
        """`None` if it is more than rounding explains, or if the model raises."""
        try:
            found = torch.cat(runner.probe(self._tokens, _CHUNKS))
        except torch.OutOfMemoryError:
            raise
        except _MISUSE as error:
            logger.debug(f"{self.name} fails on its own cache: {describe(error)}")
            return None
        return difference if (difference := _difference(found, self._expected)) <= self._tolerance else None


def _difference(found: Tensor, expected: Tensor) -> float:
    """As a share of the logits' spread. Not the largest token's, since rounding may send one to another expert."""
    usable = (expected > -1e4).all(0)  # some models rule tokens out with the lowest logit that there is
    expected, found = expected[:, usable], found[:, usable]
    spreads = (expected - expected.mean(1, keepdim=True)).norm(dim=1).clamp(min=1e-20)
    return float(((found - expected).norm(dim=1) / spreads).quantile(0.7))
