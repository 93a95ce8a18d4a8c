"""Random matrices of GGUF's block types. The gguf package reads them all, but writes only a few."""

from functools import cache

import gguf
import numpy as np


@cache
def _usable_blocks(kind):
    """Random bytes whose values happen to be of the size of weights."""
    blocks = np.random.default_rng(0).integers(0, 256, (4000, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    # No writer gives NVFP4 a scale that is not a number.
    is_number = kind.name != "NVFP4" or (blocks[:, :4] & 127 != 127).all(1)
    return blocks[(largest > 0.03) & (largest < (3 if kind.name == "NVFP4" else 0.3)) & is_number]


def random_matrix(kind, shape, seed=0):
    """uint8, with the bytes of a row in place of its last dimension."""
    blocks, count = _usable_blocks(kind), shape[-1] // gguf.GGML_QUANT_SIZES[kind][0]
    return blocks[np.random.default_rng(seed).integers(len(blocks), size=(*shape[:-1], count))].reshape(*shape[:-1], -1)
