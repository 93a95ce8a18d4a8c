"""Chooses the device, the dtype and the back end."""

import os
from dataclasses import dataclass
from typing import Any, cast

import torch
from loguru import logger

from shardline.backends.cpu.backend import CpuBackend
from shardline.backends.interface import Backend, EagerBackend
from shardline.backends.reference import ReferenceBackend
from shardline.errors import Problem
from shardline.hardware import host, numa
from shardline.hardware.gpus import BFLOAT16_CAPABILITY, Gpus, find_gpus
from shardline.hardware.memory import ONLY_RANK, LocalRank

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
CACHE_DTYPES = {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class DeviceOptions:
    """What the user asked for; `None` leaves the choice to us."""

    device: str | None = None
    dtype: str | None = None
    disable_custom_kernels: bool = False
    cpu_level: str | None = None
    cpu_threads: int | None = None
    kv_cache_dtype: str | None = None
    cuda_memory_fraction: float | None = None
    cuda_graphs: tuple[int, ...] | None = None
    deterministic: bool = False


def choose_backend(
    options: DeviceOptions,
    stored: torch.dtype,
    native: bool,
    local_rank: LocalRank = ONLY_RANK,
) -> Backend[Any]:
    gpus = find_gpus(options.device)
    threads = options.cpu_threads or max(1, host.usable_cores() // local_rank.ranks)
    torch.set_num_threads(threads)
    kernels = not options.disable_custom_kernels
    if options.cpu_level is not None and (gpus.usable or not kernels):
        runs = "a GPU is in use" if gpus.usable else "the reference one runs here"
        raise Problem(f"--cpu-level applies to the cpu back end, but {runs}", "Remove the flag")
    if gpus.usable:
        return _on_gpu(options, stored, kernels and native, gpus, local_rank)
    if options.cuda_memory_fraction is not None:
        logger.info("--cuda-memory-fraction is not needed: no GPU is in use")
    numa.pin(local_rank)
    if threads > (cpus := len(os.sched_getaffinity(0))):
        # The others could only take turns with them, and every stage would wait for a thread that is put aside.
        logger.warning(f"Running {cpus} threads, not {threads}: the shard may use no more CPUs than that")
        torch.set_num_threads(threads := cpus)
    _without_cuda_kernels(options, "the CPU is in use", invariant=kernels and native)
    dtype = DTYPES[options.dtype] if options.dtype else choose_dtype(stored, None)
    if not kernels:
        return ReferenceBackend(dtype, torch.device("cpu"))
    return CpuBackend(dtype, options.cpu_level, threads)


def choose_eager_backend(options: DeviceOptions, stored: torch.dtype) -> EagerBackend[Any]:
    """For transformers' models: the cpu back end or the reference one, never the cuda one."""
    return cast(EagerBackend[Any], choose_backend(options, stored, native=False))


def choose_dtype(stored: torch.dtype, capability: tuple[int, int] | None) -> torch.dtype:
    """A CPU, which has no compute `capability`, keeps the stored width. A GPU takes 16 bits."""
    if capability is None:
        return stored if stored in DTYPES.values() else torch.float32
    return torch.float16 if stored == torch.float16 or capability < BFLOAT16_CAPABILITY else torch.bfloat16


def _on_gpu(
    options: DeviceOptions, stored: torch.dtype, kernels: bool, gpus: Gpus, local_rank: LocalRank
) -> Backend[Any]:
    gpus.require(local_rank.ranks)
    gpu = gpus.usable[local_rank.index]
    # FlashInfer would compile all the same, and then trap, which no fallback survives.
    if kernels and options.dtype == "bfloat16" and gpu.capability < BFLOAT16_CAPABILITY:
        raise Problem(
            "--dtype bfloat16 needs compute capability 8.0, but {} has {}.{}".format(gpu, *gpu.capability),
            "Remove the flag, or pass --dtype float32 if float16 is too narrow for the model",
        )
    logger.info(f"Using {gpu}")
    if gpus.excluded and local_rank.index == 0:
        logger.info(gpus.exclusions)
    device = torch.device("cuda", gpu.index)
    torch.cuda.set_device(device)
    # Or a vision tower's convolution would round float32 to ten bits.
    torch.backends.cudnn.allow_tf32 = False
    if options.cuda_memory_fraction is not None:
        torch.cuda.set_per_process_memory_fraction(options.cuda_memory_fraction, device)
    dtype = DTYPES[options.dtype] if options.dtype else choose_dtype(stored, gpu.capability)
    if not kernels:
        _without_cuda_kernels(options, "the reference back end runs here", invariant=False)
        return ReferenceBackend(dtype, device)
    # Imported late: Triton takes time and memory that a CPU has no use for.
    from shardline.backends.cuda.backend import CudaBackend
    from shardline.backends.cuda.runtime import Runtime

    cache_dtype = CACHE_DTYPES[options.kv_cache_dtype] if options.kv_cache_dtype else None
    return CudaBackend(Runtime(device), dtype, cache_dtype, options.cuda_graphs, options.deterministic)


def _without_cuda_kernels(options: DeviceOptions, why: str, invariant: bool) -> None:
    """Refuses the cuda back end's flags that would change answers, and says that the others are needless."""
    if options.kv_cache_dtype is not None:
        raise Problem(f"--kv-cache-dtype applies to the cuda back end, but {why}", "Remove the flag")
    if options.deterministic and not invariant:
        raise Problem(
            "--deterministic needs Shardline's own kernels, but plain torch computes here",
            "Remove the flag, or serve a native family without --disable-custom-kernels",
        )
    if options.deterministic:
        logger.info("--deterministic is not needed: the cpu back end always is")
    if options.cuda_graphs is not None:
        logger.info(f"--cuda-graphs is not needed: {why}")
