"""What adapters cost on the `batch` workload: none, 16 different ones, and those 16 among 1,000 registered."""

import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import peft
import torch
import typer
from transformers import AutoModelForCausalLM

import workloads
from servers import NO_DRAFTS, serving, shardline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USED, REGISTERED, RANK = 16, 1000, 16


def write_adapters(folder: Path) -> None:
    """Those that the traffic does not use are links to the files of those that it does."""
    config = peft.LoraConfig(r=RANK, target_modules="all-linear")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False), config)
    for number in range(USED):
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(parameter, std=0.01)
        model.save_pretrained(str(folder / str(number)))
    for number in range(USED, REGISTERED):
        (folder / str(number)).mkdir()
        for file in (folder / str(number % USED)).iterdir():
            os.link(file, folder / str(number) / file.name)


def main(rounds: Annotated[int, typer.Option(min=1)] = 7) -> None:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, used = Path(scratch), [str(number) for number in range(USED)]
        write_adapters(folder)
        setups = {"no adapter": 0, f"{USED} adapters": USED, f"{USED} of {REGISTERED}": REGISTERED}
        ports = {}
        for name, count in setups.items():
            # The used ones come last, so that among the many they are not loaded until they are asked for.
            listed = ",".join(f"{number}={folder / str(number)}" for number in reversed(range(count)))
            command = shardline(MODEL, *NO_DRAFTS, "--lora-adapters", listed)
            ports[name] = stack.enter_context(serving(command, folder / "log"))
        speeds: dict[str, list[float]] = {name: [] for name in setups}
        for _ in range(1 + rounds):
            for name, port in ports.items():
                speeds[name].append(
                    workloads.run(
                        port, workloads.WORKLOADS["batch"], used if setups[name] else ["tgi"]
                    ).tokens_per_second
                )
                print(f"{name}: {speeds[name][-1]:.1f}", file=sys.stderr)

    base = statistics.median(speeds["no adapter"][1:])
    print("| | First round | Later rounds | Share of the base model's speed |\n|---|---|---|---|")
    for name, (first, *later) in speeds.items():
        median = statistics.median(later)
        print(f"| {name} | {first:.0f} | {median:.0f} ({min(later):.0f} to {max(later):.0f}) | {median / base:.0%} |")


if __name__ == "__main__":
    typer.run(main)
