"""What Shardline adds around its kernels, on SmolLM2-135M: overhead, stalls, start time, grammars and speculation.

Each figure is the median of the rounds. Two settings take turns, and the figure is the median of their ratios.
"""

import json
import random
import re
import selectors
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated

import httpx
import huggingface_hub
import psutil
import typer

import workloads
from servers import NO_DRAFTS, serving, shardline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = workloads.WORKLOADS["batch"]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}},
    "required": ["name", "age", "job"],
    "additionalProperties": False,
}
PEOPLE = {"type": "json", "value": {"type": "array", "items": PERSON, "minItems": 20}}
PASSAGE = (
    "The harbour opens at six, when the first boats come back from the northern banks. Their catch is weighed on the "
    "quay, packed in ice and sold before nine. In winter the wind often keeps the smaller boats at home, so prices "
    "rise and the cannery buys from ports further south. The council has twice proposed a longer breakwater, but the "
    "cost would fall on fewer than two hundred families, and both times they voted against it. A new study suggests "
    "that a floating barrier could give most of the shelter for a third of the money. It will be discussed in March."
)
EDIT = f'Copy this text, but replace "six" with "seven".\n\nText: {PASSAGE}\n\nCopy: The harbour opens at seven,'
OPEN_ENDED = ["Once upon a time", "The three main causes of inflation are", "To brew good coffee, you should"]
CHAT = [
    "Explain in simple terms why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Write a short email that asks a landlord to repair the heating.",
    "What should I see on a first visit to Rome?",
    "Give me a recipe for pancakes.",
    "What are the differences between a virus and a bacterium?",
]

Results = dict[str, float]


def words(count: int) -> str:
    return " ".join(random.choices(workloads.WORDS, k=count))


