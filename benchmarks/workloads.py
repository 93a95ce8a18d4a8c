"""The four standard workloads, sent by `shardline bench`'s client to an OpenAI-compatible server on loopback.

Prompts are new in every run, so a cache can serve only the prefix that a workload shares on purpose.
"""

import asyncio
import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import cycle
from typing import Annotated, Any

import typer

from shardline.bench.stats import Level, Timing
from shardline.bench.sweep import request_fields, run_clients
from shardline.bench.target import Target

# Recorded results were measured with these words, and compare only with runs that use the same.
WORDS = (
    "time year people way day man thing woman life child world school state family student "
    "group country problem hand part place case week company system program question work "
    "number night point home water room mother area money story fact month right study book "
    "eye job word business issue side kind head house service friend father power hour game"
).split()


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    shared_words: int
    own_words: int
    new_tokens: int


WORKLOADS = {
    "single": Workload(clients=1, requests=3, shared_words=0, own_words=32, new_tokens=128),
    "batch": Workload(clients=16, requests=32, shared_words=0, own_words=128, new_tokens=64),
    "long": Workload(clients=1, requests=1, shared_words=0, own_words=4000, new_tokens=32),
    "shared": Workload(clients=8, requests=16, shared_words=1000, own_words=32, new_tokens=64),
}


def body(prompt: str, new_tokens: int, model: str = "tgi", extra: Mapping[str, object] | None = None) -> dict[str, Any]:
    return request_fields(model, new_tokens, ignore_eos=True) | {"prompt": prompt, **(extra or {})}


def send(
    port: int, bodies: list[dict[str, Any]], clients: int = 1, most_seconds: float | None = None
) -> tuple[Level, list[Timing]]:
    """Fails if an answer is shorter than its request asks, which would flatter the server. May raise `TimeoutError`."""
    target = Target(f"127.0.0.1:{port}", api_key=None, timeout=600)
    level, timings = asyncio.run(asyncio.wait_for(run_clients(target, "completions", bodies, clients), most_seconds))
    if level.new_tokens != (asked := sum(one["max_tokens"] for one in bodies)):
        raise RuntimeError(f"asked for {asked} tokens, and got {level.new_tokens}")
    return level, timings


def complete(port: int, prompt: str, new_tokens: int, extra: Mapping[str, object] | None = None) -> Timing:
    return send(port, [body(prompt, new_tokens, extra=extra)])[1][0]


def run(
    port: int,
    workload: Workload,
    models: Sequence[str] = ("tgi",),
    extra: Mapping[str, object] | None = None,
    seed: int | None = None,
    least_speed: float = 0,
) -> Level:
    """After one short warm-up request. The requests cycle through `models`, and also have the fields of `extra`.

    Raises `TimeoutError` once it is clear that the server gives fewer tokens a second than `least_speed`.
    """
    rng = random.Random(seed)
    shared = rng.choices(WORDS, k=workload.shared_words)
    prompts = [" ".join(shared + rng.choices(WORDS, k=workload.own_words)) for _ in range(workload.requests)]
    send(port, [body(" ".join(rng.choices(WORDS, k=8)), 4, models[0])])
    bodies = [body(prompt, workload.new_tokens, model, extra) for prompt, model in zip(prompts, cycle(models))]
    most_seconds = workload.requests * workload.new_tokens / least_speed if least_speed else None
    return send(port, bodies, workload.clients, most_seconds)[0]


def main(port: int, names: Annotated[list[str] | None, typer.Argument(help=", ".join(WORKLOADS))] = None) -> None:
    """Prints one line of JSON for each workload."""
    if unknown := set(names or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"there is no workload {', '.join(unknown)}")
    for name in names or WORKLOADS:
        print(json.dumps({"workload": name} | asdict(run(port, WORKLOADS[name]))), flush=True)


if __name__ == "__main__":
    typer.run(main)
