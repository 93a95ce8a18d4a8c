"""The memory that one rank may take."""

from dataclasses import dataclass

import torch

from shardline.hardware import host


@dataclass(frozen=True)
class LocalRank:
    """A rank among those of its host."""

    index: int = 0
    ranks: int = 1


ONLY_RANK = LocalRank()


def free_memory(device: torch.device, local_rank: LocalRank = ONLY_RANK) -> int:
    """What this rank may still take: its share of the host's memory, or of its GPU's."""
    if device.type != "cuda":
        return host.free_memory() // local_rank.ranks
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device)) - torch.cuda.memory_reserved(device)
    return max(0, min(free, allowed))
