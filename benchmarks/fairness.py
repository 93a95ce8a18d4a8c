"""Whether one client makes the others wait, on SmolLM2-135M. Each figure is a ratio within one round."""

import asyncio
import json
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import gettempdir
from typing import Annotated

import typer

import workloads
from servers import NO_DRAFTS, serving, shardline
from shardline.bench.stats import Timing
from shardline.bench.target import Target

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS = {"few": "key-of-few", "many": "key-of-many"}
LONG_WORDS, STREAM_TOKENS = 4000, 3000
# After the long prompt is sent, so that its first chunk has begun.
DELAY_SECONDS = 0.04
FEW_CLIENTS, MANY_CLIENTS, PROMPT_WORDS, NEW_TOKENS = 2, 64, 32, 32

PARTS = ("long_prompt", "two_keys")

Results = dict[str, float]


class Client:
    def __init__(self, port: int, key: str) -> None:
        self._target = Target(f"127.0.0.1:{port}", KEYS[key], timeout=600)

    async def complete(self, words: int, new_tokens: int) -> Timing:
        body = workloads.body(" ".join(random.choices(workloads.WORDS, k=words)), new_tokens)
        async with self._target.client() as connection:
            return await self._target.time(connection, "completions", body)

    async def stream(self, arrived: Callable[[], object]) -> None:
        """Until it is cancelled."""
        body = workloads.body("Once upon a time", STREAM_TOKENS)
        async with self._target.client() as connection, connection.stream("POST", "completions", json=body) as response:
            async for line in response.aiter_lines():
                if line.startswith("data:"):
                    arrived()

    async def repeat(self, latencies: list[float]) -> None:
        """Until it is cancelled."""
        while True:
            latencies.append((await self.complete(PROMPT_WORDS, NEW_TOKENS)).total)


async def cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        if task.done():
            raise RuntimeError("a client ended early") from task.exception()
        task.cancel()
    await asyncio.wait(tasks)


async def long_prompt(port: int) -> Results:
    """A 2-token request and a stream beside a 4,000-token prompt, and that prompt beside the stream."""
    client = Client(port, "few")
    alone = (await client.complete(LONG_WORDS, 1)).total

    long = asyncio.create_task(client.complete(LONG_WORDS, 1))
    await asyncio.sleep(DELAY_SECONDS)
    short = await client.complete(2, 2)
    await long

    arrivals: list[float] = []
    stream = asyncio.create_task(client.stream(lambda: arrivals.append(time.perf_counter())))
    await asyncio.sleep(1)
    before, own_speed = len(arrivals), (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
    beside = (await client.complete(LONG_WORDS, 1)).total
    speed = (len(arrivals) - before) / beside
    await cancel([stream])
    return {"short_over_long": short.total / alone, "stream_speed": speed / own_speed, "long_time": beside / alone}


async def _load(port: int, clients: dict[str, int], seconds: float) -> tuple[float, float]:
    """The median latency of the key `few`, and the tokens that the server generates in a second."""

    async def tokens() -> float:
        async with Target(f"127.0.0.1:{port}", None, timeout=60).client() as connection:
            lines = (await connection.get(f"http://127.0.0.1:{port}/metrics")).text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith("shardline_generated_tokens_total "))

    latencies: dict[str, list[float]] = {key: [] for key in KEYS}
    senders = {key: Client(port, key) for key in KEYS}
    tasks = [asyncio.create_task(senders[key].repeat(latencies[key])) for key in clients for _ in range(clients[key])]
    await asyncio.sleep(seconds / 2)
    latencies["few"].clear()
    before = await tokens()
    await asyncio.sleep(seconds)
    speed = (await tokens() - before) / seconds
    await cancel(tasks)
    if "few" in clients and not latencies["few"]:
        raise SystemExit(f"No request was answered in {seconds:g} seconds; raise --seconds")
    return median(latencies["few"] or [0]), speed


async def two_keys(port: int, seconds: float) -> Results:
    """The latency of a key with 2 clients beside one with 64, and what the server then generates, over each alone."""
    alone, _ = await _load(port, {"few": FEW_CLIENTS}, seconds / 2)
    shared, speed = await _load(port, {"many": MANY_CLIENTS, "few": FEW_CLIENTS}, seconds)
    _, full_speed = await _load(port, {"many": MANY_CLIENTS}, seconds)
    return {"latency": shared / alone, "throughput": speed / full_speed}


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=", ".join(PARTS))] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    seconds: Annotated[float, typer.Option(min=1, help="Of each load in two_keys")] = 6,
    token_gap: Annotated[str, typer.Option(help="The server's --target-token-gap")] = "auto",
) -> None:
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"there is no part {', '.join(unknown)}")
    keys = ",".join(f"{label}={key}" for label, key in KEYS.items())
    command = shardline(MODEL, *NO_DRAFTS, "--api-keys", keys, "--target-token-gap", token_gap)
    with serving(command, Path(gettempdir(), "shardline-fairness.log")) as port:
        asyncio.run(Client(port, "few").complete(300, 20))
        for name in parts or PARTS:
            found = [
                asyncio.run(long_prompt(port) if name == "long_prompt" else two_keys(port, seconds))
                for _ in range(rounds)
            ]
            by_figure = {figure: sorted(round(one[figure], 3) for one in found) for figure in found[0]}
            print(
                name,
                json.dumps({figure: {"median": median(each), "rounds": each} for figure, each in by_figure.items()}),
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
