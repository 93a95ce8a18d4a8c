"""A GGUF file only names how its byte-level tokenizer splits a text into words. These are the rules for the names."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it leaves
    whole_words: bool = False  # a word that is a token needs no merges
    adds_bos: bool = False  # unless the file says


_SHORTENED = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _like_gpt_4(digits: str, marks: str = "") -> tuple[str]:
    return (rf"{_SHORTENED}|{_LEAD}[\p{{L}}{marks}]+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str = "", but: str = "", slash: str = "/") -> str:
    upper, lower = f"[{_UPPER}{but}]", f"[{_LOWER}{but}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|{_SPACES}"


_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_V3 = (
    _DIGITS,
    "[一-龥\u3040-ゟ゠-ヿ]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_KINDS = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat mellum a.x-4.0 exaone4 modern-bert roberta-bpe": (
        PreTokenizer((_GPT_2,))
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT_2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2": PreTokenizer(_like_gpt_4(_DIGITS), True, True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_like_gpt_4(_DIGITS)),
    "glm4 glm5": PreTokenizer(_like_gpt_4(_DIGITS), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 kormo megrez hunyuan solar-open": PreTokenizer(_like_gpt_4(_DIGIT)),
    "qwen35": PreTokenizer(_like_gpt_4(_DIGIT, r"\p{M}")),
    "tekken": PreTokenizer((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_by_case(_DIGITS, f"{_SHORTENED}?"),)),
    "kimi-k2": PreTokenizer((r"\p{Han}+|" + _by_case(_DIGITS, f"{_SHORTENED}?", r"&&[^\p{Han}]", slash=""),)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥\u0800-一가-\ud7ff]+", _DIGIT)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}
