"""Llama-3.1-8B's shape on one GPU: idle time under load, long prompts beside the matmul rate, and quantized speed."""

import gc
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from pathlib import Path

import torch
import typer

import workloads
from gpu import backend
from gpu_models import DEVICE, Shape, write, write_fp8
from servers import NO_DRAFTS, serving, shardline
from workloads import Workload

STREAMS = 256
GPU = DEVICE.type == "cuda"


def matmul_rate(size: int) -> float:
    """torch's operations a second, in bfloat16."""
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            product = matrix @ matrix
        product[0, 0].item()
        return time.perf_counter() - start

    seconds(20)
    return 200 * 2 * size**3 / seconds(200)


def idle_share(port: int, workload: Workload) -> str:
    """Of the run's middle half, in which every stream decodes. The driver counts the time that any kernel runs."""
    busy = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(workloads.run, port, workload)
        while wait([running], timeout=0.1).not_done:
            busy += [torch.cuda.utilization(DEVICE)] if GPU else []
    idle = f"{100 - statistics.mean(busy[len(busy) // 4 : -len(busy) // 4]):.1f}%" if GPU else "no GPU"
    return f"{idle} at {running.result().tokens_per_second:.0f} tokens a second"


def stream_speed(port: int, small: bool) -> float:
    gap = workloads.run(port, Workload(1, 3, shared_words=0, own_words=32, new_tokens=4 if small else 256)).token_gap_ms
    assert gap is not None
    return 1000 / gap.p50


def server(folder: Path, *flags: object) -> AbstractContextManager[int]:
    command = shardline(str(folder), "--num-shard", 1, "--max-concurrent-requests", STREAMS, *NO_DRAFTS, *flags)
    return serving(command, Path(tempfile.gettempdir(), "shardline-goals.log"))


def main(small: bool = False) -> None:
    if not GPU and not small:
        raise SystemExit("This needs a GPU. --small tries the command out without one.")
    streams, prompt = (4, 64) if small else (STREAMS, 4096)
    with tempfile.TemporaryDirectory() as scratch:
        plain, fp8 = Path(scratch, "plain"), Path(scratch, "fp8")
        model = write(Shape.LLAMA, plain, small)
        write_fp8(model, fp8)
        config, weights = model.config, sum(values.numel() for values in model.get_decoder().layers.parameters())
        # A token multiplies by each weight, and by the keys and the values of half the prompt on average.
        operations = 2 * prompt * (weights + config.num_hidden_layers * config.hidden_size * prompt)
        del model
        rate = matmul_rate(64 if small else 8192)
        gc.collect()
        torch.cuda.empty_cache()

        print("| Measure | Result | Goal |\n|---|---|---|")
        with server(plain) as port:
            speed = stream_speed(port, small)
            print(f"| One stream | {speed:.1f} tokens a second on {backend(port)} | |", flush=True)
            idle = idle_share(port, Workload(streams, streams, 0, own_words=8, new_tokens=4 if small else 1024))
            print(f"| The GPU's idle time at {streams} streams | {idle} | Under 3% |", flush=True)
            seconds = workloads.run(port, Workload(1, 5, 0, own_words=prompt, new_tokens=1)).first_token_ms.p50 / 1000
            share = f"{operations / seconds / rate:.0%} of {rate / 1e12:.0f} TFLOPS"
            print(f"| A prompt of {prompt} tokens, beside the matmul rate | {share} | 60% |", flush=True)
        for name, started, goal in (("int4", server(plain, "--quantize", "int4"), 2), ("FP8", server(fp8), 1.5)):
            with started as port:
                gain = f"{stream_speed(port, small) / speed:.2f}x on {backend(port)}"
                print(f"| One stream in {name}, beside bfloat16 | {gain} | {goal}x |", flush=True)


if __name__ == "__main__":
    typer.run(main)
