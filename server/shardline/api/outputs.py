"""What a caller gets back, with vLLM's names."""

from dataclasses import dataclass
from typing import Literal

from shardline.api.params import LoRARequest


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    """The token's place among all tokens by logprob, from 1."""


@dataclass(slots=True)
class CompletionOutput:
    """One of a prompt's `n` answers."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    logprobs: list[dict[int, Logprob]] | None
    """For each position, by token id: the sampled token first, then the most likely ones."""
    cumulative_logprob: float | None


@dataclass(slots=True)
class RequestOutput:
    """One prompt's results."""

    prompt: str | None
    """`None` for a prompt of token ids. For a chat, what its template wrote."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    lora_request: LoRARequest | None


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class EmbeddingRequestOutput:
    outputs: EmbeddingOutput


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class ScoringRequestOutput:
    outputs: ScoringOutput


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]
    """In the order of the model's labels."""
    labels: list[str]


@dataclass(slots=True)
class ClassificationRequestOutput:
    outputs: ClassificationOutput
