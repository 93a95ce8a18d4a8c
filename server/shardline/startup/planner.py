"""Decides how a checkpoint will be served, and finds what stands in the way, before any weight is read."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shardline.backends.batch import Limits
from shardline.backends.selection import DeviceOptions, choose_backend, choose_eager_backend
from shardline.checkpoint import config_files
from shardline.checkpoint.model_files import ModelFiles, locate_model
from shardline.checkpoint.names import TensorNames
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.pooler import Pooler
from shardline.checkpoint.quantization_config import Quantization, detect
from shardline.checkpoint.source import Source
from shardline.checkpoint.stamps import stamp
from shardline.checkpoint.storage import Converted, Storage, open_storage
from shardline.distributed.decoder import load_decoder
from shardline.distributed.rank import Rank, choose_rank
from shardline.distributed.shard_plan import ShardPlan
from shardline.errors import Problem, size
from shardline.hardware import numa
from shardline.hardware.gpus import find_gpus
from shardline.hardware.memory import free_memory
from shardline.models import decoder
from shardline.models.matching import match_weights
from shardline.models.spec import ModelSpec
from shardline.proto import shard_pb2 as pb
from shardline.startup import cache
from shardline.startup.adapter_text import AdapterTexts, own_files
from shardline.startup.cache import CachedStartup
from shardline.startup.draft_plan import with_drafts
from shardline.startup.plan import NativeWeights, Plan
from shardline.startup.pooling import OWN_CLASSIFIER, split_head

if TYPE_CHECKING:
    from shardline.startup.resolver import Resolved
    from shardline.startup.vision_plan import VisionPlan


def make_plan(
    options: CheckpointOptions, device: DeviceOptions, scratch: Path, request: pb.DescribeRequest
) -> tuple[pb.Description, Plan | None]:
    """`scratch` is a private folder that outlives the plan."""
    found = pb.Description()
    plan, source = None, None

    @contextmanager
    def noting_problems() -> Iterator[None]:
        try:
            yield
        except Problem as problem:
            explained = source.explain(problem) if isinstance(source, Converted) else problem
            found.problems.add(cause=explained.cause, remedy=explained.remedy)

    with noting_problems():
        located = locate_model(options, request.pinned, scratch)
        source, files = located.source, config_files.overlay(located.base_files, own_files(located.adapter, options))
        known, quantization = _learn(source, files, options, scratch, found)
        device = _device_for(device, request)
        model, description = found.model, quantization.description if quantization else None
        model.MergeFrom(pb.Model(sha=source.sha, pipeline_tag=source.pipeline_tag, quantization=description))
        # A server that cannot start anyway does not download its weights.
        fetch = partial(open_storage, source, request.headers_only or not known.tokens, quantization)
        spec = known.native[0] if known.native else None
        if spec is None and isinstance(source, Converted):
            raise Problem(
                f"{source.name} is a variant of {model.family} that is not native, which a GGUF model must be",
                "Serve the checkpoint that it was made from",
            )
        rank = choose_rank(request.rank, model.family, spec, find_gpus(device.device), len(numa.nodes()))
        model.shards = rank.count
        sources = [source, located.adapter] if located.adapter else [source]
        split = partial(split_head, sources=sources, headers_only=request.headers_only or not known.tokens)
        if known.native is None and known.config.task:
            head, storage = split(known.config.task.pooler or OWN_CLASSIFIER, fetch())
            plan = head.apply_to(_plan_transformers_encoder(known, head.pooler, storage, device, model))
        elif known.native is None:
            plan, storage = _plan_transformers(known, fetch, options, device, scratch / "processor", model)
        else:
            model.implementation = "native"
            storage = fetch(single_experts=True)
            own_head, storage = split(spec.pooler, storage) if spec and spec.pooler else (None, storage)
            plan = _plan_native(known.native, known, storage, options, device, rank, scratch / "processor", model)
            plan = own_head.apply_to(plan) if own_head else plan
        if options.processor is not None and known.tokens and not model.vision.processor_source:
            why = f": {model.vision.image.error}" * model.HasField("vision")
            raise Problem(f"--processor is given, but {model.family} takes no images here{why}", "Remove the flag")
        if options.quantize_vision and known.tokens and not plan.load_vision:
            why = f": {model.vision.image.error}" * model.HasField("vision")
            raise Problem(
                f"--quantize-vision is given, but {model.family} takes no images here{why}", "Remove the flag"
            )
        _describe_plan(plan, storage, model)
        _describe_files(located, storage, plan, found)
        plan = replace(plan, adapter_texts=AdapterTexts(located, found, options, partial(_learn, source), scratch))
        check = partial(plan.check_adapter, cache=options.hub_cache, headers_only=request.headers_only)
        if located.adapter and not request.HasField("pinned"):
            own = pb.AdapterSource(path=options.model_id, revision=found.pinned.revision or None)
            found.default_adapter.CopyFrom(check(own))
        for adapter in request.adapters:
            with noting_problems():
                _add_adapter(check(adapter), found)
        added = (info.vocab_size - plan.vocab_size for info in (found.default_adapter, *found.adapters))
        plan = plan.with_spare_tokens(max(request.spare_tokens, *added))
        found.spare_tokens = plan.spare_tokens
        if not request.checks_weights:
            plan_other = partial(_plan_draft_model, options, device, scratch / "draft", request, rank)
            is_restart = request.HasField("pinned") and rank.hosts == 1  # other hosts might decide otherwise
            if not request.pinned.no_draft_model:
                plan = with_drafts(plan, options, device.deterministic, plan_other, found, optional=is_restart)
            _check_memory(plan, request, found)
        is_first = not request.HasField("pinned")
        found.pinned.no_draft_model = not model.HasField("draft_model") if is_first else request.pinned.no_draft_model
    return found, plan


def _plan_draft_model(
    options: CheckpointOptions, device: DeviceOptions, scratch: Path, request: pb.DescribeRequest, rank: Rank, name: str
) -> tuple[pb.Description, Plan | None]:
    scratch.mkdir(exist_ok=True)
    own = CheckpointOptions(
        name, hub_cache=options.hub_cache, trust_remote_code=options.trust_remote_code, drafts=False
    )
    asked = pb.DescribeRequest(headers_only=request.headers_only, max_rows=1, rank=pb.Rank(**asdict(rank)))
    return make_plan(own, device, scratch, asked)


def _device_for(device: DeviceOptions, request: pb.DescribeRequest) -> DeviceOptions:
    if request.checks_weights:
        in_torch = device.disable_custom_kernels or bool(find_gpus(device.device).usable)
        device = DeviceOptions(device="cpu", disable_custom_kernels=in_torch, cpu_threads=1)
    return replace(device, dtype=request.pinned.dtype) if request.pinned.HasField("weights") else device


def _describe_files(located: ModelFiles, storage: Storage, plan: Plan, found: pb.Description) -> None:
    found.pinned.CopyFrom(located.pinned)
    found.pinned.dtype = found.model.dtype
    if located.adapter:
        found.base_model = located.source.name
    config = located.base_files.get("config.json")
    state = located.source.sha or (config and config_files.read_bytes(config), [*map(stamp, storage.files)])
    found.fingerprint = hashlib.sha256(repr(state).encode()).digest()
    shapes = sorted((name, tuple(shape)) for name, shape in plan.targets.shapes.items())
    found.shape_digest = hashlib.sha256(repr((shapes, tuple(plan.cache.windows))).encode()).digest()


def _add_adapter(info: pb.AdapterInfo, found: pb.Description) -> None:
    if any(other.text_key == info.text_key for other in found.adapters):
        info.ClearField("text")
    found.adapters.append(info)


def _learn(
    source: Source, files: Mapping[str, Path], options: CheckpointOptions, scratch: Path, found: pb.Description
) -> "tuple[CachedStartup | Resolved, Quantization | None]":
    """What the config files say: from the start-up cache, if an earlier start left it there."""
    entry = cache.entry_path(files, options)
    if entry and (known := cache.load(entry)):
        found.MergeFromString(known.description)
        config = files["config.json"]
        return known, detect(config_files.parse_json(config), config.parent, source.name, options.quantize)

    from shardline.startup.resolver import resolve

    resolved = resolve(source, files, options, scratch, found)
    if entry and (known := resolved.cacheable(found)):
        cache.store(known, entry)
    return resolved, resolved.config.quantization


def _plan_native(
    native: tuple[ModelSpec, TensorNames],
    known: "CachedStartup | Resolved",
    storage: Storage,
    options: CheckpointOptions,
    device: DeviceOptions,
    rank: Rank,
    scratch: Path,
    model: pb.Model,
) -> Plan:
    spec, names = native
    vision = None if isinstance(known, CachedStartup) else _plan_vision(known, storage, options, scratch, model)
    text_storage = replace(storage, tensors=vision.text_tensors(names)) if vision else storage
    spec, weights = match_weights(spec, names, text_storage, known.tokens)
    backend = choose_backend(device, storage.dtype, native=True, local_rank=rank.local_rank)
    shard_plan = ShardPlan(spec, rank)
    kv_heads = image_kv.kv_heads if (image_kv := shard_plan.spec.image_kv) else None
    plan = Plan(
        backend=backend,
        load=partial(load_decoder, shard_plan, weights, backend, device.deterministic),
        cache=decoder.cache_needs(shard_plan.spec, backend),
        weight_bytes=shard_plan.weights(weights).held_bytes(backend.dtype),
        hidden_size=spec.hidden_size,
        vocab_size=spec.vocab_size + spec.extra_embeddings,
        targets=decoder.targets(spec, names),
        extra_activations=shard_plan.spec.extra_activations + spec.image_feature_layers * spec.hidden_size,
        rope_axes=spec.ropes[0].axes if spec.ropes else (),
        local_rank=rank.local_rank,
        native=NativeWeights(shard_plan, weights, names, storage),
    )
    return vision.added_to(plan, kv_heads) if vision else plan


def _plan_vision(
    known: "Resolved", storage: Storage, options: CheckpointOptions, scratch: Path, model: pb.Model
) -> "VisionPlan | None":
    if not known.config.has_vision:
        return None
    # Imported late, here and below: transformers' modelling code takes seconds and hundreds of megabytes.
    from shardline.startup.vision_plan import make_vision_plan

    return make_vision_plan(known, storage, options, scratch, model)


def _plan_transformers(
    known: "Resolved",
    fetch: Callable[[], Storage],
    options: CheckpointOptions,
    device: DeviceOptions,
    scratch: Path,
    model: pb.Model,
) -> tuple[Plan, Storage]:
    from shardline.models.transformers_backend import classes, loading
    from shardline.models.transformers_backend import model as transformers_model

    config = known.config
    model_class = classes.model_class(config)
    model.implementation = "transformers"
    storage = fetch()
    backend = choose_eager_backend(device, storage.dtype)
    checked = loading.check_weights(model_class, config, storage, known.tokens, backend)
    model.limitations.extend(transformers_model.expected_limitations(checked))
    if (positions := checked.learned_positions) and positions < model.context.limit:
        model.context.CopyFrom(pb.Context(length=positions, source="the position embedding", limit=positions))
    vision = _plan_vision(known, storage, options, scratch, model)
    plan = Plan(
        backend=backend,
        load=partial(transformers_model.TransformersModel, checked, backend),
        cache=transformers_model.estimate_cache(checked, backend.dtype),
        weight_bytes=checked.held_bytes,
        hidden_size=checked.hidden_size,
        vocab_size=checked.vocab_size,
        targets=transformers_model.targets(checked),
    )
    return vision.added_to(plan) if vision else plan, storage


def _plan_transformers_encoder(
    known: "Resolved", pooler: Pooler, storage: Storage, device: DeviceOptions, model: pb.Model
) -> Plan:
    from shardline.models.transformers_backend import encoder, loading
    from shardline.models.transformers_backend.model import targets

    model.implementation, backend = "transformers", choose_eager_backend(device, storage.dtype)
    found = encoder.encoder_class(known.config, None if pooler is OWN_CLASSIFIER else pooler)
    checked = loading.check_weights(found, known.config, storage, known.tokens, backend)
    model.limitations.extend(encoder.LIMITATIONS)
    if positions := checked.learned_positions:
        model.context.limit = min(model.context.limit, positions)
        if positions < model.context.length:
            model.context.length, model.context.source = positions, "the position embedding"
    load = partial(encoder.TransformersEncoder, checked, backend, pooler)
    sizes = checked.held_bytes, checked.hidden_size, checked.vocab_size
    return Plan(backend, load, encoder.NO_CACHE, *sizes, targets(checked))


def _describe_plan(plan: Plan, storage: Storage, model: pb.Model) -> None:
    backend = plan.backend
    model.layout = storage.layout
    model.device, model.backend = str(backend.device), backend.name
    if backend.cpu_level:
        model.cpu_level = backend.cpu_level
    model.dtype = str(backend.dtype).removeprefix("torch.")
    model.vocab_size, model.prefill_tokens = plan.vocab_size, backend.prefill_tokens


def _check_memory(plan: Plan, request: pb.DescribeRequest, found: pb.Description) -> None:
    backend = plan.backend
    needed, free = plan.weight_bytes, free_memory(backend.device, plan.local_rank)
    found.model.weight_bytes, found.model.memory_bytes = needed, free
    if needed > free:
        narrower = "pass --dtype bfloat16 to halve the weights, " if backend.dtype.itemsize > 2 else ""
        narrower = "" if found.model.quantization else f"{narrower}pass --quantize int8 or int4, "
        narrower += "pass --speculate 0 to leave the draft model out, " * found.model.HasField("draft_model")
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
