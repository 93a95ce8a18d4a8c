"""Reads what an image-text model hands its language model: embeddings, positions and masks."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.multimodal.placement import RopePositions

_READ = {"inputs_embeds", "position_ids", "attention_mask", "visual_pos_masks", "deepstack_visual_embeds"}
_READ |= {"vision_mask", "deepstack_features"}  # the last two again, by layer
# These follow from the tokens, so a decoder makes them itself.
_FROM_TOKENS = {"per_layer_inputs", "ple_input_ids", "cache_position"}


class Unsupported(Exception):
    """What a model does with images that no decoder here can follow, as a clause about "it"."""


class Bidirectional(Enum):
    """The layers in which an image's tokens see its later ones."""

    NEVER = auto()
    ALWAYS = auto()
    IN_WINDOWS = auto()


def spans_of(ids: Sequence[int], filled: Collection[int]) -> list[range]:
    """The runs of tokens that are among `filled`."""
    runs = (list(run) for is_filled, run in groupby(range(len(ids)), lambda at: ids[at] in filled) if is_filled)
    return [range(run[0], run[-1] + 1) for run in runs]


def check_arguments(arguments: Mapping[str, Any]) -> None:
    others = arguments.keys() - _READ - _FROM_TOKENS - {"input_ids"}
    if unknown := [name for name in others if isinstance(arguments[name], Tensor | Mapping | list | tuple)]:
        raise Unsupported(f"its language model takes {min(unknown)} beside an image's embeddings")


def embeddings(arguments: Mapping[str, Any], spans: Sequence[range], dtype: torch.dtype) -> Tensor:
    """[tokens, hidden]; and beside that, the features for each layer that gets more of them."""
    if "inputs_embeds" not in arguments:
        raise Unsupported("it gives its language model tokens for an image, and no embeddings")
    rows: Tensor = arguments["inputs_embeds"][0].to(dtype)
    filled = torch.zeros(len(rows), dtype=torch.bool, device=rows.device)
    for span in spans:
        filled[span.start : span.stop] = True
    # The tower's model has NaN for the embeddings of text.
    if not rows[filled].isfinite().all():
        raise Unsupported("its image embeddings depend on those of the vocabulary, or overflow this --dtype")
    if not rows[~filled].isnan().all():
        raise Unsupported("it changes the embeddings of tokens around an image")
    by_layer = arguments.get("deepstack_features") or dict(enumerate(arguments.get("deepstack_visual_embeds", ())))
    return torch.cat([rows[filled], *(by_layer[layer].to(rows) for layer in sorted(by_layer))], 1)


def coordinates(arguments: Mapping[str, Any]) -> NDArray[np.float32] | None:
    """M-RoPE's [tokens, axes]. `None` if positions just count the tokens."""
    if (ids := arguments.get("position_ids")) is None:
        return None
    if ids.dim() == 3:
        found: NDArray[np.float32] = ids[:, 0].T.float().cpu().numpy()
        return found
    if (ids.diff() != 1).any():
        raise Unsupported("it gives an image's tokens positions of its own kind")
    return None


def rope_positions(arguments: Mapping[str, Any], spans: Sequence[range]) -> RopePositions | None:
    """Of an image that has text before and after it."""
    if (found := coordinates(arguments)) is None:
        return None
    start, stop = spans[0].start, spans[-1].stop
    origin = found[start - 1].max() + 1
    return RopePositions(found[start:stop] - origin, float(found[stop].max() - origin))


def bidirectional(arguments: Mapping[str, Any], spans: Sequence[range]) -> Bidirectional:
    """In which layers the tokens of each span see the later ones of that span."""
    given = arguments.get("attention_mask")
    masks = given if isinstance(given, Mapping) else {"full_attention": given}
    ahead = {kind for kind, mask in masks.items() if _sees_ahead(mask, spans)}
    if not ahead:
        return Bidirectional.NEVER
    if ahead == masks.keys():
        return Bidirectional.ALWAYS
    if ahead == {"sliding_attention"}:
        return Bidirectional.IN_WINDOWS
    raise Unsupported(f"its image tokens attend to later ones only in {min(ahead)} layers")


def sees_beyond_windows(arguments: Mapping[str, Any], spans: Sequence[range], window: int | None) -> bool:
    """Whether the last token of a span that is longer than the sliding `window` still sees its first."""
    masks, longest = arguments.get("attention_mask"), max(spans, key=len)
    mask = masks.get("sliding_attention") if isinstance(masks, Mapping) else None
    return (
        mask is not None and len(longest) > (window or len(longest)) and bool(_visible(mask)[longest[-1], longest[0]])
    )


def _visible(mask: Tensor) -> Tensor:
    """[queries, keys]"""
    return mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0


def _sees_ahead(mask: object, spans: Sequence[range]) -> bool:
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        return False
    ahead = _visible(mask).triu(1)
    if not ahead.any():
        return False
    blocks = torch.zeros_like(ahead)
    for span in spans:
        blocks[span.start : span.stop, span.start : span.stop] = True
    if not torch.equal(ahead, blocks.triu(1)):
        raise Unsupported("its tokens attend to later ones beyond a run of image tokens")
    return True
