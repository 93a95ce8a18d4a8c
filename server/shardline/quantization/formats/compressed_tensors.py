"""compressed-tensors, as llmcompressor writes it: signed integers, packed or one a byte, FP8 or FP4."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardline.quantization.formats import fp4, fp8
from shardline.quantization.formats.base import (
    FLOATS,
    INTEGER_CODES,
    OTHER_SCALES,
    BlockScales,
    Format,
    Module,
    ScaleGrid,
    Unsupported,
    ceil_div,
    fields,
    row_codes,
)
from shardline.quantization.stored import StoredTensor

_NAME = "compressed-tensors"
_LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)
_UNUSED = ("input_global_scale", *OTHER_SCALES, *(name.replace("scale", "zero_point") for name in OTHER_SCALES))


def parse(settings: Mapping[str, Any]) -> Format:
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise Unsupported(f"{_NAME} in the {sparse} layout")
    if settings.get("transform_config"):
        raise Unsupported(f"{_NAME} with transforms")
    schemes = [scheme for scheme in (settings.get("config_groups") or {}).values() if scheme.get("weights")]
    for layout in (settings.get("format"), *(scheme.get("format") for scheme in schemes)) if schemes else ():
        if layout not in (None, *_LAYOUTS):
            raise Unsupported(f"{_NAME} in the {layout} layout")
    names = sorted({_name(scheme["weights"], scheme.get("input_activations")) for scheme in schemes})
    blocks = [_block(scheme["weights"]) for scheme in schemes]
    return Format(
        f"{_NAME}, {' and '.join(names) or 'with plain weights'}",
        (_NAME, "marlin", *(["fp8"] if "FP8" in names else [])),
        partial(_matrix, [rows for rows, _ in blocks], [columns for _, columns in blocks]),
        _UNUSED,
    )


def _name(weights: Mapping[str, Any], activations: Mapping[str, Any] | None) -> str:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    if (kind, bits) == ("float", 4):
        return "MXFP4" if weights.get("group_size") == 32 else "NVFP4"
    if (kind, bits) not in (("int", 4), ("int", 8), ("float", 8)):
        raise Unsupported(f"{_NAME} with {kind} weights of {bits} bits")
    return "FP8" if kind == "float" else f"W{bits}A{activations.get('num_bits', 8) if activations else 16}"


def _block(weights: Mapping[str, Any]) -> tuple[int, int]:
    block = weights.get("block_structure") or (1, weights.get("group_size") or 0)
    rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
    return rows, columns


def _matrix(heights: Sequence[int], widths: Sequence[int], module: Module) -> StoredTensor | None:
    if packed := module.tensors.get("weight_packed"):
        return _fp4(module) if packed.dtype == torch.uint8 else _packed(heights, widths, module)
    if "weight_scale" not in module.tensors:
        return None
    weight = module.take("weight", [torch.int8, torch.float8_e4m3fn], (None, None))
    scales = BlockScales(module, "weight_scale", weight.shape[0], heights)
    groups = module.groups(weight.shape[1], scales.groups, widths, "weight_g_idx")
    if weight.dtype == torch.float8_e4m3fn:
        module.tensors.pop("weight_zero_point", None)  # floats are always symmetric
        return fp8.scaled(module, weight, scales, groups)
    zeros = _zeros(module, scales, weight.shape[0], 8)
    return module.quantized(
        "int8",
        weight.shape,
        lambda rows, wanted: row_codes(weight, 8, rows, wanted) ^ 128,
        lambda: ScaleGrid(scales.read(), _read_zeros(zeros, scales, 8), groups()),
        scales.row_bytes + scales.groups * (zeros is not None),
    )


def _fp4(module: Module) -> StoredTensor:
    codes = module.take("weight_packed", [torch.uint8], (None, None))
    if "weight_global_scale" not in module.tensors:
        return fp4.matrix(module, codes, "weight_scale")
    divisor = module.take("weight_global_scale", FLOATS, (), (1,))
    return fp4.matrix(module, codes, "weight_scale", lambda: float(1 / divisor.read().float()))


def _packed(heights: Sequence[int], widths: Sequence[int], module: Module) -> StoredTensor:
    """Each int32 holds consecutive inputs' codes, which are made unsigned."""
    outputs, inputs = module.take("weight_shape", [torch.int32, torch.int64], (2,)).read().tolist()
    shapes = {(outputs, ceil_div(inputs * bits, 32)): bits for bits in INTEGER_CODES}
    weight = module.take("weight_packed", [torch.int32], *shapes)
    bits = shapes[outputs, weight.shape[1]]
    scales = BlockScales(module, "weight_scale", outputs, heights)
    zeros = _zeros(module, scales, outputs, bits)
    groups = module.groups(inputs, scales.groups, widths, "weight_g_idx")
    return module.quantized(
        INTEGER_CODES[bits],
        (outputs, inputs),
        partial(row_codes, weight, bits),
        lambda: ScaleGrid(scales.read(), _read_zeros(zeros, scales, bits), groups()),
        scales.row_bytes + scales.groups * (zeros is not None),
    )


def _zeros(module: Module, scales: BlockScales, outputs: int, bits: int) -> StoredTensor | None:
    if (zeros := module.tensors.get("weight_zero_point")) is None:
        return None
    if zeros.dtype == torch.int32:
        return module.take("weight_zero_point", [torch.int32], (ceil_div(outputs * bits, 32), scales.groups))
    return module.take("weight_zero_point", [torch.int8], scales.shape)


def _read_zeros(zeros: StoredTensor | None, scales: BlockScales, bits: int) -> Tensor | int:
    middle = 1 << bits - 1
    if zeros is None:
        return middle
    if zeros.dtype == torch.int32:  # packed along the outputs
        return scales.spread(fields(zeros.read().T, bits).T[: scales.rows])
    return scales.spread(zeros.read().view(torch.uint8) + middle)
