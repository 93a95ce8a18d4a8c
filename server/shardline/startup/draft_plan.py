"""Adds a draft model to a plan: the one that --draft-model names, or else the checkpoint's own prediction head."""

import json
from collections.abc import Callable
from dataclasses import replace

from loguru import logger
from msgspec import structs

from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.weights import EMBED, HEAD, Weights
from shardline.distributed.decoder import load_decoder
from shardline.distributed.shard_plan import ShardPlan
from shardline.drafts import prediction_head
from shardline.drafts.pages import DraftPages
from shardline.drafts.quantized_copy import WithQuantizedCopy, in_four_bits
from shardline.drafts.separate_model import WithSeparateModel
from shardline.errors import Problem
from shardline.models.decoder import cache_needs
from shardline.models.interface import Model
from shardline.proto import shard_pb2 as pb
from shardline.startup.plan import NativeWeights, Plan

PlanOther = Callable[[str], tuple[pb.Description, Plan | None]]

_LONGEST_DRAFT = 8
# A copy that is a larger share of the model than this cannot pay for its passes.
_LARGEST_COPY = 0.7


def with_drafts(
    plan: Plan,
    options: CheckpointOptions,
    deterministic: bool,
    plan_other: PlanOther,
    found: pb.Description,
    optional: bool,
) -> Plan:
    """If a named draft model is `optional`, a problem with it is only logged."""
    name = options.draft_model
    if not options.drafts:
        if name is not None:
            logger.info("--draft-model is not loaded, because --speculate 0 turns all drafts off")
        return plan
    if found.model.HasField("pooling"):
        if name is not None:
            raise Problem("--draft-model is given, but this model generates no text", "Remove the flag")
        return plan
    if name is None:
        return _with_prediction_head(plan, plan.native, deterministic, found.model) if plan.native else plan
    try:
        if not plan.cache.windows:
            raise Problem("The model keeps no KV cache in pages, which drafts need", "Remove the flag")
        if name == "self":
            plan, name = _with_copy(plan, deterministic), "a 4-bit copy of the model"
        else:
            plan = _with_other(plan, deterministic, *plan_other(name), found.text)
    except Problem as problem:
        if optional:
            logger.warning(f"Going on without the draft model: {problem.cause}")
            return plan
        raise Problem(f"--draft-model {options.draft_model}: {problem.cause}", problem.remedy) from problem
    found.model.draft_model.CopyFrom(pb.DraftModel(description=name, longest=_LONGEST_DRAFT))
    return plan


def _with_copy(plan: Plan, deterministic: bool) -> Plan:
    native, backend = _native(plan), plan.backend
    shard_plan, weights = native.shard_plan, in_four_bits(native.shard_plan.whole, native.weights, backend.dtype)
    size = shard_plan.weights(weights).held_bytes(backend.dtype)
    if size > _LARGEST_COPY * plan.weight_bytes:
        raise Problem(
            "The model is hardly larger than a 4-bit copy of it, so such drafts would slow it down",
            "Remove the flag, or name a smaller model",
        )

    def load() -> Model:
        target = plan.load()
        copy = load_decoder(shard_plan, weights, backend.for_draft(True), deterministic, plan.spare_tokens, target)
        return WithQuantizedCopy(target, copy)

    return replace(plan, load=load, weight_bytes=plan.weight_bytes + size, adapter_copies=2)


def _with_other(
    plan: Plan, deterministic: bool, described: pb.Description, other: Plan | None, text: pb.TokenizerConfig
) -> Plan:
    if other is None or described.problems:
        raise Problem(described.problems[0].cause, described.problems[0].remedy)
    if described.model.HasField("pooling"):
        raise Problem("That model generates no text", "Name a language model")
    native, backend = _native(other), plan.backend
    _check_tokenizer(described.text, text)

    def load() -> Model:
        target = plan.load()
        draft = load_decoder(native.shard_plan, native.weights, backend.for_draft(False), deterministic, 0, target)
        return WithSeparateModel(target, draft, native.shard_plan.whole)

    cache = DraftPages(plan.cache, cache_needs(native.shard_plan.spec, backend)).both
    size = native.shard_plan.weights(native.weights).held_bytes(backend.dtype)
    return replace(plan, load=load, cache=cache, weight_bytes=plan.weight_bytes + size)


def _with_prediction_head(plan: Plan, native: NativeWeights, deterministic: bool, model: pb.Model) -> Plan:
    spec, rank, backend = native.shard_plan.whole, native.shard_plan.rank, plan.backend
    try:
        found = prediction_head.find_head(spec, native.weights, native.names, native.storage)
    except Problem as problem:
        logger.warning(f"The checkpoint's multi-token prediction head is not used: {problem.cause}")
        return plan
    if found is None:
        return plan
    head_plan, weights = ShardPlan(found[0], rank), found[1]

    def load() -> Model:
        feeding = ShardPlan(structs.replace(spec, feeds_prediction_head=True), rank)
        target = load_decoder(feeding, native.weights, backend, deterministic, plan.spare_tokens)
        head = load_decoder(head_plan, weights, backend.for_draft(False), deterministic, plan.spare_tokens, target)
        return prediction_head.WithPredictionHead(target, head, spec.hidden_size, backend)

    model.draft_model.description = "the checkpoint's multi-token prediction head"
    model.draft_model.longest = prediction_head.LONGEST_DRAFT
    own = Weights({name: one for name, one in head_plan.weights(weights).tensors.items() if name not in (EMBED, HEAD)})
    head_cache = cache_needs(head_plan.spec, backend)
    cache = prediction_head.cache_with_head(plan.cache, head_cache, spec.hidden_size, backend.dtype)
    return replace(plan, load=load, cache=cache, weight_bytes=plan.weight_bytes + own.held_bytes(backend.dtype))


def _native(plan: Plan) -> NativeWeights:
    if plan.native is None:
        raise Problem(
            "That model runs on transformers' own code, and only a native family can draft",
            "Remove the flag, or name a model of a family that docs/models.md lists as native",
        )
    return plan.native


def _check_tokenizer(draft: pb.TokenizerConfig, target: pb.TokenizerConfig) -> None:
    """Added tokens may differ, as they do between a base model and its chat version."""
    own, other = (json.loads(text.tokenizer or "{}").get("model", {}).get("vocab", ()) for text in (draft, target))
    ids = [
        vocab if isinstance(vocab, dict) else {token: at for at, (token, _) in enumerate(vocab)}
        for vocab in (own, other)
    ]
    same = len(ids[0].items() & ids[1].items())
    if same < 0.99 * min(map(len, ids)):
        raise Problem(
            f"Its tokenizer is not the model's: only {same} of {len(ids[0])} tokens have the same id in both",
            "Choose a draft model of the model's own family, or pass --draft-model self",
        )
