"""Chooses the device, the dtype and the back end."""

from dataclasses import dataclass
from typing import Any

import torch

from shardline import machine
from shardline.ops.cpu.backend import CpuBackend
from shardline.ops.interface import Backend
from shardline.ops.reference import ReferenceBackend
from shardline.problem import Problem

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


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


def choose_backend(options: DeviceOptions, stored: torch.dtype, native: bool) -> Backend[Any]:
    device = _choose_device(options.device)
    dtype = DTYPES[options.dtype] if options.dtype else choose_dtype(stored, _capability(device))
    threads = options.cpu_threads or machine.usable_cores()
    torch.set_num_threads(threads)
    if native and device.type == "cpu" and not options.disable_custom_kernels:
        return CpuBackend(dtype, options.cpu_level, threads)
    if options.cpu_level is not None:
        raise Problem("--cpu-level applies to the cpu back end, but the reference one runs here", "Remove the flag")
    return ReferenceBackend(dtype, device)


def choose_dtype(stored: torch.dtype, capability: tuple[int, int] | None) -> torch.dtype:
    """A CPU, which has no compute `capability`, keeps the stored width. A GPU takes 16 bits."""
    if capability is None:
        return stored if stored in DTYPES.values() else torch.float32
    return torch.float16 if stored == torch.float16 or capability < (8, 0) else torch.bfloat16


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.free_memory()


def _choose_device(asked: str | None) -> torch.device:
    if asked != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", 0)
    if asked == "cuda":
        raise Problem(
            f"--device cuda was given, but torch {torch.__version__} finds no usable GPU",
            "Check the driver with nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu",
        )
    return torch.device("cpu")


def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None
