"""A GGUF file's tokenizer, chat templates and sampling values, as the files that transformers saves them in."""

import json
import re

from shardline.checkpoint.gguf import tokenizer
from shardline.checkpoint.gguf.header import Metadata
from shardline.checkpoint.gguf.model import Config
from shardline.checkpoint.gguf.vocabulary import Vocabulary

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}
# A reranker's template is no Jinja: llama.cpp puts the texts in place of these.
_PAIR = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}


def text_files(metadata: Metadata, with_tokenizer: bool) -> dict[str, Config]:
    """By name."""
    stated = metadata.within("general.sampling")
    generation = {ours: stated.get(key, object) for key, ours in _SAMPLING.items() if key in stated}
    settings: Config = {"chat_template": _chat_templates(metadata) or None}
    files = {"generation_config.json": generation, "tokenizer_config.json": settings}
    if not with_tokenizer and "tokenizer.ggml.tokens" not in metadata:
        return files
    vocabulary = Vocabulary(metadata)
    generation["eos_token_id"] = vocabulary.eos_ids()
    settings |= vocabulary.special_tokens()
    settings["model_input_names"] = ["input_ids", *["token_type_ids"] * (vocabulary.kind == "bert"), "attention_mask"]
    return files | {"tokenizer.json": tokenizer.serialized(vocabulary)} if with_tokenizer else files


def _chat_templates(metadata: Metadata) -> list[dict[str, str]]:
    keys = {name: f"tokenizer.chat_template.{name}" for name in metadata.get("tokenizer.chat_templates", list, [])}
    keys["default"] = "tokenizer.chat_template"
    templates = {name: metadata.get(key, str) for name, key in keys.items() if key in metadata}
    if rerank := templates.get("rerank"):
        parts = re.split(r"(\{query\}|\{document\})", rerank)
        terms = (_PAIR.get(part) or json.dumps(part, ensure_ascii=False) for part in parts)
        templates = {"default": "{{ " + " ~ ".join(terms) + " }}"}
    return [{"name": name, "template": template} for name, template in templates.items()]
