"""Starts a server on a free loopback port, for as long as a measurement takes."""

import http.client
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

START_SECONDS = 300
# For a figure that stands for one token a step. With drafts it would depend on how much the answers repeat.
NO_DRAFTS = ("--speculate", 0)


def shardline(model: str, *flags: object) -> list[object]:
    return [Path(sys.executable).with_name("shardline"), "--model-id", model, "--hostname", "127.0.0.1", *flags]


def run_to_end(*command: object) -> None:
    """For a peer's build or converter, whose output stays out of the tables."""
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def serving(command: list[object], log: Path) -> Iterator[int]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--port", port)]
    with log.open("w") as output, subprocess.Popen(words, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{words[0]} did not start; see {log}")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()
