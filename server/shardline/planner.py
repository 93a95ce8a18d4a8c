"""Decides how a checkpoint will be served, and finds what stands in the way, before any weight is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from shardline.cards import find_cards
from shardline.checkpoint.config import Config, read_config
from shardline.checkpoint.context import Context
from shardline.checkpoint.families import native_spec
from shardline.checkpoint.names import Names, is_vision
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.source import Source, locate
from shardline.checkpoint.spec import ModelSpec
from shardline.checkpoint.storage import Storage, open_storage
from shardline.checkpoint.text import Text, read_text
from shardline.checkpoint.weights import match_weights
from shardline.device import DeviceOptions, choose_backend, free_memory
from shardline.models import decoder
from shardline.ops.batch import Limits
from shardline.parallel.decoder import load_decoder
from shardline.parallel.rank import Rank, choose_rank
from shardline.parallel.share import Share
from shardline.plan import Plan
from shardline.problem import Problem, size
from shardline.proto import shard_pb2 as pb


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
        fetch = partial(open_storage, source, request.headers_only or text is None, config.quantization)
        native = native_spec(config)
        rank = choose_rank(request.rank, config.model_type, native[0] if native else None, find_cards(device.device))
        found.model.shards = rank.count
        if native is not None:
            found.model.implementation = "native"
            storage = fetch()
            plan = _plan_native(
                native, config, storage, text, options, device, rank, scratch / "processor", found.model
            )
        else:
            plan, storage = _plan_fallback(config, fetch, text, device, found.model)
        if options.processor is not None and not found.model.HasField("vision"):
            raise Problem(f"--processor is given, but {config.model_type} takes no images here", "Remove the flag")
        _describe_plan(plan, storage, found.model)
        for adapter in request.adapters:
            with noting_problems():
                found.adapters.append(plan.check_adapter(adapter, options.hub_cache, request.headers_only))
        _check_memory(plan, request, found)
    return found, plan


def _plan_native(
    native: tuple[ModelSpec, Names],
    config: Config,
    storage: Storage,
    text: Text | None,
    options: CheckpointOptions,
    device: DeviceOptions,
    rank: Rank,
    scratch: Path,
    model: pb.Model,
) -> Plan:
    spec, names = native
    tower, vision = None, None
    if config.has_vision:
        # Imported late, as is the fallback: transformers' modelling code takes seconds and hundreds of megabytes.
        from shardline.vision.setup import plan_vision
        from shardline.vision.tower import Tower

        tower = Tower(config) if any(is_vision(tensor.name) for tensor in storage.tensors) else None
        if text is not None:
            described, vision = plan_vision(config, text, tower, options, scratch)
            model.vision.CopyFrom(described)
    tower_shapes = tower.shapes if tower else {}
    spec, weights = match_weights(spec, names, storage, text.vocab_size if text else 0, tower_shapes)
    if spec.learned_positions:
        model.context.CopyFrom(_describe_context(Context.within(config.context, spec.learned_positions)))
    backend = choose_backend(device, storage.dtype, native=True, place=rank.place)
    share = Share(spec, rank)
    return Plan(
        backend=backend,
        load=partial(load_decoder, share, weights, backend, device.deterministic),
        cache=decoder.cache_needs(share.spec, backend),
        weight_bytes=share.weights(weights).held_bytes(backend.dtype),
        hidden_size=spec.hidden_size,
        vocab_size=spec.vocab_size + spec.extra_embeddings,
        targets=decoder.targets(spec, names, tower_shapes),
        rope_axes=spec.ropes[0].axes if spec.ropes else (),
        load_vision=partial(vision.load, weights, backend, share.kv_heads) if vision else None,
        place=rank.place,
    )


def _plan_fallback(
    config: Config, fetch: Callable[[], Storage], text: Text | None, device: DeviceOptions, model: pb.Model
) -> tuple[Plan, Storage]:
    from shardline.checkpoint import foreign
    from shardline.models import fallback

    model_class = foreign.model_class(config)
    model.implementation = "transformers"
    storage = fetch()
    checked = foreign.check_weights(model_class, config, storage, text.vocab_size if text else 0)
    backend = choose_backend(device, storage.dtype, native=False)
    plan = Plan(
        backend=backend,
        load=partial(fallback.Fallback, checked, backend.dtype, backend.device),
        cache=fallback.estimate_cache(checked.config, backend.dtype),
        weight_bytes=checked.held_bytes(backend.dtype),
        hidden_size=checked.hidden_size,
        vocab_size=checked.vocab_size,
        targets=fallback.targets(checked),
    )
    return plan, storage


def _describe_plan(plan: Plan, storage: Storage, model: pb.Model) -> None:
    backend = plan.backend
    model.layout = storage.layout
    model.device, model.backend = str(backend.device), backend.name
    model.dtype = str(backend.dtype).removeprefix("torch.")
    model.vocab_size, model.prefill_tokens = plan.vocab_size, backend.prefill_tokens


def _check_memory(plan: Plan, request: pb.DescribeRequest, found: pb.Description) -> None:
    backend = plan.backend
    needed, free = plan.weight_bytes, free_memory(backend.device, plan.place)
    found.model.weight_bytes, found.model.memory_bytes = needed, free
    if needed > free:
        narrower = "pass --dtype bfloat16 to halve the weights, " if backend.dtype.itemsize > 2 else ""
        narrower = "" if found.model.quantization else f"{narrower}pass --quantize int8 or int4, "
        raise Problem(
            f"Too little memory: the weights need {size(needed)} and {size(free)} is free on {backend.device}"
            + f", for each of {found.model.shards} shards" * (found.model.shards > 1),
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
        quantization=config.quantization.words if config.quantization else None,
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
