"""Puts a checkpoint's vision parts together, or finds why it can serve only text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardline.backends.interface import Backend
from shardline.checkpoint.config import Config
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.tokenizer import Text
from shardline.checkpoint.weights import Weights
from shardline.multimodal.encoder import ImageEncoder
from shardline.multimodal.families import FAMILIES, VisionFamily
from shardline.multimodal.processor import FILE, find_processor
from shardline.multimodal.tower import VisionTower
from shardline.proto import shard_pb2 as pb


@dataclass(frozen=True)
class Vision:
    tower: VisionTower
    family: VisionFamily
    processor: Any

    def load(self, weights: Weights, backend: Backend[Any], kv_heads: range | None = None) -> ImageEncoder:
        self.tower.load(weights, backend.dtype, backend.device)
        return ImageEncoder(self.family, self.processor, self.tower, backend, kv_heads)


def plan_vision(
    config: Config, text: Text, tower: VisionTower | None, options: CheckpointOptions, scratch: Path
) -> tuple[pb.Vision, Vision | None]:
    """`tower` is None if the checkpoint has no tensors for one."""
    found = pb.Vision(template_needs_parts=text.chat.needs_parts)
    try:
        family = FAMILIES[config.model_type](config.whole, text.added_tokens.__getitem__)
    except KeyError as token:
        found.error = f"the tokenizer lacks the image token {token}; pass --tokenizer with the base model"
        return found, None
    if tower is None:
        found.error = "the checkpoint has no vision tower; save the whole model, not only its language half"
        return found, None
    if (processor := find_processor(config, family, options, scratch)) is None:
        found.error = f"the checkpoint has no {FILE}; copy it there, or pass --processor with the base model"
        return found, None
    found.processor_source = processor[1]
    found.markup, found.placeholder, found.token_id = family.markup, family.placeholder, family.token_id
    found.bidirectional_tokens, found.affects_all_tokens = family.bidirectional_tokens, family.uses_cross_attention
    found.template_takes_parts = family.placeholder in text.chat.image_sample
    return found, Vision(tower, family, processor[0])
