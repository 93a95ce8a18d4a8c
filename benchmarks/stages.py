"""How each stage of a lone stream's step divides over many threads, in the shape of Llama 3.1 8B.

One layer and the head are loaded. The step is planned for all the threads, and each stage is then timed on one.
"""

import json
import shutil
import tempfile
import time
from array import array
from collections.abc import Callable
from ctypes import Structure
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from safetensors.torch import save_file

from checkpoints import checkpoint, weight_shapes
from shardline.backends.batch import PAGE_TOKENS, Batch, Limits, Row
from shardline.backends.cpu import abi, bindings
from shardline.backends.cpu.sampler import Sampler
from shardline.backends.interface import Draw
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.proto.shard_pb2 import DescribeRequest
from shardline.startup.planner import make_plan

LAYERS = 32
SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
# The stages of fused row operations, in order.
ROW_STAGES = ("Embedding, norm", "Packing attention's output", "Residual, norm", "Residual, norm")
NAMES: dict[type, str] = {
    bindings.WriteKV: "Writing keys and values",
    bindings.FoldAttention: "Folding attention",
    bindings.ActivateAndPack: "Activation",
}
CHUNK, RUNS = 256, 5


class Stage(NamedTuple):
    name: str
    tasks: int
    task_bytes: int  # of weights, or of keys and values
    repeats: int  # in a step
    seconds: float  # of all its tasks


def write_checkpoint(folder: Path) -> None:
    small = checkpoint("small", folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(small / name, folder / name)
    config = json.loads((small / "config.json").read_text()) | SIZES
    (folder / "config.json").write_text(json.dumps(config))
    # The values hardly matter, and drawing them all would take longer than the rest. A prime count keeps rows apart.
    values = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()
    weights = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in weight_shapes(config).items()}
    for matrix in (weight for weight in weights.values() if weight.ndim == 2):
        for part in matrix.view(-1).split(len(values)):
            part.copy_(values[: len(part)])
    save_file(weights, folder / "model.safetensors")


def decode(folder: Path, quantize: str | None, threads: int, context: int) -> tuple[Any, str]:
    """A recording whose last step decoded the last token of `context`, and its vector level."""
    options = CheckpointOptions(str(folder), quantize=quantize), DeviceOptions(device="cpu", cpu_threads=threads)
    description, plan = make_plan(*options, folder, DescribeRequest())
    if plan is None or description.problems:
        raise SystemExit(description.problems[0].cause)
    torch.set_num_threads(1)  # more than the cores would make loading crawl
    pages = array("I", range(-(-context // PAGE_TOKENS)))
    forward = plan.load().compile(len(pages), Limits(CHUNK, 1, context))
    for first in range(0, context - 1, CHUNK):
        positions = range(first, min(first + CHUNK, context - 1))
        forward(Batch([Row(0, len(positions), first, [pages])], list(positions), positions, []))
    forward(Batch([Row(0, 1, context - 1, [pages])], [0], [context - 1], [0]))
    return forward, description.model.cpu_level


def cpu_seconds(work: Callable[[], object], idle: Callable[[], object]) -> float:
    """Beyond those of `idle`, which also brings the way into the kernels back into the cache."""
    times = []
    for call in (idle, idle, work):
        start = time.thread_time()
        call()
        times.append(time.thread_time() - start)
    return times[2] - times[1]


def measure(forward: Any, level: str, context: int) -> list[Stage]:
    engine, (program,) = abi.Engine(level, torch.bfloat16, 1), forward.segments
    busy = [(op, tasks) for op, tasks in zip(program.operations, program.tasks(), strict=True) if tasks]
    # Stage after stage, so that weights come from memory and not from the cache.
    programs, idle = [abi.Program([op]) for op, _ in busy], partial(engine.run, abi.Program([]))
    runs = ([cpu_seconds(partial(engine.run, program), idle) for program in programs] for _ in range(RUNS))
    seconds = map(min, zip(*runs, strict=True))
    row_stages, stages = iter(ROW_STAGES), []
    for index, ((op, tasks), own) in enumerate(zip(busy, seconds, strict=True)):
        name, size = (next(row_stages), 0) if isinstance(op, bindings.FusedRows) else describe(op, context)
        stages.append(Stage(name, tasks, size // tasks, LAYERS if 0 < index < len(busy) - 1 else 1, own))
    # Spread as a trained model's are.
    logits, sample = (
        3 * torch.randn(1, SIZES["vocab_size"], generator=torch.Generator().manual_seed(0)),
        Sampler(engine),
    )
    draws = [Draw(0.7, 50, 0.9, 0, 0.5)]
    sampling = min(cpu_seconds(partial(sample, logits.clone(), draws), idle) for _ in range(RUNS))
    return [*stages, Stage("Sampling with top-k and top-p", 1, 0, 1, sampling)]


def describe(op: Structure, context: int) -> tuple[str, int]:
    """Its name, and the bytes that it reads."""
    if isinstance(op, bindings.Linear):
        weight = op.band.weight
        size = weight.outputs // bindings.ALIGN * weight.chunks * weight.chunk_bytes
        return f"Matmul, {weight.columns} to {weight.outputs}", size
    if isinstance(op, bindings.Attention):
        return "Attention", context * op.args.paged.page_bytes // PAGE_TOKENS
    return NAMES[type(op)], 0


def main(
    quantize: Annotated[str | None, typer.Option(help="As the server's flag")] = None,
    threads: int = 32,
    context: int = 4000,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch))
        stages = measure(*decode(Path(scratch), quantize, threads, context), context)
    balances = [stage.tasks / (stage.tasks + -stage.tasks % threads) for stage in stages]
    alone = [stage.repeats * stage.seconds for stage in stages]
    spread = [seconds / threads / balance for seconds, balance in zip(alone, balances, strict=True)]
    print(f"| Stage | Tasks | KiB a task | µs a task | Threads busy | Share on 1 thread | Share on {threads} |")
    print("|---" * 7 + "|")
    for stage, balance, one, many in zip(stages, balances, alone, spread, strict=True):
        size, micros = f"{stage.task_bytes / 1024:.0f}" if stage.task_bytes else "", 1e6 * stage.seconds / stage.tasks
        print(
            f"| {stage.name} | {stage.tasks} | {size} | {micros:.1f} | {balance:.0%} | {one / sum(alone):.1%} "
            f"| {many / sum(spread):.1%} |"
        )
    print(f"\nThe division allows {sum(alone) / sum(spread):.1f} times the speed of one thread.")


if __name__ == "__main__":
    typer.run(main)
