"""Which stored tensors transformers makes each parameter of, by its own tables of renamings and conversions."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


@dataclass
class Sources:
    """Of one parameter."""

    converter: WeightConverter | None = None
    by_pattern: dict[str | None, list[str]] = field(default_factory=dict)  # stored names, in the order of experts

    @property
    def names(self) -> list[str]:
        return [name for names in self.by_pattern.values() for name in names]

    @property
    def unchanged(self) -> str | None:
        """The one tensor that is the parameter as it is stored."""
        return self.names[0] if self.converter is None and len(self.names) == 1 else None

    @property
    def experts(self) -> list[tuple[str, ...]] | None:
        """For each expert, the tensors whose rows make up its matrix, if the conversion does no more than that."""
        if self.converter is None:
            return None
        steps = [(type(step), vars(step).get("dim")) for step in self.converter.operations]
        if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            return None
        parts = [self.by_pattern[pattern] for pattern in self.converter.source_patterns if pattern in self.by_pattern]
        return list(zip(*parts, strict=True))


def renamer(model: PreTrainedModel) -> Callable[[str], str]:
    """From a stored name to transformers' own, before any tensors are fused or split."""
    renamings = [
        transform for transform in get_model_conversion_mapping(model) if isinstance(transform, WeightRenaming)
    ]
    return lambda name: rename_source_key(name, renamings, [])[0]


def find_sources(model: PreTrainedModel, stored: Iterable[str]) -> dict[str, Sources]:
    """By parameter. A conversion that makes several parameters is listed under its first."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    parameters, prefix = model.state_dict(), model.base_model_prefix
    found: defaultdict[str, Sources] = defaultdict(Sources)
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, parameters)
        if target not in parameters and name in parameters:
            target, pattern = name, None
        found[target].by_pattern.setdefault(pattern, []).append(name)
        if pattern is not None:
            found[target].converter = by_pattern[pattern]
    return dict(found)
