"""A closed-loop load generator: each client sends its next request as soon as its last is answered."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from shardline.bench.stats import Level, Timing
from shardline.bench.target import Target
from shardline.errors import Problem

# Common enough to be one token each in most vocabularies.
_WORDS = (
    "air bank bird boat box bread bridge car city cloud coat door dream farm field fire fish floor food garden glass "
    "gold hill horse island key king lake land letter light map market milk moon morning music paper park rain river "
    "road rock salt sea ship snow song star stone street summer sun table town train tree voice wall wind window wood"
).split()


@dataclass(frozen=True)
class Workload:
    concurrency: tuple[int, ...]
    rounds: int
    prompt_words: int
    shared_words: int
    new_tokens: int
    ignore_eos: bool
    chat: bool
    seed: int | None

    @property
    def route(self) -> str:
        return "chat/completions" if self.chat else "completions"

    def bodies(self, model: str, count: int, rng: random.Random) -> list[dict[str, Any]]:
        shared = rng.choices(_WORDS, k=self.shared_words)
        prompts = [" ".join(shared + rng.choices(_WORDS, k=self.prompt_words)) for _ in range(count)]
        common = request_fields(model, self.new_tokens, self.ignore_eos)
        return [
            common | ({"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt})
            for prompt in prompts
        ]


def request_fields(model: str, new_tokens: int, ignore_eos: bool) -> dict[str, Any]:
    """Of a greedy, streamed request, without its prompt."""
    fields = {"model": model, "max_tokens": new_tokens, "temperature": 0, "stream": True}
    return fields | {"stream_options": {"include_usage": True}} | ({"ignore_eos": True} if ignore_eos else {})


async def sweep(target: Target, model: str, workload: Workload, answered: Callable[[], object]) -> AsyncIterator[Level]:
    """After one warm-up request. The first request to fail ends the sweep."""
    rng = random.Random(workload.seed)
    await run_clients(target, workload.route, workload.bodies(model, 1, rng), 1)
    for clients in workload.concurrency:
        bodies = workload.bodies(model, clients * workload.rounds, rng)
        level, _ = await run_clients(target, workload.route, bodies, clients, answered)
        yield level


async def run_clients(
    target: Target,
    route: str,
    bodies: list[dict[str, Any]],
    clients: int,
    answered: Callable[[], object] = lambda: None,
) -> tuple[Level, list[Timing]]:
    """Deals the requests out to the clients in turn."""
    timings: list[Timing] = []

    async def send(its_bodies: list[dict[str, Any]]) -> None:
        async with target.client() as client:
            for body in its_bodies:
                timings.append(await target.time(client, route, body))
                answered()

    start, cpu_start = time.perf_counter(), time.process_time()
    try:
        async with asyncio.TaskGroup() as group:
            for first in range(clients):
                group.create_task(send(bodies[first::clients]))
    except* Problem as problems:
        raise problems.exceptions[0] from None
    return Level.of(clients, timings, time.perf_counter() - start, time.process_time() - cpu_start), timings
