"""Finds what a model does with images, from its processor and its forward pass without pixels. It needs no weights.

Each image is encoded alone, and then placed in its prompt. That is right only if transformers gives a whole prompt the
same tokens, positions and mask, which is checked here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.video_utils import VideoMetadata

from shardline.errors import describe
from shardline.multimodal import decoder_inputs
from shardline.multimodal.decoder_inputs import Bidirectional, Unsupported
from shardline.multimodal.expansion import Expanded, Expander, Medium, Modality
from shardline.multimodal.placement import EncodedImage, Placement
from shardline.multimodal.tower import VisionTower, language_model_arguments
from shardline.multimodal.video_decoding import Video

# Moves an image away from the position that it has when it is encoded.
_LEAD = "Some more text, "


@dataclass(frozen=True)
class Behaviour:
    bidirectional: Bidirectional = Bidirectional.NEVER
    longest_span: int = 0
    rope_axes: int = 0  # of M-RoPE
    replaces_markup: bool = False


def sample(modality: Modality, width: int = 448, height: int = 224) -> Medium:
    if modality == "image":
        return torch.zeros(3, height, width, dtype=torch.uint8)
    metadata = VideoMetadata(8, fps=2, width=width, height=height, duration=4, frames_indices=[0, 2, 4, 6])
    return Video(torch.zeros(4, 3, height, width, dtype=torch.uint8), metadata)


class Probe:
    def __init__(self, expander: Expander, tower: VisionTower | None, vocab_size: int) -> None:
        """Without a `tower`, only the processor is tried. `vocab_size` is that of the tokenizer that is served."""
        self._expander, self._tower, self._vocab_size = expander, tower, vocab_size
        self._alone: dict[int, tuple[Medium, tuple[Expanded, dict[str, Any]]]] = {}  # by id, which holding it keeps

    def first_behaviour(self, image: Medium) -> Behaviour:
        """Of one image, with the likeliest cause if there is none."""
        try:
            return self.behaviour([image])
        except Unsupported as cause:
            if self._expander.prepends(image):
                raise Unsupported("its processor puts an image before the whole prompt, not in its place") from cause
            raise

    def behaviour(self, media: Sequence[Medium]) -> Behaviour:
        """Of a prompt with those images. Raises `Unsupported` unless it is the sum of its parts."""
        with _explained():
            for medium in media:
                if id(medium) not in self._alone:
                    self._expander.settle_markup(medium)
                    self._alone[id(medium)] = medium, self._run([medium])
            parts = [self._alone[id(medium)][1] for medium in media]
            has_positions = decoder_inputs.coordinates(parts[0][1]) is not None
            whole, arguments = self._run(media, _LEAD) if len(media) > 1 or has_positions else parts[0]
        if whole.expansions != [part.expansions[0] for part, _ in parts]:
            raise Unsupported("its processor gives each of them other tokens than it would get alone")
        if max(whole.ids) >= self._vocab_size:
            raise Unsupported("its processor writes tokens that the tokenizer lacks")
        decoder_inputs.check_arguments(arguments)
        axes = 0
        if (expected := decoder_inputs.coordinates(arguments)) is not None:
            axes, spans = expected.shape[1], iter(whole.spans)
            placed = [
                (EncodedImage(rope=decoder_inputs.rope_positions(own, part.spans)), [next(spans) for _ in part.spans])
                for part, own in parts
            ]
            found = Placement(placed, range(axes)).inputs_for(0, len(expected)).rope_positions
            if found is None or not np.allclose(found, expected):
                raise Unsupported("its positions for an image depend on the rest of the prompt")
        bidirectional = decoder_inputs.bidirectional(arguments, whole.spans)
        return Behaviour(bidirectional, max(map(len, whole.spans)), axes, whole.replaces_markup)

    def _run(self, media: Sequence[Medium], lead: str = "") -> tuple[Expanded, dict[str, Any]]:
        expanded = self._expander.expand(media, lead)
        inputs = {name: value for name, value in expanded.inputs.items() if not _is_pixels(name, value)}
        arguments = self._tower.run(language_model_arguments, inputs) if self._tower else {}
        return replace(expanded, inputs=inputs), arguments


def _is_pixels(name: str, value: object) -> bool:
    return "pixel_values" in name or (isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 2)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:  # a hundred processors and models fail in as many ways
        raise Unsupported(f"transformers fails on a sample ({describe(error, 200)})") from error
