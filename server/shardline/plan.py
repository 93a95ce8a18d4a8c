"""Decides how a checkpoint will be served, and finds what stands in the way, before any weight is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shardline.checkpoint.config import Config, read_config
from shardline.checkpoint.context import Context
from shardline.checkpoint.families import native_spec
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.source import Source, locate
from shardline.checkpoint.storage import Storage, open_storage
from shardline.checkpoint.text import Text, read_text
from shardline.checkpoint.weights import match_weights
from shardline.device import DeviceOptions, choose_backend, free_memory
from shardline.models import decoder
from shardline.models.interface import CacheNeeds, Model
from shardline.ops.batch import PAGE_TOKENS, Limits
from shardline.ops.interface import Backend
from shardline.problem import Problem, size
from shardline.proto import shard_pb2 as pb

# Generous counts of the float32 buffers that a step holds at once: of the hidden size for each token, and of
# the vocabulary's for each row.
_BUFFERS_PER_TOKEN = 40
_BUFFERS_PER_ROW = 2


@dataclass(frozen=True)
class Plan:
    backend: Backend[Any]
    load: Callable[[], Model]
    cache: CacheNeeds
    parameters: int
    hidden_size: int
    vocab_size: int

    def buffer_bytes(self, limits: Limits) -> int:
        per_token, per_row = _BUFFERS_PER_TOKEN * self.hidden_size, _BUFFERS_PER_ROW * self.vocab_size
        return 4 * (limits.tokens * per_token + limits.rows * per_row)

    def cache_layout(self, cache: CacheNeeds, limits: Limits, unloaded_bytes: int = 0) -> pb.CacheLayout:
        return pb.CacheLayout(
            page_tokens=PAGE_TOKENS,
            page_bytes=cache.page_bytes,
            groups=[pb.CacheGroup(window=window) for window in cache.windows],
            spare_bytes=max(0, free_memory(self.backend.device) - unloaded_bytes - self.buffer_bytes(limits)),
        )


def make_plan(
    options: CheckpointOptions, device: DeviceOptions, scratch: Path, request: pb.DescribeRequest
) -> tuple[pb.Description, Plan | None]:
    """`scratch` is a private folder that outlives the plan."""
    found = pb.Description()
    plan = None

    @contextmanager
    def noting_problems() -> Iterator[None]:
        try:
            yield
        except Problem as problem:
            found.problems.add(cause=problem.cause, remedy=problem.remedy)

    with noting_problems():
        source = locate(options.model_id, options.revision, options.hub_cache)
        config = read_config(source, options, scratch / "model")
        found.model.MergeFrom(_describe_config(source, config))
        text = None
        with noting_problems():
            text = read_text(config, options, scratch / "tokenizer")
            found.text.MergeFrom(_describe_text(text))
        # A server that cannot start anyway does not download its weights.
        fetch = partial(open_storage, source, request.headers_only or text is None)
        plan = _plan_model(config, fetch, text.vocab_size if text else 0, device, found.model)
        _check_memory(plan, request, found)
    return found, plan


def _plan_model(
    config: Config, fetch: Callable[[], Storage], tokenizer_size: int, device: DeviceOptions, model: pb.Model
) -> Plan:
    if (native := native_spec(config)) is not None:
        model.implementation = "native"
        storage = fetch()
        spec, weights = match_weights(*native, storage, tokenizer_size)
        if spec.learned_positions:
            model.context.CopyFrom(_describe_context(Context.within(config.context, spec.learned_positions)))
        backend = choose_backend(device, storage.dtype, native=True)
        load = partial(decoder.Decoder, spec, weights, backend)
        cache = decoder.cache_needs(spec, backend)
        plan = Plan(backend, load, cache, weights.parameters, spec.hidden_size, spec.vocab_size)
    else:
        # Imported late: transformers' modelling code takes seconds and hundreds of megabytes.
        from shardline.checkpoint import foreign
        from shardline.models import fallback

        model_class = foreign.model_class(config)
        model.implementation = "transformers"
        storage = fetch()
        checked = foreign.check_weights(model_class, config, storage, tokenizer_size)
        backend = choose_backend(device, storage.dtype, native=False)
        bridge = partial(fallback.Fallback, checked, backend.dtype, backend.device)
        cache = fallback.estimate_cache(checked.config, backend.dtype)
        plan = Plan(backend, bridge, cache, checked.parameters, checked.hidden_size, checked.vocab_size)
    model.layout = storage.layout
    model.device, model.backend = str(backend.device), backend.name
    model.dtype = str(backend.dtype).removeprefix("torch.")
    model.vocab_size, model.prefill_tokens = plan.vocab_size, backend.prefill_tokens
    return plan


def _check_memory(plan: Plan, request: pb.DescribeRequest, found: pb.Description) -> None:
    backend = plan.backend
    needed, free = plan.parameters * backend.dtype.itemsize, free_memory(backend.device)
    found.model.weight_bytes, found.model.memory_bytes = needed, free
    if needed > free:
        narrower = "pass --dtype bfloat16 to halve the weights, " if backend.dtype.itemsize > 2 else ""
        raise Problem(
            f"Too little memory: the weights need {size(needed)} and {size(free)} is free on {backend.device}",
            f"Free some, raise the container's limit, {narrower}or serve a smaller model",
        )
    limits = Limits((request.prefill_tokens or backend.prefill_tokens) + request.max_rows, request.max_rows, length=0)
    if needed + (buffers := plan.buffer_bytes(limits)) > free:
        raise Problem(
            f"Too little memory: a step's buffers need {size(buffers)} and {size(free - needed)} is left for them",
            "Lower --max-batch-prefill-tokens or --max-batch-size",
        )
    found.cache.MergeFrom(plan.cache_layout(plan.cache, limits, needed))


def _describe_config(source: Source, config: Config) -> pb.Model:
    context, switch = config.context, config.rope_switch
    return pb.Model(
        family=config.model_type,
        sha=source.sha,
        pipeline_tag=source.pipeline_tag,
        context=_describe_context(context) if context else None,
        rope_switch=pb.RopeSwitch(length=switch.length, follows_length=switch.follows_length) if switch else None,
    )


def _describe_context(context: Context) -> pb.Context:
    return pb.Context(length=context.length, source=context.source, limit=context.limit)


def _describe_text(text: Text) -> pb.Text:
    return pb.Text(
        tokenizer=text.tokenizer,
        chat_templates=text.chat.templates,
        chat_template_source=text.chat.source,
        special_tokens=text.special_tokens,
        eos_ids=text.eos_ids,
        end_of_turn_id=text.chat.end_of_turn_id,
    )
