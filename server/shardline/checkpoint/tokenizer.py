"""Resolves the tokenizer as `AutoTokenizer` does, so that the router can use the very same one."""

import json
from dataclasses import dataclass
from pathlib import Path

from tokenizers import normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from shardline.checkpoint import config_files, image_boundaries
from shardline.checkpoint.chat_template import ChatTemplates, find_chat_templates
from shardline.checkpoint.config import Config
from shardline.checkpoint.options import CheckpointOptions
from shardline.errors import Problem, describe


@dataclass(frozen=True)
class Text:
    tokenizer: str  # a serialized `tokenizers.Tokenizer`
    vocab_size: int
    special_tokens: dict[str, str]
    eos_ids: list[int]
    chat: ChatTemplates
    added_tokens: dict[int, str]
    response_template: str | None  # as JSON
    max_length: int  # huge, if the tokenizer has none
    has_token_types: bool  # among the inputs that it makes for the model
    loaded: PreTrainedTokenizerFast  # for a processor, which may change it


def read_text(config: Config, options: CheckpointOptions, scratch: Path) -> Text:
    name, folder = config.name, config.folder
    if options.tokenizer is not None:
        name = options.tokenizer
        files = config_files.fetch_from(name, options.hub_cache, options.trust_remote_code)
        folder = config_files.stage(files, scratch)
    if options.tokenizer_config is not None:
        config_files.copy_text(options.tokenizer_config.expanduser(), folder / "tokenizer_config.json")
    tokenizer = _load(name, folder, config, options.trust_remote_code)
    special_tokens = {key: token for key, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    chat = find_chat_templates(tokenizer, [folder, config.folder], options.chat_template, config.has_vision)

    backend = tokenizer.backend_tokenizer
    # A trainer may have saved these switched on; `AutoTokenizer` switches them off for each call.
    backend.no_truncation()
    backend.no_padding()
    if config.task and config.task.transformer.do_lower_case:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    vocab_size = max(backend.get_vocab().values()) + 1
    added = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items()}
    declared = json.dumps(tokenizer.response_template) if tokenizer.response_template else None
    inputs = int(tokenizer.model_max_length), "token_type_ids" in tokenizer.model_input_names
    eos_ids, serialized = _eos_ids(config, tokenizer), image_boundaries.serialize(tokenizer, config.whole)
    return Text(serialized, vocab_size, special_tokens, eos_ids, chat, added, declared, *inputs, tokenizer)


def _load(name: str, folder: Path, config: Config, trust_remote_code: bool) -> PreTrainedTokenizerFast:
    elsewhere = "Copy the base model's tokenizer files there, or pass --tokenizer with its id or folder"
    # Without this check, transformers would make up an empty tokenizer.
    if not any(any(folder.glob(pattern)) for pattern in config_files.VOCABULARIES):
        raise Problem(f"{name} has no tokenizer: no tokenizer.json, tokenizer.model or vocab.json", elsewhere)
    try:
        given = {} if (folder / "config.json").exists() and folder != config.folder else {"config": config.whole}
        trusted = trust_remote_code and any(folder.glob("*.py"))  # an `auto_map` often outlives its files
        if "converted_from" in config_files.read_json(folder / "tokenizer_config.json"):
            # For some model types, `AutoTokenizer` would put that type's usual rules in place of the file's.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, fix_mistral_regex=False)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, **given)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise Problem(
                f"The tokenizer of {name} needs the Python code that comes with it",
                "Read that code, and pass --trust-remote-code if you trust it",
            ) from error
        raise Problem(f"transformers cannot load the tokenizer of {name}: {describe(error)}", elsewhere) from error
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise Problem(
            f"The tokenizer of {name}, {type(tokenizer).__name__}, exists only as Python code",
            "Pass --tokenizer with a folder that holds it as tokenizer.json",
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise Problem(f"{type(tokenizer).__name__} found no vocabulary among the files of {name}", elsewhere)
    if tokenizer.split_special_tokens:
        raise Problem(
            f"The tokenizer of {name} has split_special_tokens set, so it would spell out a chat template's markers",
            "Set it to false in tokenizer_config.json",
        )
    return tokenizer


def _eos_ids(config: Config, tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """`generate`'s, and the tokenizer's too: fine-tuning often changes only that one."""
    generation = config_files.read_json(config.folder / "generation_config.json").get("eos_token_id")
    candidates = (generation, getattr(config.whole, "eos_token_id", None), getattr(config.text, "eos_token_id", None))
    stated = next((ids for ids in candidates if ids is not None), None)
    ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return sorted({id_ for id_ in ids if isinstance(id_, int) and 0 <= id_ < 2**32})
