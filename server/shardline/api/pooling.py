"""The inputs and options of `LLM.embed`, `score` and `classify` as the fields of requests, and their answers back."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardline.api.client import Json
from shardline.api.params import PoolingParams
from shardline.api.prompts import Prompt, prompt_fields


def embedding_input(prompt: Prompt) -> Any:
    fields = prompt_fields(prompt)
    if "images" in fields:
        raise ValueError("only text can be embedded")
    return fields["prompt"]


def embedding_fields(params: PoolingParams | None) -> Json:
    params = params or PoolingParams()
    return {"dimensions": params.dimensions, "normalize": params.normalize, "encoding_format": "base64"}


def embedding(encoded: str) -> list[float]:
    values: list[float] = np.frombuffer(base64.b64decode(encoded), "<f4").tolist()
    return values


def pairs(first: str | Sequence[str], second: str | Sequence[str]) -> list[list[str]]:
    """One text goes with each of the others; otherwise the two lists go side by side."""
    queries, documents = ([given] if isinstance(given, str) else list(given) for given in (first, second))
    if len(queries) not in (1, len(documents)):
        raise ValueError(f"Give one query, or one for each of the {len(documents)} documents. Given: {len(queries)}")
    return [[queries[index % len(queries)], document] for index, document in enumerate(documents)]


def cosine(one: Sequence[float], other: Sequence[float]) -> float:
    return float(np.dot(one, other) / max(float(np.linalg.norm(one) * np.linalg.norm(other)), 1e-24))
