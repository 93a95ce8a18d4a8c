"""A GGUF file's tokenizer, as tokenizer.json has it."""

import base64
from collections.abc import Callable

from gguf import TokenType

from shardline.checkpoint.gguf.model import Config, Unsupported
from shardline.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from shardline.checkpoint.gguf.vocabulary import SPACE, Vocabulary

_ENCODERS = ("bert", "modern-bert")


def serialized(vocabulary: Vocabulary) -> Config:
    if vocabulary.kind not in _KINDS:
        raise Unsupported(f"a {vocabulary.kind} tokenizer")
    added = [_added(vocabulary, id_) for id_ in range(len(vocabulary.tokens)) if vocabulary.is_added(id_)]
    parts = _KINDS[vocabulary.kind](vocabulary)
    return {"version": "1.0", "added_tokens": added, "post_processor": _post_processor(vocabulary), **parts}


def _byte_level(vocabulary: Vocabulary) -> Config:
    pre, as_bytes = _pre_tokenizer(vocabulary), {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [*(split | {"pattern": {"Regex": pattern}} for pattern in pre.patterns), as_bytes | {"use_regex": False}]
    model = {"type": "BPE", "vocab": vocabulary.ids, "merges": _merges(vocabulary), "ignore_merges": pre.whole_words}
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "model": model, "decoder": as_bytes}


def _pre_tokenizer(vocabulary: Vocabulary) -> PreTokenizer:
    if (name := vocabulary.stated.get("pre", str, "default")) == "default":
        raise Unsupported("a tokenizer that does not say how it splits words")
    if name not in PRE_TOKENIZERS:
        raise Unsupported(f"the pre-tokenizer {name}")
    return PRE_TOKENIZERS[name]


def _sentencepiece_bpe(vocabulary: Vocabulary) -> Config:
    by_scores = vocabulary.kind == "llama"
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[Config] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if vocabulary.stated.get("add_space_prefix", bool, by_scores):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    merges = _merges_by_scores(vocabulary) if by_scores else _merges(vocabulary)
    unknown = {"byte_fallback": True, "fuse_unk": True, "unk_token": vocabulary.special_tokens().get("unk_token")}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "vocab": vocabulary.ids, "merges": merges, **unknown},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _unigram(vocabulary: Vocabulary) -> Config:
    """XLM-RoBERTa's."""
    stated, table = vocabulary.stated, vocabulary.stated.get("precompiled_charsmap", list, [])
    scheme = "always" if stated.get("add_space_prefix", bool, False) else "never"
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme}
    encoded = base64.b64encode(bytes(byte & 255 for byte in table)).decode()
    scored = list(zip(vocabulary.tokens, stated.get("scores", list), strict=False))
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": encoded} if table else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "model": {"type": "Unigram", "vocab": scored, "unk_id": vocabulary.types.index(TokenType.UNKNOWN)},
        "decoder": spaces,
    }


def _word_piece(vocabulary: Vocabulary) -> Config:
    lowercase = vocabulary.stated.get("normalizer.lowercase", bool, True)
    case = {"lowercase": lowercase, "strip_accents": vocabulary.stated.get("normalizer.strip_accents", bool, lowercase)}
    unknown = {"unk_token": vocabulary.special_tokens().get("unk_token", "[UNK]"), "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, **case},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": vocabulary.ids, "continuing_subword_prefix": "##", **unknown},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


_KINDS: dict[str, Callable[[Vocabulary], Config]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece_bpe,
    "gemma4": _sentencepiece_bpe,
    "t5": _unigram,
    "bert": _word_piece,
}


def _merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    merges: list[str] = vocabulary.stated.get("merges", list)
    return [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in merges]


def _merges_by_scores(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, those of the best score first."""
    scores, ids, merges = vocabulary.stated.get("scores", list), vocabulary.ids, []
    for id_ in sorted(range(len(ids)), key=lambda id_: -scores[id_]):
        if vocabulary.types[id_] == TokenType.NORMAL:
            token = vocabulary.tokens[id_]
            cuts = (cut for cut in range(len(token) - 1, 0, -1) if token[:cut] in ids and token[cut:] in ids)
            merges += [(token[:cut], token[cut:]) for cut in cuts]
    return merges


def _added(vocabulary: Vocabulary, id_: int) -> Config:
    token = vocabulary.tokens[id_]
    # Phi-3's markers take the spaces after them, which the file does not say.
    is_phi_3 = (vocabulary.architecture, vocabulary.kind) == ("phi3", "llama")
    strips = {"lstrip": False, "rstrip": is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>")}
    is_special = vocabulary.types[id_] != TokenType.USER_DEFINED
    return {"id": id_, "content": token, "special": is_special, "single_word": False, "normalized": False, **strips}


def _post_processor(vocabulary: Vocabulary) -> Config:
    """Puts special tokens around a text, and around a pair of them."""
    stated, kind = vocabulary.stated, vocabulary.kind
    if vocabulary.architecture in _ENCODERS:
        # GGUF spells the role so.
        first, last = vocabulary.id_of("cls", "bos"), vocabulary.id_of("seperator", "eos")
        between = last if vocabulary.architecture == "bert" and kind != "bert" else None  # RoBERTa has two
    else:
        usual = _pre_tokenizer(vocabulary).adds_bos if kind == "gpt2" else True
        # Some files of Gemma 4 wrongly say that it has no BOS.
        between = first = (
            vocabulary.id_of("bos") if kind == "gemma4" or stated.get("add_bos_token", bool, usual) else None
        )
        last = vocabulary.id_of("eos") if stated.get("add_eos_token", bool, False) else None

    def text(before: int | None, name: str, type_id: int) -> list[Config]:
        def mark(id_: int | None) -> list[Config]:
            return [] if id_ is None else [{"SpecialToken": {"id": vocabulary.tokens[id_], "type_id": type_id}}]

        return [*mark(before), {"Sequence": {"id": name, "type_id": type_id}}, *mark(last)]

    single, marks = text(first, "A", 0), {vocabulary.tokens[id_]: id_ for id_ in (first, last) if id_ is not None}
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + text(between, "B", int(kind == "bert")),
        "special_tokens": {token: {"id": token, "ids": [id_], "tokens": [token]} for token, id_ in marks.items()},
    }
