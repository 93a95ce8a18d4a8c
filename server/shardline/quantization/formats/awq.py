"""AWQ in its GEMM layout: each int32 holds the 4-bit codes of eight outputs, for one input."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardline.errors import Problem
from shardline.quantization.formats.base import FLOATS, Format, Module, ScaleGrid, Unsupported, covering
from shardline.quantization.stored import StoredTensor

# The outputs whose codes are the low and the high half of each byte of a word.
_HALVES = ((0, 2), (4, 6), (1, 3), (5, 7))


def parse(settings: Mapping[str, Any]) -> Format:
    bits, group = (
        settings.get("bits", settings.get("w_bit", 4)),
        settings.get("group_size", settings.get("q_group_size")),
    )
    layouts = (str(settings.get(key) or "gemm").lower() for key in ("version", "format", "checkpoint_format"))
    if (layout := next((name for name in layouts if name != "gemm"), None)) or settings.get("backend") == "llm-awq":
        raise Unsupported(f"AWQ in the {layout or 'llm-awq'} layout")
    if bits != 4:
        raise Unsupported(f"AWQ at {bits} bits")
    return Format("AWQ, 4 bits", ("awq", "marlin"), partial(_matrix, int(group or 128)))


def _matrix(group: int, module: Module) -> StoredTensor | None:
    if list(module.tensors) == ["scales"] and len(module.tensors["scales"].shape) == 1:
        raise Problem(
            f"AWQ has scaled the activation {module.name}, which is not supported",
            "Serve a GPTQ checkpoint of this model, or the 16-bit original with --quantize int4",
        )
    if "qweight" not in module.tensors:
        return None
    weight = module.take("qweight", [torch.int32], (None, None))
    inputs, words = weight.shape
    scales = module.take("scales", FLOATS, (None, 8 * words))
    count = scales.shape[0]
    zeros = module.take("qzeros", [torch.int32], (count, words))
    groups = module.groups(inputs, count, [group])

    def codes(rows: range, wanted: range) -> Tensor:
        return _by_output(weight.block(wanted, covering(rows, 8)))[rows.start % 8 :][: len(rows)]

    def grid() -> ScaleGrid:
        return ScaleGrid(scales.read().T, _by_output(zeros.read()), groups())

    return module.quantized("int4", (8 * words, inputs), codes, grid, count * (scales.dtype.itemsize + 1))


def _by_output(words: Tensor) -> Tensor:
    """[n, outputs / 8] words as [outputs, n] codes."""
    codes = torch.empty(words.shape[1], 8, len(words), dtype=torch.uint8)
    for source, target in zip(words.T.split(64), codes.split(64), strict=True):  # pieces that stay in the cache
        columns = source.contiguous()
        for index, (low, high) in enumerate(_HALVES):
            byte = (columns >> 8 * index).byte()
            target[:, low], target[:, high] = byte & 15, byte >> 4
    return codes.flatten(0, 1)
