"""Shardline beside llama.cpp: the same weights and threads, alternating, each workload on a fresh server."""

import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import load
import to_gguf
from servers import serving, shardline
from shardline.machine import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = "Shardline"

Command = Callable[[load.Workload], list[object]]


def prepare_peer(folder: Path) -> None:
    subprocess.run([Path(__file__).with_name("build-peer"), folder], check=True, stdout=sys.stderr)
    if not (folder / "BF16.gguf").exists():
        to_gguf.main(MODEL, str(folder / "F16.gguf"))
        convert: list[str | Path] = [
            folder / "llama/bin/llama-quantize",
            folder / "F16.gguf",
            folder / "BF16.gguf",
            "BF16",
        ]
        subprocess.run(convert, check=True, capture_output=True)


def ours(threads: int, _: load.Workload) -> list[object]:
    return shardline(MODEL, "--cpu-threads", threads)


def peer(folder: Path, dtype: str, threads: int, work: load.Workload) -> list[object]:
    context = 2 * work.clients * (work.shared_words + work.own_words + work.new_tokens)
    server, weights = folder / "llama/bin/llama-server", folder / f"{dtype}.gguf"
    return [server, "-m", weights, "--host", "127.0.0.1", "-t", threads, "-np", work.clients, "-c", context]


def print_table(speeds: dict[str, dict[str, list[float]]]) -> None:
    def row(name: str, cells: list[str]) -> None:
        print(f"| {name} | {' | '.join(cells)} |")

    row("Tokens a second", [f"`{workload}`" for workload in load.WORKLOADS])
    print("|---" * (1 + len(load.WORKLOADS)) + "|")
    medians = {name: [statistics.median(runs) for runs in by_work.values()] for name, by_work in speeds.items()}
    for name, by_work in speeds.items():
        row(name, [f"{statistics.median(runs):.1f} ({min(runs):.1f} to {max(runs):.1f})" for runs in by_work.values()])
    columns = zip(medians.pop(OURS), *medians.values(), strict=True)
    row("Shardline over the faster peer", [f"**{own / max(peers):.2f}x**" for own, *peers in columns])


def main(
    peer_folder: Annotated[Path, typer.Option(help="Where llama.cpp is built")] = Path("~/.cache/shardline-peer"),
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    threads: Annotated[int | None, typer.Option(min=1, help="For both servers; by default, the usable cores")] = None,
) -> None:
    folder, threads = peer_folder.expanduser().absolute(), threads or usable_cores()
    prepare_peer(folder)
    servers: dict[str, Command] = {OURS: partial(ours, threads)}
    servers |= {f"llama.cpp {dtype}": partial(peer, folder, dtype, threads) for dtype in ("BF16", "F16")}
    speeds: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in servers}
    for _ in range(rounds):
        for work_name, workload in load.WORKLOADS.items():
            for name, command in servers.items():
                with serving(command(workload), folder / "server.log") as port:
                    result = load.run(port, workload)
                print(f"{work_name}, {name}: {result}", file=sys.stderr)
                speeds[name][work_name].append(result["tokens_per_s"])
    print_table(speeds)


if __name__ == "__main__":
    typer.run(main)
