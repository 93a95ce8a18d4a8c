"""The host's work in a step of the cuda back end, for Llama-3.1-8B's shape. It needs FlashInfer, but no GPU.

A real shard's model runner, graphs and sampler run over FlashInfer's real Python wrappers, from a step's bytes to its
result's. Whatever would launch a kernel or a graph is a stub that only counts. Times are the thread's CPU time.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import MagicMock, patch

import torch
import typer
from loguru import logger
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.runtime.jit import KernelInterface

from gpu_models import Shape, configure
from shardline.backends.batch import PAGE_TOKENS, Limits
from shardline.backends.cuda import backend as cuda
from shardline.backends.cuda import flash
from shardline.backends.cuda.runtime import Runtime
from shardline.backends.cuda.self_check import SelfCheck
from shardline.backends.cuda.weights import Matrix
from shardline.checkpoint.weights import Weights
from shardline.models.decoder import Decoder
from shardline.models.families import llama
from shardline.models.spec import ModelSpec
from shardline.proto import shard_pb2 as pb
from shardline.quantization.stored import StoredTensor
from shardline.worker.model_runner import ModelRunner
from shardline.worker.service import collect_garbage_rarely

STREAMS, CONTEXT, CHUNK = 256, 1000, 2048
LIMITS = Limits(tokens=4096 + STREAMS, rows=STREAMS, length=8192)
EVERYTHING = pb.SamplingParams(
    temperature=0.8, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1, top_n=5, seed=1
)
H100 = SimpleNamespace(
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_multiprocessor=228 << 10,
    shared_memory_per_block_optin=227 << 10,
)


class Launches(Counter[str]):
    def stub(self, kind: str) -> Callable[..., list[int]]:
        def launch(*_: object, **__: object) -> list[int]:
            self[kind] += 1
            return [0]

        return launch


class NoArithmetic(TorchFunctionMode):
    """While graphs are captured: torch's results get their shapes, and no values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear:
            return args[0].new_empty(len(args[0]), len(args[1]))
        if function in (Tensor.copy_, Tensor.clone, Tensor.mul, Tensor.cos, Tensor.sin, Tensor.float):
            return args[0]
        return function(*args, **kwargs or {})


class WithoutWeights(cuda.CudaBackend):
    def pack(self, parts: Iterable[Any], shape: tuple[int, int], bias: Tensor | None) -> Matrix:
        return Matrix((torch.zeros(1, dtype=self.dtype).expand(shape),), (None,), shape, self.dtype)


def stub_the_gpu(stack: ExitStack, launches: Launches) -> None:
    import flashinfer

    def nothing(*_: object, **__: object) -> None:
        pass

    def launch_triton(kernel: Any, grid: object) -> Callable[..., None]:
        def launch(*arguments: Any, **_: object) -> None:
            launches["Triton kernels"] += 1
            # What the host reads back has to be finite: the same token and logprob everywhere.
            if (place := {"_accept": 6, "_top_keys": 2}.get(kernel.fn.__name__)) is not None:
                arguments[place].zero_()

        return launch

    def unpinned(make: Any) -> Any:
        return lambda *sizes, pin_memory=False, **options: make(*sizes, **options)

    event = SimpleNamespace(record=nothing, synchronize=nothing, query=lambda: True)
    graph = SimpleNamespace(capture_begin=nothing, capture_end=nothing, replay=launches.stub("graphs"))
    module = MagicMock(plan=launches.stub("FlashInfer plans"), paged_run=launches.stub("FlashInfer kernels"))
    module.plan_with_staged_workspace_bytes, module.run = lambda *_: (module.plan(), 0), module.paged_run
    stubs: list[tuple[object, str, object]] = [
        *[(torch.cuda, name, nothing) for name in ("synchronize", "empty_cache", "graph_pool_handle", "Stream")],
        *[(torch.cuda, name, lambda _: nullcontext()) for name in ("device", "stream")],
        *[(torch, name, unpinned(getattr(torch, name))) for name in ("empty", "empty_like")],
        (torch.cuda, "current_stream", nothing),
        (torch.cuda, "get_device_properties", lambda _: H100),
        (torch.cuda, "Event", lambda **_: event),
        (torch.cuda, "CUDAGraph", lambda: graph),
        (Tensor, "pin_memory", Tensor.clone),
        (Tensor, "topk", lambda values, count: SimpleNamespace(values=values[:, :count])),
        (KernelInterface, "__getitem__", launch_triton),
        (flashinfer.jit.core.JitSpec, "build_and_load", lambda _: module),
        (flash, "missing", nothing),
        (SelfCheck, "failures", lambda _: {}),
        (cuda, "_replay_failure", nothing),
    ]
    for owner, name, stub in stubs:
        stack.enter_context(patch.object(owner, name, stub))


