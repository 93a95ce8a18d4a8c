"""SmolVLM's time to first token for a new image: Shardline, transformers and llama.cpp, on the same threads."""

import base64
import http.client
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import roofline
from peer import Peer
from servers import NO_DRAFTS, serving, shardline
from shardline.hardware.host import usable_cores

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ("What is in this picture?", "Which colours does it have?")
TOP = 5
# Each one's flags, and the peak rates of its tower's and its decoder's linear layers.
SERVERS = {
    "bfloat16": ((), "float", "float"),
    "`--quantize-vision int8`": (("--quantize-vision", "int8"), "int8", "float"),
    "`--quantize-vision int8 --quantize int8`": (("--quantize-vision", "int8", "--quantize", "int8"), "int8", "int8"),
}


@dataclass(frozen=True)
class Answer:
    seconds: float
    prompt_tokens: int
    logprobs: dict[str, float]  # of the likeliest first tokens


def fractal(number: int) -> bytes:
    file = io.BytesIO()
    Image.effect_mandelbrot((640, 480), (-2, -1.2, 1, 1.2), 30 + number).convert("RGB").save(file, "JPEG")
    return file.getvalue()


def ask_server(port: int, image: bytes, question: str = QUESTIONS[0]) -> Answer:
    url = "data:image/jpeg;base64," + base64.b64encode(image).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    settings = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": TOP}
    body = json.dumps({"messages": [{"role": "user", "content": content}]} | settings)
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        seconds, answer = time.perf_counter() - start, json.load(response)
    if response.status != 200:
        raise SystemExit(answer)
    top = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return Answer(seconds, answer["usage"]["prompt_tokens"], {one["token"]: one["logprob"] for one in top})


def ask_transformers(model: Any, processor: Any, image: bytes) -> Answer:
    start = time.perf_counter()
    content = [{"type": "image", "image": Image.open(io.BytesIO(image))}, {"type": "text", "text": QUESTIONS[0]}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    output = model.generate(
        **inputs, do_sample=False, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    )
    seconds, top = time.perf_counter() - start, output.logits[0][0].log_softmax(-1).topk(TOP)
    logprobs = dict(zip(map(processor.decode, top.indices), top.values.tolist(), strict=True))
    return Answer(seconds, inputs["input_ids"].numel(), logprobs)


def longest_gap_meanwhile(port: int, image: bytes) -> float:
    """Between the tokens of a text stream, while a new image is decoded, encoded and read."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    body = json.dumps({"prompt": "Once", "stream": True, "ignore_eos": True, "max_tokens": 6000})
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    with closing(connection), ThreadPoolExecutor() as pool:
        events, asked = connection.getresponse(), pool.submit(ask_server, port, image)
        times = [time.perf_counter() for _ in takewhile(lambda _: not asked.done(), events)]
        if not asked.done():
            raise SystemExit("The stream ended before the image was answered")
        asked.result()
    return max(after - before for before, after in pairwise(times))


def operations(processor: Any, tokens: int) -> tuple[int, int, int]:
    """Of the tower's linear layers, the decoder's, and all attention."""
    config = AutoConfig.from_pretrained(MODEL)
    tower, text = config.vision_config, config.text_config
    tiles = processor.image_processor([Image.open(io.BytesIO(fractal(0)))], return_tensors="pt").pixel_values.shape[1]
    patches, width = (tower.image_size // tower.patch_size) ** 2, tower.hidden_size
    per_patch = tower.num_hidden_layers * width * (4 * width + 2 * tower.intermediate_size)
    per_patch += width * (3 * tower.patch_size**2 + text.hidden_size)
    queries, keys = text.num_attention_heads * text.head_dim, text.num_key_value_heads * text.head_dim
    per_token = text.num_hidden_layers * text.hidden_size * (2 * queries + 2 * keys + 3 * text.intermediate_size)
    attention = (
        4 * tiles * patches**2 * width * tower.num_hidden_layers + 2 * tokens**2 * queries * text.num_hidden_layers
    )
    return 2 * tiles * patches * per_patch, 2 * tokens * per_token, attention


def peer_commands(peer: Peer) -> Iterator[tuple[str, list[object]]]:
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    for name in ("BF16", "Q8_0"):
        decoder, tower = (peer.folder / f"{prefix}smolvlm-{name}.gguf" for prefix in ("", "mmproj-"))
        for path, more in ((decoder, []), (tower, ["--mmproj"])):
            if not path.exists():
                part = path.with_suffix(".part")
                command = [*peer.converter(), source, "--outfile", part, "--outtype", name.lower(), *more]
                subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
                part.rename(path)
        server = [peer.folder / "llama/bin/llama-server", "--host", "127.0.0.1", "-t", peer.threads, "-np", 1]
        yield name, [*server, "-m", decoder, "--mmproj", tower]


def print_row(name: str, answers: Sequence[Answer], exact: Sequence[Answer], *more: str) -> None:
    pairs = [(one.logprobs, other.logprobs) for one, other in zip(answers, exact, strict=True)]
    error = max(abs(found[token] - wanted[token]) for found, wanted in pairs for token in found.keys() & wanted.keys())
    cells = [name, f"{median(answers):.2f}", str(answers[0].prompt_tokens), f"{error:.2f}", *more, "", "", ""][:7]
    print(f"| {' | '.join(cells)} |", flush=True)


def median(answers: Sequence[Answer]) -> float:
    return statistics.median(answer.seconds for answer in answers)


def main(
    peer: Annotated[Path | None, typer.Option(help="The folder that build-peer has built llama.cpp in")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    gaps: Annotated[bool, typer.Option(help="Send each server one more image, beside a stream")] = True,
) -> None:
    threads, images = usable_cores(), [fractal(number) for number in range(rounds)]
    torch.set_num_threads(threads)
    processor, theirs = AutoProcessor.from_pretrained(MODEL), {}
    print("| | Seconds | Prompt tokens | Logprob error | Share of peak | A second question | Longest gap |")
    print("|---" * 7 + "|")
    for dtype in ("float32", "bfloat16"):
        model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype, use_kernels=False)
        theirs[dtype] = [ask_transformers(model, processor, image) for image in images]
        print_row(f"transformers, {dtype}", theirs[dtype], exact := theirs["float32"])
    in_tower, in_decoder, attention = operations(processor, exact[0].prompt_tokens)
    with tempfile.TemporaryDirectory() as scratch:
        log, peak = Path(scratch) / "log", roofline.measure(Path(scratch), threads, force_avx2=False)
        for name, command in peer_commands(Peer(peer, threads, force_avx2=False)) if peer else ():
            with serving(command, log) as port:
                print_row(f"llama.cpp, {name}", [ask_server(port, image) for image in images], exact)
        for name, (flags, tower, decoder) in SERVERS.items():
            with serving(shardline(MODEL, *NO_DRAFTS, *flags), log) as port:
                answers = [ask_server(port, image) for image in images]
                again = ask_server(port, images[-1], QUESTIONS[1]).seconds
                gap = f"{longest_gap_meanwhile(port, fractal(rounds)):.2f}" if gaps else ""
            least = in_tower / peak[tower] + in_decoder / peak[decoder] + attention / peak["float"]
            print_row(f"Shardline, {name}", answers, exact, f"{least / median(answers):.0%}", f"{again:.3f}", gap)
    print(f"\nPeak of {threads} threads: {peak['float'] / 1e9:.0f} GFLOP/s, {peak['int8'] / 1e9:.0f} GOP/s in int8.")


if __name__ == "__main__":
    typer.run(main)
