"""Runs a model's ranks as real processes over gloo, and plays the router's part with a fixed script.

They are forked from one process that has imported everything, so a case costs far less than a server's start.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.distributed.group import ProcessGroup
from shardline.proto import shard_pb2 as pb
from shardline.worker.service import Shard

CHUNK, NEW_TOKENS, PAGES = 80, 3, 8


@dataclass
class Prompt:
    tokens: list[int]
    adapter: Path | None = None
    images: list[tuple[bytes, list[range]]] = field(default_factory=list)


def forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["shardline.worker.service", "shardline.multimodal.setup", "torch._dynamo"])
    return context


def sum_then_leave(rank, sums):
    group = ProcessGroup(rank, torch.device("cpu"), deterministic=False)
    for _ in range(sums):
        group.sum(torch.ones(3, 5), torch.empty(3, 5))


def logprobs(folder, count, prompts, quantize=None, **device):
    """[prompts, new tokens, vocabulary], on which all ranks have agreed bit for bit."""
    options = CheckpointOptions(str(folder), quantize=quantize), DeviceOptions(device="cpu", cpu_threads=1, **device)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(count, forks(), max_tasks_per_child=1) as pool:
        ranks = [{"index": index, "count": count, "rendezvous": f"file://{scratch}/meet"} for index in range(count)]
        first, *others = [job.result() for job in [pool.submit(_play, *options, rank, prompts) for rank in ranks]]
    assert all(np.array_equal(first, other) for other in others)
    return first


def _play(checkpoint, device, rank, prompts):
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        shard = Shard(checkpoint, device, Path(scratch))
        found = shard.describe(pb.DescribeRequest(max_rows=len(prompts), rank=rank))
        assert (list(found.problems), found.model.shards) == ([], rank["count"])
        limits = pb.StepLimits(max_tokens=CHUNK * len(prompts), max_rows=len(prompts), max_length=32 * PAGES)
        groups = len(shard.load(limits).groups)
        shard.warmup(pb.WarmupRequest(pages=PAGES * groups * len(prompts)))
        starts = [_start(shard, number, prompt, found.model.vocab_size) for number, prompt in enumerate(prompts)]
        return _generate(shard, prompts, starts, groups)


def _start(shard, number, prompt, vocabulary):
    start = pb.NewSequence(sampling=pb.SamplingParams(top_n=vocabulary))
    if prompt.adapter:
        start.adapter, source = 100 * number, pb.AdapterSource(path=str(prompt.adapter))
        checked = shard.assets.check_adapter(source)
        shard.assets.load_adapter(pb.LoadAdapterRequest(id=start.adapter, source=source, checked=checked))
    for id_, (data, spans) in enumerate(prompt.images, 100 * number + 1):
        image = pb.Image(data=data, digest=data, max_pixels=10**6)
        adapter = start.adapter if prompt.adapter else None
        shard.assets.encode_image(pb.EncodeImageRequest(id=id_, image=image, adapter=adapter))
        start.images.add(id=id_, spans=[pb.Span(start=span.start, end=span.stop) for span in spans])
    return start


def _generate(shard, prompts, starts, groups):
    """All prompts share their steps, the long ones in chunks."""
    positions, answers = [0] * len(prompts), [[] for _ in prompts]
    while waiting := [number for number, answer in enumerate(answers) if len(answer) < NEW_TOKENS]:
        step = pb.Step()
        for number in waiting:
            tokens, position = prompts[number].tokens, positions[number]
            row = step.rows.add(sequence=number, position=position, tokens=tokens[position : position + CHUNK])
            if position == 0:
                row.new_sequence.CopyFrom(starts[number])
                tables = range(number * groups, (number + 1) * groups)
                row.pages.extend(pb.PageIds(ids=range(table * PAGES, (table + 1) * PAGES)) for table in tables)
            positions[number] += len(row.tokens) or 1
            row.sample = positions[number] >= len(tokens)
        for output in shard.step(pb.StepInput(step=step), iter(())).outputs:
            answers[output.sequence].append([c.logprob for c in sorted(output.tokens[0].top, key=lambda c: c.id)])
    return np.array(answers)
