"""Stands in for `shardline-shard` beside a copy of the launcher, so that `serving.py` can stub or time the shard.

With PROBE=instant it answers every step at once. With PROBE=FILE it appends the seconds of each forward pass's native
call to that file.
"""

import os
import time
from typing import Any

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from shardline.backends.cpu import abi
from shardline.proto import shard_pb2 as pb
from shardline.worker import main, model_runner, step_sampling


def answer_at_once(_: object, step: pb.Step, *__: object) -> step_sampling.Collect:
    token = [pb.Token(id=1000)]
    outputs = [pb.Output(sequence=row.sequence, tokens=token) for row in step.rows if row.sample]
    return lambda: pb.StepResult(outputs=outputs)


def time_forward_passes(path: str) -> None:
    run, prepare = abi.Engine.run, step_sampling.HostSampling._prepare
    log, sampling = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), False

    def timed(engine: abi.Engine, *arguments: Any) -> None:
        nonlocal sampling
        began = time.perf_counter()
        run(engine, *arguments)
        if not sampling:
            os.write(log, f"{time.perf_counter() - began}\n".encode())
        sampling = False

    def before_sampling(*arguments: Any) -> Any:
        nonlocal sampling
        sampling = True
        return prepare(*arguments)

    setattr(abi.Engine, "run", timed)  # noqa: B010
    setattr(step_sampling.HostSampling, "_prepare", before_sampling)  # noqa: B010


if os.environ["PROBE"] == "instant":
    setattr(model_runner.ModelRunner, "launch", answer_at_once)  # noqa: B010
else:
    time_forward_passes(os.environ["PROBE"])
main.main()
