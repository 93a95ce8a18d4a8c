"""A GGUF file's vocabulary, templates and sampling values, as the files that transformers saves them in."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType

from shardline.checkpoint.gguf.header import Metadata
from shardline.checkpoint.gguf.model import Config, Unsupported
from shardline.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS

_SPACE = "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING["penalty_repeat"] = "repetition_penalty"
# The converter keeps only one of a model's EOS tokens. llama.cpp, too, knows the others by their text.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "[EOS]", "[EOT]"),
)


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._architecture = metadata.get("general.architecture", str)
        self._stated = stated = metadata.within("tokenizer.ggml")
        tokens: list[str] = stated.get("tokens", list)
        types: list[int] = stated.get("token_type", list, [TokenType.NORMAL] * len(tokens))
        # The converter makes up a token for each row that only pads the embedding.
        count = max(id_ + 1 for id_, kind in enumerate(types) if kind != TokenType.UNUSED)
        self._tokens, self._types = tokens[:count], types[:count]
        self._ids = {token: id_ for id_, token in enumerate(self._tokens)}
        if len(self._ids) != count:
            raise ValueError(f"its {count} tokens have {len(self._ids)} different texts")

    def special_tokens(self) -> dict[str, str]:
        ids = {name: self._id(key) for key, name in _ROLES.items()}
        return {f"{name}_token": self._tokens[id_] for name, id_ in ids.items() if id_ is not None}

    def eos_ids(self) -> list[int]:
        # In harmony, <|end|> only ends one message of a turn.
        named = (token for token in _ENDS if token != "<|end|>" or "<|return|>" not in self._ids)
        ids = {id_ for token in named if (id_ := self._ids.get(token)) is not None and self._is_added(id_)}
        return sorted(ids | {id_ for key in ("eos", "eot", "eom") if (id_ := self._id(key)) is not None})

    def tokenizer(self) -> Config:
        """As tokenizer.json has it."""
        kind = self._stated.get("model", str)
        if kind == "gpt2":
            parts, adds_bos = self._byte_level()
        elif kind in ("llama", "gemma4"):
            parts, adds_bos = self._sentencepiece(by_scores=kind == "llama"), True
        else:
            raise Unsupported(f"a {kind} tokenizer")
        # Some files of Gemma 4 wrongly say that it has no BOS.
        before = ["bos"] * (kind == "gemma4" or self._stated.get("add_bos_token", bool, adds_bos))
        after = ["eos"] * self._stated.get("add_eos_token", bool, False)
        added = [self._added(id_) for id_ in range(len(self._tokens)) if self._is_added(id_)]
        return {"version": "1.0", "added_tokens": added, "post_processor": self._around(before, after), **parts}

    def _byte_level(self) -> tuple[Config, bool]:
        name = self._stated.get("pre", str, "default")
        if name not in PRE_TOKENIZERS:
            raise Unsupported(
                "a tokenizer that does not say how it splits words"
                if name == "default"
                else f"the pre-tokenizer {name}"
            )
        pre, as_bytes = PRE_TOKENIZERS[name], {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}
            for rule in pre.patterns
        ]
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes | {"use_regex": False}]},
            "model": {"type": "BPE", "vocab": self._ids, "merges": self._merges(), "ignore_merges": pre.whole_words},
            "decoder": as_bytes,
        }, pre.adds_bos

    def _sentencepiece(self, by_scores: bool) -> Config:
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[Config] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._stated.get("add_space_prefix", bool, by_scores):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        model = {"type": "BPE", "vocab": self._ids, "merges": self._merges_by_scores() if by_scores else self._merges()}
        unknown = self.special_tokens().get("unk_token")
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": model | {"byte_fallback": True, "fuse_unk": True, "unk_token": unknown},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _merges(self) -> list[tuple[str, str]]:
        merges: list[str] = self._stated.get("merges", list)
        return [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in merges]

    def _merges_by_scores(self) -> list[tuple[str, str]]:
        """SentencePiece joins any two neighbours that make a token, those of the best score first."""
        scores, ids, merges = self._stated.get("scores", list), self._ids, []
        for id_ in sorted(range(len(self._tokens)), key=lambda id_: -scores[id_]):
            if self._types[id_] == TokenType.NORMAL:
                token = self._tokens[id_]
                cuts = (cut for cut in range(len(token) - 1, 0, -1) if token[:cut] in ids and token[cut:] in ids)
                merges += [(token[:cut], token[cut:]) for cut in cuts]
        return merges

    def _is_added(self, id_: int) -> bool:
        return self._types[id_] in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)

    def _added(self, id_: int) -> Config:
        token = self._tokens[id_]
        # Phi-3's markers take the spaces after them, which the file does not say.
        strips = (
            self._architecture == "phi3" and "scores" in self._stated and token not in ("<unk>", "<s>", "<|endoftext|>")
        )
        flags = {"single_word": False, "lstrip": False, "rstrip": strips, "normalized": False}
        return {"id": id_, "content": token, "special": self._types[id_] != TokenType.USER_DEFINED, **flags}

    def _around(self, before: Sequence[str], after: Sequence[str]) -> Config:
        """A post-processor that puts the tokens of those roles around a text."""
        ids = {role: id_ for role in (*before, *after) if (id_ := self._id(role)) is not None}

        def marks(roles: Sequence[str]) -> list[Config]:
            return [{"SpecialToken": {"id": self._tokens[ids[role]], "type_id": 0}} for role in roles if role in ids]

        first, second = ([*marks(before), {"Sequence": {"id": name, "type_id": 0}}, *marks(after)] for name in "AB")
        special = {(token := self._tokens[id_]): {"id": token, "ids": [id_], "tokens": [token]} for id_ in ids.values()}
        return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special}

    def _id(self, role: str) -> int | None:
        id_ = self._stated.optional(f"{role}_token_id", int)
        return id_ if id_ is not None and 0 <= id_ < len(self._tokens) else None


def chat_templates(metadata: Metadata) -> list[Mapping[str, str]]:
    keys = {name: f"tokenizer.chat_template.{name}" for name in metadata.get("tokenizer.chat_templates", list, [])}
    keys["default"] = "tokenizer.chat_template"
    return [{"name": name, "template": metadata.get(key, str)} for name, key in keys.items() if key in metadata]


def sampling(metadata: Metadata) -> dict[str, Any]:
    stated = metadata.within("general.sampling")
    return {ours: stated.get(key, object) for key, ours in _SAMPLING.items() if key in stated}