def start_runner(spec: ModelSpec) -> ModelRunner:
    backend = WithoutWeights(Runtime(torch.device("cpu")), torch.bfloat16, graphs=(1, STREAMS, STREAMS + CHUNK))
    shapes = spec.tensor_shapes().items()
    tensors = {name: StoredTensor(name, shape, torch.float32, partial(torch.ones, shape)) for name, shape in shapes}
    with NoArithmetic():
        forward = Decoder(spec, Weights(tensors), backend).compile(1, LIMITS)
    if backend.name != "cuda (FlashInfer attention, graphs)":
        raise SystemExit(f"The back end has fallen back to {backend.name}")
    none = lambda _: None  # noqa: E731
    assets = SimpleNamespace(adapter_of=none, placement_of=none, vocab_size_of=lambda _: spec.vocab_size)
    return ModelRunner(forward, backend, 1, cast(Any, assets), LIMITS)


def steps(streams: int, sampling: pb.SamplingParams, chunk: int) -> Iterator[pb.Step]:
    """The first starts the streams. Each of the others decodes them, beside a new prompt of `chunk` tokens."""

    def first_row(sequence: int, position: int, count: int) -> pb.Row:
        start = pb.NewSequence(sampling=sampling, history=range(CONTEXT), prompt_length=CONTEXT)
        pages = [pb.PageIds(ids=[0] * -(-(position + count) // PAGE_TOKENS))]
        return pb.Row(
            sequence=sequence, new_sequence=start, position=position, tokens=range(count), pages=pages, sample=True
        )

    yield pb.Step(rows=[first_row(stream, CONTEXT + stream - 1, 1) for stream in range(1, 1 + streams)])
    for position in range(CONTEXT, LIMITS.length - streams):
        step = pb.Step(rows=[pb.Row(sequence=n, position=position + n, sample=True) for n in range(1, 1 + streams)])
        for row in step.rows:
            if row.position % PAGE_TOKENS == 0:
                row.pages.add(ids=[0])
        if chunk:
            step.rows.append(first_row(streams + 1, 0, chunk))
        yield step


def measure(runner: ModelRunner, launches: Launches, work: Iterator[pb.Step], count: int) -> tuple[float, str]:
    seconds = []
    for step, _ in zip(work, range(count), strict=False):
        data = step.SerializeToString()
        launches.clear()
        began = time.thread_time()
        runner.launch(pb.Step.FromString(data))().SerializeToString()
        seconds.append(time.thread_time() - began)
    return 1000 * statistics.median(seconds), ", ".join(f"{kind}: {n}" for kind, n in sorted(launches.items()))


def main(count: int = 1000) -> None:
    """Prints the median of so many steps for each case."""
    cases = {
        "1 stream": (steps(1, pb.SamplingParams(), 0), 2),
        f"{STREAMS} streams": (steps(STREAMS, pb.SamplingParams(), 0), 2),
        f"{STREAMS} streams with penalties, top-p and top-5": (steps(STREAMS, EVERYTHING, 0), 3),
        f"{STREAMS - 1} streams and a prompt of {CHUNK} tokens": (steps(STREAMS - 1, pb.SamplingParams(), CHUNK), 3),
    }
    launches = Launches()
    spec = llama.spec(configure(Shape.LLAMA, small=False))  # transformers cannot import its modules over the stubs
    torch.set_num_threads(1)
    logger.disable("shardline")
    with ExitStack() as stack, torch.no_grad():
        stub_the_gpu(stack, launches)
        runner = start_runner(spec)
        collect_garbage_rarely()
        print("| Step | Host's work | Goal | Launches |\n|---|---|---|---|")
        for name, (work, goal) in cases.items():
            milliseconds, launched = measure(runner, launches, work, count)
            print(f"| {name} | {milliseconds:.2f} ms | {goal} ms | {launched} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
