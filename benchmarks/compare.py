"""Shardline beside llama.cpp and OpenVINO GenAI: the same weights and threads, in alternating rounds.

With no options it builds the peers, makes every comparison, and runs `serving.py`. Options pick some, whose results
replace the same rows in the results file. Either way it prints the tables and draws the chart.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import Annotated

import typer

import chart
import results
import roofline
import workloads
from checkpoints import checkpoint
from openvino_peer import OpenVino
from peer import Peer
from servers import serving, shardline
from shardline.backends.cpu.abi import fastest_level
from shardline.hardware.host import usable_cores

HERE = Path(__file__).parent
# llama.cpp is stopped if its first round falls below this share of OpenVINO's. It would take most of a run's time.
SLOWER_PEER_SHARE = 0.7


class Model(StrEnum):
    SMALL = "small"
    LARGE = "large"
    DENSE = "dense"
    EXPERTS = "experts"
    HYBRID = "hybrid"


class Weights(StrEnum):
    SIXTEEN = "16"
    INT8 = "int8"
    INT4 = "int4"
    Q4_K_M = "Q4_K_M"  # both servers read llama.cpp's file


class WorkloadName(StrEnum):
    SINGLE = "single"
    BATCH = "batch"
    LONG = "long"
    SHARED = "shared"


class Level(StrEnum):
    NATIVE = "native"
    AVX2 = "avx2"


# What each model is compared on, unless the options say otherwise.
WEIGHTS_OF = {model: [Weights.SIXTEEN, Weights.INT8] for model in Model}
WEIGHTS_OF[Model.SMALL].append(Weights.INT4)
WEIGHTS_OF[Model.DENSE].append(Weights.Q4_K_M)
WORKLOADS_OF = {model: [WorkloadName.SINGLE, WorkloadName.BATCH] for model in Model}
WORKLOADS_OF |= {model: list(WorkloadName) for model in (Model.SMALL, Model.DENSE)}


@dataclass(frozen=True)
class Session:
    """The comparisons that one Shardline server takes part in. It is idle during the peers' turns."""

    peer: Peer
    model: Model
    weights: Weights
    workload_names: list[WorkloadName]

    @property
    def level(self) -> str:
        return "avx2" if self.peer.force_avx2 else fastest_level()

    @property
    def openvino(self) -> OpenVino | None:
        peer = self.peer
        return OpenVino(peer.folder, peer.threads, peer.force_avx2) if OpenVino.runs(self.model, self.weights) else None

    def run(self, rounds: int) -> Iterator[results.Comparison]:
        peer, peer_format = self.peer, self.peer.format_for(self.weights)
        folder, machine = checkpoint(self.model, peer.folder), describe(self.level, peer.threads)
        flags = ["--cpu-threads", peer.threads, "--cpu-level", self.level, "--max-total-tokens", 4096]
        flags += ["--speculate", 0]
        flags += ["--quantize", self.weights] if self.weights in (Weights.INT8, Weights.INT4) else []
        served = peer.gguf(self.model, peer_format) if self.weights == Weights.Q4_K_M else folder
        sizes = roofline.Sizes.of(folder)
        with serving(shardline(str(served), *flags), peer.folder / "shardline.log") as port:
            for name in self.workload_names:
                work, rates = workloads.WORKLOADS[name], roofline.measure(peer.folder, peer.threads, peer.force_avx2)
                row = results.Comparison(machine, self.model, self.weights, name, peer_format, [], [], sizes, rates)
                for index in range(rounds):
                    row.ours.append(round(workloads.run(port, work).tokens_per_second, 2))
                    if self.openvino:
                        row.openvino.append(round(self.openvino.speed(self.model, self.weights, work), 2))
                    least = round(SLOWER_PEER_SHARE * row.openvino[0], 2) if row.openvino and not index else 0
                    try:
                        if not row.peer_under:
                            row.peer.append(round(peer.speed(self.model, peer_format, work, least), 2))
                    except TimeoutError:
                        row = replace(row, peer_under=least)
                    print(self.model, self.weights, name, row.ours, row.peer, row.openvino, file=sys.stderr)
                yield row


def describe(level: str, threads: int) -> str:
    """The machine, with the CPU's numbers, since a virtual machine may give little of a name."""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    return (
        f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']}), {level}, {threads} threads"
    )


def main(
    model: Annotated[list[Model] | None, typer.Option(help="SmolLM2-135M, or random weights in a real shape")] = None,
    weights: Annotated[list[Weights] | None, typer.Option()] = None,
    workload: Annotated[list[WorkloadName] | None, typer.Option()] = None,
    level: Annotated[list[Level] | None, typer.Option(help="By default both, if the CPU has more than AVX2")] = None,
    rounds: Annotated[int, typer.Option(min=0, help="0 only prepares, and redraws")] = 3,
    threads: Annotated[int | None, typer.Option(min=1, help="For both servers; by default, the usable cores")] = None,
    peer_folder: Annotated[Path, typer.Option(help="For the peers and weights")] = Path("~/.cache/shardline-peer"),
    results_file: Annotated[Path, typer.Option()] = HERE / "results.jsonl",
    chart_file: Annotated[Path, typer.Option()] = HERE.parent / "docs/images/performance.svg",
) -> None:
    folder, threads = peer_folder.expanduser().absolute(), threads or usable_cores()
    levels = level or ([Level.NATIVE] if fastest_level() == "avx2" else list(Level))
    sessions = [
        Session(
            Peer(folder, threads, each_level == Level.AVX2),
            each_model,
            each_weights,
            workload or WORKLOADS_OF[each_model],
        )
        for each_level, each_model in product(levels, model or Model)
        for each_weights in weights or WEIGHTS_OF[each_model]
    ]
    for session in sessions:
        session.peer.build()
        session.peer.gguf(session.model, session.peer.format_for(session.weights))
        if session.openvino:
            session.openvino.export(session.model, session.weights)
    for session in sessions if rounds else ():
        for comparison in session.run(rounds):
            results.merge(results_file, comparison)

    known = results.read(results_file)
    print(results.tables(known))
    here = describe(fastest_level(), threads)
    if charted := [row for row in known if (row.machine, row.model) == (here, Model.SMALL)]:
        chart_file.parent.mkdir(parents=True, exist_ok=True)
        chart_file.write_text(chart.svg(charted))
    if rounds and not (model or weights or workload or level):
        subprocess.run([sys.executable, HERE / "serving.py", "--rounds", str(rounds)], check=True)


if __name__ == "__main__":
    typer.run(main)
