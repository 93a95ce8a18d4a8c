"""Finds the chat template, and the token that it ends an assistant's turn with."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerFast

from shardline.checkpoint import config_files
from shardline.errors import Problem

_ANSWER = "Shardline's probing answer"
PART_MARK = "Shardline's probing text"


@dataclass(frozen=True)
class ChatTemplates:
    templates: dict[str, str] = field(default_factory=dict)
    source: str | None = None
    end_of_turn_id: int | None = None
    needs_parts: bool = False  # it shows a content only if that is a list of parts
    # By a part's type, the text for a message with such a part between two `PART_MARK`s.
    part_samples: dict[str, str] = field(default_factory=dict)


def find_chat_templates(
    tokenizer: PreTrainedTokenizerFast, folders: Sequence[Path], override: str | None, vision: bool
) -> ChatTemplates:
    source, found = ("--chat-template", _read_override(override)) if override else _find(folders, vision)
    if not found:
        return ChatTemplates()
    templates = _by_name(found, source)
    try:
        return _probe(tokenizer, ChatTemplates(templates, source))
    except TemplateSyntaxError as error:
        if override:
            raise Problem(
                f"--chat-template is invalid at line {error.lineno}: {error.message}", "Correct it"
            ) from error
        return ChatTemplates(templates, source)  # the router reports it, and still serves all but chat


def _find(folders: Sequence[Path], vision: bool) -> tuple[str, Any]:
    """In `AutoTokenizer`'s order. The file that only processors read comes last, or for a vision model first."""
    for folder in folders:
        if vision and (template := config_files.read_json(folder / "chat_template.json").get("chat_template")):
            return "chat_template.json", template
        files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
        if (default := folder / "chat_template.jinja").exists():
            files["default"] = default
        if files:
            return "chat_template.jinja", {name: path.read_text(encoding="utf-8") for name, path in files.items()}
        for name in ("tokenizer_config.json", "chat_template.json"):
            if template := (config := config_files.read_json(folder / name)).get("chat_template"):
                return str(config.get("converted_from", name)), template
    return "", None


def _read_override(value: str) -> Any:
    path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if "{{" in value or "{%" in value:
        return value
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise Problem(f"--chat-template {value} is neither a file nor a Jinja template", "Check the path")
    found = (
        config_files.parse_json(path).get("chat_template") if path.suffix == ".json" else config_files.read_file(path)
    )
    if not found:
        raise Problem(f"{path} holds no chat template", "Give a Jinja file, or a JSON file with a chat_template")
    return found


def _by_name(found: Any, source: str) -> dict[str, str]:
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {entry.get("name"): entry.get("template") for entry in found}
    templates = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(text, str) for pair in templates.items() for text in pair):
        raise Problem(f"chat_template in {source} is neither text nor a list of named templates", "Correct it")
    return templates


def _probe(tokenizer: PreTrainedTokenizerFast, chat: ChatTemplates) -> ChatTemplates:
    def render(question: Any, answer: Any) -> str:
        messages: list[Any] = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        try:
            template = chat.templates.get("default", "")
            return str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False))
        except TemplateSyntaxError:
            raise
        except Exception:  # a template may raise anything about a conversation that it dislikes
            return ""

    plain = render("Hello", _ANSWER)
    in_parts = render([{"type": "image"}, {"type": "text", "text": "Hello"}], [{"type": "text", "text": _ANSWER}])
    end_of_turn = None
    if rendered := next((text for text in (plain, in_parts) if _ANSWER in text), None):
        after = tokenizer.encode(rendered.rpartition(_ANSWER)[2].strip(), add_special_tokens=False)
        first = next((id_ for id_ in after if str(tokenizer.decode([id_])).strip()), None)
        end_of_turn = first if first in tokenizer.added_tokens_decoder else None
    needs_parts = _ANSWER not in plain and _ANSWER in in_parts
    mark, answer = {"type": "text", "text": PART_MARK}, [{"type": "text", "text": _ANSWER}]
    samples = {kind: render([mark, {"type": kind}, mark], answer) for kind in ("image", "video")}
    return replace(chat, end_of_turn_id=end_of_turn, needs_parts=needs_parts, part_samples=samples)
