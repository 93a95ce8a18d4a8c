"""4-bit floats, two to a byte with the low half first.

MXFP4 has a power of two for each 32 inputs. NVFP4 has an FP8 scale for each 16, and one more for the whole tensor.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from shardline.quantization.formats.base import Format, Module, ScaleGrid, row_codes
from shardline.quantization.stored import StoredTensor

_GROUP_SIZES = {torch.uint8: 32, torch.float8_e8m0fnu: 32, torch.float8_e4m3fn: 16}


def parse_mxfp4(settings: Mapping[str, Any]) -> Format:
    """As GPT-OSS is released."""
    return Format("MXFP4", ("mxfp4",), _blocks)


def _blocks(module: Module) -> StoredTensor | None:
    if "blocks" not in module.tensors:
        return None
    return matrix(module, module.take("blocks", [torch.uint8], (None, None, 16)), "scales")


def matrix(
    module: Module, codes: StoredTensor, scales_part: str, factor: Callable[[], float] = lambda: 1
) -> StoredTensor:
    outputs, inputs = codes.shape[0], 2 * codes.count // codes.shape[0]
    scales = module.take(scales_part, _GROUP_SIZES, (outputs, None))
    if (group := _GROUP_SIZES[scales.dtype]) * scales.shape[1] != inputs:
        raise module.mismatch(f"{scales.shape[1]} groups of {group} do not make {inputs} inputs")

    def grid() -> ScaleGrid:
        values = scales.read()
        values = values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values
        # bfloat16 holds both kinds of scale exactly.
        return ScaleGrid(values.to(torch.bfloat16), 0, torch.arange(inputs) // group, factor())

    return module.quantized("fp4", (outputs, inputs), partial(row_codes, codes, 4), grid, 2 * inputs // group)
