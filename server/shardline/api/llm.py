"""The `LLM` class."""

import heapq
import json
import os
import random
import threading
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from http.client import HTTPException
from itertools import groupby
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tqdm.auto import tqdm

from shardline.api import pooling, wire
from shardline.api.client import Call, Json, send_all
from shardline.api.launcher import Launcher
from shardline.api.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from shardline.api.params import LoRARequest, PoolingParams, SamplingParams
from shardline.api.prompts import Message, Prompt, chat_fields, conversation_list, prompt_fields, prompt_list, to_json

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_BATCH_SIZE, _MAX_SEQUENCES = 128, 4096
# A server's limits guard it against strangers. The only client here is its owner.
_LIMITS = {
    "max-concurrent-requests": _MAX_SEQUENCES,
    "max-choices": _MAX_SEQUENCES,
    "max-stop-sequences": 1024,
    "max-image-bytes": 2**28,
    "max-video-bytes": 2**30,
    "payload-limit": 2**31 - 1,
}
_LONGEST_FIRST = 16
_INPUTS_PER_REQUEST = 128


class LLM:
    """A model, ready to generate or embed. It runs in processes of its own until `close`, or until it is dropped.

    The arguments are vLLM's. One that is not listed here means what the flag of that name does in `shardline serve`,
    and `flags` passes any words to the launcher.
    A start that fails raises `RuntimeError` with the cause.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        dtype: "str | torch.dtype" = "auto",
        quantization: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = _BATCH_SIZE,
        tensor_parallel_size: int = 1,
        pipeline_parallel_size: int = 1,
        gpu_memory_utilization: float | None = None,
        enforce_eager: bool = False,
        enable_lora: bool = False,
        max_lora_rank: int | None = None,
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        seed: int | None = 0,
        disable_log_stats: bool = True,
        flags: Sequence[str] = (),
        **others: Any,
    ) -> None:
        if pipeline_parallel_size != 1:
            raise ValueError("pipeline_parallel_size must be 1: a model is split by tensor_parallel_size alone")
        max_num_seqs = _BATCH_SIZE if max_num_seqs is None else max_num_seqs
        if not 1 <= max_num_seqs <= _MAX_SEQUENCES // 4:
            raise ValueError(f"max_num_seqs must be from 1 to {_MAX_SEQUENCES // 4}. Given: {max_num_seqs}")
        if isinstance(flags, str):
            raise TypeError(f"flags must be a list of words, such as {flags.split()}")
        options = _LIMITS | {
            "model-id": model,
            "tokenizer": tokenizer,
            "revision": revision,
            "dtype": None if dtype == "auto" else str(dtype).removeprefix("torch."),
            "quantization": quantization,
            "max-model-len": max_model_len,
            "max-batch-size": max_num_seqs,
            "num-shard": tensor_parallel_size,
            "gpu-memory-utilization": gpu_memory_utilization,
            "cuda-graphs": 0 if enforce_eager else None,
            "limit-mm-per-prompt": limit_mm_per_prompt or None,
            "max-lora-rank": max_lora_rank,
            "trust-remote-code": bool(trust_remote_code) or None,
            "enable-adapter-api": bool(enable_lora) or None,
        }
        words = [word for name, value in (options | others).items() for word in _to_flag(name, value)]

        self._tokenizer_source = (
            _for_transformers(tokenizer or model),
            None if tokenizer else revision,
            trust_remote_code,
            others.get("download_dir"),
        )
        self._max_in_flight = 2 * max_num_seqs  # a batch, and as many to take its places at once
        self._seeds = random.Random(seed)
        self._enable_lora = enable_lora
        self._adapter_ids: dict[LoRARequest, str] = {}
        self._loading = threading.Lock()
        try:
            self._launcher = Launcher([*words, *map(str, flags)], log_requests=not disable_log_stats)
        except RuntimeError as error:
            for name, value in others.items():
                if any(f"unexpected argument '{word.split('=')[0]}'" in str(error) for word in _to_flag(name, value)):
                    raise TypeError(f"LLM got an unexpected keyword argument {name!r}") from None
            raise
        self._stop = weakref.finalize(self, self._launcher.stop)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, and gives the results in the prompts' order.

        A prompt is a string, token ids, or a dict with `prompt` or `prompt_token_ids` and perhaps `multi_modal_data`.
        `sampling_params` and `lora_request` are one for all, or a list with one for each prompt.
        """
        given = prompt_list(prompts)
        results = self._run(_COMPLETIONS, _to_bodies(given, prompt_fields), sampling_params, lora_request, use_tqdm)
        for prompt, result in zip(given, results, strict=True):
            text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
            result.prompt = text if isinstance(text, str) else None
        return results

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them, through the model's chat template."""
        template = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        bodies = [body | template for body in _to_bodies(conversation_list(messages), chat_fields)]
        return self._run(_CHAT, bodies, sampling_params, lora_request, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds each text or list of token ids. `prompt_name` chooses one of the prompts in the model's files.

        Too long an input is refused, unless `truncate_prompt_tokens` is a length to cut it to, or -1 for the model's.
        """
        inputs = _to_bodies(prompt_list(prompts), pooling.embedding_input)
        fields = pooling.embedding_fields(pooling_params)
        fields |= {"prompt_name": prompt_name, "truncate_prompt_tokens": truncate_prompt_tokens}
        vectors = self._pool("/embed", inputs, fields, lora_request, use_tqdm)
        return [EmbeddingRequestOutput(EmbeddingOutput(pooling.embedding(vector))) for vector in vectors]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each document against one query, or against its own.

        A reranker's score is what sentence-transformers' `CrossEncoder` gives. An embedding model's is the cosine.
        """
        pairs, info = pooling.pairs(queries, documents), self._info()
        fields: Json = {"truncate_prompt_tokens": truncate_prompt_tokens}
        if info["task"] == "classify":
            raise ValueError("The model is a classifier with several labels, so it has no one score. Use LLM.classify")
        if info["task"] == "embed":
            texts = list(dict.fromkeys(text for pair in pairs for text in pair))
            vectors = dict(zip(texts, self._pool("/embed", texts, fields, lora_request, use_tqdm), strict=True))
            scores = [pooling.cosine(vectors[query], vectors[document]) for query, document in pairs]
        else:
            fields["raw_scores"] = (info["pooling"] or {}).get("reports_logits")
            scores = [only["score"] for (only,) in self._pool("/predict", pairs, fields, lora_request, use_tqdm)]
        return [ScoringRequestOutput(ScoringOutput(score)) for score in scores]

    def classify(
        self,
        prompts: str | Sequence[str],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Gives the probability of each of a classifier's labels for each text."""
        inputs = [[text] for text in prompt_list(prompts)]
        fields = {"truncate_prompt_tokens": truncate_prompt_tokens}
        answers = self._pool("/predict", inputs, fields, lora_request, use_tqdm)
        labels = (self._info()["pooling"] or {}).get("labels", [])
        by_label = ({one["label"]: one["score"] for one in answer} for answer in answers)
        return [
            ClassificationRequestOutput(ClassificationOutput([scores[label] for label in labels], labels))
            for scores in by_label
        ]

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Loads transformers' tokenizer for the model into this process. Changing it does not change the model's."""
        from transformers import AutoTokenizer

        source, revision, trusted, cache = self._tokenizer_source
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=trusted, cache_dir=cache
        )
        return tokenizer

    def close(self) -> None:
        """Ends the model's processes, and returns when their memory is free."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        route: str,
        prompts: list[Json],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        settings = _per_prompt("sampling_params", sampling_params, SamplingParams, len(prompts))
        adapters = _per_prompt("lora_request", lora_request, LoRARequest, len(prompts))
        results = [RequestOutput(None, [], None, [], adapter) for adapter in adapters]
        calls: dict[Call, RequestOutput] = {}
        for index in _sending_order(prompts):
            subject, params = f"Prompt {index}", settings[index] or SamplingParams()
            prompt = prompts[index] | {"adapter_id": self._adapter_id(adapters[index])}
            if params.prompt_logprobs is not None:
                # First, so that the answer finds the prompt in the prefix cache.
                calls[Call(subject, route, prompt | wire.scoring_fields(params.prompt_logprobs))] = results[index]
            body = prompt | wire.sampling_fields(params, chat=route == _CHAT)
            if params.seed is None:
                body["seed"] = self._seeds.getrandbits(63)
            calls[Call(subject, route, body, params.n)] = results[index]

        tokens = 0
        bar = tqdm(total=len(prompts), desc="Generating", unit="prompt", disable=not use_tqdm)
        with bar, closing(self._send_all(list(calls))) as answers:
            for call, answer in answers:
                result, first = calls[call], answer["choices"][0]
                if "prompt_logprobs" in call.body:
                    result.prompt_logprobs = wire.prompt_logprobs(answer)
                    continue
                result.prompt, result.prompt_token_ids = first.get("prompt_text"), first["prompt_token_ids"]
                result.outputs = [wire.completion(choice) for choice in answer["choices"]]
                tokens += answer["usage"]["completion_tokens"]
                if seconds := bar.format_dict["elapsed"]:
                    bar.set_postfix_str(f"{tokens / seconds:.0f} new tokens/s", refresh=False)
                bar.update()
        return results

    def _pool(
        self,
        route: str,
        inputs: list[Any],
        fields: Json,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None,
        use_tqdm: bool,
    ) -> list[Any]:
        """The route's answer for each input. Neighbours with the same adapter share a request."""
        adapters = _per_prompt("lora_request", lora_request, LoRARequest, len(inputs))
        calls: dict[Call, slice] = {}
        first = 0
        for (adapter, _), run in groupby((own, index // _INPUTS_PER_REQUEST) for index, own in enumerate(adapters)):
            place = slice(first, first := first + len(list(run)))
            body = fields | {"inputs": inputs[place], "adapter_id": self._adapter_id(adapter)}
            calls[Call(f"Counting from input {place.start}", route, body, place.stop - place.start)] = place
        results: list[Any] = [None] * len(inputs)
        bar = tqdm(total=len(inputs), desc="Processing", unit="input", disable=not use_tqdm)
        with bar, closing(self._send_all(list(calls))) as answers:
            for call, answer in answers:
                results[calls[call]] = answer
                bar.update(call.sequences)
        return results

    def _info(self) -> Json:
        ((_, info),) = self._send_all([Call("The model's description", "/info", {})])
        return info

    def _adapter_id(self, request: LoRARequest | None) -> str | None:
        if request is None:
            return None
        if not self._enable_lora:
            raise ValueError("lora_request needs an LLM that was made with enable_lora=True")
        with self._loading:
            if request not in self._adapter_ids:
                # Never used before, not even by a load that was interrupted.
                name, path = f"{request.lora_name}-{os.urandom(4).hex()}", Path(request.lora_path)
                # The launcher has the working directory that we had at its start.
                body = {"lora_name": name, "lora_path": str(path.absolute() if path.exists() else request.lora_path)}
                list(self._send_all([Call(f"Adapter {request.lora_name!r}", "/v1/load_lora_adapter", body)]))
                self._adapter_ids[request] = name
            return self._adapter_ids[request]

    def _send_all(self, calls: list[Call]) -> Generator[tuple[Call, Json]]:
        if not self._stop.alive:
            raise RuntimeError("This LLM is closed")
        try:
            yield from send_all(self._launcher.socket_path, calls, self._max_in_flight)
        except (ConnectionError, FileNotFoundError, HTTPException) as error:
            raise RuntimeError(self._launcher.exit_reason() or f"The launcher does not answer: {error}") from error


def _for_transformers(source: str | os.PathLike[str]) -> str:
    """A folder or hub id as the launcher takes it now. transformers knows no `~`, and runs after any `chdir`."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    return str(path.absolute()) if os.path.isdir(path) else str(source).rstrip("/")  # noqa: PTH112


def _to_flag(name: str, value: object) -> list[str]:
    flag = name.replace("_", "-")
    match value:
        case None:
            return []
        case bool():
            return [f"--{flag}" if value else f"--no-{flag}"]
        case Mapping():
            return [f"--{flag}={json.dumps(value, default=to_json)}"]
        case list() | tuple():
            return [word for item in value for word in _to_flag(name, item)]
        case str() | os.PathLike() | Number():
            return [f"--{flag}={value}"]
    raise TypeError(f"{name} must be a text, a number, a bool, a dict or a list. Given: {type(value).__name__}")


def _to_bodies(prompts: list[Any], translate: Callable[[Any], T]) -> list[T]:
    bodies = []
    for index, prompt in enumerate(prompts):
        try:
            bodies.append(translate(prompt))
        except ValueError as error:
            raise ValueError(f"Prompt {index}: {error}") from None
    return bodies


def _per_prompt(name: str, given: T | Sequence[T | None] | None, kind: type[T], count: int) -> list[T | None]:
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given] * count
    if wrong := [item for item in items if item is not None and not isinstance(item, kind)]:
        raise TypeError(f"{name} must be shardline's {kind.__name__} or a list of them. Given: {type(wrong[0])}")
    if len(items) != count:
        raise ValueError(f"{name} must have one item for each of the {count} prompts. Given: {len(items)}")
    return items


def _sending_order(prompts: list[Json]) -> list[int]:
    """The longest go first, so that one that cannot fit ends a call at its start, not after hours."""

    def length(index: int) -> int:
        return len(prompts[index].get("prompt") or str(prompts[index].get("messages")))

    indices = range(len(prompts))
    return list(dict.fromkeys([*heapq.nlargest(_LONGEST_FIRST, indices, key=length), *indices]))
