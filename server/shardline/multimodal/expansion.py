"""Has transformers' processor turn images and videos into a tower's inputs, and into the text that stands for them."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.video_utils import VideoMetadata

from shardline.checkpoint.chat_template import PART_MARK
from shardline.checkpoint.tokenizer import Text
from shardline.multimodal.decoder_inputs import Unsupported, spans_of
from shardline.multimodal.tower import Inputs
from shardline.multimodal.video_decoding import Video

Modality = Literal["image", "video"]
Medium = Tensor | Video  # an image is [3, height, width]

# The text around each image. It shows whether a processor leaves text alone, and where positions go on.
_BEFORE, _AFTER = "Before:", " after."
# These processors take one flat list of Pillow's images. The others take tensors, which spares them a copy.
_FLAT_PILLOW = ("GotOcr2Processor", "Idefics2Processor")
# Pillow has four bytes a pixel, and those processors copy its image twice.
_PILLOW_PIXEL_BYTES = 12


@dataclass(frozen=True)
class Spelling:
    placeholder: str  # what the processor replaces
    markup: str  # that, with what a chat template writes around it
    in_template: bool


@dataclass(frozen=True)
class Expanded:
    """A short prompt with some images."""

    expansions: list[str]  # of each placeholder
    inputs: Inputs
    spans: list[range]  # the positions that the images fill
    replaces_markup: bool  # the last expansion took the place of more than its placeholder

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.inputs["input_ids"][0].tolist()
        return ids


def modality_of(medium: Medium) -> Modality:
    return "video" if isinstance(medium, Video) else "image"


class Expander:
    def __init__(self, processor: Any, config: PreTrainedConfig, text: Text) -> None:
        self.processor = processor
        self._takes_pillow = type(processor).__name__ in _FLAT_PILLOW
        self.copied_pixel_bytes = _PILLOW_PIXEL_BYTES * self._takes_pillow
        self._bos = text.special_tokens.get("bos_token", "")
        ids = [getattr(config, f"{modality}_token_id", None) for modality in ("image", "video")]
        # Ovis embeds the tokens around an image with it.
        ids += getattr(config, "visual_indicator_token_ids", None) or ()
        if config.model_type == "ovis2_5":
            ids += [
                getattr(config, f"{kind}_{edge}_token_id") for kind in ("image", "video") for edge in ("start", "end")
            ]
        self.token_ids = {id_ for id_ in ids if isinstance(id_, int) and id_ >= 0}
        self.spellings: dict[Modality, Spelling] = {
            modality: _spelling(modality, str(getattr(processor, f"{modality}_placeholder_token", token)), config, text)
            for modality in ("image", "video")
            if (token := getattr(processor, f"{modality}_token", None)) and vars(processor).get(f"{modality}_processor")
        }

    def expand(self, media: Sequence[Medium], lead: str = "") -> Expanded:
        """`lead` is more text, at the prompt's start."""
        spellings = [self.spellings[modality_of(medium)] for medium in media]
        images = [medium for medium in media if not isinstance(medium, Video)]
        videos = [medium for medium in media if isinstance(medium, Video)]
        arguments: dict[str, Any] = {"images": self._batch(images)} if images else {}
        if videos:
            metadata = [copy.deepcopy(video.metadata) for video in videos]
            arguments |= {"videos": [[video.frames for video in videos]], "video_metadata": metadata}
            arguments["do_sample_frames"] = False
        processor = copy.copy(self.processor)
        processor.tokenizer = tokenizer = _RecordingTokenizer(processor.tokenizer)
        text = lead + "".join(_BEFORE + spelling.markup + _AFTER for spelling in spellings)
        inputs = processor(text=[text], padding=False, return_tensors="pt", **arguments)
        rest, expansions = tokenizer.text.removeprefix(self._bos).removeprefix(lead), []
        for spelling in spellings:
            before, _, after = spelling.markup.partition(spelling.placeholder)
            own, found, rest = rest.partition(_AFTER)
            if not (found and own.startswith(_BEFORE)):
                raise Unsupported("its processor rewrites the text around an image")
            own = own.removeprefix(_BEFORE)
            replaces_markup = not (own.startswith(before) and own.endswith(after))
            expansions.append(own if replaces_markup else own.removeprefix(before).removesuffix(after))
        if rest:
            raise Unsupported("its processor adds text of its own to a prompt")
        if not (spans := spans_of(inputs["input_ids"][0].tolist(), self.token_ids)):
            raise Unsupported("the processor writes no token with the image_token_id of config.json")
        return Expanded(expansions, {name: inputs[name] for name in inputs.keys() - {"labels"}}, spans, replaces_markup)

    def prepends(self, image: Medium) -> bool:
        """Whether the processor starts a prompt with an image's tokens, wherever its placeholder stands."""
        processor = copy.copy(self.processor)
        processor.tokenizer = tokenizer = _RecordingTokenizer(processor.tokenizer)
        with suppress(Exception):  # each processor refuses a text in its own way
            return self.expand([image]).spans[0].start == 0
        with suppress(Exception):
            processor(text=[_BEFORE], images=self._batch([image]))
        return any(text.startswith(self.spellings["image"].placeholder) for text in tokenizer.texts)

    def settle_markup(self, medium: Medium) -> None:
        """Without a chat template to go by, drops the start and end tokens if the processor writes them itself."""
        spelling = self.spellings[modality := modality_of(medium)]
        start = spelling.markup.partition(spelling.placeholder)[0]
        if start and not spelling.in_template:
            expanded = self.expand([medium])
            if expanded.expansions[0].startswith(start) and not expanded.replaces_markup:
                self.spellings[modality] = replace(spelling, markup=spelling.placeholder)

    def sample_frames(self, metadata: VideoMetadata) -> Sequence[int] | None:
        """The frames that the processor would choose. `None` if it takes all, or wants more than there are."""
        videos = self.processor.video_processor
        if not getattr(self.processor, "videos_kwargs", {}).get("do_sample_frames", videos.do_sample_frames):
            return None
        grouping = getattr(videos, "temporal_patch_size", None)  # Muse's method does not look it up itself
        try:
            return [int(index) for index in videos.sample_frames(metadata=metadata, temporal_patch_size=grouping)]
        except ValueError:
            return None

    def _batch(self, images: Sequence[Any]) -> list[Any]:
        """Those of one prompt."""
        if self._takes_pillow:
            return [Image.merge("RGB", [Image.fromarray(plane) for plane in image.numpy()]) for image in images]
        return [images]


