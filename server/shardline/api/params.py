"""What a caller says about a request, with vLLM's names and defaults. The router validates the values."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class StructuredOutputsParams:
    """The form of an answer: exactly one of a JSON schema, a regular expression, a choice of texts, or any object."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    json_object: bool = False

    def __post_init__(self) -> None:
        given = [self.json is not None, self.regex is not None, self.choice is not None, bool(self.json_object)]
        if sum(given) != 1:
            raise ValueError(f"Give exactly one of json, regex, choice and json_object. Given: {sum(given)}")
        if self.choice is not None and (isinstance(self.choice, str) or not self.choice):
            raise ValueError(f"choice must be a list of one or more texts. Given: {self.choice!r}")


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    """How to generate. A temperature of 0 is greedy, and `max_tokens=None` runs to the end of the context."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None


@dataclass(slots=True, kw_only=True)
class PoolingParams:
    """How to embed. By default a vector has all of its values, and is normalized if the model's files say so."""

    dimensions: int | None = None
    normalize: bool | None = None


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """An adapter's folder or hub id. It is read at its first use; another `lora_int_id` reads it anew."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
