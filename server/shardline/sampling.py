"""A sequence's sampling state: its penalties and its random numbers."""

import hashlib
import struct
from collections import Counter

import torch
from torch import Tensor

from shardline.ops.interface import Draw
from shardline.proto import shard_pb2 as pb


def uniform(seed: int, position: int) -> float:
    """A function of its arguments alone, so that neither the batch nor a recompute changes a sequence's draws."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


class Sampler:
    def __init__(self, start: pb.Start) -> None:
        settings = self._settings = start.sampling
        self.top_n = settings.top_n
        self.penalized = bool(settings.repetition_penalty or settings.frequency_penalty or settings.presence_penalty)
        self._draw = Draw(settings.temperature, settings.top_k, settings.top_p, settings.typical_p, 0)
        self._seen = set(start.history)
        self._generated = Counter(start.history[start.prompt_length :])

    def draw(self, position: int) -> Draw:
        if self._draw.temperature == 0:
            return self._draw
        return self._draw._replace(uniform=uniform(self._settings.seed, position))

    def penalize(self, logits: Tensor) -> None:
        """Repetition counts the prompt, as in transformers; frequency and presence do not, as at OpenAI."""
        settings = self._settings
        if penalty := settings.repetition_penalty:
            ids = torch.tensor(list(self._seen), device=logits.device)
            ids = ids[ids < len(logits)]  # an image token may have no logit
            seen = logits[ids]
            largest = torch.finfo(seen.dtype).max
            logits[ids] = torch.where(seen < 0, seen * penalty, seen / penalty).clamp(-largest, largest)
        if self._generated and (settings.frequency_penalty or settings.presence_penalty):
            counts = torch.tensor(list(self._generated.values()), device=logits.device)
            logits[list(self._generated)] -= counts * settings.frequency_penalty + settings.presence_penalty

    def accept(self, token: int) -> None:
        if self.penalized:
            self._seen.add(token)
            self._generated[token] += 1


def likeliest(scores: Tensor, count: int, token: int, logprob: float) -> list[pb.Candidate]:
    """The top of the distribution that `token` was drawn from, without the tokens that were filtered out."""
    values, ids = scores.topk(min(count, len(scores)))
    logprobs = (values - scores[token] + logprob).tolist()
    ranked = sorted(zip(ids.tolist(), logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))
    return [pb.Candidate(id=id_, logprob=value) for id_, value in ranked if value > -torch.inf]
