"""Throughput and latency percentiles of one concurrency level. The fields of `Level` are those of bench.json."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self


@dataclass(frozen=True)
class Timing:
    """Of one request, in seconds from its sending."""

    arrivals: list[float]
    """Of each event that brought text. Never empty."""
    total: float
    prompt_tokens: int | None
    new_tokens: int


@dataclass(frozen=True)
class Latency:
    p50: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        """In milliseconds, by nearest rank: each is a time that was measured."""
        ordered = sorted(seconds)
        return cls(*(1000 * ordered[math.ceil(len(ordered) * percent / 100) - 1] for percent in (50, 99)))


@dataclass(frozen=True)
class Level:
    concurrency: int
    requests: int
    prompt_tokens: int | None
    new_tokens: int
    seconds: float
    tokens_per_second: float
    requests_per_second: float
    first_token_ms: Latency
    token_gap_ms: Latency | None
    request_ms: Latency
    client_cpu: float

    @classmethod
    def of(cls, concurrency: int, timings: Sequence[Timing], seconds: float, cpu_seconds: float) -> Self:
        prompts = [timing.prompt_tokens for timing in timings]
        new_tokens = sum(timing.new_tokens for timing in timings)
        gaps = [later - earlier for timing in timings for earlier, later in pairwise(timing.arrivals)]
        return cls(
            concurrency=concurrency,
            requests=len(timings),
            prompt_tokens=None if None in prompts else sum(filter(None, prompts)),
            new_tokens=new_tokens,
            seconds=seconds,
            tokens_per_second=new_tokens / seconds,
            requests_per_second=len(timings) / seconds,
            first_token_ms=Latency.of([timing.arrivals[0] for timing in timings]),
            token_gap_ms=Latency.of(gaps) if gaps else None,
            request_ms=Latency.of([timing.total for timing in timings]),
            client_cpu=cpu_seconds / seconds,
        )
