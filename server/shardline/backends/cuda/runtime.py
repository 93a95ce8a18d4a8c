"""All that only a GPU can do: pinned memory, events and graphs."""

import os
import sysconfig
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import call

import torch
from torch import Tensor

Capture = Callable[[Callable[[], object]], Callable[[], None]]


class Runtime:
    def __init__(self, device: torch.device) -> None:
        # Triton warns that this default will change.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
        gpu = torch.cuda.get_device_properties(device)
        # FlashInfer would compile for every visible GPU, and fail on one that is left out for its age.
        os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", f"{gpu.major}.{gpu.minor}")
        # It runs the ninja that was installed with it, by name, and the environment need not be activated.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        self.device = device
        self.multiprocessors: int = gpu.multi_processor_count
        self.capability: tuple[int, int] = gpu.major, gpu.minor
        self.tensor_cores: bool = gpu.major >= 8  # Triton does not use those of older GPUs
        self._pause: Callable[[Callable[[], None]], None] = call

    def current(self) -> AbstractContextManager[object]:
        """The current GPU is a thread's own, and Triton launches on it."""
        return torch.cuda.device(self.device)

    def pinned(self, values: Tensor) -> Tensor:
        """torch does not reuse the memory until the copies from it are done."""
        return values.pin_memory()

    def upload(self, values: Tensor) -> Tensor:
        return self.pinned(values).to(self.device, non_blocking=True)

    def download(self, values: Tensor) -> Tensor:
        """A copy on the host, which may be read after a later `fence`."""
        return torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)

    def fence(self) -> Callable[[], None]:
        """What waits for the work that is queued so far."""
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

    def capturer(self) -> Capture:
        """What turns a function into its replay. The graphs share their memory, so only one may run at a time."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

        def capture(run: Callable[[], object]) -> Callable[[], None]:
            graphs: list[torch.cuda.CUDAGraph] = []
            steps: list[Callable[[], None]] = []

            def begin() -> None:
                graphs.append(torch.cuda.CUDAGraph())
                steps.append(graphs[-1].replay)
                # Local to the thread, since NCCL's watchdog polls events meanwhile, and other threads load assets.
                graphs[-1].capture_begin(pool, capture_error_mode="thread_local")

            def pause(launch: Callable[[], None]) -> None:
                graphs[-1].capture_end()
                steps.append(launch)
                begin()

            def replay() -> None:
                for step in steps:
                    step()

            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # which the allocator cannot do during a capture
            with torch.cuda.stream(stream):
                begin()
                self._pause = pause
                try:
                    run()
                finally:
                    self._pause = call
                    graphs[-1].capture_end()
            return replay

        return capture

    def pause(self, launch: Callable[[], None]) -> None:
        """Calls `launch`. A capture instead ends its graph and begins another, and each replay calls it between them.

        A graph's tensors do not outlive its capture, so `launch` may use only others.
        """
        self._pause(launch)
