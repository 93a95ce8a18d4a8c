"""A GGUF file's tokens, and the roles that some of them have."""

from gguf import TokenType

from shardline.checkpoint.gguf.header import Metadata

_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
# The converter keeps only one of a model's EOS tokens. llama.cpp, too, knows the others by their text.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "[EOS]", "[EOT]"),
)
SPACE = "▁"


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self.architecture = metadata.get("general.architecture", str)
        self.stated = metadata.within("tokenizer.ggml")
        self.kind = self.stated.get("model", str)
        tokens: list[str] = self.stated.get("tokens", list)
        types: list[int] = self.stated.get("token_type", list, [TokenType.NORMAL] * len(tokens))
        # The converter makes up a token for each row that only pads the embedding.
        count = max(id_ + 1 for id_, kind in enumerate(types) if kind != TokenType.UNUSED)
        self.tokens, self.types = tokens[:count], types[:count]
        if self.kind == "bert":
            self.tokens = list(map(_word_piece, self.tokens, self.types))
        self.ids = {token: id_ for id_, token in enumerate(self.tokens)}
        if len(self.ids) != count:
            raise ValueError(f"its {count} tokens have {len(self.ids)} different texts")

    def id_of(self, *roles: str) -> int | None:
        """Of the first that the file has a token for."""
        ids = (self.stated.optional(f"{role}_token_id", int) for role in roles)
        return next((id_ for id_ in ids if id_ is not None and 0 <= id_ < len(self.tokens)), None)

    def is_added(self, id_: int) -> bool:
        return self.types[id_] in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)

    def special_tokens(self) -> dict[str, str]:
        ids = {name: self.id_of(role) for role, name in _ROLES.items()}
        return {f"{name}_token": self.tokens[id_] for name, id_ in ids.items() if id_ is not None}

    def eos_ids(self) -> list[int]:
        # In harmony, <|end|> only ends one message of a turn.
        named = (token for token in _ENDS if token != "<|end|>" or "<|return|>" not in self.ids)
        ids = {id_ for token in named if (id_ := self.ids.get(token)) is not None and self.is_added(id_)}
        return sorted(ids | {id_ for role in ("eos", "eot", "eom") if (id_ := self.id_of(role)) is not None})


def _word_piece(token: str, kind: int) -> str:
    """The converter marks the pieces that start a word, where WordPiece marks the others."""
    if kind == TokenType.CONTROL or token.startswith(SPACE):
        return token.removeprefix(SPACE)
    return f"##{token}"
