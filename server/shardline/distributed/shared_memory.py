"""The exchange between CPU ranks on one host, through memory that they share."""

import mmap
import os

import psutil
import torch
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]

from shardline.backends.cpu import abi
from shardline.distributed.rank import Rank

# What a rank gives at once. A larger tensor goes in pieces.
_SLOT_BYTES = 1 << 20


class SharedMemory:
    """Each rank writes to its slot, waits for the others, and reads all slots.

    Two sets of slots take turns: a rank can be one exchange ahead of a reader, but never two.
    """

    def __init__(self, rank: Rank, store: Store) -> None:
        self._rank, self._exchanges = rank, 0
        header = rank.count * abi.BARRIER_BYTES
        size = header + 2 * rank.count * _SLOT_BYTES
        if rank.index == 0:
            # It has no name to leave behind after a crash, and a container's small /dev/shm does not limit it.
            os.ftruncate(descriptor := os.memfd_create("shardline-ranks"), size)
            store.set("memory", f"/proc/{os.getpid()}/fd/{descriptor}")
        store.set(f"process {rank.index}", str(os.getpid()))
        self._processes = [psutil.Process(int(store.get(f"process {index}"))) for index in range(rank.count)]
        with open(store.get("memory"), "r+b") as file:  # noqa: PTH123
            memory = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
        self._barrier = memory.data_ptr()
        self._sets = memory[header:].view(2, rank.count, _SLOT_BYTES).unbind()

    def all_gather(self, x: Tensor, parts: Tensor) -> None:
        """Fills `parts`, which is [ranks, *x.shape]. Raises ConnectionError if a rank has ended."""
        own, everyones = x.contiguous().view(-1).view(torch.uint8), parts.view(len(parts), -1).view(torch.uint8)
        for start in range(0, len(own), _SLOT_BYTES):
            self._exchanges += 1
            piece = own[start : start + _SLOT_BYTES]
            slots = self._sets[self._exchanges % 2][:, : len(piece)]
            slots[self._rank.index] = piece
            while not self._all_arrive():
                # A rank may arrive, pass and end between the two looks.
                if not all(map(_is_alive, self._processes)) and not self._all_arrive():
                    raise ConnectionError("another rank has ended")
            everyones[:, start : start + _SLOT_BYTES] = slots

    def _all_arrive(self) -> bool:
        return abi.barrier(self._barrier, self._rank.count, self._rank.index, self._exchanges)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
