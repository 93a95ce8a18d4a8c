"""Decoding pictures, and the rule for which addresses may be fetched."""

import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from shardline.errors import Problem
from shardline.hardware import host
from shardline.multimodal.fetch import is_public
from shardline.multimodal.image_decoding import DecodingMemory, decoded


def decode(data, max_pixels):
    with decoded(data, max_pixels, DecodingMemory()) as picture:
        return Image.fromarray(picture.permute(1, 2, 0).numpy())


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


@pytest.mark.parametrize(("kind", "size"), [("PNG", (700, 500)), ("TIFF", (7, 5)), ("PNG", (270_000, 2))])
def test_tiles_give_what_pillow_gives_for_the_whole_image_in_each_orientation(kind, size):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 4), np.uint8))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(noise, kind, exif=exif, compress_level=0)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
        assert np.array_equal(decode(data, 10**6), expected), orientation


def test_decoding_waits_for_memory_that_others_hold_and_small_images_pass(monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 1 << 40)
    memory, order = DecodingMemory(), []

    def take(needed):
        with memory.reserve(needed, 0):
            order.append(needed)

    with ThreadPoolExecutor(1) as pool, memory.reserve(900 << 20, 0):
        large = pool.submit(take, 200 << 20)
        with pytest.raises(TimeoutError):
            large.result(0.1)
        take(1)
    assert order == [1, 200 << 20]


def test_an_image_that_can_never_fit_is_refused_before_it_is_decoded(monkeypatch):
    with pytest.raises(Problem, match=r"2\.0 GiB of memory, more than 1\.0 GiB"), DecodingMemory().reserve(2 << 30, 0):
        pass
    monkeypatch.setattr(host, "free_memory", lambda: 1 << 20)
    with pytest.raises(Problem, match=r"and 1\.0 MiB is free"):
        decode(saved(Image.new("1", (1000, 1000)))[:60], 10**6)


@pytest.mark.parametrize("size", [(20_000_000, 1), (1, 20_000_000)])
def test_a_thin_image_is_counted_with_the_weights_that_would_scale_it(size):
    header = bytearray(saved(Image.new("1", (1, 1))))
    header[16:24] = struct.pack(">II", *size)
    header[29:33] = struct.pack(">I", zlib.crc32(header[12:29]))
    with pytest.raises(Problem, match=r"1\.2 GiB of memory"):
        decode(bytes(header), 10**8)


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
