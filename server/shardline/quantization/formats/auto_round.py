"""auto-round's own name for the layouts of GPTQ and AWQ."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardline.quantization.formats import awq, gptq
from shardline.quantization.formats.base import Format, Unsupported

_GPTQ_VERSIONS = {"auto_gptq": "gptq", "gptq": "gptq", "gptqmodel": "gptq_v2", "auto_round": "gptq_v2"}


def parse(settings: Mapping[str, Any]) -> Format:
    packing = str(settings.get("packing_format", "auto_gptq")).rpartition(":")[2]
    if (kind := settings.get("data_type", "int")) not in ("int", "int_sym", "int_asym"):
        raise Unsupported(f"auto-round in {kind}")
    if settings.get("rotation_config") or settings.get("hadamard_config"):
        raise Unsupported("auto-round with a rotation")
    shared = {"bits": settings["bits"], "group_size": settings["group_size"], "sym": settings.get("sym")}
    if packing in ("auto_awq", "awq"):
        found = awq.parse(shared)
    elif packing in _GPTQ_VERSIONS:
        found = gptq.parse(shared | {"format": _GPTQ_VERSIONS[packing]})
    else:
        raise Unsupported(f"auto-round packed as {packing}")
    return replace(found, description=f"auto-round as {found.description}")
