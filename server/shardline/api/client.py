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
    body: Json
    sequences: int = 1


class _Connection(HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(None)  # whatever default the program has set
        self.sock.connect(self._path)

    def ask(self, call: Call) -> None:
        try:
            body = json.dumps(call.body, default=to_json, allow_nan=False).encode()
        except (TypeError, ValueError, OSError) as error:
            raise ValueError(f"{call.subject}: {error}") from error
        self.request("POST", call.route, body, {"Content-Type": "application/json"})

    def answer(self, call: Call) -> Json:
        with self.getresponse() as response:
            status, text = response.status, response.read().decode(errors="replace")
            is_json = response.headers.get_content_type() == "application/json"
        reply: Json = json.loads(text) if is_json else {"error": text}
        if status == HTTPStatus.OK:
            return reply
        ours = status >= HTTPStatus.FAILED_DEPENDENCY
        raise (RuntimeError if ours else ValueError)(f"{call.subject}: {reply['error']}")


def exchange(path: str, calls: Iterable[Call], window: int) -> Generator[tuple[Call, Json]]:
    """Gives answers as they come. Keeps about `window` sequences open, and encodes a body only when its turn comes."""
    most_sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
    waiting, open_sequences = deque(calls), 0
    # One for each request: a new one costs next to nothing here, and the router closes those that stay idle.
    connections: dict[Call, _Connection] = {}
    with selectors.DefaultSelector() as asked:
        try:
            while waiting or connections:
                while waiting and open_sequences < window and len(connections) < most_sockets:
                    call = waiting.popleft()
                    connections[call] = _Connection(path)
                    connections[call].ask(call)
                    asked.register(connections[call].sock, selectors.EVENT_READ, call)
                    open_sequences += call.sequences
                # An answer is not streamed: once its first byte is here, the rest follows at once.
                for key, _ in asked.select():
                    call = key.data
                    asked.unregister(key.fileobj)
                    open_sequences -= call.sequences
                    with closing(connections.pop(call)) as connection:
                        answer = connection.answer(call)
                    yield call, answer
        finally:
            for connection in connections.values():
                connection.close()
