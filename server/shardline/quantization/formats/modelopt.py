"""NVIDIA's Model Optimizer: NVFP4, FP8, or each in some layers."""

from collections.abc import Mapping
from typing import Any

import torch

from shardline.quantization.formats import fp4, fp8
from shardline.quantization.formats.base import FLOATS, OTHER_SCALES, BlockScales, Format, Module, Unsupported
from shardline.quantization.stored import StoredTensor

_ALGORITHMS = {
    "NVFP4": "NVFP4",
    "W4A16_NVFP4": "NVFP4",
    "FP8": "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN": "FP8",
}


def parse(settings: Mapping[str, Any]) -> Format:
    """hf_quant_config.json nests what config.json has at the top."""
    settings = settings.get("quantization") or settings
    algorithms = {settings["quant_algo"]}
    if algorithms == {"MIXED_PRECISION"}:
        algorithms = {layer["quant_algo"] for layer in settings["quantized_layers"].values()}
    if unknown := algorithms - _ALGORITHMS.keys():
        raise Unsupported(f"ModelOpt's {min(map(str, unknown))}")
    names = " and ".join(sorted({_ALGORITHMS[algorithm] for algorithm in algorithms}))
    return Format(f"ModelOpt, {names}", ("modelopt",), _matrix, OTHER_SCALES)


def _matrix(module: Module) -> StoredTensor | None:
    if "weight_scale_2" in module.tensors:
        factor = module.take("weight_scale_2", FLOATS, (), (1,))
        codes = module.take("weight", [torch.uint8], (None, None))
        return fp4.matrix(module, codes, "weight_scale", lambda: float(factor.read()))
    if "weight_scale" not in module.tensors:
        return None
    weight = module.take("weight", [torch.float8_e4m3fn], (None, None))
    scales = BlockScales(module, "weight_scale", weight.shape[0], [])
    return fp8.scaled(module, weight, scales, module.groups(weight.shape[1], scales.groups, []))
