"""The ranks' connection: NCCL between GPUs, shared memory between the CPU ranks of one host, or else gloo."""

import os
import re
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import cast
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from shardline.distributed.rank import Rank
from shardline.distributed.shared_memory import SharedMemory
from shardline.errors import Problem, describe

# The status of a rank that stops only because another has: the launcher looks elsewhere for the cause.
PEER_LOST_STATUS = 75

# All ranks are told to meet at the same moment. From then on, it is the launcher that notices a hang.
_MEETING_TIME = timedelta(minutes=2)
_NEVER = timedelta(days=7)
_GRACE_SECONDS = 2
# torch has no exception class for this.
_PEER_LOST = re.compile(
    r"(closed|reset) by peer|Broken pipe|(Read|Write) error|Socket (unexpectedly )?closed|remote process exited"
)


class ProcessGroup:
    """Joins on creation, which a process does once. Only the steps' thread may use it."""

    def __init__(self, rank: Rank, device: torch.device, deterministic: bool, cpu_kernels: bool) -> None:
        """`cpu_kernels` says whether the cpu back end runs, whose library has the barrier for shared memory."""
        self._count = rank.count
        # A library's order of summing depends on the tensor's size, and so on the batch. Two terms have no order.
        self._in_order = rank.count > 2 and (deterministic or device.type == "cpu")
        self._all_gather: Callable[[Tensor, Tensor], object]
        try:
            store = _meet(rank)
            if cpu_kernels and rank.hosts == 1:
                self._all_gather, self._in_order = SharedMemory(rank, store).all_gather, True
            else:
                _join(rank, device, store)
                self._all_gather = lambda x, parts: dist.all_gather_into_tensor(parts.flatten(0, 1), x.contiguous())
        except (OSError, RuntimeError, psutil.Error) as error:
            # If the reason is another rank's end, the launcher stops this one meanwhile.
            time.sleep(_GRACE_SECONDS)
            hint = "NCCL_DEBUG=INFO tells more" if device.type == "cuda" else "Or pass --num-shard 1"
            raise Problem(
                f"Shard {rank.index} cannot reach the others at {rank.rendezvous} ({describe(error)})",
                f"Check --master-addr, and that no firewall stands between the hosts. {hint}"
                if rank.hosts > 1
                else f"Check that the loopback interface is up and /dev/shm has room. {hint}",
            ) from error

    def all_reduce(self, x: Tensor, result: Tensor) -> None:
        if self._in_order:
            first, *others = self.all_gather(x)
            total = first.float()
            for part in others:
                total += part
        else:
            total = result.copy_(x) if result.is_contiguous() else x.clone(memory_format=torch.contiguous_format)
            _collective(dist.all_reduce, total)
        if total is not result:
            result.copy_(total)

    def all_gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""
        parts = x.new_empty(self._count, *x.shape)
        _collective(self._all_gather, x, parts)
        return parts


def _collective(call: Callable[..., object], *tensors: Tensor) -> None:
    if not tensors[0].numel():
        return  # a step without logits, on all ranks alike
    try:
        call(*tensors)
    except (RuntimeError, ConnectionError) as error:
        if isinstance(error, ConnectionError) or _PEER_LOST.search(str(error)):
            os._exit(PEER_LOST_STATUS)
        raise


def _meet(rank: Rank) -> Store:
    store: Store
    if rank.hosts == 1:
        store = FileStore(rank.rendezvous.removeprefix("file://"), rank.count)
        store.set_timeout(_MEETING_TIME)
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    else:
        address = urlsplit(rank.rendezvous)
        host, port = address.hostname or "", address.port or 0
        family, _, _, _, master = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server(master, family=family).detach() if rank.index == 0 else None
        store = TCPStore(str(master[0]), port, rank.count, rank.index == 0, _MEETING_TIME, master_listen_fd=listener)
        # And gloo on whatever the host's name resolves to, which is often loopback.
        if interface := _interface_toward(family, master):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    return store


def _join(rank: Rank, device: torch.device, store: Store) -> None:
    # NCCL's diagnostics would open a fixed port; its watchdog would abort this rank for another's fault.
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(
        backend, store=store, rank=rank.index, world_size=rank.count, timeout=_MEETING_TIME, device_id=gpu
    )
    # NCCL connects, and takes its memory, at first use: that must be before the cache is sized or a graph captured.
    probe = torch.zeros(rank.count, device=device)
    _collective(dist.all_reduce, probe)
    _collective(dist.all_gather_into_tensor, probe, probe[:1].clone())
    cast(dist.ProcessGroup, dist.group.WORLD).set_timeout(_NEVER)


def _interface_toward(family: socket.AddressFamily, address: tuple[object, ...]) -> str | None:
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)  # sends nothing
        own = route.getsockname()[0]
    return next((name for name, found in psutil.net_if_addrs().items() if any(a.address == own for a in found)), None)
