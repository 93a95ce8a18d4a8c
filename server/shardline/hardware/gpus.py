"""Which of the host's GPUs to serve on. A card is judged by its memory and compute capability, never by its name."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from shardline.errors import Problem, describe, size

BFLOAT16_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Card:
    index: int  # torch's, among those that CUDA_VISIBLE_DEVICES leaves
    uuid: str
    name: str
    memory: int
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.uuid} ({self.name}, {size(self.memory)})"


@dataclass(frozen=True)
class Cards:
    usable: tuple[Card, ...] = ()  # the largest first
    excluded: tuple[tuple[Card, str], ...] = ()  # with the reason

    @property
    def exclusions(self) -> str:
        return "; ".join(f"{card} is left out because {reason}" for card, reason in self.excluded)

    def require(self, count: int, workable: int | None = None) -> None:
        """Refuses more ranks than cards. `workable` is the count to suggest, if not all cards divide the model."""
        if count > (usable := len(self.usable)):
            raise Problem(
                f"{count} shards on this host need {count} GPUs, but {usable} {'is' if usable == 1 else 'are'} usable"
                + (f": {self.exclusions}" if self.excluded else ""),
                f"Pass --num-shard {workable or usable}, or check CUDA_VISIBLE_DEVICES",
            )


def choose_cards(cards: Sequence[Card], least_capability: tuple[int, int]) -> Cards:
    """Ranks take equal parts in one dtype, so a card far below the best would hold all the others back."""
    ordered = sorted(cards, key=lambda card: (card.memory >> 30, card.capability), reverse=True)
    best = next((card for card in ordered if card.capability >= least_capability), None)

    def flaw(card: Card) -> str | None:
        capability = "its compute capability, {}.{},".format(*card.capability)
        if best is None or card.capability < least_capability:
            return f"{capability} is below the {least_capability[0]}.{least_capability[1]} that this torch needs"
        if 2 * card.memory < best.memory:
            return f"it has less than half the memory of {best.uuid}"
        if (card.capability < BFLOAT16_CAPABILITY) != (best.capability < BFLOAT16_CAPABILITY):
            return f"{capability} calls for another dtype than that of {best.uuid}"
        return None

    flaws = {card: flaw(card) for card in ordered}
    excluded = tuple((card, reason) for card, reason in flaws.items() if reason)
    return Cards(tuple(card for card in ordered if not flaws[card]), excluded)


def find_cards(device: str | None, nodes: Path = Path("/dev")) -> Cards:
    """For that `--device`. None usable means the CPU; a GPU that is there but cannot be used is an error."""
    if device == "cpu":
        return Cards()
    if torch.cuda.is_available():
        built = [
            divmod(int(found[1]), 10) for arch in torch.cuda.get_arch_list() if (found := re.search(r"_(\d+)", arch))
        ]
        cards = choose_cards(
            [_describe(index) for index in range(torch.cuda.device_count())], min(built, default=(0, 0))
        )
        if not cards.usable:
            raise Problem(
                f"No GPU is usable: {cards.exclusions}", "Install a torch built for that card, or pass --device cpu"
            )
        return cards
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and any(nodes.glob("nvidia[0-9]*")):
        raise _unusable_driver()
    if device == "cuda":
        raise Problem(
            f"--device cuda was given, but torch {torch.__version__} finds no usable GPU",
            "Check the driver with nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu",
        )
    return Cards()


def _describe(index: int) -> Card:
    card = torch.cuda.get_device_properties(index)
    return Card(index, f"GPU-{card.uuid}", card.name, card.total_memory, (card.major, card.minor))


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
