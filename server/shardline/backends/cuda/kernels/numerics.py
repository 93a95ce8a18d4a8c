"""Arithmetic that not every GPU has an instruction for."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def from_fp4(codes):
    """E2M1 codes as float16, in the manner of `from_fp8`."""
    bits = codes.to(tl.uint16)
    return (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.float16, bitcast=True) * 16384


@triton.jit
def from_fp8(codes, EXPONENT: tl.constexpr):
    """Bytes with 4 or 5 exponent bits, as float16. Moved into its fields, they differ only by the exponent's bias."""
    bits = codes.to(tl.uint16)
    if EXPONENT == 5:
        values = (bits << 8).to(tl.float16, bitcast=True)
    else:
        values = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256
    return values


@triton.jit
def to_fp8(x, EXPONENT: tl.constexpr):
    """Rounds to the nearest, ties to even, and saturates."""
    magnitude = tl.minimum(tl.abs(x), 57344.0 if EXPONENT == 5 else 448.0)
    normal = tl.maximum(magnitude, 2.0**-14 if EXPONENT == 5 else 2.0**-6)
    # A power of two whose last bit weighs as much as the result's: adding it does the rounding.
    large = (normal.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * (1 << (16 + EXPONENT))
    half = (((magnitude + large) - large) * (1.0 if EXPONENT == 5 else 1 / 256)).to(tl.float16)
    return ((half.to(tl.int16, bitcast=True).to(tl.int32) >> (3 + EXPONENT)) | tl.where(x < 0, 0x80, 0)).to(tl.uint8)
