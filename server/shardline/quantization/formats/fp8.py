"""FP8: a float8_e4m3fn weight, with a scale for all of it, for each row or for each block."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardline.quantization.formats.base import (
    OTHER_SCALES,
    BlockScales,
    Format,
    Module,
    ScaleGrid,
    Unsupported,
    row_codes,
)
from shardline.quantization.stored import StoredTensor


def parse(settings: Mapping[str, Any]) -> Format:
    if (kind := settings.get("fmt", "e4m3")) != "e4m3":
        raise Unsupported(f"FP8 in {kind}")
    if (meaning := settings.get("weight_scale_semantics")) is not None:
        raise Unsupported(f"FP8 with {meaning} scales, as gptqmodel saves it")
    rows, columns = map(int, settings.get("weight_block_size") or (0, 0))
    return Format("FP8", ("fp8",), partial(_matrix, rows, columns), (*OTHER_SCALES, "input_scale_ub"))


def _matrix(rows: int, columns: int, module: Module) -> StoredTensor | None:
    # Despite its name, `weight_scale_inv` multiplies too.
    part = next((part for part in ("weight_scale_inv", "weight_scale") if part in module.tensors), None)
    if part is None:
        return None
    weight = module.take("weight", [torch.float8_e4m3fn], (None, None))
    outputs, inputs = weight.shape
    scales = BlockScales(module, part, outputs, [rows])
    return scaled(module, weight, scales, module.groups(inputs, scales.groups, [columns]))


def scaled(module: Module, weight: StoredTensor, scales: BlockScales, groups: Callable[[], Tensor]) -> StoredTensor:
    return module.quantized(
        "fp8",
        weight.shape,
        partial(row_codes, weight, 8),
        lambda: ScaleGrid(scales.read(), 0, groups()),
        scales.row_bytes,
    )
