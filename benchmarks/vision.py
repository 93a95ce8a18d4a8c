"""SmolVLM's time to first token: a new image, a second question about it, and transformers on the same."""

import base64
import http.client
import io
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from servers import serving, shardline
from shardline.hardware.host import usable_cores

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ("What is in this picture?", "Which colours does it have?")


def ask_server(port: int, image: Image.Image, question: str) -> float:
    file = io.BytesIO()
    image.save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0})
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    start = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise SystemExit(response.read())
    return time.perf_counter() - start


def ask_transformers(model: Any, processor: Any, image: Image.Image, question: str) -> float:
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]
    start = time.perf_counter()
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model.generate(**inputs, do_sample=False, max_new_tokens=1)
    return time.perf_counter() - start


def longest_gap_meanwhile(port: int, image: Image.Image) -> float:
    """Between the tokens of a text stream, while a new image is decoded, encoded and read."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    body = json.dumps({"prompt": "Once", "stream": True, "ignore_eos": True})
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    with closing(connection), ThreadPoolExecutor() as pool:
        events, asked = connection.getresponse(), pool.submit(ask_server, port, image, QUESTIONS[0])
        times = [time.perf_counter() for _ in takewhile(lambda _: not asked.done(), events)]
    return max(after - before for before, after in pairwise(times))


def fractal(number: int) -> Image.Image:
    return Image.effect_mandelbrot((640, 480), (-2, -1.2, 1, 1.2), 30 + number).convert("RGB")


def main(rounds: Annotated[int, typer.Option(min=1)] = 3) -> None:
    torch.set_num_threads(usable_cores())
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.bfloat16, use_kernels=False)
    processor = AutoProcessor.from_pretrained(MODEL)
    times = []
    with tempfile.TemporaryDirectory() as scratch, serving(shardline(MODEL), Path(scratch) / "log") as port:
        for number in range(rounds):
            image = fractal(number)
            ours = [ask_server(port, image, question) for question in QUESTIONS]
            times.append([ask_transformers(model, processor, image, QUESTIONS[0]), *ours])
        gap = longest_gap_meanwhile(port, fractal(rounds))
    theirs, first, second = map(statistics.median, zip(*times, strict=True))
    print("| Time to first token | Seconds |\n|---|---|")
    print(f"| transformers | {theirs:.2f} |\n| Shardline, a new image | {first:.2f} |")
    print(f"| Shardline, a second question about it | {second:.3f} ({first / second:.0f}x sooner) |")
    print(f"\nWhile a new image came in, another stream waited at most {gap:.2f} seconds for a token.")


if __name__ == "__main__":
    typer.run(main)