class Bench:
    def __init__(self, folder: Path, rounds: int) -> None:
        self._folder, self._rounds = folder, range(rounds)
        self._model = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])

    @contextmanager
    def _server(self, *flags: object, probe: object = None, drafts: bool = False) -> Iterator[int]:
        command = shardline(self._model, *(() if drafts else NO_DRAFTS), *flags)
        if probe is not None:
            script = Path(__file__).with_name("probed_shard.py").read_text()
            (self._folder / "shardline-shard").write_text(f"#!{sys.executable}\n{script}")
            command = ["env", f"PROBE={probe}", shutil.copy(str(command[0]), self._folder), *command[1:]]
        with serving(command, self._folder / "log") as port:
            yield port

    def _ratio(self, first: Callable[[], float], second: Callable[[], float], turns_per_round: int = 1) -> float:
        return median(first() / second() for _ in range(len(self._rounds) * turns_per_round))

    def overhead(self) -> Results:
        """The share of `batch` in which no forward pass's native call runs, and the router's share of the cores."""
        timings, outside, router = self._folder / "timings", [], []
        with self._server(probe=timings) as port:
            (launcher,) = psutil.Process().children()
            workloads.run(port, BATCH)
            for _ in self._rounds:
                bodies = [workloads.body(words(BATCH.own_words), BATCH.new_tokens) for _ in range(BATCH.requests)]
                timings.write_text("")
                used = sum(launcher.cpu_times()[:2])
                wall = workloads.send(port, bodies, BATCH.clients)[0].seconds
                outside.append(1 - sum(map(float, timings.read_text().split())) / wall)
                router.append((sum(launcher.cpu_times()[:2]) - used) / wall / (psutil.cpu_count() or 1))
        return {"outside_kernels": median(outside), "router_cpu": median(router)}

    def router(self) -> Results:
        with self._server("--max-concurrent-requests", 256, probe="instant") as port:
            return {"tokens_per_s": median(_stream_to_many(port, clients=256, tokens=600) for _ in self._rounds)}

    def long_prompt(self) -> Results:
        """Another stream's longest gap as a share of a 4,000-token prompt's time, and its gain when sent again."""
        gaps, gains = [], []
        with self._server() as port, ThreadPoolExecutor(1) as pool:
            for _ in self._rounds:
                prompt, other = words(4000), pool.submit(workloads.complete, port, words(8), 150)
                time.sleep(0.2)
                first = workloads.complete(port, prompt, 1).arrivals[0]
                gaps.append(max(after - before for before, after in pairwise(other.result().arrivals)) / first)
                gains.append(first / workloads.complete(port, prompt, 1).arrivals[0])
        return {"longest_gap": median(gaps), "resent_gain": median(gains)}

    def start(self) -> Results:
        """From the command to the first token, over `import torch` and one read of the weights."""

        def ours() -> float:
            command = [*map(str, shardline(self._model, "--port", 0))]
            began = time.perf_counter()
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
                ready = next(line for line in server.stderr or () if "Ready on" in line)
                workloads.complete(int(re.findall(r"http://[\d.]+:(\d+)", ready)[0]), "Hello", 1)
                took = time.perf_counter() - began
                server.terminate()
            return took

        def baseline() -> float:
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", "import torch"], check=True)
            Path(self._model, "model.safetensors").read_bytes()
            return time.perf_counter() - began

        ours()
        return {"over_baseline": self._ratio(ours, baseline)}

    def grammar(self) -> Results:
        """Tokens a second on `batch` with a JSON schema on every request, over those with none."""
        constrained = {"response_format": PEOPLE, "ignore_eos": False}
        with self._server() as port:
            workloads.run(port, BATCH, extra=constrained)
            ratio = self._ratio(
                lambda: workloads.run(port, BATCH, extra=constrained).tokens_per_second,
                lambda: workloads.run(port, BATCH).tokens_per_second,
            )
        return {"with_grammar": ratio}

    def speculation(self) -> Results:
        """Tokens a second with the default n-gram drafts, over those with `--speculate 0`."""

        def speed(port: int, prompts: Iterator[str], extra: dict[str, object]) -> float:
            return 1 / workloads.complete(port, next(prompts), 100, extra).total

        def batch(port: int) -> float:
            return workloads.run(port, BATCH).tokens_per_second

        def one_stream(prompts: list[str], extra: dict[str, object]) -> float:
            """In many short turns, because the machine's speed moves by more than is to be shown."""
            drafting, plain = (partial(speed, port, cycle(prompts), extra) for port in ports)
            return self._ratio(drafting, plain, turns_per_round=12)

        with ExitStack() as stack:
            # Or later rounds would skip the prompt, which drafts do not speed up.
            ports = [stack.enter_context(self._server("--prefix-caching=false", drafts=on)) for on in (True, False)]
            return {
                "editing": one_stream([EDIT], {}),
                "open_ended": one_stream(OPEN_ENDED, {"temperature": 0.8, "seed": 1}),
                "batch": self._ratio(partial(batch, ports[0]), partial(batch, ports[1])),
            }

    def drafts(self) -> Results:
        """Tokens a second with `--draft-model self` on chat prompts, over those with `--speculate 0`."""

        def speed(port: int, prompts: Iterator[str], clients: int, extra: dict[str, object]) -> float:
            chats = (f"<|im_start|>user\n{next(prompts)}<|im_end|>\n<|im_start|>assistant\n" for _ in range(clients))
            bodies = [workloads.body(chat, 100, extra=extra) for chat in chats]
            return workloads.send(port, bodies, clients)[0].tokens_per_second

        def ratio(clients: int, extra: dict[str, object]) -> float:
            drafting, plain = (partial(speed, port, cycle(CHAT), clients, extra) for port in ports)
            return self._ratio(drafting, plain, turns_per_round=len(CHAT) // min(clients, 3))

        with self._server("--draft-model", "self", drafts=True) as first, self._server() as second:
            ports = first, second
            return {
                "greedy": ratio(1, {}),
                "sampled": ratio(1, {"temperature": 0.7, "seed": 1}),
                "four_streams": ratio(4, {}),
                "sixteen_streams": ratio(16, {}),
            }

    def scaling(self) -> Results:
        """Milliseconds to take in a request of a usual size and of ten times that, and the router's peak MiB after."""

        def tool(index: int) -> dict[str, object]:
            return {"function": {"name": f"{words(1)}{index}", "parameters": PERSON}}

        def schema(size: int) -> dict[str, object]:
            return {"type": "json", "value": {"properties": {f"{words(2)}{n}": PERSON for n in range(size)}}}

        hello = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        bodies: dict[str, tuple[str, int, Callable[[int], dict[str, object]]]] = {
            "body_bytes": ("/v1/chat/completions", 3_000_000, lambda size: hello | {"user": "x" * size}),
            "words": ("/tokenize", 10_000, lambda size: {"inputs": words(size)}),
            "messages": ("/chat_tokenize", 500, lambda n: {"messages": [{"role": "user", "content": words(20)}] * n}),
            "tools": ("/chat_tokenize", 50, lambda n: hello | {"tools": [tool(index) for index in range(n)]}),
            "properties": ("/v1/chat/completions", 50, lambda size: hello | {"response_format": schema(size)}),
            "stops": ("/v1/chat/completions", 6, lambda n: hello | {"stop": [words(20) for _ in range(n)]}),
        }
        results = {}
        with self._server(probe="instant") as port, httpx.Client(base_url=f"http://127.0.0.1:{port}") as http:
            status = Path(f"/proc/{psutil.Process().children()[0].pid}/status")

            def resident(field: str) -> float:
                return int(status.read_text().split(f"{field}:")[1].split()[0]) / 1024

            http.post("/v1/chat/completions", json=hello | {"response_format": schema(1)})
            for name, (route, usual, body) in bodies.items():
                for size in (usual, 10 * usual):
                    status.with_name("clear_refs").write_text("5")  # resets the peak
                    before = resident("VmRSS")
                    replies = [http.post(route, json=body(size)).raise_for_status() for _ in self._rounds]
                    results[f"{size} {name}: ms"] = 1000 * median(reply.elapsed.total_seconds() for reply in replies)
                    results[f"{size} {name}: MiB"] = resident("VmHWM") - before
        return results


def _stream_to_many(port: int, clients: int, tokens: int) -> float:
    """Tokens a second. The clients only count events, so that they leave the cores to the server."""
    body = json.dumps({"inputs": "Hello", "parameters": {"max_new_tokens": tokens}})
    head = "POST /generate_stream HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Type: application/json"
    selector, events, began = selectors.DefaultSelector(), 0, time.perf_counter()
    for _ in range(clients):
        client = socket.create_connection(("127.0.0.1", port))
        client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        selector.register(client, selectors.EVENT_READ, client)
    while selector.get_map():
        for key, _ in selector.select():
            if data := key.data.recv(1 << 20):
                events += data.count(b"\n\n")
            else:
                selector.unregister(key.data)
                key.data.close()
    if events < 0.999 * clients * tokens:  # a read may end between an event's two line ends
        raise RuntimeError(f"{events} events came of {clients * tokens}")
    return clients * tokens / (time.perf_counter() - began)


PARTS = (
    Bench.overhead,
    Bench.router,
    Bench.long_prompt,
    Bench.start,
    Bench.grammar,
    Bench.speculation,
    Bench.drafts,
    Bench.scaling,
)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=", ".join(part.__name__ for part in PARTS))] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    known = {part.__name__: part for part in PARTS}
    if unknown := set(parts or ()) - set(known):
        raise typer.BadParameter(f"there is no part {', '.join(unknown)}")
    with TemporaryDirectory() as folder:
        bench = Bench(Path(folder), rounds)
        for name in parts or known:
            print(name, json.dumps({key: round(value, 3) for key, value in known[name](bench).items()}), flush=True)


if __name__ == "__main__":
    typer.run(main)
