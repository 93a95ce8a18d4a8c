"""Every kernel compiles to machine code for each common GPU, and fits its shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from shardline.backends.cuda import kernels

FP8_ONLY = {"_round_to_fp8", "_fp8_matmul"}


def test_each_kernel_compiles_within_each_cards_shared_memory():
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = {name for name in re.findall(r"@triton.jit.*\ndef (\w+)", sources) if f" {name}[" in sources}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py")]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    expected = {(gpu, name) for gpu in (75, 86, 90, 100) for name in launched if gpu >= 89 or name not in FP8_ONLY}
    assert {(gpu, name) for gpu, name, _ in compiled} == expected
