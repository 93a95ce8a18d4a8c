"""Which of the host's GPUs to serve on. A GPU is judged by its memory and compute capability, never by its name."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from shardline.errors import Problem, describe, size

BFLOAT16_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Gpu:
    index: int  # torch's, among those that CUDA_VISIBLE_DEVICES leaves
    uuid: str
    name: str
    memory: int
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.uuid} ({self.name}, {size(self.memory)})"


@dataclass(frozen=True)
class Gpus:
    usable: tuple[Gpu, ...] = ()  # the largest first
    excluded: tuple[tuple[Gpu, str], ...] = ()  # with the reason

    @property
    def exclusions(self) -> str:
        return "; ".join(f"{gpu} is left out because {reason}" for gpu, reason in self.excluded)

    def require(self, count: int, workable: int | None = None) -> None:
        """Refuses more ranks than GPUs. `workable` is the count to suggest, if not all GPUs divide the model."""
        if count > (usable := len(self.usable)):
            raise Problem(
                f"{count} shards on this host need {count} GPUs, but {usable} {'is' if usable == 1 else 'are'} usable"
                + (f": {self.exclusions}" if self.excluded else ""),
                f"Pass --num-shard {workable or usable}, or check CUDA_VISIBLE_DEVICES",
            )


def choose_gpus(gpus: Sequence[Gpu], least_capability: tuple[int, int]) -> Gpus:
    """Ranks take equal parts in one dtype, so a GPU far below the best would hold all the others back."""
    ordered = sorted(gpus, key=lambda gpu: (gpu.memory >> 30, gpu.capability), reverse=True)
    best = next((gpu for gpu in ordered if gpu.capability >= least_capability), None)

    def flaw(gpu: Gpu) -> str | None:
        capability = "its compute capability, {}.{},".format(*gpu.capability)
        if best is None or gpu.capability < least_capability:
            return f"{capability} is below the {least_capability[0]}.{least_capability[1]} that this torch needs"
        if 2 * gpu.memory < best.memory:
            return f"it has less than half the memory of {best.uuid}"
        if (gpu.capability < BFLOAT16_CAPABILITY) != (best.capability < BFLOAT16_CAPABILITY):
            return f"{capability} calls for another dtype than that of {best.uuid}"
        return None

    flaws = {gpu: flaw(gpu) for gpu in ordered}
    excluded = tuple((gpu, reason) for gpu, reason in flaws.items() if reason)
    return Gpus(tuple(gpu for gpu in ordered if not flaws[gpu]), excluded)


def find_gpus(device: str | None, nodes: Path = Path("/dev")) -> Gpus:
    """For that `--device`. None usable means the CPU; a GPU that is there but cannot be used is an error."""
    if device == "cpu":
        return Gpus()
    if torch.cuda.is_available():
        built = [
            divmod(int(found[1]), 10) for arch in torch.cuda.get_arch_list() if (found := re.search(r"_(\d+)", arch))
        ]
        gpus = choose_gpus([_describe(index) for index in range(torch.cuda.device_count())], min(built, default=(0, 0)))
        if not gpus.usable:
            raise Problem(
                f"No GPU is usable: {gpus.exclusions}", "Install a torch built for that card, or pass --device cpu"
            )
        return gpus
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and any(nodes.glob("nvidia[0-9]*")):
        raise _unusable_driver()
    if device == "cuda":
        raise Problem(
            f"--device cuda was given, but torch {torch.__version__} finds no usable GPU",
            "Check the driver with nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu",
        )
    return Gpus()


def _describe(index: int) -> Gpu:
    gpu = torch.cuda.get_device_properties(index)
    return Gpu(index, f"GPU-{gpu.uuid}", gpu.name, gpu.total_memory, (gpu.major, gpu.minor))


def _unusable_driver() -> Problem:
    cause = f"This host has an NVIDIA GPU that torch {torch.__version__} cannot use"
    if torch.version.cuda is None:
        return Problem(f"{cause}: it is built without CUDA", "Install a CUDA build of torch, or pass --device cpu")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause += f" ({describe(error, 200)})"
    return Problem(
        cause,
        f"Check CUDA_VISIBLE_DEVICES, update the driver to one for CUDA {torch.version.cuda}, "
        "install a torch built for the CUDA version that nvidia-smi shows, or pass --device cpu",
    )
