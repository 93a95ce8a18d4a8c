"""Memory and cores, read from a made-up /proc and /sys; and the dtype that follows from the device."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from shardline.backends.cpu import abi
from shardline.backends.selection import choose_dtype
from shardline.hardware import host, numa
from shardline.hardware.host import free_memory, usable_cores
from shardline.hardware.memory import LocalRank

GIB = 2**30


def machine(root, cgroup, files):
    files = {"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {64 * GIB // 1024} kB", "proc/self/cgroup": cgroup} | {
        f"sys/{name}": text for name, text in files.items()
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_without_a_limit_the_machine_decides(tmp_path):
    assert free_memory(machine(tmp_path, "0::/", {"fs/cgroup/memory.max": "max"})) == 64 * GIB


def test_a_parents_limit_counts_and_the_page_cache_does_not(tmp_path):
    files = {
        "fs/cgroup/pod/app/memory.max": "max",
        "fs/cgroup/pod/memory.max": 8 * GIB,
        "fs/cgroup/pod/memory.current": 7 * GIB,
        "fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {2 * GIB}\nactive_file {GIB}",
    }
    assert free_memory(machine(tmp_path, "0::/pod/app", files)) == 4 * GIB


def test_the_lower_of_the_hard_limit_and_the_throttling_one_counts(tmp_path):
    files = {"fs/cgroup/memory.max": 8 * GIB, "fs/cgroup/memory.high": 3 * GIB, "fs/cgroup/memory.current": GIB}
    assert free_memory(machine(tmp_path, "0::/", files)) == 2 * GIB


def test_a_version_1_container_sees_only_its_mount(tmp_path):
    files = {"fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB, "fs/cgroup/memory/memory.usage_in_bytes": GIB}
    assert free_memory(machine(tmp_path, "4:memory:/docker/abc\n0::/", files)) == 3 * GIB


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"fs/cgroup/cpu.max": "max 100000"}, 8),
        ("0::/", {"fs/cgroup/cpu.max": "350000 100000"}, 3),
        ("0::/", {"fs/cgroup/cpu.max": "50000 100000"}, 1),
        ("2:cpu,cpuacct:/", {f"fs/cgroup/cpu,cpuacct/cpu.cfs_{n}_us": v for n, v in [("quota", 2), ("period", 1)]}, 2),
        (
            "0::/",
            {f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)},
            4,
        ),
    ],
)
def test_cores_follow_quotas_and_ignore_second_threads(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert usable_cores(machine(tmp_path, cgroup, files)) == cores


@pytest.mark.parametrize(
    ("stored", "capability", "served"),
    [
        (torch.float32, None, torch.float32),
        (torch.float16, None, torch.float16),
        (torch.float64, None, torch.float32),
        (torch.float32, (9, 0), torch.bfloat16),
        (torch.float16, (9, 0), torch.float16),
        (torch.bfloat16, (7, 5), torch.float16),
    ],
)
def test_a_cpu_keeps_the_stored_width_and_a_gpu_takes_16_bits(stored, capability, served):
    assert choose_dtype(stored, capability) == served


@pytest.mark.parametrize(
    ("vendor", "levels", "fastest"),
    [
        ("GenuineIntel", ("avx2", "avx512-vnni", "avx512-bf16"), "avx512-vnni"),
        ("AuthenticAMD", ("avx2", "avx512-vnni", "avx512-bf16"), "avx512-bf16"),
        ("GenuineIntel", ("portable", "avx2"), "avx2"),
    ],
)
def test_the_default_vector_level_is_the_one_that_the_cpu_is_fastest_at(monkeypatch, tmp_path, vendor, levels, fastest):
    (machine(tmp_path, "0::/", {}) / "proc/cpuinfo").write_text(f"processor\t: 0\nvendor_id\t: {vendor}\n")
    monkeypatch.setattr(host, "is_intel", partial(host.is_intel, tmp_path))
    monkeypatch.setattr(abi, "available_levels", lambda: levels)
    assert abi.fastest_level() == fastest


@pytest.mark.parametrize(
    ("allowed", "quota", "nodes"),
    [
        (range(16), "max", [range(8), range(8, 16)]),
        (range(4, 12), "max", [range(4, 8), range(8, 12)]),
        (range(8), "max", [range(8)]),
        (range(12), "max", [range(12)]),  # the smaller share would hold the larger one up
        (range(6, 10), "max", [range(6, 10)]),
        (range(16), "800000", [range(16)]),
    ],
)
def test_numa_nodes_count_if_we_have_equal_shares_of_them(monkeypatch, tmp_path, allowed, quota, nodes):
    files = {f"devices/system/node/node{cpu // 8}/cpu{cpu}": "" for cpu in range(16)}
    files |= {"devices/system/node/node2/cpulist": "", "fs/cgroup/cpu.max": f"{quota} 100000"}  # memory without CPUs
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert numa.nodes(machine(tmp_path, "0::/", files)) == list(map(set, nodes))


@pytest.mark.parametrize(
    "expected", [[{0, 1, 2, 3}], [{0, 1}, {2, 3}], [{0, 1, 2, 3}] * 3, [{index // 2} for index in range(8)]]
)
def test_ranks_divide_the_numa_nodes_where_that_comes_out_even(expected):
    ranks = [LocalRank(index, len(expected)) for index in range(len(expected))]
    assert [numa.cpus_of(rank, [{0}, {1}, {2}, {3}]) for rank in ranks] == expected


def test_pinning_confines_threads_that_already_run(monkeypatch):
    allowed = os.sched_getaffinity(0)
    monkeypatch.setattr(numa, "nodes", lambda: [{min(allowed)}, {max(allowed)}])
    with ThreadPoolExecutor(1) as other:
        assert other.submit(os.sched_getaffinity, 0).result() == allowed
        numa.pin(LocalRank(1, 2))
        pinned = other.submit(os.sched_getaffinity, 0).result()
        monkeypatch.setattr(numa, "nodes", lambda: [allowed])
        numa.pin(LocalRank(0, 1))
    assert pinned == {max(allowed)}
