"""The cuda back end on one GPU: one stream beside the memory's bandwidth, and 64 beside transformers' `generate`.

Other flags go to the server.
"""

import gc
import json
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import torch
import typer

import workloads
from gpu_models import DEVICE, SPECIAL, Shape, write
from servers import NO_DRAFTS, serving, shardline
from vision import QUESTIONS, ask_server, fractal

STREAMS = 64
ROUNDS = 3
SHAPES = Shape.LLAMA, Shape.QWEN


def bytes_per_token(model: Any) -> int:
    """The weights that a decoding step reads: the decoder's layers and the head, but no embedding or vision tower."""
    modules = model.get_decoder().layers, model.get_output_embeddings()
    return sum(parameter.nbytes for module in modules for parameter in module.parameters())


@torch.inference_mode()
def transformers_speed(model: Any, workload: workloads.Workload) -> float:
    prompts = torch.randint(len(SPECIAL), 60, (workload.clients, workload.own_words), device=DEVICE)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **options).cpu()
        return time.perf_counter() - start

    seconds(2)
    return workload.clients * workload.new_tokens / seconds(workload.new_tokens)


def backend(port: int) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/info") as response:
        return str(json.load(response)["backend"])


def measure(shape: Shape, small: bool, flags: list[str]) -> dict[str, str]:
    new_tokens = 4 if small else 256
    single = workloads.Workload(clients=1, requests=3, shared_words=0, own_words=32, new_tokens=new_tokens)
    many = workloads.Workload(STREAMS, STREAMS, shared_words=0, own_words=8 if small else 128, new_tokens=new_tokens)
    with tempfile.TemporaryDirectory() as scratch:
        model = write(shape, Path(scratch, "model"), small)
        read, theirs = bytes_per_token(model), transformers_speed(model, many)
        del model
        gc.collect()
        torch.cuda.empty_cache()
        log = Path(tempfile.gettempdir(), f"shardline-{shape}.log")
        with serving(shardline(f"{scratch}/model", "--num-shard", 1, *NO_DRAFTS, *flags), log) as port:
            latency = workloads.run(port, single).token_gap_ms
            assert latency is not None
            gap = latency.p50 / 1000
            ours = statistics.median(workloads.run(port, many).tokens_per_second for _ in range(ROUNDS))
            images = range(1 + ROUNDS) if shape == Shape.QWEN else ()
            first_token = [ask_server(port, fractal(number), QUESTIONS[0]).seconds for number in images][1:]
            name = backend(port)
    share = "no GPU"
    if DEVICE.type == "cuda":
        gpu = torch.cuda.get_device_properties(DEVICE)
        rated = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
        share = f"{read / gap / rated:.0%} of {rated / 1e9:.0f} GB/s on {gpu.name}"
    return {
        "Back end": name,
        "One stream, tokens a second": f"{1 / gap:.1f}",
        "Its 16-bit weights a second, of the rated bandwidth (goal: 80%)": share,
        f"{STREAMS} streams, tokens a second": f"{ours:.0f}",
        f"transformers' batch of {STREAMS}, tokens a second": f"{theirs:.0f}",
        "Shardline over transformers (goal: 10x)": f"{ours / theirs:.1f}x",
        "Seconds to the first token after a new image": f"{statistics.median(first_token):.3f}" if first_token else "",
    }


app = typer.Typer(add_completion=False)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, help=__doc__)
def main(context: typer.Context, small: bool = False) -> None:
    if DEVICE.type != "cuda" and not small:
        raise SystemExit("This needs a GPU. --small tries the command out without one.")
    results = []
    for shape in SHAPES:
        results.append(measure(shape, small, context.args))
        typer.echo(f"{shape}: {json.dumps(results[-1], indent=2)}", err=True)  # in case the next one never ends
    print(f"| | {' | '.join(SHAPES)} |\n|---{'|---' * len(SHAPES)}|")
    for row in results[0]:
        print(f"| {row} | {' | '.join(result[row] for result in results)} |")


if __name__ == "__main__":
    app()
