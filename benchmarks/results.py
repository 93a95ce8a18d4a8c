"""The comparisons made so far: one file, to which each part of a run adds its own."""

import json
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from statistics import median

import roofline
from checkpoints import TITLES
from workloads import WORKLOADS

WEIGHTS = {"16": "16 bits", "int8": "int8", "int4": "int4"}


@dataclass(frozen=True)
class Comparison:
    machine: str  # CPU, vector level and threads
    model: str
    weights: str
    workload: str
    peer_format: str
    ours: list[float]  # tokens a second in each round, as is `peer`
    peer: list[float]
    sizes: roofline.Sizes
    rates: dict[str, float]  # of the machine, just before the rounds
    limit: float = 0  # the roofline in tokens a second, which `merge` works out

    @property
    def key(self) -> tuple[str, int, int, int]:
        model, weights = list(TITLES).index(self.model), list(WEIGHTS).index(self.weights)
        return self.machine, model, weights, list(WORKLOADS).index(self.workload)

    @property
    def ratio(self) -> float:
        return median(self.ours) / median(self.peer)

    def share(self, rounds: list[float]) -> float:
        return median(rounds) / self.limit


def read(path: Path) -> list[Comparison]:
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [Comparison(**row | {"sizes": roofline.Sizes(**row["sizes"])}) for row in rows]


def merge(path: Path, new: Comparison) -> None:
    """Replaces an earlier comparison with the same key. One machine's rooflines all use its highest rates."""
    by_key = {comparison.key: comparison for comparison in [*read(path), new]}
    same_machine = [row for row in by_key.values() if row.machine == new.machine]
    rates = {name: max(row.rates[name] for row in same_machine) for name in new.rates}
    for row in same_machine:
        limit = roofline.tokens_per_second(row.sizes, row.weights, WORKLOADS[row.workload], rates)
        by_key[row.key] = replace(row, limit=round(limit, 2))
    path.write_text("".join(json.dumps(asdict(by_key[key])) + "\n" for key in sorted(by_key)))


def three_digits(value: float) -> str:
    return f"{value:.{(value < 100) + (value < 10)}f}"


def tables(comparisons: list[Comparison]) -> str:
    """Markdown: a table for each machine and model."""

    def speed(rounds: list[float]) -> str:
        return three_digits(median(rounds)) + f" ({three_digits(min(rounds))} to {three_digits(max(rounds))})" * (
            len(rounds) > 1
        )

    lines = []
    for (machine, model), rows in groupby(comparisons, lambda row: (row.machine, row.model)):
        lines += [f"\n{TITLES[model]} on {machine}:\n"]
        lines += [
            "| Weights | Workload | Shardline | llama.cpp | Ratio | Roofline | Share of roofline |",
            "|---" * 7 + "|",
        ]
        lines += [
            f"| {WEIGHTS[row.weights]}, {row.peer_format} | `{row.workload}` | {speed(row.ours)} | {speed(row.peer)} "
            f"| **{row.ratio:.2f}x** | {three_digits(row.limit)} "
            f"| {row.share(row.ours):.0%}, {row.share(row.peer):.0%} |"
            for row in rows
        ]
    return "\n".join(lines)
