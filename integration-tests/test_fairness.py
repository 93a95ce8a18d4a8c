"""Two API keys on a server that runs one sequence at a time. It is paused while requests queue, so nothing is timed."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import Server, wait_for

MANUAL = Path(__file__).parents[1] / "docs/scheduling.md"
KEYS = {"chat": "secret-one", "batch": "secret-two"}
CHAT = [{"role": "user", "content": "the cat"}]
ROUTES = {
    "/generate_stream": {"inputs": "the cat", "parameters": {"max_new_tokens": 1}},
    "/v1/completions": {"prompt": "the cat", "max_tokens": 1},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
    "/v1/responses": {"input": "the cat", "max_output_tokens": 1},
    "/v1/messages": {"messages": CHAT, "max_tokens": 1},
}


@pytest.fixture(scope="module")
def server(llama_folder):
    flags = ("--max-batch-size", 1, "--max-concurrent-requests", 4, "--max-queued-requests", 0, "--enable-adapter-api")
    keys = ",".join(f"{label}={secret}" for label, secret in KEYS.items())
    with Server(llama_folder, *flags, "--target-token-gap", 1, env={"API_KEYS": keys}) as running:
        running.http.headers["Authorization"] = f"Bearer {KEYS['chat']}"
        yield running


def post(server, key, route="/v1/completions", **fields):
    return server.http.post(route, json=ROUTES[route] | fields, headers={"Authorization": f"Bearer {KEYS[key]}"})


@contextmanager
def paused(server):
    """Gives a function that queues a request, and returns its future."""

    def queue(*request, **fields):
        size = server.metric("tgi_queue_size") + fields.get("n", 1)
        sent = pool.submit(post, server, *request, **fields)
        wait_for(lambda: sent.done() or server.metric("tgi_queue_size") == size, "the request to queue")
        return sent

    with ThreadPoolExecutor(8) as pool:
        server.post("/pause")
        try:
            yield queue
        finally:
            server.post("/resume")


def test_a_key_that_fills_the_server_leaves_another_its_share(server):
    with paused(server) as queue:
        sent = [queue("batch", n=4) for _ in range(5)] + [queue("chat") for _ in range(3)]
        assert [server.metric(f'shardline_key_open_requests{{key="{key}"}}') for key in KEYS] == [2, 4]
    assert [each.result().status_code for each in sent] == [200] * 4 + [429] + [200] * 2 + [429]
    assert [server.metric(f'shardline_key_overloaded_total{{key="{key}"}}') for key in KEYS] == [1, 1]
    assert [server.metric(f'shardline_key_open_requests{{key="{key}"}}') for key in KEYS] == [0, 0]


def test_priority_orders_a_keys_requests_on_every_route_that_takes_it(server):
    # Each decodes for long enough that the log has them in the order in which they ran.
    length = {"logit_bias": {"20": 100}, "max_tokens": 40}
    with paused(server) as queue:
        sent = [queue("batch", "/v1/responses", priority=3, max_output_tokens=40, temperature=0)]
        sent += [queue("batch", priority=1, **length), queue("batch", "/v1/chat/completions", priority=0, **length)]
        sent += [queue("batch", "/v1/messages", priority=-2)]
    ids = [each.result().raise_for_status().headers["x-request-id"] for each in sent]
    assert sorted(ids, key=server.log.index) == ids[::-1]
    refused = post(server, "batch", priority="high")
    assert (refused.status_code, "priority" in refused.text) == (422, True)


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_counts_for_its_key(server, route):
    def counts():
        names = ("requests", "generated_tokens")
        return [server.metric(f'shardline_key_{name}_total{{key="{key}"}}') for key in KEYS for name in names]

    before = counts()
    post(server, "batch", route, stream=True).raise_for_status()
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [0, 0, 1, 1]


def test_the_log_and_the_metrics_have_labels_and_no_secret(server):
    post(server, "chat").raise_for_status()
    metrics = server.http.get("/metrics").text
    assert 'key="chat"' in server.log
    assert "secret-" not in server.log + metrics + server.http.get("/server_info").text
    name = r"shardline_key_\w+"
    assert set(re.findall(name, metrics)) == set(re.findall(name, MANUAL.read_text()))
