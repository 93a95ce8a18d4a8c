"""Nothing that a client sends, and nothing that stalls outside, takes the server down. What can be understood is."""

import gzip
import json
import re
import select
import socket
import zlib
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest

import tiny
from harness import PATIENCE, SHARDLINE, Server, wait_for

OPEN_FILES = 256
HELLO = {"role": "user", "content": "the"}
CHAT = {"messages": [HELLO], "max_tokens": 2, "temperature": 0}
# Each route's smallest body, and its name for the answer's length.
ROUTES = {
    "/v1/chat/completions": (CHAT, "max_tokens"),
    "/v1/completions": ({"prompt": "the", "max_tokens": 2, "temperature": 0}, "max_tokens"),
    "/v1/responses": ({"input": "the", "max_output_tokens": 2, "temperature": 0}, "max_output_tokens"),
    "/v1/messages": (CHAT, "max_tokens"),
    "/invocations": (CHAT, "max_tokens"),
}
MEMORY = "shardline_request_memory_bytes"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its log goes through `cat`, and its trace collector never answers."""
    model = tiny.model("mistral", max_position_embeddings=100_000, sliding_window=40)
    model.lm_head.weight.data[:4] = 0  # so that no greedy answer ends by itself
    folder = tiny.save(model, tmp_path_factory.mktemp("model"))
    command = ("bash", "-c", f'ulimit -n {OPEN_FILES}; exec "$@" &> >(exec cat)', "bash", SHARDLINE)
    with socket.create_server(("127.0.0.1", 0)) as collector:
        flags = ("--payload-limit", 1_000_000, "--max-request-memory", 32)
        flags += ("--speculate", 0)  # a greedy stream, which repeats itself, has to outlast a restart
        flags += ("--otlp-endpoint", f"127.0.0.1:{collector.getsockname()[1]}")
        # The last has each shard print to the log as it starts.
        env = {"OTEL_BSP_SCHEDULE_DELAY": "10", "OTEL_BSP_MAX_QUEUE_SIZE": "16", "PYTHONPROFILEIMPORTTIME": "1"}
        with Server(folder, *flags, command=command, env=env) as running:
            running.http.headers["content-type"] = "application/json"
            yield running


@contextmanager
def connections(server, count, sent=b""):
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(count)]
        for client in clients:
            client.sendall(sent)
        yield clients


def head(length):
    return (
        b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % length
    )


def refusal(server, route, status, body):
    response = server.http.post(route, content=json.dumps(body, separators=(",", ":")))
    assert response.status_code == status, response.text[:1000]
    assert len(response.text) < 1000
    return response.text


@pytest.mark.parametrize("route", ROUTES)
def test_a_whole_float_a_byte_order_mark_half_an_emoji_and_compression_are_accepted(server, route):
    body, length = ROUTES[route]
    text = b"\xef\xbb\xbf" + json.dumps(body | {length: 3.0}).replace('"the"', r'"the \ud83d"').encode()
    for encoding, compress in {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}.items():
        response = server.http.post(route + "/", content=compress(text), headers={"content-encoding": encoding})
        assert (response.status_code, response.headers.get("x-generated-tokens")) == (200, "3"), response.text


def test_a_compressed_body_is_held_to_the_limit_and_a_bad_one_is_explained(server):
    def answer(content, encoding):
        response = server.http.post("/generate", content=content, headers={"content-encoding": encoding})
        return f"{response.status_code} {response.text}"

    assert re.match("413 .*--payload-limit", answer(gzip.compress(b" " * 5_000_000), "gzip"))
    assert re.match("400 .*gzip", answer(b"this is plain text", "gzip"))
    assert re.match("415 .*Content-Encoding.*gzip", answer(b"{}", "compress"))


@pytest.mark.parametrize("route", ROUTES)
def test_a_wrong_value_is_named_and_not_repeated_whole(server, route):
    body, length = ROUTES[route]
    status = 400 if route in ("/v1/responses", "/v1/messages") else 422
    assert "temperature" in refusal(server, route, status, body | {"temperature": "0.7" * 100_000})
    assert length in refusal(server, route, status, body | {length: 2.5})
    assert "`model` must be at most 4096 bytes" in refusal(server, route, status, body | {"model": "x" * 900_000})


def test_a_wrong_route_or_method_gets_a_body_and_a_log_line(server):
    assert "Did you mean /v1/chat/completions?" in refusal(server, "/v1/v1/chat/completions", 404, CHAT)
    assert "/docs" in json.loads(refusal(server, "/v1/messages/batches", 404, {}))["error"]["message"]
    assert "another method" in refusal(server, "/health", 405, {})
    wait_for(lambda: re.search(r'Refused.*path="/v1/v1/chat/completions" status=404', server.log), "the line")
    for page in ("/docs", "/playground/"):
        assert "<html" in server.http.get(page, follow_redirects=True).text


@pytest.mark.parametrize("route", ROUTES)
def test_json_that_would_grow_when_parsed_is_refused_first(server, route):
    wide = {str(key): 0 for key in range(21_000)}
    for value in ([0] * 400_000, [[]] * 21_000, wide, [[0] * 1000] * 300):
        assert "--max-json-values" in refusal(server, route, 413, ROUTES[route][0] | {"extra": value})


def test_json_inside_strings_is_counted_too_but_token_ids_are_not(server):
    arguments = json.dumps({"a": [0] * 15_000})
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": arguments}}] * 14}
    schema = {"type": "json", "value": json.dumps({"enum": [0] * 21_000})}
    for more in ({"messages": [HELLO, call, HELLO]}, {"response_format": schema}):
        assert "--max-json-values" in refusal(server, "/v1/chat/completions", 413, CHAT | more)
    assert "Given: 250000" in refusal(server, "/v1/completions", 422, {"prompt": [5] * 250_000})


def test_what_a_small_body_would_multiply_is_refused(server):
    scored = {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "n": 8, "max_tokens": 1}
    echoed = {"prompt": "the " * 50_000, "truncate_prompt_tokens": 5, "echo": True, "n": 100, "max_tokens": 1}
    long = {"prompt": "the", "logprobs": 20, "n": 32, "max_tokens": 1000, "temperature": 0}
    for body in (scored, echoed, long):
        assert "--max-request-memory" in refusal(server, "/v1/completions", 413, body)
    assert "--max-request-memory" in refusal(server, "/tokenize", 413, {"inputs": "the " * 100_000})
    scored = {"input": "the", "top_logprobs": 20, "stream": True, "temperature": 0}
    stream = server.http.post("/v1/responses", json=scored).text
    assert re.search(r"event: response.failed\n.*--max-request-memory", stream)
    wait_for(lambda: server.metric(MEMORY) == server.metric("tgi_batch_current_size") == 0, "all to be given back")


def test_open_requests_leave_connections_for_the_other_routes(server):
    body = json.dumps({"inputs": "the", "parameters": {"max_new_tokens": 1}}).encode()
    (shard := server.shard).suspend()
    try:
        with connections(server, OPEN_FILES // 2, head(len(body)) + body) as clients:
            assert b" 429 " in select.select(clients, [], [], PATIENCE)[0][0].recv(100)
            assert httpx.get(f"{server.url}/live", timeout=PATIENCE).status_code == 200
    finally:
        shard.resume()
    assert "The limit on open files allows only 112 open requests" in server.log
    wait_for(lambda: server.metric(MEMORY) == server.metric("tgi_batch_current_size") == 0, "all to be given back")


def test_large_bodies_share_the_bound_and_small_requests_still_pass(server):
    almost_whole = head(1_000_000) + b" " * 999_999
    with connections(server, 15, almost_whole), ExitStack() as later:
        # These fill the bound, each counted twice. Of bodies that arrive together, any might be the ones refused.
        wait_for(lambda: server.metric(MEMORY) >= 15 * 2 * 999_999, "the bodies to arrive")
        clients = later.enter_context(connections(server, 5, almost_whole))
        assert server.generate("the", max_new_tokens=1)["details"]["generated_tokens"] == 1
        assert server.metric(MEMORY) <= 32 << 20
        clients[-1].sendall(b" ")
        select.select(clients[-1:], [], [], PATIENCE)
        assert re.match(rb"HTTP/1.1 429.*retry-after: 1.*--max-request-memory", clients[-1].recv(1000), re.DOTALL)
    wait_for(lambda: server.metric(MEMORY) == 0, "the memory to be given back")


def test_a_truncated_prompt_gives_its_memory_back_while_it_is_answered(server):
    events = server.events("/generate_stream", inputs="the " * 200_000, parameters={"truncate": 5})
    next(events)
    assert server.metric(MEMORY) < 400_000
    events.close()


def test_a_shard_restarts_while_idle_connections_abound_and_nobody_reads_the_log(server):
    (reader,) = (child for child in psutil.Process(server.process.pid).children() if child.name() == "cat")
    reader.suspend()
    try:
        with connections(server, 1) as (client,):
            for _ in range(45):
                client.sendall(b"GET /x HTTP/1.1\r\nHost: x\r\n\r\n" * 100)
                answers = b""
                while answers.count(b"not_found") < 100:
                    answers += client.recv(1 << 16)
        assert server.metric("shardline_log_lines_dropped_total") > 0

        events = server.events("/v1/completions", prompt="the", stream=True, temperature=0)
        next(events)
        with connections(server, OPEN_FILES), connections(server, OPEN_FILES, head(2) + b"{"):
            assert server.http.get("/live").status_code == 200
            server.shard.kill()
            wait_for(lambda: server.metric("shardline_shard_restarts_total") == 1, "the restart")
            assert server.generate("the", max_new_tokens=3)["details"]["generated_tokens"] == 3
            assert server.metric("tgi_batch_current_size") == 1, "a stream is not idle"
        events.close()
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    finally:
        reader.resume()
