"""Keeps twice as many clients at a server as it admits, each request a new one, and watches its memory.

    .venv/bin/python integration-tests/soak.py

Prints a report, and fails unless every answer is a success or an overload and resident memory is flat.
"""

import itertools
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import typer

import traffic

PERIODS = 10
SETTLED = 2  # the period by which the caches are full
GROWTH = 0.02  # that still counts as flat, with a mebibyte more for an allocator's rounding
BACK_OFF = 0.02  # seconds; far less than Retry-After asks
# TGI's streams answer 200 whatever happens, and say `overloaded` in an event.
ALLOWED = frozenset({"200 ok", "429 overloaded", "200 overloaded"})


def outcome(answer):
    return f"{answer.status} {answer.error_type or 'ok'}"


def run(server, clients, seconds):
    start, seeds = time.monotonic(), itertools.count()

    def client():
        outcomes = Counter()
        while time.monotonic() < start + seconds:
            request = traffic.request(next(seeds))
            while (answer := traffic.ask(server, request)).error_type == "overloaded":
                outcomes[outcome(answer)] += 1
                time.sleep(BACK_OFF)
                if time.monotonic() > start + seconds:
                    return outcomes
            outcomes[outcome(answer)] += 1
        return outcomes

    processes = {"launcher": psutil.Process(server.process.pid), "shard": server.shard}
    peaks = {name: [0.0] * PERIODS for name in processes}
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        for period, _ in itertools.product(range(PERIODS), range(10)):
            time.sleep(seconds / PERIODS / 10)
            for name, process in processes.items():
                peaks[name][period] = max(peaks[name][period], round(process.memory_info().rss / 2**20, 1))
    outcomes = sum((future.result() for future in running), Counter())

    faults = [f"answered {kind}" for kind in outcomes.keys() - ALLOWED]
    faults += [f"never answered {kind}" for kind in ("200 ok", "429 overloaded") if not outcomes[kind]]
    faults += [f"the {name} grew" for name, mib in peaks.items() if mib[-1] > mib[SETTLED] * (1 + GROWTH) + 1]
    return {
        "answers": dict(outcomes),
        "generated tokens": server.metric("shardline_generated_tokens_total"),
        "images encoded": server.metric("shardline_image_encodings_total"),
        "peak resident MiB in each tenth": {name: " ".join(map(str, mib)) for name, mib in peaks.items()},
        "faults": faults,
    }


def main(seconds: int = 600, capacity: int = 4):
    flags = ("--max-concurrent-requests", capacity)
    with tempfile.TemporaryDirectory() as folder, traffic.serving(Path(folder), *flags) as server:
        traffic.finish(run(server, 2 * capacity, seconds))


if __name__ == "__main__":
    typer.run(main)
