"""The shard's entry point: nothing that can fail is imported before failures can be reported."""

import gc
import os
import runpy
import sys

from shardline.worker.report import Reporter


def main() -> None:
    if sys.argv[1:2] == ["bench"]:
        del sys.argv[1]
        runpy.run_module("shardline.bench", run_name="__main__")
        return
    reporter = Reporter()
    # Other libraries' idle threads must not spin on the cores that the kernels and the router need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # What matters among transformers' warnings is checked, and worded, here.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # transformers would read all tensors at once, on threads; one at a time bounds the peak.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    # Starting makes a million objects that are here to stay. The service collects again after warm-up.
    gc.disable()
    try:
        from shardline.worker.cli import app

        app(obj=reporter, standalone_mode=False)
    except Exception as error:
        reporter.fail(error)
