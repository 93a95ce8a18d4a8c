"""Compares two builds of Shardline on SmolLM2-135M, in 16 bits and in int8: first their answers, then their speed.

Twenty seeded requests must get the same bytes from both. The two servers then take turns on the four workloads, with
the same prompts. The exit status is 1 if an answer differs, or if the new build is slower by more than the tolerance.
"""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import httpx
import typer

import workloads
from servers import NO_DRAFTS, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHT_FLAGS = {"16 bits": [], "int8": ["--quantize", "int8"]}
# Random ids, the time and the server's version differ between any two runs, and a slow stream gets keep-alive comments.
INCIDENTAL = re.compile(rb'"id":"[^"]*"|"created":\d+|"system_fingerprint":"[^"]*"|^:.*\n\n', re.MULTILINE)
# What has been corrected or added on purpose, which an older build lacks: a later delta's role, and one more count.
INTENDED = re.compile(rb'(?<="role":")assistant(?=")|,"completion_tokens_details":\{"reasoning_tokens":0\}')

Request = tuple[str, dict[str, Any]]


def requests() -> dict[str, Request]:
    """By name. Each returns its logprobs where it can, so that a change in the last bit of a logit shows."""

    def tgi(inputs: str, route: str = "/generate", **parameters: object) -> Request:
        return route, {"inputs": inputs, "parameters": {"max_new_tokens": 24, "details": True, "seed": 1} | parameters}

    def completion(prompt: object, **fields: object) -> Request:
        return "/v1/completions", {"prompt": prompt, "max_tokens": 24, "logprobs": 2, "seed": 2} | fields

    def chat(question: str, **fields: object) -> Request:
        usual = {"messages": [{"role": "user", "content": question}], "max_tokens": 24, "logprobs": True, "seed": 3}
        return "/v1/chat/completions", usual | fields

    story = "Once upon a time, in a village by the sea, there"
    log = "".join(f"Entry {n}: the lamp in room {n * n % 97} is {['off', 'on'][n % 3 > 0]}.\n" for n in range(45))
    schema = {"properties": {"city": {"enum": ["Paris", "Tokyo"]}, "sunny": {"type": "boolean"}}}
    closed = schema | {"type": "object", "required": ["city", "sunny"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": closed}}]
    return {
        "greedy": tgi("The capital of France is", top_n_tokens=5),
        "code": tgi("def fibonacci(n):\n    if n < 2:\n", temperature=0.7, top_k=40),
        "top-p and penalties": tgi(story, temperature=1.1, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.3),
        "typical-p and watermark": tgi(story, typical_p=0.8, watermark=True),
        "prompt logprobs": tgi("Über den Wolken muss die Freiheit wohl", decoder_input_details=True),
        "stop string": tgi("apple banana cherry, " * 4 + "apple", stop=["cher"]),
        "regex": tgi("The French Revolution began in ", grammar={"type": "regex", "value": r"\d{4}\."}),
        "characters across tokens": tgi("饕餮🦀" * 6, "/generate_stream"),
        "chunked prefill": tgi(log),
        "prefix cache hit": tgi(log + "Entry 45: the lamp", temperature=0.9),
        "truncation": tgi(log, truncate=50),
        "several answers": completion(story, n=3, temperature=0.9),
        "several prompts": completion(["12 + 30 =", "SELECT name FROM"], temperature=0),
        "token ids and echo": completion([504, 3575, 282, 4649, 314], echo=True, temperature=0),
        "min-p and bias": completion(story, min_p=0.1, presence_penalty=0.5, logit_bias={"260": -5}, min_tokens=8),
        "streamed completion": completion("Привет! Как у тебя", stream=True, ignore_eos=True),
        "chat": chat("What is gravity?", temperature=0, top_logprobs=3),
        "streamed chat": chat("Name three colours.", stream=True, stream_options={"include_usage": True}),
        "JSON schema": chat("How is the weather in Paris?", response_format={"type": "json", "value": closed}),
        "tool call": chat("Weather in Tokyo?", tools=tools, tool_choice="required", max_tokens=48),
    }


def answer(port: int, request: Request) -> bytes:
    route, body = request
    response = httpx.post(f"http://127.0.0.1:{port}{route}", json=body, timeout=600, trust_env=False)
    if response.status_code != httpx.codes.OK or b'"error_type"' in response.content:
        raise SystemExit(f"{route} failed with {response.status_code}: {response.text[-300:]}")
    return INTENDED.sub(b"", INCIDENTAL.sub(b"", response.content))


def compare_answers(weights: str, ports: Sequence[int]) -> Iterator[str]:
    """Yields the faults."""
    cases, same = requests(), 0
    for name, request in cases.items():
        old, new = (answer(port, request) for port in ports)
        same += old == new
        if old != new:
            at = next(index for index in count() if old[index : index + 1] != new[index : index + 1])
            near = slice(max(at - 40, 0), at + 40)
            yield f"{weights}, {name}: byte {at} differs\n  old: {old[near]!r}\n  new: {new[near]!r}"
    print(f"{weights}: {same} of {len(cases)} answers have the same bytes", flush=True)


def compare_speed(
    weights: str, ports: Sequence[int], names: Sequence[str], rounds: int, tolerance: float
) -> Iterator[str]:
    """Yields the faults. The server that goes first alternates, which cancels a steady drift in the machine's speed."""
    for name in names:
        speeds: tuple[list[float], list[float]] = [], []
        for turn in range(rounds):
            seed = random.getrandbits(32)
            for side in (0, 1) if turn % 2 == 0 else (1, 0):
                speeds[side].append(workloads.run(ports[side], workloads.WORKLOADS[name], seed=seed).tokens_per_second)
        ratios = [new / old for old, new in zip(*speeds, strict=True)]
        print(
            f"{weights}, {name}: old {median(speeds[0]):.1f}, new {median(speeds[1]):.1f} tokens/s; "
            f"new/old {median(ratios):.2f} (by turn: {', '.join(f'{ratio:.2f}' for ratio in ratios)})",
            flush=True,
        )
        if median(ratios) < 1 - tolerance:
            yield f"{weights}, {name}: the new build is {1 - median(ratios):.0%} slower"


def main(
    old: Annotated[str, typer.Argument(help="The older build's shardline command")],
    new: Annotated[str, typer.Argument(help="The newer build's")],
    speed: Annotated[bool, typer.Option("--speed/--bytes-only", help="Whether to compare speed too")] = True,
    workload: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(workloads.WORKLOADS)}; repeatable")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns of each server on each workload")] = 2,
    tolerance: Annotated[float, typer.Option(min=0, max=1, help="The share of speed that counts as noise")] = 0.1,
) -> None:
    if unknown := set(workload or ()) - set(workloads.WORKLOADS):
        raise typer.BadParameter(f"there is no workload {', '.join(unknown)}")
    faults: list[str] = []
    for weights, flags in WEIGHT_FLAGS.items():
        # Both get the same KV cache size, whatever memory the first leaves to the second.
        words = ["--model-id", MODEL, "--hostname", "127.0.0.1", "--max-batch-total-tokens", 16384, *NO_DRAFTS, *flags]
        with TemporaryDirectory() as logs, ExitStack() as stack:
            sides = {"old": old, "new": new}.items()
            ports = [stack.enter_context(serving([command, *words], Path(logs, side))) for side, command in sides]
            faults += compare_answers(weights, ports)
            if speed:
                faults += compare_speed(weights, ports, workload or list(workloads.WORKLOADS), rounds, tolerance)
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    typer.run(main)
