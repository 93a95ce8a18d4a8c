"""Many HTTP requests at once over the launcher's socket, from the calling thread.

It needs no thread and no event loop, so it runs inside a notebook's. Whatever ends a call, Ctrl-C too, closes its
connections, and the router then cancels their requests.
"""

import json
import resource
import selectors
import socket
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection
from typing import Any

from shardline.api.prompts import to_json

Json = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Call:
    subject: str
    """What an error is about, such as "Prompt 3"."""
    route: str
    body: Json  # empty for a GET
    sequences: int = 1


class _Connection(HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(None)  # whatever default the program has set
        self.sock.connect(self._path)

    def send_call(self, call: Call) -> None:
        if not call.body:
            self.request("GET", call.route)
            return
        try:
            body = json.dumps(call.body, default=to_json, allow_nan=False).encode()
        except (TypeError, ValueError, OSError) as error:
            raise ValueError(f"{call.subject}: {error}") from error
        self.request("POST", call.route, body, {"Content-Type": "application/json"})

    def read_answer(self, call: Call) -> Json:
        with self.getresponse() as response:
            status, text = response.status, response.read().decode(errors="replace")
            is_json = response.headers.get_content_type() == "application/json"
        reply: Json = json.loads(text) if is_json else {"error": text}
        if status == HTTPStatus.OK:
            return reply
        server_fault = status >= HTTPStatus.FAILED_DEPENDENCY
        raise (RuntimeError if server_fault else ValueError)(f"{call.subject}: {reply['error']}")


def send_all(path: str, calls: Iterable[Call], max_in_flight: int) -> Generator[tuple[Call, Json]]:
    """Yields answers as they come. Keeps about `max_in_flight` sequences open, and encodes a body as it is sent."""
    max_sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
    waiting, open_sequences = deque(calls), 0
    # One for each request: a new one costs next to nothing here, and the router closes those that stay idle.
    connections: dict[Call, _Connection] = {}
    with selectors.DefaultSelector() as selector:
        try:
            while waiting or connections:
                while waiting and open_sequences < max_in_flight and len(connections) < max_sockets:
                    call = waiting.popleft()
                    connections[call] = _Connection(path)
                    connections[call].send_call(call)
                    selector.register(connections[call].sock, selectors.EVENT_READ, call)
                    open_sequences += call.sequences
                # An answer is not streamed: once its first byte is here, the rest follows at once.
                for key, _ in selector.select():
                    call = key.data
                    selector.unregister(key.fileobj)
                    open_sequences -= call.sequences
                    with closing(connections.pop(call)) as connection:
                        answer = connection.read_answer(call)
                    yield call, answer
        finally:
            for connection in connections.values():
                connection.close()
