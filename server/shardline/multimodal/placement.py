"""Where a sequence's images lie, and what they change for each of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline.backends.batch import CrossAttentionSpan, ImageKV, MultimodalInputs


@dataclass(frozen=True)
class RopePositions:
    """M-RoPE's positions for an image, counted from the one that text would have in its place."""

    tokens: NDArray[np.float32]  # [tokens, axes], from its first token to its last, with any text between them
    following: float  # of the text after it


@dataclass(frozen=True)
class EncodedImage:
    """An image or a video. Either embeddings for its tokens, or a state for cross-attention."""

    embeddings: Tensor | None = None
    rope: RopePositions | None = None
    bidirectional: bool = False
    beyond_windows: bool = False  # its tokens see each other even across a sliding window's length
    state: Any = None
    keys: int = 0
    real_keys: int = 0


Placed = tuple[EncodedImage, Sequence[range]]


class Placement:
    def __init__(self, images: Sequence[Placed], rope_axes: Sequence[int]) -> None:
        self._embeddings = [
            (span, image.embeddings[end - len(span) : end])
            for image, spans in images
            if image.embeddings is not None
            for span, end in zip(spans, accumulate(map(len, spans)), strict=True)
        ]
        self._bidirectional = [span for image, spans in images if image.bidirectional for span in spans]
        self._cross_attention_spans = _cross_attention_spans(
            [(image, spans[0].start) for image, spans in images if image.state is not None]
        )
        self._beyond_windows = any(image.beyond_windows for image, _ in images)
        self._axes = list(rope_axes)
        self._coordinates, self._following = _coordinates(images)

    def inputs_for(self, position: int, size: int) -> MultimodalInputs:
        end = position + size
        embeddings = [
            (max(span.start - position, 0), values[max(position - span.start, 0) : end - span.start])
            for span, values in self._embeddings
            if span.start < end and position < span.stop
        ]
        bidirectional = [span for span in self._bidirectional if position <= span.start < end]
        return MultimodalInputs(
            embeddings,
            self._rope_positions(position, end) if self._axes and len(self._coordinates) else None,
            bidirectional,
            self._cross_attention_spans,
            self._beyond_windows,
        )

    def _rope_positions(self, start: int, end: int) -> NDArray[np.float32]:
        known = self._coordinates
        after = np.arange(max(start, len(known)), end) - len(known) + self._following
        rows = np.concatenate([known[start:end], after[:, None].repeat(known.shape[1], 1)])
        return rows[:, self._axes].astype(np.float32)


def _coordinates(images: Sequence[Placed]) -> tuple[NDArray[np.float64], float]:
    """M-RoPE's [tokens, axes] up to the last image's end, and the position of the text after that."""
    parts, position, clock = [], 0, 0.0
    for image, spans in images:
        if image.rope is not None:
            text = spans[0].start - position
            parts.append((np.arange(text) + clock)[:, None].repeat(image.rope.tokens.shape[1], 1))
            parts.append(image.rope.tokens + (clock + text))
            position, clock = spans[-1].stop, clock + text + image.rope.following
    return np.concatenate(parts) if parts else np.zeros((0, 0)), clock


def _cross_attention_spans(images: Sequence[tuple[EncodedImage, int]]) -> list[CrossAttentionSpan]:
    """mllama's rule, given each image's position.

    A token sees the latest image, and those that stand directly before that one. Tokens before the first image have
    every key masked, which in transformers means that they see all keys, padding included.
    """
    if not images:
        return []
    cross_attention_spans = [
        CrossAttentionSpan(0, [ImageKV(image.state, image.keys) for image, _ in images], after_image=False)
    ]
    for image, position in images:
        adjacent = (
            cross_attention_spans[-1].images
            if cross_attention_spans[-1].after_image and cross_attention_spans[-1].start == position - 1
            else []
        )
        cross_attention_spans.append(
            CrossAttentionSpan(position, [*adjacent, ImageKV(image.state, image.real_keys)], after_image=True)
        )
    return cross_attention_spans
