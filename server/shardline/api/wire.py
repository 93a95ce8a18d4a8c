"""Sampling parameters as fields of OpenAI's routes, and those routes' answers as results."""

import json
import re
from dataclasses import fields
from typing import Any

from shardline.api.outputs import CompletionOutput, Logprob
from shardline.api.params import SamplingParams, StructuredOutputsParams

# The others have the same name and meaning on the routes.
_TRANSLATED = ("logit_bias", "logprobs", "prompt_logprobs", "structured_outputs")
_AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def sampling_fields(params: SamplingParams, chat: bool) -> dict[str, Any]:
    body = {field.name: getattr(params, field.name) for field in fields(params) if field.name not in _TRANSLATED}
    if params.logit_bias:
        body["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    if params.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": params.logprobs} if chat else {"logprobs": params.logprobs}
        body["return_token_ranks"] = True
    if params.structured_outputs is not None:
        body["response_format"] = _response_format(params.structured_outputs)
    return body | _AS_IDS


def scoring_fields(top_n: int) -> dict[str, Any]:
    """For a request of its own, so that each of `n` answers does not compute them again."""
    return {"prompt_logprobs": top_n, "max_tokens": 1, "temperature": 0}


def completion(choice: dict[str, Any]) -> CompletionOutput:
    ids, logprobs = choice["token_ids"], _logprobs(choice)
    total = (
        None if logprobs is None else sum(position[id_].logprob for id_, position in zip(ids, logprobs, strict=True))
    )
    return CompletionOutput(
        index=choice["index"],
        text=choice["text"],
        token_ids=ids,
        finish_reason="length" if choice["finish_reason"] == "length" else "stop",
        logprobs=logprobs,
        cumulative_logprob=total,
    )


def prompt_logprobs(answer: dict[str, Any]) -> list[dict[int, Logprob] | None]:
    """Nothing predicts the first token."""
    return [
        position and {int(token): Logprob(entry["logprob"], entry["rank"]) for token, entry in position.items()}
        for position in answer.get("prompt_logprobs") or answer["choices"][0]["prompt_logprobs"]
    ]


def _response_format(params: StructuredOutputsParams) -> dict[str, Any]:
    if params.json is not None:
        schema = json.loads(params.json) if isinstance(params.json, str) else params.json
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    if params.choice is not None:
        return {"type": "regex", "value": "|".join(map(re.escape, params.choice))}
    return {"type": "json_object"} if params.regex is None else {"type": "regex", "value": params.regex}


def _logprobs(choice: dict[str, Any]) -> list[dict[int, Logprob]] | None:
    match choice["logprobs"]:
        case None:
            return None
        case {"content": entries}:
            own = [entry["logprob"] for entry in entries]
            tops = [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries]
        case columns:
            own, tops = columns["token_logprobs"], columns["top_logprobs"]
    return list(map(_by_token_id, choice["token_ids"], own, choice["token_ranks"], tops))


def _by_token_id(token: int, logprob: float, rank: int, top: dict[str, float]) -> dict[int, Logprob]:
    """`top` is in the order of rank."""
    others = {int(name.removeprefix("token_id:")): Logprob(top[name], place) for place, name in enumerate(top, 1)}
    return {token: Logprob(logprob, rank)} | others
