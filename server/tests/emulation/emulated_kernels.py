"""A pytest plugin for scripts/check-arm. It sends every call of the CPU kernels to `guest.c`, which runs under qemu."""

import ctypes
import gc
import shlex
import struct
import subprocess

import numpy as np
import pytest
import torch

from shardline.backends.cpu import abi, arena, ffi


class _Function:
    """Stands in for one of a `ctypes.CDLL`."""

    def __init__(self, guest, name):
        self._guest, self._name = guest, name

    def __call__(self, *arguments):
        words = [argument or 0 for argument in arguments] + [0] * (6 - len(arguments))
        returns_text = self.restype is ctypes.c_char_p
        gc.disable()  # a collected engine would put a call of its own between this one and its reply
        try:
            self._guest.stdin.write(struct.pack("64s7Q", self._name.encode(), *words, returns_text))
            self._guest.stdin.flush()
            if not (reply := self._guest.stdout.read(8)):
                pytest.exit(f"the emulated kernels died in {self._name}, with status {self._guest.wait()}", 1)
            if returns_text:
                return self._guest.stdout.read(int.from_bytes(reply, "little"))
            return self.restype and self.restype.from_buffer_copy(reply).value
        finally:
            gc.enable()


class _Library:
    def __init__(self, command):
        heap = ctypes.c_int.in_dll(ctypes.CDLL(None), "heap_file").value
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._guest = subprocess.Popen([*command, str(heap)], pass_fds=[heap], env={}, **pipes)

    def __getattr__(self, name):
        return _Function(self._guest, name)


def pytest_addoption(parser):
    parser.addoption("--guest", help="the command that runs guest.c with the kernels")
    parser.addoption("--level", help="the one to test, which the emulated CPU must have as its highest")


def pytest_configure(config):
    library, level = _Library(shlex.split(config.option.guest)), config.option.level
    ffi.open_library = lambda: library
    arena._map = lambda size: _aligned(torch.from_numpy(np.zeros(size + 64, np.uint8)))  # from malloc, unlike a mapping
    if (found := abi.available_levels())[-1] != level:
        raise pytest.UsageError(f"the emulated CPU has the levels {found}, whose highest is not {level}")
    abi.available_levels = lambda: (level,)


def _aligned(memory):
    return memory[-memory.data_ptr() % 64 :]
