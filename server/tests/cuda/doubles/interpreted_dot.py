"""Makes `tl.dot` in Triton's interpreter give a row the same bits anywhere in a tile, as a GPU does.

The interpreter calls BLAS, whose order of summation depends on the row on some CPUs. Summing in float64 hides that.
"""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_create_dot = InterpreterBuilder.create_dot


def _in_float64(builder, a, b, total, *options):
    wide = _create_dot(builder, a, b, TensorHandle(total.data.astype(np.float64), tl.float64), *options)
    return TensorHandle(wide.data.astype(total.data.dtype), total.dtype.scalar)


def install():
    InterpreterBuilder.create_dot = _in_float64
