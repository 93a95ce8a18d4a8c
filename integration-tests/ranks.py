"""Runs a model's ranks as real processes.

They are forked from one process that has imported everything, so a case costs far less than a server's start.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from in_process import InProcess
from shardline.distributed.group import ProcessGroup

_CHUNK = 80  # holds any image whose tokens see each other


def forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["in_process", "shardline.multimodal.setup", "torch._dynamo"])
    return context


def sum_then_leave(rank, sums, cpu_kernels):
    """The numbers take several turns through shared memory, and differ in every sum."""
    group = ProcessGroup(rank, torch.device("cpu"), deterministic=False, cpu_kernels=cpu_kernels)
    for number in range(sums):
        x, total = torch.arange(700_000.0).view(7, -1) + number, torch.empty(7, 100_000)
        group.all_reduce(x * (1 + rank.index), total)
        assert total.equal(x * sum(range(1, rank.count + 1)))


def on_ranks(count, play, folder, prompts, options):
    """What `play(folder, rank, prompts, options)` gives in each rank's process."""
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(count, forks(), max_tasks_per_child=1) as pool:
        ranks = [{"index": index, "count": count, "rendezvous": f"file://{scratch}/meet"} for index in range(count)]
        jobs = [pool.submit(play, folder, rank, prompts, options) for rank in ranks]
        return [job.result() for job in jobs]


def logprobs(folder, count, prompts, **options):
    """[prompts, new tokens, vocabulary], on which all ranks have agreed bit for bit."""
    if count == 1:
        return _play(folder, {"count": 1}, prompts, options)
    first, *others = on_ranks(count, _play, folder, prompts, options)
    assert all(np.array_equal(first, other) for other in others)
    return first


def _play(folder, rank, prompts, options):
    shard = InProcess(folder, rank, **options)
    assert shard.model.shards == rank["count"]
    return (shard.vectors if shard.model.HasField("pooling") else shard.logprobs)(prompts, _CHUNK)
