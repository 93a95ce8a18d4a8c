"""The comparisons made so far: one file, to which each part of a run adds its own."""

import json
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from statistics import median

import roofline
from checkpoints import TITLES
from workloads import WORKLOADS

WEIGHTS = {"16": "16 bits", "int8": "int8", "int4": "int4", "Q4_K_M": "the same file"}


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
    openvino: list[float] = field(default_factory=list)  # `peer` is llama.cpp
    peer_under: float = 0  # if llama.cpp was stopped, for being slower than this. `peer` is then empty

    @property
    def key(self) -> tuple[str, int, int, int]:
        model, weights = list(TITLES).index(self.model), list(WEIGHTS).index(self.weights)
        return self.machine, model, weights, list(WORKLOADS).index(self.workload)

    @property
    def ratio(self) -> float:
        return median(self.ours) / median(self.faster_peer)

    @property
    def faster_peer(self) -> list[float]:
        return max(filter(None, (self.peer, self.openvino)), key=median)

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
    lines = []
    for (machine, model), grouped in groupby(comparisons, lambda row: (row.machine, row.model)):
        rows = [_cells(row) for row in grouped]
        columns = [column for column in rows[0] if any(row[column] for row in rows)]
        lines += [f"\n{TITLES[model]} on {machine}:\n", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        lines += [f"| {' | '.join(row[column] for column in columns)} |" for row in rows]
    return "\n".join(lines)


def _cells(row: Comparison) -> dict[str, str]:
    return {
        "Weights": f"{WEIGHTS[row.weights]}, {row.peer_format}",
        "Workload": f"`{row.workload}`",
        "Shardline": _speed(row.ours),
        "llama.cpp": _speed(row.peer) if row.peer else f"under {three_digits(row.peer_under)}",
        "OpenVINO": _speed(row.openvino) if row.openvino else "",
        "Ratio": f"**{row.ratio:.2f}x**",
        "Roofline": three_digits(row.limit),
        "Share of roofline": f"{row.share(row.ours):.0%}, {row.share(row.faster_peer):.0%}",
    }


def _speed(rounds: list[float]) -> str:
    spread = f" ({three_digits(min(rounds))} to {three_digits(max(rounds))})"
    return three_digits(median(rounds)) + spread * (len(rounds) > 1)
