"""A request whose body is not read leaves its connection usable, or its response says that the connection closes."""

import http.client
import select
import socket

import pytest

from harness import PATIENCE, Server

HEADERS = {"Host": "x", "Authorization": "Bearer key", "Content-Type": "application/json"}
CHUNKED = {"Transfer-Encoding": "chunked"}


@pytest.fixture(scope="module")
def server(llama_folder):
    flags = ("--api-key", "key", "--enable-adapter-api", "--payload-limit", 1000)
    with Server(llama_folder, *flags) as running:
        yield running


@pytest.fixture
def client(server):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        yield connection


def send_head(client, line, headers):
    fields = "".join(f"{name}: {value}\r\n" for name, value in (HEADERS | headers).items())
    client.sendall(f"{line} HTTP/1.1\r\n{fields}\r\n".encode())


def receive(client):
    """The response's status, and its `Connection` header."""
    with http.client.HTTPResponse(client) as response:
        response.begin()
        response.read()
        return response.status, response.getheader("connection")


def chunked(data):
    return b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(
    ("line", "headers", "size", "status"),
    [
        ("POST /resume", {}, 2, 200),
        ("POST /generate", {"Authorization": "Bearer wrong"}, 2, 401),
        ("POST /nowhere", {}, 2, 404),
        ("POST /health", {}, 2, 405),
        ("POST /generate", {}, 60_000, 413),
        ("POST /generate", {"Content-Type": "text/plain"}, 2, 415),
        ("POST /generate", {"Content-Encoding": "gzip"}, 900, 400),
    ],
)
def test_a_small_body_that_comes_late_leaves_the_connection_usable(client, line, headers, size, status, is_chunked):
    body = b"{}".ljust(size)
    send_head(client, line, headers | (CHUNKED if is_chunked else {"Content-Length": size}))
    select.select([client], [], [], 0.2)  # time enough for an answer that does not wait for the body
    client.sendall(chunked(body) if is_chunked else body)
    assert receive(client) == (status, None)
    send_head(client, "GET /live", {})
    assert receive(client) == (200, None)


@pytest.mark.parametrize(
    ("headers", "sent"),
    [
        pytest.param({"Content-Length": 70_000}, b"", id="large"),
        pytest.param(CHUNKED, b"20000\r\n" + b" " * (2**16 + 1), id="large and chunked"),
        pytest.param(CHUNKED, b"z", id="broken"),
        pytest.param({"Content-Length": 2}, b"{", id="never whole"),
        pytest.param({"Content-Length": 2, "Expect": "100-continue"}, b"", id="held back"),
    ],
)
def test_a_body_that_is_left_unread_closes_the_connection_and_the_response_says_so(client, headers, sent):
    send_head(client, "POST /resume", headers)
    client.sendall(sent)
    assert client.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
    assert receive(client) == (200, "close")
    assert client.recv(1) == b""


def test_a_body_that_was_asked_for_and_read_leaves_the_connection_usable(client):
    body = b'{"inputs": "the"}'
    send_head(client, "POST /tokenize", {"Content-Length": len(body), "Expect": "100-continue"})
    assert client.recv(100).startswith(b"HTTP/1.1 100")
    client.sendall(body)
    assert receive(client) == (200, None)
    send_head(client, "GET /live", {})
    assert receive(client) == (200, None)
