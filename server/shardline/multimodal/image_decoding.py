"""Decodes images as people send them."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shardline.errors import Problem, describe

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF")

# Pillow's own bound on pixels would come before ours, with a message about attacks.
Image.MAX_IMAGE_PIXELS = None


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent. Of an animation, the first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > max_pixels:
            raise Problem(
                f"The image has {image.width} x {image.height} pixels, more than {max_pixels}",
                "Send a smaller one, or raise --max-image-pixels",
            )
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip rather than scale
            image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Problem:
        raise
    except UnidentifiedImageError as error:
        raise Problem("The image is in no known format", f"Send one of {', '.join(_FORMATS)}") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise Problem(f"The image is corrupt ({describe(error, 100)})", "Send it again, whole") from error
