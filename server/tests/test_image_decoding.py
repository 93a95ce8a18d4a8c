"""Decoding pictures, and the rule for which addresses may be fetched."""

import io

import numpy as np
import pytest
from PIL import Image

from shardline.errors import Problem
from shardline.multimodal.fetch import is_public
from shardline.multimodal.image_decoding import decode


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("1", "PNG"), ("L", "JPEG"), ("P", "GIF"), ("LA", "PNG"), ("CMYK", "JPEG"), ("RGBA", "WEBP"), ("F", "TIFF")],
)
def test_any_mode_becomes_rgb(mode, kind):
    picture = decode(saved(Image.new("L", (5, 3), 255).convert(mode), kind), 15)
    assert (picture.mode, picture.size) == ("RGB", (5, 3))
    assert np.asarray(picture).min() > 250


def test_sixteen_bits_are_scaled_rather_than_clipped():
    assert decode(saved(Image.fromarray(np.full((2, 2), 128 * 257, np.uint16))), 4).getpixel((0, 0)) == (128,) * 3


def test_transparency_is_white():
    assert decode(saved(Image.new("RGBA", (2, 2), (9, 9, 9, 0))), 4).getpixel((0, 0)) == (255,) * 3
    assert decode(saved(Image.new("P", (2, 2)), transparency=0), 4).getpixel((0, 0)) == (255,) * 3


def test_a_phones_photo_is_turned_upright():
    photo, exif = Image.new("RGB", (40, 20)), Image.Exif()
    exif[0x0112] = 6
    assert decode(saved(photo, "MPO", exif=exif, save_all=True, append_images=[photo]), 800).size == (20, 40)


def test_what_is_no_picture_or_too_large_is_named():
    whole = saved(Image.effect_noise((64, 64), 50))
    for data, pixels, cause in [
        (b"<html>", 9999, "no known format"),
        (whole[:900], 9999, "corrupt"),
        (whole, 4095, "64 x 64"),
    ]:
        with pytest.raises(Problem, match=cause):
            decode(data, pixels)


PRIVATE = (
    "127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 255.255.255.255 "
    ":: ::1 fe80::1%eth0 fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::127.0.0.1 64:ff9b::a00:1 2002:7f00:1::"
)


def test_only_public_addresses_are_public():
    assert [address for address in PRIVATE.split() if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]))
