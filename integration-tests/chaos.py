"""Sends mixed requests twice: undisturbed, and while the shard is killed and a fifth of the clients leave.

    .venv/bin/python integration-tests/chaos.py [--model vision]

Prints a report, and fails unless every client that stayed got the same bytes both times and nothing is left held.
"""

import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count
from pathlib import Path

import httpx
import typer

import tiny
import traffic
from harness import PATIENCE, wait_for
from test_hybrids import hybrid

CLIENTS = 16
DRAFTS = ("--speculate", 3)
DRAFTED = "tgi_request_skipped_tokens_sum"
AT_REST = ("shardline_cache_pages_held", "shardline_state_slots_held", "shardline_request_memory_bytes")
AT_REST += ("tgi_queue_size", "tgi_batch_current_size")


class Left(Exception):
    pass


@dataclass
class Kill:
    """Set off by the first token of a long stream, which is sent only once the kill before it is over."""

    armed: threading.Event = field(default_factory=threading.Event)
    due: threading.Event = field(default_factory=threading.Event)
    at: float = 0
    down_until: float = 0


def long_stream(seed):
    body = {"prompt": tiny.text(10, seed), "max_tokens": 500, "ignore_eos": True, "seed": seed, "stream": True}
    return traffic.Request("/v1/completions", body | {"model": traffic.ADAPTERS[-1]}, True, frozenset({"adapter"}))


def leave(server, request, patience):
    """Hangs up on a stream after `patience` events, or on a whole answer after that many milliseconds."""
    events = iter(range(patience))

    def on_event():
        if next(events, None) is None:
            raise Left

    with suppress(Left, httpx.ReadTimeout):
        if request.streamed:
            traffic.ask(server, request, on_event)
        else:
            server.http.post(request.route, json=request.body, timeout=httpx.Timeout(PATIENCE, read=patience / 1000))
        return False
    return True


def strike(server, kill, faults):
    kill.armed.set()
    assert kill.due.wait(PATIENCE), f"no token came\n{server.log[-2000:]}"
    restarts = server.metric("shardline_shard_restarts_total")
    server.shard.kill()
    kill.at = time.monotonic()

    def back():
        if server.http.get("/live").status_code != 200:
            faults.append("/live failed during a restart")
        restarted, asked = server.metric("shardline_shard_restarts_total") > restarts, time.monotonic()
        if server.http.get("/health").status_code == 200:
            return restarted
        kill.down_until = asked
        time.sleep(0.2)

    wait_for(back, "the restart")


def strike_while_drafting(server, pool, faults):
    """A crowd leaves no room for drafts, so this stream runs alone. Of only two tokens, it often repeats itself."""
    request, kill, events = long_stream(0), Kill(), count()
    request.body["logit_bias"] = dict.fromkeys(("5", "6"), 100)
    expected = traffic.ask(server, request)
    before = server.metric(DRAFTED)
    answer = pool.submit(traffic.ask, server, request, lambda: next(events) == 100 and kill.due.set())
    strike(server, kill, faults)
    if answer.result() != expected:
        faults.append(f"the stream with drafts ended {answer.result().content[-300:]}, not {expected.content[-300:]}")
    if not (accepted := server.metric(DRAFTED) - before):
        faults.append("no draft was accepted")
    return accepted


def run(server, requests, kills, seed):
    draw, faults = random.Random(seed), []
    seeds, with_images = [draw.getrandbits(32) for _ in range(requests)], server.info["takes_images"]
    batch = [traffic.in_any_api(traffic.request(seed, with_images), ~seed) for seed in seeds]
    plan = {requests * number // (kills + 1): Kill() for number in range(1, kills + 1)}
    for index in plan:
        batch[index] = long_stream(draw.getrandbits(32))
    leavers = {
        index: draw.randint(1, 5) for index in draw.sample(sorted(set(range(requests)) - set(plan)), requests // 5)
    }
    spans, gone = {}, set()

    def client(index):
        if index in leavers:
            return gone.add(index) if leave(server, batch[index], leavers[index]) else None
        kill = plan.get(index)
        assert not kill or kill.armed.wait(PATIENCE)

        def on_event():
            spans[index] = (spans.get(index, [time.monotonic()])[0], time.monotonic())
            if kill:
                kill.due.set()

        return traffic.ask(server, batch[index], on_event)

    with ThreadPoolExecutor(CLIENTS) as pool:
        expected = list(pool.map(lambda request: traffic.ask(server, request), batch))
        spoiled = [
            each for each in expected if each.status != 200 or each.error_type or b"event: error" in each.content
        ]
        assert not spoiled, f"even undisturbed: {spoiled[0]}"
        answers = pool.map(client, range(requests))
        try:
            for kill in plan.values():
                strike(server, kill, faults)
        finally:
            for kill in plan.values():
                kill.armed.set()
        stayed = {index: answer for index, answer in enumerate(answers) if index not in leavers}
        drafted = strike_while_drafting(server, pool, faults)

    changed = [index for index, answer in stayed.items() if answer != expected[index]]
    faults += [f"request {i} ended {stayed[i].content[-300:]}, not {expected[i].content[-300:]}" for i in changed[:5]]
    with suppress(AssertionError):
        wait_for(lambda: not any(map(server.metric, AT_REST)), "the server to come to rest")
    at_rest = {name: server.metric(name) for name in AT_REST}
    faults += [f"{name} stays at {value}" for name, value in at_rest.items() if value]
    return {
        "requests": requests,
        "with": dict(Counter(feature for request in batch for feature in request.features)),
        "clients told to leave": len(leavers),
        "of them, gone before the answer's end": len(gone),
        "answers unchanged": len(stayed) - len(changed),
        "answers changed": len(changed),
        "restarts": server.metric("shardline_shard_restarts_total"),
        "streams that a restart interrupted": sum(
            any(first <= kill.at < kill.down_until < last for kill in plan.values()) for first, last in spans.values()
        ),
        "draft tokens accepted in a lone stream across one more kill": drafted,
        "preemptions in both runs": server.metric("shardline_preemptions_total"),
        "afterwards": at_rest,
        "faults": faults,
    }


class Model(StrEnum):
    HYBRID = "hybrid"  # Qwen3-Next: recurrent layers, attention and experts
    VISION = "vision"


def main(model: Model = Model.HYBRID, requests: int = 1000, kills: int = 10, seed: int = 0):
    built = hybrid("qwen3-next", max_position_embeddings=1000) if model == Model.HYBRID else None
    with tempfile.TemporaryDirectory() as folder, traffic.serving(Path(folder), *DRAFTS, model=built) as server:
        traffic.finish(run(server, requests, kills, seed))


if __name__ == "__main__":
    typer.run(main)
