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
    if params.structured_outputs is not None:
        body["response_format"] = _response_format(params.structured_outputs)
    return body | _AS_IDS


def scoring_fields(top_n: int) -> dict[str, Any]:
    """For a request of its own, since `echo` would mix the prompt into the answer's text."""
    return {"echo": True, "logprobs": top_n, "max_tokens": 1, "temperature": 0} | _AS_IDS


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


def prompt_logprobs(choice: dict[str, Any]) -> list[dict[int, Logprob] | None]:
    """Nothing predicts the first token."""
    return [None, *_completion_logprobs(choice["logprobs"], slice(1, len(choice["prompt_token_ids"])))]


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
            tops = [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries]
            return [
                _by_token_id(entry["token"], entry["logprob"], top) for entry, top in zip(entries, tops, strict=True)
            ]
        case columns:
            return _completion_logprobs(columns, slice(None))


def _completion_logprobs(columns: dict[str, Any], positions: slice) -> list[dict[int, Logprob]]:
    return list(map(_by_token_id, *(columns[name][positions] for name in ("tokens", "token_logprobs", "top_logprobs"))))


def _by_token_id(token: str, logprob: float, top: dict[str, float]) -> dict[int, Logprob]:
    ranked = sorted(top.items(), key=lambda item: -item[1])
    found = {token: Logprob(logprob, None)} | {name: Logprob(value, i) for i, (name, value) in enumerate(ranked, 1)}
    return {int(name.removeprefix("token_id:")): entry for name, entry in found.items()}
