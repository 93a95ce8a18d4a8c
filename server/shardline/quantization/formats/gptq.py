"""GPTQ: each int32 holds the codes of consecutive inputs, for one output."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardline.quantization.formats.base import (
    FLOATS,
    INTEGER_CODES,
    Format,
    Module,
    ScaleGrid,
    Unsupported,
    ceil_div,
    covering,
    fields,
)
from shardline.quantization.stored import StoredTensor

# The first version stores each zero less one. gptqmodel subtracts from whole words, so a zero of 0 borrows from
# its neighbour, and only adding to whole words undoes that.
_ONES = {4: 0x11111111, 8: 0x01010101}
# TGI's own quantizer saved these as tensors.
_TGI_SETTINGS = ("gptq_bits", "gptq_groupsize")


def parse(settings: Mapping[str, Any]) -> Format:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise Unsupported(f"GPTQ in the {'marlin' if layout == 'gptq' else layout} layout")
    if (bits := settings["bits"]) not in INTEGER_CODES:
        raise Unsupported(f"GPTQ at {bits} bits")
    if (word := settings.get("pack_dtype", "int32")) != "int32":
        raise Unsupported(f"GPTQ packed in {word}")
    if rotation := settings.get("rotation"):
        raise Unsupported(f"GPTQ with a {rotation} rotation")
    words = f"GPTQ, {bits} bits" + ", act-order" * bool(settings.get("desc_act"))
    matrix = partial(_matrix, int(settings.get("group_size", -1)), layout == "gptq", bool(settings.get("sym")))
    return Format(words, ("gptq", "marlin"), matrix, _TGI_SETTINGS)


def _matrix(group: int, lowered_zeros: bool, symmetric: bool, module: Module) -> StoredTensor | None:
    if "qweight" not in module.tensors:
        return None
    weight = module.take("qweight", [torch.int32], (None, None))
    words, outputs = weight.shape
    scales = module.take("scales", FLOATS, (None, outputs))
    count = scales.shape[0]
    # Single layers may have another width than the config's.
    widths = {(count, ceil_div(outputs * bits, 32)): bits for bits in INTEGER_CODES}
    zeros = module.take("qzeros", [torch.int32], *widths)
    bits = widths[count, zeros.shape[1]]
    inputs = module.tensors["g_idx"].count if "g_idx" in module.tensors else words * 32 // bits
    if ceil_div(inputs * bits, 32) != words:
        raise module.mismatch(f"qweight has {words} rows for {inputs} inputs of {bits} bits")
    groups = module.groups(inputs, count, [group], "g_idx")

    def codes(rows: range, wanted: range) -> Tensor:
        return fields(weight.block(covering(wanted, 32 // bits), rows).T, bits)[:, wanted.start % (32 // bits) :]

    def grid() -> ScaleGrid:
        points, middle = fields(zeros.read() + _ONES[bits] * lowered_zeros, bits).T[:outputs], 1 << bits - 1
        # Marlin never reads a symmetric layer's zeros, so a config that names the wrong version can go unnoticed.
        mislabelled = symmetric and bool((points == (middle + 1 if lowered_zeros else middle - 1)).all())
        return ScaleGrid(scales.read().T, middle if mislabelled else points, groups())

    return module.quantized(INTEGER_CODES[bits], (outputs, inputs), codes, grid, count * (scales.dtype.itemsize + 1))
