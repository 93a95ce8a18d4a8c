"""A shard's place among those that split a model, and how many of them there are."""

from dataclasses import dataclass

from shardline.errors import Problem
from shardline.hardware.gpus import Gpus
from shardline.hardware.memory import LocalRank
from shardline.models.spec import ModelSpec
from shardline.proto import shard_pb2 as pb

_MOST_RANKS = 256


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    hosts: int
    rendezvous: str

    @property
    def local_rank(self) -> LocalRank:
        on_host = self.count // self.hosts
        return LocalRank(self.index % on_host, on_host)


def choose_rank(asked: pb.Rank, family: str, spec: ModelSpec | None, gpus: Gpus, numa_nodes: int) -> Rank:
    """Checks the count, or chooses it if none is asked for. `spec` is None for a model that transformers runs."""
    hosts = asked.hosts or 1
    if spec is None:
        if asked.count > 1 or hosts > 1:
            raise Problem(
                f"This {family} model runs on transformers' own code, which cannot be split over shards",
                "Serve it with --num-shard 1 on one host",
            )
        return Rank(0, 1, 1, asked.rendezvous)

    counts = [count for count in _counts(spec) if count % hosts == 0]
    heads = " and ".join(dict.fromkeys(filter(None, (kind.describe_split() for kind in spec.kinds))))
    if not counts:
        raise Problem(f"{hosts} hosts cannot divide the model's {heads}", f"Pass --nnodes {_either(_counts(spec))}")
    fitting = [count for count in counts if count <= hosts * len(gpus.usable)]
    on_nodes = [] if gpus.usable else [count for count in counts if numa_nodes % (count // hosts) == 0]
    count = asked.count or max(fitting + on_nodes, default=counts[0])
    if count not in counts:
        among = f" and be spread evenly over {hosts} hosts" * (hosts > 1)
        raise Problem(
            f"{count} shards cannot divide the model's {heads}{among}", f"Pass --num-shard {_either(fitting or counts)}"
        )
    if gpus.usable:
        gpus.require(count // hosts, max(fitting, default=None))
    return Rank(asked.index, count, hosts, asked.rendezvous)


def _counts(spec: ModelSpec) -> list[int]:
    kinds = spec.kinds
    return [count for count in range(1, _MOST_RANKS + 1) if all(kind.divides(count) for kind in kinds)]


def _either(counts: list[int]) -> str:
    *others, last = map(str, counts)
    return f"{', '.join(others)} or {last}" if others else last
