"""How far a server's resident memory rises under requests that are made to be costly.

Prints the rows of the tables in docs/limits.md: the router's rise for `bodies` and `embeddings`, and the shard's for
`images`. Each kind of request is sent at a tenth of its size and then at its whole size. The process that is watched is
killed if it rises past a cap, so that a regression cannot take the machine's memory.
"""

import base64
import gzip
import http.client
import io
import json
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import psutil
import typer
from PIL import Image

from servers import NO_DRAFTS, serving, shardline

CAP_BYTES = 1536 << 20
MB = 10**6
CHAT = "/v1/chat/completions"
HELLO = {"role": "user", "content": "Hi"}

Body = dict[str, object]


@dataclass(frozen=True)
class Case:
    name: str
    route: str
    size: int
    body: Callable[[int], Body]
    """Of about so many bytes, or with so many pixels or answers."""
    clients: int = 1
    compressed: bool = False


def prose(size: int) -> str:
    sentence = "The harbour opens at six, when the first boats come back. "
    return sentence * (size // len(sentence))


def chat(**more: object) -> Body:
    return {"messages": [HELLO], "max_tokens": 1} | more


def with_zeros(size: int) -> Body:
    return chat(messages=[HELLO | {"extra": [0] * (size // 2)}])


def with_short_lists(size: int) -> Body:
    return chat(messages=[HELLO | {"extra": [[0] * (size // 20)] * 10}])


def with_arguments(size: int) -> Body:
    call = {"function": {"name": "a", "arguments": json.dumps({"a": [0] * (size // 3)})}}
    return chat(messages=[HELLO, {"role": "assistant", "tool_calls": [call]}, HELLO])


def with_stops(size: int) -> Body:
    return chat(n=128, stop=[f"{index:02}".ljust(size // 64, "x") for index in range(64)])


def with_regex(answers: int) -> Body:
    """Its automaton has a state for each choice among the last 22 characters."""
    return chat(guided_regex="[a-z ]*[a-m][a-z ]{21}", n=answers, max_tokens=8, temperature=1, seed=0)


def truncated(size: int) -> Body:
    return {"prompt": prose(size), "truncate_prompt_tokens": 8, "stream": True, "ignore_eos": True}


def with_images(*colours: tuple[int, ...]) -> Callable[[int], Body]:
    def part(pixels: int, colour: tuple[int, ...]) -> Body:
        file, unit = io.BytesIO(), math.isqrt(pixels // 12)
        Image.new("RGBA"[: len(colour)], (4 * unit, 3 * unit), colour).save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    return lambda pixels: {"messages": [{"role": "user", "content": [part(pixels, colour) for colour in colours]}]}


BODIES = [
    Case("A message with a field of zeros", CHAT, 30 * MB, with_zeros),
    Case("The same, 30 at once", CHAT, MB, with_zeros, clients=30),
    Case("The same, with gzip", CHAT, 30 * MB, with_zeros, compressed=True),
    Case("Zeros in an earlier call's `arguments`", CHAT, 30 * MB, with_arguments),
    Case("Empty objects on `/v1/responses`", "/v1/responses", 30 * MB, lambda size: {"input": [{}] * (size // 3)}),
    Case("A text on `/v1/messages`", "/v1/messages", 30 * MB, lambda size: chat(system=prose(size))),
    Case("Token ids", "/v1/completions", 30 * MB, lambda size: {"prompt": [1] * (size // 2)}),
    Case("`/tokenize` of spaces", "/tokenize", 30 * MB, lambda size: {"inputs": " " * size}),
    Case("64 stop strings with `n: 128`", CHAT, 64 * 4096, with_stops),
    Case("24 open streams with truncated prompts", "/v1/completions", 30 * MB, truncated, clients=24),
    Case("Zeros up to `--max-json-values`, 30 at once", CHAT, 398_000, with_short_lists, clients=30),
    Case("`/tokenize` of words, 4 at once", "/tokenize", MB, lambda size: {"inputs": prose(size)}, clients=4),
    Case("A regex of millions of states, `n` of 12 and 128", CHAT, 128, with_regex),
]
EMBEDDINGS = [
    Case("`/v1/embeddings` of spaces", "/v1/embeddings", 30 * MB, lambda size: {"input": " " * size}),
    Case(
        "`/v1/embeddings` of one-letter texts", "/v1/embeddings", 30 * MB, lambda size: {"input": ["a"] * (size // 4)}
    ),
    Case("`/embed` of a truncated text", "/embed", 30 * MB, lambda size: {"inputs": prose(size), "truncate": True}),
]
# This route decodes and scales an image, and does not run the vision tower.
IMAGES = [
    Case("A flat PNG", "/chat_tokenize", 12_000 * 9000, with_images((1, 2, 3))),
    Case("The same, with transparency", "/chat_tokenize", 12_000 * 9000, with_images((1, 2, 3, 4))),
    Case("Two in one request", "/chat_tokenize", 12_000 * 9000, with_images((2, 3, 4), (2, 3, 4, 5))),
]


class Kind(StrEnum):
    BODIES = "bodies"
    EMBEDDINGS = "embeddings"
    IMAGES = "images"


# The model, the cases, and a body for the first case's route that is sent before any is measured. What it allocates for
# good, such as threads and the tokenizer's tables, is no request's cost.
RUNS: dict[Kind, tuple[str, list[Case], Body]] = {
    Kind.BODIES: ("HuggingFaceTB/SmolLM2-135M-Instruct", BODIES, chat(n=128, guided_regex="a", user=prose(MB // 10))),
    Kind.EMBEDDINGS: ("sentence-transformers/all-MiniLM-L6-v2", EMBEDDINGS, {"input": "a", "user": prose(MB // 10)}),
    Kind.IMAGES: ("HuggingFaceTB/SmolVLM-256M-Instruct", IMAGES, IMAGES[0].body(MB)),
}


def resident(process: psutil.Process, field: str) -> int:
    return int(Path(f"/proc/{process.pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def send(port: int, case: Case, body: bytes) -> Counter[int]:
    """All connections stay open until the last has its status."""
    headers = {"Content-Type": "application/json"} | ({"Content-Encoding": "gzip"} if case.compressed else {})
    sent = gzip.compress(body) if case.compressed else body

    def post(connection: http.client.HTTPConnection) -> int:
        connection.request("POST", case.route, sent, headers)
        return connection.getresponse().status

    with ExitStack() as stack, ThreadPoolExecutor(case.clients) as pool:
        connections = (http.client.HTTPConnection("127.0.0.1", port, timeout=300) for _ in range(case.clients))
        return Counter(pool.map(post, [stack.enter_context(closing(each)) for each in connections]))


@contextmanager
def stream_beside(port: int) -> Iterator[list[float]]:
    """The seconds between the tokens of a stream that runs for as long as the block."""
    body = json.dumps({"prompt": "The", "ignore_eos": True, "max_tokens": 4000, "stream": True})
    gaps: list[float] = []
    done = threading.Event()

    def read(response: http.client.HTTPResponse) -> None:
        last = time.monotonic()
        while not done.is_set() and (line := response.readline()):
            if line.startswith(b"data"):
                gaps.append(time.monotonic() - last)
                last += gaps[-1]

    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        (response := connection.getresponse()).readline()
        (reader := threading.Thread(target=read, args=(response,))).start()
        try:
            yield gaps
        finally:
            done.set()
            reader.join()


def measure(process: psutil.Process, port: int, case: Case, size: int) -> str:
    body = json.dumps(case.body(size), separators=(",", ":")).encode()
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    before = resident(process, "VmRSS")
    with ExitStack() as stack:
        gaps = stack.enter_context(stream_beside(port)) if case in IMAGES else []
        statuses = send(port, case, body)
    rise = max(0, resident(process, "VmHWM") - before)
    answers = ", ".join(
        f"{count} x {status}" if case.clients > 1 else str(status) for status, count in sorted(statuses.items())
    )
    if case in IMAGES:
        return f"{size / MB:.0f} million | {answers} | {rise / MB:.0f} MB | {max(gaps) * 1000:.0f} ms"
    size_text = f"{len(body) / MB:.2g} MB" if len(body) >= 1000 else f"{len(body)} bytes"
    return f"{size_text} | {answers} | {rise / MB:.0f} MB"


def enforce_cap(process: psutil.Process, cap: int, done: threading.Event) -> None:
    while not done.wait(0.02):
        if resident(process, "VmRSS") > cap:
            process.kill()
            return


def main(
    kind: Kind, flags: Annotated[list[str] | None, typer.Argument(help="For the server, after --")] = None
) -> None:
    model, cases, warm_up = RUNS[kind]
    command = shardline(model, *NO_DRAFTS, *flags or ())
    with TemporaryDirectory() as folder, serving(command, Path(folder) / "log") as port:
        (router,), done = psutil.Process().children(), threading.Event()
        process = router.children()[0] if kind == Kind.IMAGES else router
        send(port, cases[0], json.dumps(warm_up).encode())
        idle = resident(process, "VmRSS")
        threading.Thread(target=enforce_cap, args=(process, idle + CAP_BYTES, done), daemon=True).start()
        tenths = [measure(process, port, case, case.size // 10) for case in cases]
        for case, tenth in zip(cases, tenths, strict=True):
            print(f"| {case.name} | {tenth} | {measure(process, port, case, case.size)} |", flush=True)
        print(f"Resident before: {idle / MB:.0f} MB; after: {resident(process, 'VmRSS') / MB:.0f} MB")
        done.set()


if __name__ == "__main__":
    typer.run(main)
