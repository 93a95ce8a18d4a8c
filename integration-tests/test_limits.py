"""What a server refuses, whom it stops waiting for, and what it tells those who watch it."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

import tiny
from harness import SHARDLINE, Server, wait_for

KEY = {"authorization": "Bearer Key"}
HELLO = {"role": "user", "content": "the"}
LIMITS = {
    "payload-limit": 50_000,
    "max-json-depth": 9,
    "max-messages": 300,
    "max-tools": 2,
    "max-stop-sequences": 2,
    "max-stop-bytes": 5,
    "max-choices": 2,
    "max-grammar-cost": 2000,
    "max-template-steps": 2000,
    "max-concurrent-requests": 2,
    "client-timeout": 2,
}


@pytest.fixture(scope="module")
def collector():
    """Keeps the bytes of each OTLP export."""
    exports = []
    export = grpc.unary_unary_rpc_method_handler(lambda request, _: exports.append(request) or b"")
    service = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.trace.v1.TraceService", {"Export": export}
    )
    server = grpc.server(ThreadPoolExecutor(1), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}", exports
    server.stop(0)


@pytest.fixture(scope="module")
def server(collector, tmp_path_factory):
    model = tiny.model("mistral", max_position_embeddings=10**7, sliding_window=40)
    flags = [f"--{flag}={value}" for flag, value in LIMITS.items()]
    flags += ["--api-key=Key", "--cors-allow-origin=http://a.test", "--prometheus-port=0"]
    flags += [f"--otlp-endpoint={collector[0]}", "--otlp-service-name=some-service"]
    env = {"OTEL_BSP_SCHEDULE_DELAY": "50", "PREFIX_CACHING": "0", "ATTENTION": "paged"}
    env["HF_MODEL_ID"] = str(tiny.save(model, tmp_path_factory.mktemp("model")))
    with Server(None, *flags, env=env, command=[SHARDLINE.with_name("text-generation-launcher")]) as running:
        running.http.headers.update(KEY)
        yield running


def send(server, body, length=None):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", server.port))
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer Key\r\nContent-Type: application/json"
    client.sendall(f"{head}\r\nContent-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return client


@pytest.mark.parametrize(
    ("body", "status", "flag"),
    [
        ({"user": "x" * 50_000}, 413, "payload-limit"),
        ({"user": [[[[[[[[["]"]]]]]]]]]}, 400, "max-json-depth"),
        ({"messages": [HELLO] * 301}, 422, "max-messages"),
        ({"messages": [HELLO] * 300}, 422, "max-template-steps"),
        ({"tools": [{"function": {"name": "a"}}] * 3}, 422, "max-tools"),
        ({"stop": ["a", "b", "c"]}, 422, "max-stop-sequences"),
        ({"stop": "abcdef"}, 422, "max-stop-bytes"),
        ({"n": 3}, 422, "max-choices"),
        (
            {"response_format": {"type": "regex", "value": "|".join(f"{n}x{n}" for n in range(2000))}},
            422,
            "max-grammar-cost",
        ),
    ],
)
def test_a_refusal_names_the_limits_flag(server, body, status, flag):
    response = server.http.post("/v1/chat/completions", json={"messages": [HELLO], "max_tokens": 1} | body)
    assert (response.status_code, f"--{flag}" in response.text) == (status, True), response.text


def test_a_client_that_does_not_finish_its_request_is_let_go(server):
    with socket.create_connection(("127.0.0.1", server.port)) as mute, send(server, "{", length=99) as slow:
        mute.sendall(b"POST /generate HTTP/1.1\r\n")
        assert re.match(rb"HTTP/1.1 408.*--client-timeout", slow.makefile("rb").read(), re.DOTALL)
        assert b"200" not in mute.makefile("rb").read()


def test_a_reader_that_stalls_holds_nobody_up_and_loses_its_place(server):
    with send(server, json.dumps({"prompt": "the", "ignore_eos": True, "stream": True, "logprobs": 20})):
        wait_for(lambda: server.metric("tgi_batch_current_size") == 1, "the request to run")
        assert server.generate("the", max_new_tokens=3)["details"]["generated_tokens"] == 3
        wait_for(lambda: server.metric("shardline_cache_pages_held") == 0, "the connection to be broken")


def test_overload_says_when_to_come_back(server):
    streams = [server.events("/v1/completions", prompt="the", n=2, ignore_eos=True, stream=True) for _ in range(2)]
    for events in streams:
        next(events)
    response = server.http.post("/generate", json={"inputs": "the"})
    for events in streams:
        events.close()
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    wait_for(lambda: server.metric("tgi_batch_current_size") == 0, "the requests to end")


def test_the_key_guards_every_route_that_does_work_and_is_not_logged(server):
    paths = httpx.get(f"{server.url}/api-doc/openapi.json", trust_env=False).json()["paths"]
    model = server.info["model_id"]
    for path, methods in paths.items():
        for method in methods:
            status = httpx.request(method, server.url + path.format(id=model), json={}, trust_env=False).status_code
            is_open = method == "get" and path not in ("/server_info", "/is_paused", "/get_world_size")
            assert status == (200 if is_open else 401), path
    assert "Key" not in server.log


def test_cors_allows_the_given_origin_to_send_its_key(server):
    def allowed(origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        headers = server.http.options("/generate", headers={"origin": origin} | asked).headers
        return headers.get("access-control-allow-origin"), headers["access-control-allow-headers"]

    assert (allowed("http://a.test"), allowed("http://b.test")[0]) == (("http://a.test", "authorization"), None)


def test_tgis_variables_work_or_are_noted(server):
    answers = [server.post("/v1/completions", prompt=tiny.text(60), max_tokens=1) for _ in range(2)]
    assert answers[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert "ATTENTION has no effect" in server.log


def test_the_prometheus_port_serves_metrics_alone(server):
    url = re.search(r"Metrics also at (\S+)/metrics", server.log)[1]
    assert "tgi_queue_size 0" in httpx.get(f"{url}/metrics", trust_env=False).text
    assert httpx.get(f"{url}/info", trust_env=False).status_code == 404


def test_a_trace_continues_the_callers_and_holds_no_text(server, collector):
    trace, parent = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    body = {"inputs": "secret", "parameters": {"max_new_tokens": 1}}
    server.http.post("/generate", json=body, headers={"traceparent": f"00-{trace}-{parent}-01"})
    wait_for(lambda: b"".join(collector[1]).count(bytes.fromhex(trace)) == 4, "a span and its three phases")
    sent = b"".join(collector[1])
    assert all(part in sent for part in (bytes.fromhex(parent), b"some-service", b"/generate", b"queue"))
    assert b"secret" not in sent
