"""What a vision tower adds to a plan, whichever decoder serves the text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardline.checkpoint.names import TensorNames, is_vision, unprefixed
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.storage import Storage
from shardline.models.interface import Model
from shardline.models.transformers_backend.model import TransformersModel
from shardline.multimodal.decoder_inputs import Bidirectional
from shardline.multimodal.encoder import ImageEncoder, Vision
from shardline.multimodal.setup import plan_vision, refusal
from shardline.multimodal.tower import VisionTower
from shardline.proto import shard_pb2 as pb
from shardline.quantization.stored import StoredTensor
from shardline.startup.plan import Plan
from shardline.startup.resolver import Resolved


@dataclass(frozen=True)
class VisionPlan:
    text: Sequence[tuple[StoredTensor, str]]  # the language model's tensors, each with transformers' name for it
    beside_text: frozenset[str]  # the unprefixed modules and parameters of all towers
    vision: Vision | None  # absent if images are refused

    def text_tensors(self, names: TensorNames) -> list[StoredTensor]:
        """Under their stored names, unless only transformers' renaming makes sense of those."""
        return [
            replace(tensor, name=own) if names.canonical(own) and not names.canonical(tensor.name) else tensor
            for tensor, own in self.text
        ]

    def added_to(self, plan: Plan, kv_heads: range | None = None) -> Plan:
        vision, text, backend = self.vision, plan.targets, plan.backend
        shapes = vision.tower.shapes if vision else {}
        modules = {name.rpartition(".")[0] for name in shapes} | shapes.keys()

        def canonical(stored: str) -> str | None:
            return name if (name := f"vision.{unprefixed(stored)}") in shapes else text.canonical(stored)

        def is_unused(stored: str) -> bool:
            name = unprefixed(stored)
            return (name in self.beside_text or (not vision and is_vision(name))) and f"vision.{name}" not in modules

        plan = replace(
            plan, targets=replace(text, canonical=canonical, shapes={**text.shapes, **shapes}, unused_tower=is_unused)
        )
        if vision is None:
            return plan

        def load(model: Model) -> ImageEncoder:
            bidirectional = vision.behaviour.bidirectional != Bidirectional.NEVER
            cause = model.image_refusal(bidirectional) if isinstance(model, TransformersModel) else None
            return ImageEncoder(vision, backend, kv_heads, cause)

        return replace(
            plan,
            weight_bytes=plan.weight_bytes + vision.tower.held_bytes(backend),
            # A native decoder has an axis for each pair of a head. transformers takes each axis once.
            rope_axes=plan.rope_axes or tuple(range(vision.behaviour.rope_axes)),
            load_vision=load,
        )


def make_vision_plan(
    known: Resolved, storage: Storage, options: CheckpointOptions, scratch: Path, model: pb.Model
) -> VisionPlan:
    """Describes it in `model` too."""
    config, text, vision = known.config, known.text, None
    if not config.is_image_text:
        if text is not None:
            source = "comes with the checkpoint" if config.remote_code else "does not call a language model of its own"
            model.vision.CopyFrom(
                refusal(f"{config.model_type} is served for text only, because its code {source}", text)
            )
        return VisionPlan([(tensor, tensor.name) for tensor in storage.tensors], frozenset(), None)
    tower = VisionTower(config, storage.tensors)
    if text is not None and config.task:
        model.vision.CopyFrom(refusal("a model that embeds or scores takes only text", text))
    elif text is not None:
        described, vision = plan_vision(
            config, text, known.native[0] if known.native else None, tower, options, scratch
        )
        model.vision.CopyFrom(described)
    if vision and options.quantize_vision:
        tower.quantize(options.quantize_vision)
    return VisionPlan(tower.weights.text, tower.weights.beside_text, vision)
