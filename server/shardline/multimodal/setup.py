"""Puts a checkpoint's vision parts together, or finds why it can serve only text."""

from dataclasses import replace
from pathlib import Path

from shardline.checkpoint import image_boundaries
from shardline.checkpoint.config import Config
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.tokenizer import Text
from shardline.models.spec import ModelSpec
from shardline.multimodal import video_decoding
from shardline.multimodal.decoder_inputs import Bidirectional, Unsupported
from shardline.multimodal.encoder import Vision
from shardline.multimodal.expansion import Expander, Medium, Spelling
from shardline.multimodal.probe import Behaviour, Probe, sample
from shardline.multimodal.processor import FILE, find_processor
from shardline.multimodal.tower import VisionTower
from shardline.proto import shard_pb2 as pb


def refusal(cause: str, text: Text) -> pb.Vision:
    refused = pb.Modality(error=cause)
    return pb.Vision(image=refused, video=refused, template_needs_parts=text.chat.needs_parts)


def plan_vision(
    config: Config, text: Text, spec: ModelSpec | None, tower: VisionTower, options: CheckpointOptions, scratch: Path
) -> tuple[pb.Vision, Vision | None]:
    """`spec` is the native decoder's, if there is one."""
    if not tower.weights.tensors:
        return refusal(
            "the checkpoint has no vision tower; save the whole model, not only its language half", text
        ), None
    if isinstance(token := getattr(config.whole, "image_token_id", None), int) and token >= text.vocab_size:
        return refusal(f"the tokenizer lacks the image token {token}; pass --tokenizer with the base model", text), None
    uses_cross_attention = spec is not None and spec.image_kv is not None
    try:
        if (found := find_processor(config, text, options, scratch)) is None:
            cause = f"the checkpoint has no {FILE}; copy it there, or pass --processor with the base model"
            return refusal(cause, text), None
        expander = Expander(found.processor, config.whole, text)
        if "image" not in expander.spellings:
            raise Unsupported("its processor has no token that stands for an image in a text")
        if image_boundaries.conflicts(text.loaded, config.whole):
            raise Unsupported("its processor edits the text around an image, and its tokenizer has a normalizer too")
        probe, image = Probe(expander, None if uses_cross_attention else tower, text.vocab_size), sample("image")
        behaviour = probe.first_behaviour(image)
        if spec and behaviour.rope_axes and not all(rope.axes for rope in spec.ropes):
            raise Unsupported("it gives M-RoPE positions to a language model that has none")
        if spec is None and behaviour.bidirectional == Bidirectional.IN_WINDOWS:
            raise Unsupported("only a native decoder lets an image's tokens see each other in some layers alone")
    except Unsupported as cause:
        return refusal(f"{config.model_type} is served for text only, because {cause}", text), None

    described = pb.Vision(
        processor_source=found.source,
        image=_describe(expander.spellings["image"], probe, [image, sample("image", 224, 224)]),
        video=_describe_video(expander, probe, behaviour, image),
        token_ids=sorted(expander.token_ids),
        affects_all_tokens=uses_cross_attention,
        template_needs_parts=text.chat.needs_parts,
    )
    if behaviour.bidirectional != Bidirectional.NEVER:
        # An image's tokens are fixed in number, or else the processor has a budget for them.
        budgets = (getattr(part, "max_soft_tokens", 0) for part in vars(found.processor).values())
        behaviour = replace(behaviour, longest_span=max(behaviour.longest_span, *budgets))
        described.bidirectional_tokens = behaviour.longest_span
    width = config.text.hidden_size * (1 + config.image_feature_layers)
    return described, Vision(config.whole, tower, expander, behaviour, uses_cross_attention, width)


def _describe_video(expander: Expander, probe: Probe, of_images: Behaviour, image: Medium) -> pb.Modality:
    if "video" not in expander.spellings:
        return pb.Modality(error="this model's processor takes no video")
    if not video_decoding.has_decoder():
        return pb.Modality(error="PyAV is not installed; install shardline[video]")
    video = sample("video")
    try:
        own = probe.behaviour([video])
        if own.rope_axes != of_images.rope_axes or own.bidirectional not in (
            of_images.bidirectional,
            Bidirectional.NEVER,
        ):
            raise Unsupported("it gives a video other kinds of positions or masks than an image")
    except Unsupported as cause:
        return pb.Modality(error=f"this model takes only images, because {cause}")
    return _describe(expander.spellings["video"], probe, [image, video, sample("video", 224, 224)])


def _describe(spelling: Spelling, probe: Probe, several: list[Medium]) -> pb.Modality:
    found = pb.Modality(markup=spelling.markup, placeholder=spelling.placeholder, in_template=spelling.in_template)
    found.replaces_markup = probe.behaviour(several[-1:]).replaces_markup
    try:
        probe.behaviour(several)
    except Unsupported as cause:
        found.only_alone = str(cause)
    return found
