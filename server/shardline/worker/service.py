"""The gRPC service of `proto/shard.proto`."""

import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import torch
from loguru import logger

from shardline.backends.batch import Limits
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.errors import Problem
from shardline.models.interface import Model
from shardline.models.pooling import PoolingModel
from shardline.multimodal.fetch import fetch
from shardline.proto import shard_pb2 as pb
from shardline.startup.memory_profiling import profile_free_memory, profile_image_memory
from shardline.startup.plan import Plan
from shardline.startup.planner import make_plan
from shardline.worker.assets import Assets
from shardline.worker.model_runner import ModelRunner
from shardline.worker.report import Reporter, explain
from shardline.worker.run_ahead import run_ahead
from shardline.worker.step_sampling import Collect

# More than the calls that the router makes at once.
_THREADS = 64
# More than two steps hold at once.
_YOUNG_OBJECTS = 10_000

# Wraps a function, so that it runs on the shard's device and an error in it is reported.
Guard = Callable[[Callable[[Any], Any]], Callable[[Any], Any]]


class Shard:
    """Each call sets what the next one needs."""

    _plan: Plan
    _model: Model
    assets: Assets
    _limits: Limits
    _runner: ModelRunner

    def __init__(self, checkpoint: CheckpointOptions, device: DeviceOptions, scratch: Path) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._scratch = scratch
        self._gpu: torch.device | None = None

    def enter_device(self) -> None:
        """Every thread starts on GPU 0, where a call without a device would make a context of some hundred MiB."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    def describe(self, request: pb.DescribeRequest) -> pb.Description:
        description, plan = make_plan(self._checkpoint, self._device, self._scratch, request)
        if plan is not None:
            self._plan = plan
            self._gpu = plan.backend.device if plan.backend.device.type == "cuda" else None
        return description

    def load(self, request: pb.StepLimits) -> pb.CacheLayout:
        self._limits = Limits(request.max_tokens, request.max_rows, request.max_length)
        self._model = self._plan.load()
        self.assets = Assets(self._plan, self._model, self._checkpoint.hub_cache)
        layout = self._plan.cache_layout(self._model.cache, self._limits)
        if self._plan.backend.device.type == "cuda":
            encode = partial(self.assets.encode_largest_image, self._limits.length)
            tower = profile_image_memory(encode, self._plan.backend.device)
            layout.spare_bytes = max(0, profile_free_memory(self._model, self._plan.backend, self._limits) - tower)
        return layout

    def warmup(self, request: pb.WarmupRequest) -> pb.WarmupResponse:
        forward = self._model.compile(request.pages, replace(self._limits, state_slots=request.state_slots))
        groups, pools = len(self._model.cache.windows), isinstance(self._model, PoolingModel)
        self._runner = ModelRunner(forward, self._plan.backend, groups, self.assets, self._limits, pools)
        self._runner.warm_up()
        return pb.WarmupResponse(backend=self._plan.backend.name, limitations=self._model.limitations)

    def step(self, work: pb.StepInput, following: Iterator[bytes]) -> pb.StepResult:
        return self._launch(work, following)()

    def run(self, inputs: Iterator[bytes], executor: Executor, guard: Guard) -> Iterator[bytes]:
        """The stream of steps."""
        launched = map(guard(lambda work: self._launch(pb.StepInput.FromString(work), inputs)), inputs)
        collect = guard(lambda step: step().SerializeToString())
        return map(collect, run_ahead(launched, executor) if self._runner.runs_ahead else launched)

    def _launch(self, work: pb.StepInput, following: Iterator[bytes]) -> Collect:
        return self._runner.launch(work.step, lambda: pb.StepInput.FromString(next(following)).masks)


def collect_garbage_rarely() -> None:
    """A full collection over the libraries' objects would stall a step. Nor should a step's rows start a small one."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.enable()


def _fetch_image(request: pb.FetchImageRequest) -> pb.FetchedImage:
    kind = "video" if request.is_video else "image"
    return pb.FetchedImage(data=fetch(request.url, request.max_bytes, request.allow_private, kind))


def serve(socket: Path, checkpoint: CheckpointOptions, device: DeviceOptions, reporter: Reporter) -> None:
    scratch = socket.with_suffix("")
    scratch.mkdir()
    shard = Shard(checkpoint, device, scratch)

    def guard(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(argument: Any) -> Any:
            try:
                shard.enter_device()
                return function(argument)
            except (grpc.RpcError, StopIteration):
                raise  # the router has gone, and this process is about to be ended
            except Exception as error:
                reporter.fail(error)

        return call

    def guarded(method: Callable[[Any], Any], request_type: Any) -> Callable[[bytes, object], bytes]:
        handle = guard(lambda request: method(request_type.FromString(request)).SerializeToString())
        return lambda request, _context: handle(request)

    def beside(method: Callable[[Any], Any], request_type: Any, response_type: Any) -> Any:
        """For work on one request's input, whose failure is that request's alone."""

        def answer(request: Any) -> Any:
            try:
                return method(request)
            except Exception as error:
                problem, trace = explain(error)
                if trace:
                    logger.warning(trace)
                return response_type(problem=pb.Problem(cause=problem.cause, remedy=problem.remedy))

        return grpc.unary_unary_rpc_method_handler(guarded(answer, request_type))

    def warmup(request: pb.WarmupRequest) -> pb.WarmupResponse:
        response = shard.warmup(request)
        collect_garbage_rarely()
        return response

    executor = ThreadPoolExecutor(_THREADS, initializer=torch.set_grad_enabled, initargs=(False,))
    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Describe": grpc.unary_unary_rpc_method_handler(guarded(shard.describe, pb.DescribeRequest)),
        "Load": grpc.unary_unary_rpc_method_handler(guarded(shard.load, pb.StepLimits)),
        "Warmup": grpc.unary_unary_rpc_method_handler(guarded(warmup, pb.WarmupRequest)),
        "Run": grpc.stream_stream_rpc_method_handler(lambda inputs, _: shard.run(inputs, executor, guard)),
        "CheckAdapter": beside(lambda source: shard.assets.check_adapter(source), pb.AdapterSource, pb.AdapterInfo),
        "LoadAdapter": beside(
            lambda load: shard.assets.load_adapter(load), pb.LoadAdapterRequest, pb.LoadAssetResponse
        ),
        "FetchImage": beside(_fetch_image, pb.FetchImageRequest, pb.FetchedImage),
        "InspectImage": beside(lambda image: shard.assets.inspect_image(image), pb.Image, pb.ImageInfo),
        "EncodeImage": beside(
            lambda image: shard.assets.encode_image(image), pb.EncodeImageRequest, pb.LoadAssetResponse
        ),
    }
    # The steps keep their threads. They wait for the interpreter whenever another has it, so its turns are short.
    sys.setswitchinterval(0.0005)
    handlers = [grpc.method_handlers_generic_handler("shardline.Shard", methods)]
    server = grpc.server(executor, handlers, options=[("grpc.max_receive_message_length", -1)])
    try:
        server.add_insecure_port(f"unix:{socket}")
    except RuntimeError as error:
        raise Problem(f"The shard cannot listen on {socket}", "Give --shard-uds-path another place") from error
    server.start()
    server.wait_for_termination()
