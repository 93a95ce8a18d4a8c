"""Finds how a checkpoint is quantized, and weighs --quantize against that."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from shardline.checkpoint import config_files
from shardline.errors import Problem, describe, some
from shardline.quantization.formats import (
    auto_round,
    awq,
    bitsandbytes,
    compressed_tensors,
    fp4,
    fp8,
    ggml,
    gptq,
    modelopt,
)
from shardline.quantization.formats.base import Format, Module, Unsupported
from shardline.quantization.matrix import BLOCK, Code
from shardline.quantization.stored import StoredQuantized, StoredTensor

_PARSERS = {
    "auto-round": auto_round.parse,
    "awq": awq.parse,
    "bitsandbytes": bitsandbytes.parse,
    "compressed-tensors": compressed_tensors.parse,
    "fbgemm_fp8": fp8.parse,
    "fp8": fp8.parse,
    "gguf": ggml.parse,
    "gptq": gptq.parse,
    "modelopt": modelopt.parse,
    "mxfp4": fp4.parse_mxfp4,
}
_SUPPORTED = (
    "AWQ (GEMM), GPTQ (4 or 8 bits), auto-round, compressed-tensors (W4A16, W8A16, W8A8, FP8, NVFP4, MXFP4), FP8, "
    "MXFP4, ModelOpt (NVFP4, FP8) and bitsandbytes (NF4 or 8 bits)"
)
CONFIG_KEYS = ("quantization_config", "compression_config")
# What AutoAWQ, AutoGPTQ and ModelOpt wrote before config.json had a place for it.
_OLDER_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}
# All but the first two are TGI's names.
_ROUNDINGS: dict[str, Code] = {
    "int8": "int8",
    "int4": "int4",
    "eetq": "int8",
    "fp8": "int8",
    "bitsandbytes": "int8",
    "bitsandbytes-nf4": "int4",
    "bitsandbytes-fp4": "int4",
    "marlin": "int4",
}
_CALIBRATED = ("awq", "gptq", "compressed-tensors", "modelopt", "mxfp4")
_PART = re.compile(r"(.+?)\.(weight\..+|[^.]+)")


@dataclass(frozen=True)
class Quantization:
    description: str
    format: Format | None = None  # of the checkpoint
    rounding: Code | None = None  # at load

    def gather(self, tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
        """Makes one matrix, called `weight`, of the tensors of each quantized module."""
        if self.format is None:
            return list(tensors)
        gathered, widened = [], []
        modules: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for tensor in tensors:
            if tensor.name.rpartition(".")[2] in self.format.unused:
                continue
            if (found := _PART.fullmatch(tensor.name)) is None:
                gathered.append(tensor)
            else:
                modules[found[1]][found[2]] = tensor
        for name, parts in modules.items():
            matrix = self.format.matrix(Module(name, parts))
            gathered += [*([] if matrix is None else [matrix]), *parts.values()]
            if matrix is not None and not isinstance(matrix, StoredQuantized):
                widened.append(name)
        if widened:
            logger.warning(
                f"Layers whose inputs are no multiple of {BLOCK} are held unquantized, which takes more memory: "
                + some(widened, 2)
            )
        return gathered


def detect(config: Mapping[str, Any], folder: Path, name: str, flag: str | None) -> Quantization | None:
    """`config` is config.json, and `folder` holds the other config files."""
    if flag is not None and flag not in (*_ROUNDINGS, *_CALIBRATED):
        raise Problem(
            f"--quantize {flag} is not supported",
            f"Pass one of {', '.join((*_ROUNDINGS, *_CALIBRATED))}; a quantized checkpoint needs no flag",
        )
    if (found := _find_format(config, folder, name)) is not None:
        if flag is not None and flag not in found.flags:
            raise Problem(
                f"--quantize {flag} is given, but {name} is quantized with {found.description}", "Remove the flag"
            )
        return Quantization(found.description + f" (in place of --quantize {flag})" * (flag == "marlin"), format=found)
    if flag is None:
        return None
    if flag in _CALIBRATED:
        raise Problem(
            f"--quantize {flag} is given, but the config of {name} names no quantization",
            "Pass --quantize int4 or int8 to quantize it as it loads, or restore its quantization_config",
        )
    code = _ROUNDINGS[flag]
    return Quantization(f"{code} at load" + f" (the nearest to --quantize {flag})" * (flag != code), rounding=code)


def _find_format(config: Mapping[str, Any], folder: Path, name: str) -> Format | None:
    places = [config, text] if isinstance(text := config.get("text_config"), dict) else [config]
    settings, method = next((place[key] for place in places for key in CONFIG_KEYS if place.get(key)), None), None
    for file, implied in _OLDER_FILES.items():
        if not settings and (settings := config_files.read_json(folder / file)):
            method = implied
    if not settings:
        return None
    try:
        if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            method = "bitsandbytes"
        method = str(settings.get("quant_method") or method or "an unnamed method").lower()
        if method not in _PARSERS:
            raise Unsupported(method)
        return _PARSERS[method](settings)
    except Unsupported as what:
        raise Problem(
            f"{name} is quantized with {what}, which is not supported; {_SUPPORTED} are",
            "Serve one of those, or the 16-bit original with --quantize int4 or int8",
        ) from what
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Problem(
            f"The quantization config of {name} is malformed ({describe(error)})",
            "Use the config that was saved with these weights",
        ) from error
