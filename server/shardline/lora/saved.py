"""Reads what peft saved, and checks it against the model by names and shapes alone."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import count, permutations
from pathlib import Path
from typing import Any

from shardline.checkpoint import config_files
from shardline.checkpoint.experts import split_gate_up, unstack
from shardline.checkpoint.names import unwrap
from shardline.checkpoint.pooler import module_weights
from shardline.checkpoint.source import Source
from shardline.checkpoint.storage import tensors_in
from shardline.errors import Problem, some
from shardline.lora.experts import by_expert, is_targeted, targeted_parameter
from shardline.lora.module import ModuleAdapter, rank_of
from shardline.lora.vocabulary import Vocabulary
from shardline.quantization.stored import Shape, StoredTensor

_CONFIG = "adapter_config.json"
_MERGE = "Merge it into its base with `merge_and_unload()`, and serve that"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Options that change the answer in ways that the saved tensors do not show.
_UNSUPPORTED = (
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
)
# The others, such as PiSSA, also change the base weights.
_PLAIN_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "b_bias",
    "lora_embedding_A": "embedding_a",
    "lora_embedding_B": "embedding_b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "trainable_tokens_delta": "rows",
    "weight": "weight",
    "bias": "bias",
}
_NAME = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
# peft cannot merge these either.
_UNMERGEABLE = {
    "alora_invocation_tokens": "aLoRA, which applies only from its invocation tokens on",
    "arrow_config": "Arrow, which routes each token between several adapters",
}
# The frozen copy beside a retrained module, and what VeLoRA needs only for its gradients.
_UNUSED = re.compile(r"\.(original_module|lora_velora_embed)(\.|$)")
_WRAPPING = re.compile(r"\.(base_layer|token_adapter|modules_to_save|default)(?=\.|$)")


@dataclass(frozen=True)
class Targets:
    """What an adapter can change in a model."""

    canonical: Callable[[str], str | None]  # of a stored tensor's name
    shapes: Mapping[str, Shape]  # by canonical name; matrices as [outputs, inputs]
    transposed: Callable[[str], bool]  # whether that module's own weight is stored as [inputs, outputs]
    tied: tuple[str, ...] = ()  # the canonical weights that are one tensor, the embedding first
    interleaved_experts: bool = False  # in a fused parameter, the outputs of gate and up alternate
    # Whether a stored module is of a tower that is never run, so that changes to it are passed over.
    unused_tower: Callable[[str], bool] = lambda _: False
    fixed: Set[str] = frozenset()  # the canonical tensors that the model has but no adapter can change
    unused: Set[str] = frozenset()  # canonical modules that older classes had and never ran, which are passed over too
    vocabulary: Vocabulary | None = None
    # Canonical modules that the model holds as several, with the rows of each.
    fused: Mapping[str, Mapping[str, Sequence[int]]] = field(default_factory=dict)


@dataclass(frozen=True)
class SavedAdapter:
    modules: dict[str, ModuleAdapter]  # by canonical module
    files: tuple[Path, ...]
    vocab_size: int | None  # if it is not the model's

    @property
    def tower_modules(self) -> dict[str, ModuleAdapter]:
        return {name: adapter for name, adapter in self.modules.items() if name.startswith("vision.")}

    def digest(self) -> bytes:
        digests = []
        for path in self.files:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
        return hashlib.sha256(b"".join(digests)).digest()


def read_adapter(source: Source, targets: Targets, headers_only: bool = False) -> SavedAdapter:
    weights = next((name for name in _WEIGHTS if name in source.files), None)
    if weights is None or _CONFIG not in source.files:
        raise Problem(
            f"The adapter {source.name} lacks {_CONFIG if weights else _WEIGHTS[0]}",
            "Give the folder that peft saved, such as a trainer's checkpoint-N",
        )
    # sentence-transformers trains the modules after the transformer in full, and saves them beside the adapter.
    heads = module_weights(source.files)
    files = [_CONFIG, weights, *heads.values()]
    folder = source.fetch([_CONFIG] if headers_only else files)
    if not headers_only:
        source.keep_for_offline()
    config = config_files.parse_json(folder / _CONFIG)
    _check_config(config, source.name)

    grouped: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
    stored_names, mismatches = {}, []
    parameters = [str(target) for target in config.get("target_parameters") or ()]
    saved = tensors_in(source, folder, weights)
    for module, file in heads.items():
        saved += [replace(tensor, name=f"{module}.{tensor.name}") for tensor in tensors_in(source, folder, file)]
    for name, tensor, parameter in _by_module(saved, parameters, targets):
        # A parameter that is neither a weight nor a bias can only be replaced, and counts as a module of its own.
        stored, role = (found[1], _ROLES[found[2]]) if (found := _NAME.fullmatch(name)) else (name, "weight")
        canonical = targets.canonical(f"{stored}.weight" if found else stored)
        if targets.unused_tower(stored) or (canonical or "").removesuffix(".weight") in targets.unused:
            continue
        if parts := targets.fused.get((canonical or "").removesuffix(".weight")):
            if role != "a" and tensor.shape[:1] != (outputs := sum(map(len, parts.values())),):
                mismatches.append(f"{tensor.name} is {list(tensor.shape)} where {outputs} rows are expected")
            for part, own in parts.items():
                grouped[f"{part}.weight"][role] = tensor if role == "a" else _rows_of(tensor, own)
                stored_names[f"{part}.weight"] = stored
            continue
        if canonical is None or canonical not in targets.shapes:
            if canonical in targets.fixed:
                raise Problem(f"The adapter {source.name} changes {tensor.name}, which is not supported", _MERGE)
            mismatches.append(f"{tensor.name} matches nothing in the model")
            continue
        if grouped[canonical].setdefault(role, tensor) is not tensor:
            mismatches.append(f"{tensor.name} is there twice")
        stored_names[canonical] = parameter or stored + ".weight" * is_targeted(f"{stored}.weight", parameters)

    # peft loads these into the tied tensor itself, unless the module is a copy of its own.
    copies = tuple(config.get("modules_to_save") or ())
    for one, other in permutations(targets.tied, 2):
        if one in grouped and not any(stored_names.get(name, "").endswith(copies) for name in (one, other)):
            # Trained rows pass from the embedding to the head, but not the other way.
            for role in grouped[one].keys() & ({"weight", "rows"} if one == targets.tied[0] else {"weight"}):
                grouped[other].setdefault(role, grouped[one][role])
                stored_names.setdefault(other, stored_names[one])

    modules = {}
    for canonical, tensors in grouped.items():
        module, scale = canonical.removesuffix(".weight"), _scale(config, stored_names[canonical], tensors, source.name)
        rows = _trained_rows(config, tensors["rows"].name) if "rows" in tensors else []
        modules[module] = ModuleAdapter(tensors, targets.shapes[canonical], scale, targets.transposed(module), rows)
    vocab_size = None
    if targets.vocabulary and not mismatches:
        modules, size = targets.vocabulary.resize(modules, source.name)
        vocab_size = None if size == targets.vocabulary.size else size
    for module, adapter in modules.items():
        mismatches += adapter.mismatches(has_bias=f"{module}.bias" in targets.shapes)
    if mismatches or not modules:
        raise Problem(
            f"The adapter {source.name} does not fit the model: {some(mismatches, 2) or 'it holds no tensors'}",
            "Serve it on the model that it was trained on; after ZeRO-3, save it with its weights gathered",
        )
    return SavedAdapter(modules, tuple(folder / file for file in files), vocab_size)


def _by_module(
    tensors: Iterable[StoredTensor], parameters: Sequence[str], targets: Targets
) -> Iterator[tuple[str, StoredTensor, str | None]]:
    """Each tensor's name without peft's wrappers. Those of fused experts are split, and come with their parameter."""
    by_name = {unwrap(tensor.name): tensor for tensor in tensors if not _UNUSED.search(tensor.name)}
    for name, tensor in by_name.items():
        if (plain := re.sub(r"\.modules_to_save(\.default)?\.", ".", name)) != name and plain in by_name:
            continue  # peft saves a retrained embedding under both names
        parameter = targeted_parameter(name, parameters)
        experts = _count_experts(parameter.rpartition(".")[0], targets) if parameter else 0
        if parameter and not experts:
            raise Problem(
                f"The adapter targets {parameter}, which only a native family with those experts can adapt",
                "Serve it on the model that it was trained on, or merge it with `merge_and_unload()` and serve that",
            )
        if parameter and len(tensor.shape) == 2 and tensor.shape[".lora_B." in name] % experts == 0:
            for own, part in by_expert(tensor, parameter, experts, targets.interleaved_experts):
                yield own, part, parameter
        else:
            yield from ((own, part, None) for own, part in _unfused(_WRAPPING.sub("", name), tensor, targets))


def _unfused(name: str, tensor: StoredTensor, targets: Targets) -> Iterator[tuple[str, StoredTensor]]:
    """`modules_to_save` may hold a whole fused tensor. The native decoder has single experts."""
    if ".experts." not in name or not _count_experts(name.rpartition(".")[0], targets):
        yield name, tensor
        return
    for part in unstack([replace(tensor, name=name)]):
        turn = len(part.shape) == 2 and targets.transposed(targets.canonical(part.name) or "")
        for own, half in split_gate_up(part.name, part.transposed() if turn else part, targets.interleaved_experts):
            yield own, half.transposed() if turn else half


def _rows_of(tensor: StoredTensor, rows: Sequence[int]) -> StoredTensor:
    return replace(tensor, shape=(len(rows), *tensor.shape[1:]), read=lambda: tensor.read()[list(rows)], read_rows=None)


def _count_experts(module: str, targets: Targets) -> int:
    return next(e for e in count() if targets.canonical(f"{module}.{e}.down_proj.weight") not in targets.shapes)


def _check_config(config: dict[str, Any], name: str) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise Problem(f"The adapter {name} is of type {kind}, and only LORA is supported", _MERGE)
    for option, what in _UNMERGEABLE.items():
        if config.get(option):
            raise Problem(
                f"The adapter {name} uses {what}; that is not supported", "Train a plain LoRA adapter instead"
            )
    if used := [option for option in _UNSUPPORTED if config.get(option)]:
        raise Problem(f"The adapter {name} uses {some(used)}, which is not supported", _MERGE)
    if str(init := config.get("init_lora_weights")).lower() not in _PLAIN_INITIALIZATIONS:
        raise Problem(
            f"The adapter {name} was initialized with {init}, which may change the base weights too",
            "Save it as plain LoRA, with peft's `path_initial_model_for_weight_conversion`",
        )


def _trained_rows(config: dict[str, Any], tensor: str) -> list[int]:
    rows = config.get("trainable_token_indices") or []
    if isinstance(rows, dict):
        rows = next((rows[key] for key in rows if f"{key}." in tensor), next(iter(rows.values())))
    return [row for row in rows if isinstance(row, int)]


def _scale(config: dict[str, Any], module: str, tensors: Mapping[str, StoredTensor], name: str) -> float:
    rank = max(rank_of(tensors), 1)
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return float(next(matching, config.get("lora_alpha", 8))) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise Problem(
            f"The adapter {name} has an unusable lora_alpha or alpha_pattern: {error}", "Correct it"
        ) from error
