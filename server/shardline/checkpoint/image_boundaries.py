"""Idefics2's processor edits the text around images. Here a tokenizer's normalizer does so, for the router to apply."""

import json
import re

from tokenizers import Regex, Tokenizer, normalizers
from transformers import PreTrainedConfig, PreTrainedTokenizerFast


def serialize(tokenizer: PreTrainedTokenizerFast, config: PreTrainedConfig) -> str:
    """Neighbouring images share the token between them, and a space parts that token from a word after it."""
    serialized: str = tokenizer.backend_tokenizer.to_str()
    if config.model_type != "idefics2" or conflicts(tokenizer, config):
        return serialized
    boundary = str(tokenizer.special_tokens_map.get("image_boundary_token", "<fake_token_around_image>"))
    settings, pattern = json.loads(serialized), re.escape(boundary)
    for token in settings["added_tokens"]:
        token["normalized"] |= token["content"] == boundary  # or else no normalizer would see it
    changed = Tokenizer.from_str(json.dumps(settings))
    changed.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(Regex(rf"{pattern}\K{pattern}"), ""),
            normalizers.Replace(Regex(rf"(?<={pattern})(?=[^\s<])"), " "),
        ]
    )
    return str(changed.to_str())


def conflicts(tokenizer: PreTrainedTokenizerFast, config: PreTrainedConfig) -> bool:
    """A normalizer of its own would no longer start anew after each image."""
    return config.model_type == "idefics2" and tokenizer.backend_tokenizer.normalizer is not None
