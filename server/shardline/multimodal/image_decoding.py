"""Decodes images as people send them, within one bound on memory."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from shardline.errors import Problem, describe, size
from shardline.hardware import host

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF")

# The result takes three bytes a pixel, beside four in Pillow and later in the resize. Some decoders keep frames too.
_PIXEL_BYTES = 8
_BUFFERED_PIXEL_BYTES = {"WEBP": 20, "AVIF": 20, "TIFF": 16, "progressive": 12}
# For each row and each column: Pillow's pointer and the resize's weights. They are most of an image that is very thin.
LINE_BYTES = 56
_LEAST_BOUND = 1 << 30
# Pillow holds the interpreter while it fills or blends, and the steps would wait for all of a large image.
_TILE_PIXELS = 1 << 18

# By EXIF orientation: whether the stored image is the upright one transposed, and then the steps along its two axes.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}

# Pillow's own bound on pixels would come before ours, with a message about attacks.
Image.MAX_IMAGE_PIXELS = None


class DecodingMemory:
    """What all images and videos may take together, from their files until the processor has scaled them."""

    def __init__(self) -> None:
        self._reserved = 0
        self._released = threading.Condition()

    @contextmanager
    def reserve(self, needed: int, max_pixels: int) -> Iterator[None]:
        """Waits until so many bytes are free. The bound grows with `max_pixels`, so that the largest PNG fits."""
        bound = max(_LEAST_BOUND, _PIXEL_BYTES * max_pixels)
        if needed > bound:
            raise Problem(
                f"Decoding would take {size(needed)} of memory, more than {size(bound)}",
                "Send fewer pixels, or raise --max-image-pixels",
            )
        with self._released:
            while self._reserved + needed > min(bound, free := host.free_memory()):
                if not self._reserved:
                    raise Problem(
                        f"Decoding would take {size(needed)} of memory, and {size(free)} is free", "Send fewer pixels"
                    )
                self._released.wait()
            self._reserved += needed
        try:
            yield
        finally:
            with self._released:
                self._reserved -= needed
                self._released.notify_all()


@contextmanager
def decoded(data: bytes, max_pixels: int, memory: DecodingMemory, more_pixel_bytes: int = 0) -> Iterator[torch.Tensor]:
    """`[3, height, width]` in 8-bit RGB, upright, and white where transparent. Of an animation, the first frame.

    The memory stays reserved for the block, which is to scale the image and keep no reference to it.
    `more_pixel_bytes` is for the copies that it makes first.
    """
    with _explained():
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > max_pixels:
        raise Problem(
            f"The image has {image.width} x {image.height} pixels, more than {max_pixels}",
            "Send a smaller one, or raise --max-image-pixels",
        )
    kind = "progressive" if image.info.get("progressive") else image.format or ""
    pixel_bytes = image.width * image.height * (_BUFFERED_PIXEL_BYTES.get(kind, _PIXEL_BYTES) + more_pixel_bytes)
    with memory.reserve(pixel_bytes + (image.width + image.height) * LINE_BYTES, max_pixels):
        with _explained():
            pixels = _upright_rgb(image)
        del image
        yield torch.from_numpy(pixels)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise Problem("The image is in no known format", f"Send one of {', '.join(_FORMATS)}") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise Problem(f"The image is corrupt ({describe(error, 100)})", "Send it again, whole") from error


def _upright_rgb(image: Image.Image) -> NDArray[np.uint8]:
    """Tile by tile, and laid out as processors want it, so that nothing copies the whole image."""
    image.load()
    width, height = image.size
    transposed, down, across = _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), (False, 1, 1))
    upright = np.empty((3, width, height) if transposed else (3, height, width), np.uint8)
    as_stored = upright.transpose((2, 1, 0) if transposed else (1, 2, 0))[::down, ::across]
    rows = max(1, _TILE_PIXELS // width)
    for top in range(0, height, rows):
        for left in range(0, width, _TILE_PIXELS):
            right, bottom = min(left + _TILE_PIXELS, width), min(top + rows, height)
            as_stored[top:bottom, left:right] = np.asarray(_rgb(image.crop((left, top, right, bottom))))
    return upright


def _rgb(tile: Image.Image) -> Image.Image:
    if tile.mode.startswith("I"):  # 16 bits, which `convert` would clip rather than scale
        tile = Image.fromarray((np.asarray(tile) // 257).clip(0, 255).astype(np.uint8))
    if tile.has_transparency_data:
        tile = Image.alpha_composite(Image.new("RGBA", tile.size, "white"), tile.convert("RGBA"))
    return tile.convert("RGB")
