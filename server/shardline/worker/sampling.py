"""A sequence's sampling state: what it does to the logits before a draw, and its random numbers."""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.backends.interface import Draw
from shardline.proto import shard_pb2 as pb

Upload = Callable[[Tensor], Tensor]

GREEDY = Draw(0, 0, 0, 0, 0)
# What Kirchenbauer et al. seed a watermark with, times the token before; TGI and transformers do too.
_WATERMARK_KEY = 15485863


def uniform(seed: int, position: int) -> float:
    """A function of its arguments alone, so that neither the batch nor a recompute changes a sequence's draws."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def uniforms(seeds: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.float64]:
    """`uniform` for many rows."""
    inputs, empty = (
        np.stack([seeds, positions], 1).astype("<u8").view("V16").ravel().tolist(),
        hashlib.blake2b(digest_size=8),
    )
    digests = []
    for data in inputs:
        (state := empty.copy()).update(data)
        digests.append(state.digest())
    numbers: NDArray[np.float64] = (np.frombuffer(b"".join(digests), "<u8") >> np.uint64(11)) / 2.0**53
    return numbers


def watermarked_ids(before: int, gamma: float, width: int) -> Tensor:
    """The tokens that a watermark favours after the token `before`."""
    return torch.randperm(width, generator=torch.Generator().manual_seed(_WATERMARK_KEY * before))[: int(width * gamma)]


class Draws:
    """How each of a sequence's tokens is drawn."""

    def __init__(self, settings: pb.SamplingParams) -> None:
        self._seed = settings.seed
        self._draw = Draw(settings.temperature, settings.top_k, settings.top_p, settings.typical_p, 0)

    def at(self, position: int) -> Draw:
        if self._draw.temperature == 0:
            return self._draw
        return self._draw._replace(uniform=uniform(self._seed, position))


class Sampler:
    def __init__(self, start: pb.NewSequence, upload: Upload) -> None:
        settings = self._settings = start.sampling
        self._upload = upload
        self.top_n, self.prompt_top_n = settings.top_n, settings.prompt_top_n
        self.raw_logprobs, self.ranks = settings.raw_logprobs, settings.ranks
        self._penalized = bool(settings.repetition_penalty or settings.frequency_penalty or settings.presence_penalty)
        self._watermarked = settings.HasField("watermark")
        self.has_processors = self._penalized or self._watermarked or bool(settings.logit_bias or settings.min_tokens)
        self.min_p = settings.min_p
        self.draw = Draws(settings).at
        self._seen = set(start.history)
        self._generated = Counter(start.history[start.prompt_length :])
        self._bias: tuple[Tensor, Tensor] | None = None
        self._first_end = start.prompt_length + settings.min_tokens
        self.last_token = 0

    def process(self, logits: Tensor, position: int, before: int, drafted: Sequence[int] = ()) -> None:
        """For the token at `position`, after the token `before`, as if the `drafted` ones had been accepted."""
        settings = self._settings
        if self._watermarked:
            ids = watermarked_ids(before, settings.watermark.gamma, len(logits))
            logits[self._upload(ids)] += settings.watermark.delta
        # Repetition counts the prompt, as in transformers; frequency and presence do not, as at OpenAI.
        if penalty := settings.repetition_penalty:
            ids = torch.tensor([*self._seen.union(drafted)])
            ids = self._upload(ids[ids < len(logits)])  # an image token may have no logit
            seen = logits[ids]
            largest = torch.finfo(seen.dtype).max
            logits[ids] = torch.where(seen < 0, seen * penalty, seen / penalty).clamp(-largest, largest)
        if (frequency := settings.frequency_penalty) or settings.presence_penalty:
            counts, presence = self._generated + Counter(drafted), settings.presence_penalty
            penalties = {token: -count * frequency - presence for token, count in counts.items()}
            logits.index_add_(0, *self._as_tensors(penalties, len(logits)))
        if settings.logit_bias:
            self._bias = self._bias or self._as_tensors(dict(settings.logit_bias), len(logits))
            logits.index_add_(0, *self._bias)
        if position < self._first_end:
            logits.index_add_(0, *self._as_tensors(dict.fromkeys(settings.eos_ids, -math.inf), len(logits)))

    def apply_min_p(self, logits: Tensor) -> None:
        """min-p, of the distribution that the temperature will give."""
        floor = logits.max() + self._settings.temperature * math.log(self.min_p)
        logits.masked_fill_(logits < floor, -math.inf)

    def accept(self, token: int) -> None:
        self.last_token = token
        if self._penalized:
            self._seen.add(token)
            self._generated[token] += 1

    def _as_tensors(self, amounts: dict[int, float], width: int) -> tuple[Tensor, Tensor]:
        amounts = {token: amount for token, amount in amounts.items() if token < width}
        ids, values = torch.tensor([*amounts], dtype=torch.long), torch.tensor([*amounts.values()], dtype=torch.float32)
        return self._upload(ids), self._upload(values)


class GrammarMasks:
    """Applies grammars' masks, which have a bit for each token."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
        self._addends = upload(bits.float().log())  # for each byte: 0 where a bit is set, else minus infinity

    def apply(self, logits: Tensor, allowed: bytes) -> None:
        mask = np.frombuffer(allowed, np.uint8)
        if logits.is_cpu:
            # torch would wake its threads for this, beside the kernels' own, and take many times as long.
            row = logits.numpy()
            with np.errstate(invalid="ignore"):
                row += self._addends.numpy().take(mask, 0).ravel()[: len(row)]
        else:
            indices = self._upload(torch.from_numpy(mask.astype(np.int32)))
            logits += self._addends.index_select(0, indices).view(-1)[: len(logits)]


def top_logprobs(scores: Tensor, count: int, token: int, logprob: float) -> list[pb.TopToken]:
    """The top of the distribution in which `token` has `logprob`, without the tokens that were filtered out."""
    values, ids = scores.topk(min(count, len(scores)))
    logprobs = (values - scores[token] + logprob).tolist()
    ranked = sorted(zip(ids.tolist(), logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))
    return [pb.TopToken(id=id_, logprob=value) for id_, value in ranked if value > -torch.inf]


def rank_of(scores: Tensor, token: int, top: Sequence[pb.TopToken]) -> int:
    """From 1. Among equals it follows `top`, whose choice of them is arbitrary, and else the lowest id is first."""
    if token >= len(scores):  # an image token may have no logit
        return len(scores) + 1
    if listed := [place for place, other in enumerate(top, 1) if other.id == token]:
        return listed[0]
    ahead = (scores[:token] >= scores[token]).count_nonzero() + (scores[token:] > scores[token]).count_nonzero()
    return max(int(ahead), len(top)) + 1
