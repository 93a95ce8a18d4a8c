"""Decodes the frames of a video that a processor asks for."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from transformers.video_utils import VideoMetadata

from shardline.errors import Problem, describe
from shardline.multimodal.image_decoding import LINE_BYTES, DecodingMemory

# Some of FFmpeg's other formats are playlists, which would have it open the files and URLs that they name.
_CONTAINERS = {"mov": "MP4, MOV", "matroska": "WebM, MKV", "avi": "AVI", "mpegts": "MPEG-TS", "gif": "GIF"}
# For a processor that would take every frame.
_DEFAULT_FRAMES = 32
# Each frame that is taken is held twice until it is scaled. A decoder keeps up to sixteen frames to refer to.
_PIXEL_BYTES, _DECODER_PIXEL_BYTES = 6, 32
# A processor may scale each frame up to a fixed size, so a smaller one counts as this.
_LEAST_SIDE = 384
# All frames up to the last one that is taken are decoded. They may have so many times the pixels of those taken.
_DECODED_OVER_TAKEN = 150
# How the Python API sends frames: this, a line of JSON with their metadata, and a safetensors file.
_FRAMES = b"shardline frames\n"

# Gives the indices of the frames to take, or `None` if it has no rule.
Sampler = Callable[[VideoMetadata], Sequence[int] | None]


@dataclass(frozen=True)
class Video:
    frames: Tensor  # [frames, 3, height, width], in 8-bit RGB
    metadata: VideoMetadata


@dataclass(frozen=True)
class VideoLimits:
    frames: int  # in the file
    frame_pixels: int
    pixels: int  # of the frames that are taken, together


def has_decoder() -> bool:
    return find_spec("av") is not None


@contextmanager
def decoded(data: bytes, limits: VideoLimits, sample: Sampler, memory: DecodingMemory) -> Iterator[Video]:
    """Upright. The memory stays reserved for the block, which is to scale the frames and keep no reference to them."""
    with _explained():
        metadata, read = (_open_frames if data.startswith(_FRAMES) else _open_file)(data, limits, sample)
    count, width, height = len(metadata.frames_indices or ()), metadata.width or 0, metadata.height or 0
    needed = count * max(width * height, _LEAST_SIDE**2) * _PIXEL_BYTES
    needed += width * height * _DECODER_PIXEL_BYTES + (width + height) * LINE_BYTES
    with memory.reserve(needed, max(limits.pixels, limits.frame_pixels)):
        with _explained():
            frames = read()
        metadata.height, metadata.width = frames.shape[2:]
        yield Video(frames, metadata)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Problem:
        raise
    except Exception as error:  # each of FFmpeg's decoders fails in its own way
        names = ", ".join(_CONTAINERS.values())
        raise Problem(
            f"The video is corrupt, or in no known format ({describe(error, 100)})", f"Send it whole, as one of {names}"
        ) from error


def _open_frames(data: bytes, limits: VideoLimits, sample: Sampler) -> tuple[VideoMetadata, Callable[[], Tensor]]:
    line, _, tensors = data.removeprefix(_FRAMES).partition(b"\n")
    frames, given = safetensors.numpy.load(tensors)["frames"], json.loads(line)
    count, height, width, channels = frames.shape
    if channels != 3 or frames.dtype != np.uint8:
        raise ValueError("frames must be 8-bit RGB")
    fps, indices = float(given.get("fps") or 0) or None, given.get("frames_indices")
    is_sampled = indices is not None and not given.get("do_sample_frames")
    total = int(given.get("total_num_frames") or count) if is_sampled else count
    metadata = VideoMetadata(count, fps, width, height, float(given.get("duration") or total / (fps or np.inf)) or None)
    taken = _choose(metadata, limits, (lambda _: range(count)) if is_sampled else sample)
    if is_sampled:
        if len(indices) != count:
            raise ValueError(f"{len(indices)} frames_indices for {count} frames")
        metadata.total_num_frames, metadata.frames_indices = total, [int(index) for index in indices]
    return metadata, lambda: torch.from_numpy(frames[taken]).permute(0, 3, 1, 2)


def _open_file(data: bytes, limits: VideoLimits, sample: Sampler) -> tuple[VideoMetadata, Callable[[], Tensor]]:
    with _first_stream(data, limits) as stream:
        # Many containers do not say how many frames they hold, and the others may be wrong.
        count = sum(1 for packet in stream.container.demux(stream) if packet.size and not packet.is_discard)
        fps, width, height = float(stream.average_rate or stream.guessed_rate or 0) or None, stream.width, stream.height
    metadata = VideoMetadata(count, fps, width, height, count / fps if fps else None)
    indices = np.array(_choose(metadata, limits, sample))
    _check_decoded((int(indices.max()) + 1) * width * height, limits)

    def read() -> Tensor:
        frames, pixels = np.empty((len(indices), 3, height, width), np.uint8), 0
        with _first_stream(data, limits) as stream:
            for index, frame in enumerate(stream.container.decode(stream)):
                pixels += frame.width * frame.height  # which may change midway
                _check_decoded(pixels, limits)
                if (wanted := indices == index).any():
                    frames[wanted] = frame.to_ndarray(width=width, height=height, format="rgb24").transpose(2, 0, 1)
                if index == indices.max():
                    return torch.from_numpy(np.ascontiguousarray(np.rot90(frames, round(frame.rotation / 90), (2, 3))))
        raise ValueError(f"fewer than its {count} frames can be decoded")

    return metadata, read


def _check_decoded(pixels: int, limits: VideoLimits) -> None:
    if pixels > (most := _DECODED_OVER_TAKEN * limits.pixels):
        raise Problem(
            f"The frames that must be decoded from the video have more than {most} pixels together",
            "Send a smaller or shorter one, or raise --max-video-pixels",
        )


@contextmanager
def _first_stream(data: bytes, limits: VideoLimits) -> Iterator[Any]:
    import av

    # A stream may change its size midway, so the decoder gets the limit too. It counts padded rows and columns.
    bound = {"max_pixels": str(min(2 * limits.frame_pixels + 2**16, 2**31 - 1))}
    only = {"format_whitelist": ",".join(_CONTAINERS), "protocol_whitelist": "none"}
    with av.open(io.BytesIO(data), "r", options=bound, container_options=only) as container:
        if not container.streams.video:
            raise Problem("The file has no video stream", "Send a video; audio is not supported")
        stream = container.streams.video[0]
        stream.codec_context.options, stream.codec_context.thread_count = bound, 1
        yield stream


def _choose(metadata: VideoMetadata, limits: VideoLimits, sample: Sampler) -> list[int]:
    """Gives the indices of the frames to take, and notes them in `metadata`."""
    count, width, height = metadata.total_num_frames, metadata.width or 0, metadata.height or 0
    if not count * width * height:
        raise ValueError("it has no frames")
    if count > limits.frames:
        raise Problem(
            f"The video has {count} frames, more than {limits.frames}",
            "Send a shorter one, or raise --max-video-frames",
        )
    if width * height > limits.frame_pixels:
        raise Problem(
            f"The video's frames have {width} x {height} pixels, more than {limits.frame_pixels}",
            "Send a smaller one, or raise --max-image-pixels",
        )
    indices = list(sample(metadata) or np.linspace(0, count - 1, min(count, _DEFAULT_FRAMES)).astype(int).tolist())
    if len(indices) * width * height > limits.pixels:
        raise Problem(
            f"The {len(indices)} frames that are taken from the video have {width} x {height} pixels each, together "
            f"more than {limits.pixels}",
            "Send a smaller or shorter one, or raise --max-video-pixels",
        )
    if len(indices) > (most := limits.pixels // _LEAST_SIDE**2):
        raise Problem(
            f"{len(indices)} frames are taken from the video, more than {most}: each counts as at least "
            f"{_LEAST_SIDE} x {_LEAST_SIDE} pixels",
            "Send fewer frames, or raise --max-video-pixels",
        )
    metadata.frames_indices = indices
    return indices
