"""NUMA nodes. A core reads its own node's memory fastest, and memory comes from the node that first touches it."""

import contextlib
import os
from pathlib import Path

import psutil

from shardline.hardware import host
from shardline.hardware.memory import LocalRank

# With fewer, a rank's exchanges would cost more than the node's memory gains.
_FEWEST_CORES = 4


def nodes(root: Path = Path("/")) -> list[set[int]]:
    """The CPUs that we may use on each node. All count as one node unless the nodes' shares are equal and all ours.

    The ranks wait for the slowest. And under a container's quota, the cores of one node may well be enough.
    """
    allowed = os.sched_getaffinity(0)
    folders = sorted((root / "sys/devices/system/node").glob("node[0-9]*"))
    found = [allowed & {int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")} for folder in folders]
    found = [cpus for cpus in found if cpus]
    cores = {host.physical_cores(cpus, root) for cpus in found}
    if len(cores) != 1 or not len(found) * _FEWEST_CORES <= len(found) * min(cores) <= host.usable_cores(root):
        return [allowed]
    return found


def cpus_of(rank: LocalRank, nodes: list[set[int]]) -> set[int]:
    """A rank has whole nodes, or shares one with other ranks. If neither comes out even, it has all."""
    if len(nodes) % rank.ranks and rank.ranks % len(nodes):
        return set().union(*nodes)
    first = rank.index * len(nodes) // rank.ranks
    return set().union(*nodes[first : first + max(1, len(nodes) // rank.ranks)])


def pin(rank: LocalRank) -> None:
    """Confines this process's threads, and so those that they start, to the rank's nodes."""
    if (cpus := cpus_of(rank, nodes())) != os.sched_getaffinity(0):
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cpus)