class _RecordingTokenizer:
    """Not every processor reports what it has replaced, but each gives its tokenizer the result."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.texts: list[str] = []

    @property
    def text(self) -> str:
        """The prompt."""
        return next((text for text in reversed(self.texts) if _BEFORE in text), "")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any, *args: Any, **kwargs: Any) -> Any:
        self.texts.append(text if isinstance(text, str) else "".join(text))
        return self._tokenizer(text, *args, **kwargs)


def _spelling(modality: Modality, placeholder: str, config: PreTrainedConfig, text: Text) -> Spelling:
    """As the chat template has it, or else between the start and end tokens that the config names."""
    if placeholder in (sample := text.chat.part_samples.get(modality, "")):
        # A template that moves images away from their place in the text shows nothing there.
        markup = sample.partition(PART_MARK)[2].partition(PART_MARK)[0].strip()
        return Spelling(placeholder, markup if markup.count(placeholder) == 1 else placeholder, in_template=True)
    for stem in (modality, "vision"):
        start, end = (
            text.added_tokens.get(getattr(config, f"{stem}_{edge}_token_id", -1)) for edge in ("start", "end")
        )
        if start and end:
            return Spelling(placeholder, start + placeholder + end, in_template=False)
    return Spelling(placeholder, placeholder, in_template=False)
