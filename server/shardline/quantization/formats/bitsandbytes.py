"""bitsandbytes: NF4, whose blocks run through the flattened matrix, and LLM.int8, with a scale for each row."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardline.errors import Problem, describe
from shardline.quantization.formats.base import (
    FLOATS,
    Format,
    Module,
    ScaleGrid,
    Unsupported,
    ceil_div,
    covering,
    fields,
    row_codes,
)
from shardline.quantization.matrix import BLOCK, NF4
from shardline.quantization.stored import StoredTensor

_STATE = "weight.quant_state.bitsandbytes__nf4"


def parse(settings: Mapping[str, Any]) -> Format:
    if settings.get("load_in_8bit"):
        return Format("bitsandbytes, 8 bits", ("bitsandbytes",), _int8)
    if (kind := settings.get("bnb_4bit_quant_type", "fp4")) != "nf4":
        raise Unsupported(f"bitsandbytes in {kind}")
    return Format("bitsandbytes, NF4", ("bitsandbytes", "bitsandbytes-nf4"), _nf4)


def _int8(module: Module) -> StoredTensor | None:
    if "SCB" not in module.tensors:
        return None
    weight = module.take("weight", [torch.int8], (None, None))
    outputs, inputs = weight.shape
    largest = module.take("SCB", FLOATS, (outputs,))
    layout = module.tensors.pop("weight_format", None)

    def codes(rows: range, wanted: range) -> Tensor:
        if layout is not None and layout.read().any():
            raise Problem(
                f"{weight.name} is in a GPU's tile order, as older bitsandbytes saved a model that had already run",
                "Serve the 16-bit original with --quantize int8, or quantize and save it with a current bitsandbytes",
            )
        return row_codes(weight, 8, rows, wanted) ^ 128

    return module.quantized(
        "int8",
        weight.shape,
        codes,
        lambda: ScaleGrid(largest.read().float()[:, None] / 127, 128, torch.zeros(inputs, dtype=torch.long)),
        group_bytes=4,
    )


def _nf4(module: Module) -> StoredTensor | None:
    if _STATE not in module.tensors:
        return None
    try:
        state = json.loads(bytes(module.take(_STATE, [torch.uint8], (None,)).read().tolist()))
        (outputs, inputs), block = map(int, state["shape"]), int(state["blocksize"])
        scales = _scales(module, state, ceil_div(outputs * inputs, block))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise module.mismatch(f"{_STATE} is unreadable ({describe(error)})") from error
    module.take("weight.quant_map", FLOATS, (len(NF4),))
    weight = module.take("weight", [torch.uint8, *FLOATS])  # for FSDP, the bytes are stored as floats
    if (size := weight.count * weight.dtype.itemsize) != ceil_div(outputs * inputs, 2):
        raise module.mismatch(f"weight has {size} bytes for a shape of {[outputs, inputs]}")

    def codes(rows: range, wanted: range) -> Tensor:
        each = 2 * size // weight.shape[0]  # codes in a stored row
        data = weight.rows(covering(range(rows.start * inputs, rows.stop * inputs), each)).flatten().view(torch.uint8)
        flat = fields((data >> 4 | data << 4)[None], 4)[0]  # here the high half comes first
        return flat[rows.start * inputs % each :][: len(rows) * inputs].view(-1, inputs)[:, wanted.start :]

    def spread(times: int, columns: int) -> Tensor:
        return scales().repeat_interleave(times)[: outputs * columns].view(outputs, columns)

    if (group := math.gcd(block, inputs)) % BLOCK:
        # Each row's blocks begin at another input, which groups cannot express.
        return StoredTensor(
            weight.name,
            (outputs, inputs),
            torch.float32,
            lambda: torch.tensor(NF4)[codes(range(outputs), range(inputs)).int()] * spread(block, inputs),
            outputs_first=True,
        )
    return module.quantized(
        "nf4",
        (outputs, inputs),
        codes,
        lambda: ScaleGrid(spread(block // group, inputs // group), 0, torch.arange(inputs) // group),
        4 * inputs // group,
    )


def _scales(module: Module, state: Mapping[str, Any], count: int) -> Callable[[], Tensor]:
    """With double quantization, they are themselves codes, in blocks."""
    if "nested_blocksize" not in state:
        return module.take("weight.absmax", FLOATS, (count,)).read
    block, offset = int(state["nested_blocksize"]), float(state["nested_offset"])
    codes = module.take("weight.absmax", [torch.uint8], (count,))
    values = module.take("weight.nested_quant_map", FLOATS, (256,))
    scales = module.take("weight.nested_absmax", FLOATS, (ceil_div(count, block),))
    return lambda: values.read()[codes.read().int()] * scales.read().repeat_interleave(block)[:count] + offset
