"""The memory and cores that this process may use, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping or meeting a cgroup's limit."""
    free = _fields(root / "proc/meminfo")["MemAvailable:"] * 1024
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),  # past it the kernel throttles the group almost to a halt
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (limit := _read(group / limit_file)).isdigit():
                # The page cache counts as used, but gives way when memory is needed.
                stat = _fields(group / "memory.stat")
                cached = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                free = min(free, int(limit) - int(_read(group / usage_file) or 0) + cached)
    return max(free, 0)


def physical_cores(cpus: set[int], root: Path = Path("/")) -> int:
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores: a second thread on one shares its multipliers and its path to memory."""
    cores = physical_cores(os.sched_getaffinity(0), root)
    for group in _cgroups(root, "cpu"):
        quota = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(number.isdigit() for number in quota):
            cores = min(cores, math.floor(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def is_intel(root: Path = Path("/")) -> bool:
    return "GenuineIntel" in _read(root / "proc/cpuinfo")


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and all above it, in both versions. In a container only the mount's own folder may exist."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}
