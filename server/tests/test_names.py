"""Tensor names, however they are wrapped or mangled."""

import random

import pytest

from shardline.models.families import gemma, gpt2, llama, opt, phi, phi3

PREFIXES = ["module.", "base_model.model.", "_orig_mod."]
NESTINGS = ["model.", "language_model.", "transformer.", "decoder.", "_orig_mod."]
SCRAPS = [*PREFIXES, *NESTINGS, "layers.", "h.", "3.", "٣.", "visual.", "weight", "_gate", ".", "\n", "mlp.up_proj."]


@pytest.mark.parametrize("family", [gemma, gpt2, llama, opt, phi, phi3])
def test_any_wrapping_gives_the_same_name_and_any_text_a_name_or_none(family):
    names, chance = family.NAMES, random.Random(0)
    modules = [*names.outer.items(), *((f"{names.layers}.12.{a}", f"layers.12.{b}") for a, b in names.block.items())]
    for _ in range(2000):
        stored, ours = chance.choice(modules)
        wrapping = chance.choices(PREFIXES, k=chance.randrange(3)) + chance.choices(NESTINGS, k=chance.randrange(3))
        assert names.canonical(f"{''.join(wrapping)}{stored}.bias") == f"text.{ours}.bias"
        if (found := names.canonical("".join(chance.choices(SCRAPS, k=chance.randrange(7))))) is not None:
            assert found.startswith("vision.") or names.canonical(names.stored(found)) == found
    assert names.canonical("model." * 100_000) is None
