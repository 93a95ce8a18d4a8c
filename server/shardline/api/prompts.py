"""vLLM's forms of a prompt and of a conversation, as the fields of a request."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from PIL import Image

Prompt = str | Sequence[int] | Mapping[str, Any]
Message = Mapping[str, Any]

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def prompt_list(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    """A list of numbers is one prompt."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], int | np.integer) else items


def conversation_list(messages: Sequence[Message] | Sequence[Sequence[Message]]) -> list[Any]:
    if isinstance(messages, str | Mapping):
        raise TypeError(f"messages must be a list of dicts, or a list of such lists. Given: {type(messages).__name__}")
    items = list(messages)
    return [items] if items and isinstance(items[0], Mapping) else items


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        return {"prompt": _token_ids(prompt)}
    if unknown := [key for key, value in prompt.items() if key not in _PROMPT_KEYS and value is not None]:
        raise ValueError(f"{unknown[0]!r} is not supported; a prompt's keys are {', '.join(_PROMPT_KEYS)}")
    text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if ids is None and not isinstance(text, str):
        raise ValueError("a dict needs a string as 'prompt', or 'prompt_token_ids'")
    data = prompt.get("multi_modal_data") or {}
    if others := [kind for kind, value in data.items() if kind not in ("image", "video") and value is not None]:
        raise ValueError(f"multi_modal_data holds {others[0]!r}, but only 'image' and 'video' are supported")
    media = {"images": _images(data.get("image")), "videos": _videos(data.get("video"))}
    return {"prompt": text if ids is None else _token_ids(ids)} | {key: urls for key, urls in media.items() if urls}


def chat_fields(conversation: Sequence[Message]) -> dict[str, Any]:
    if not isinstance(conversation, Sequence) or not all(isinstance(message, Mapping) for message in conversation):
        raise ValueError("a conversation must be a list of dicts")
    return {"messages": [_message(message) for message in conversation]}


def to_json(value: object) -> object:
    """For what `json` cannot write by itself."""
    match value:
        case Image.Image():
            file = io.BytesIO()
            (value if value.mode in _PNG_MODES else value.convert("RGB")).save(file, "PNG", compress_level=1)
            return to_json(file.getvalue())
        case bytes():  # the shard tells the format from the bytes
            return "data:application/octet-stream;base64," + base64.b64encode(value).decode()
        case np.generic() | np.ndarray():
            return value.tolist()
        case Mapping():
            return dict(value)
        case set() | frozenset() | range():
            return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be part of a request")


def _token_ids(given: object) -> list[int]:
    ids = np.asarray(given)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"expected a string, a dict or a flat list of token ids. Given: {given!r:.60}")
    return list(ids.tolist())


def _images(given: object) -> list[object]:
    images = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for image in images:
        if not isinstance(image, Image.Image | bytes | str):
            raise ValueError(f"an image must be a PIL image, a file's bytes or a URL. Given: {type(image).__name__}")
    return images


def _videos(given: object) -> list[object]:
    """A list of images, or of arrays with three dimensions, is the frames of one video."""
    if not isinstance(given, list):
        return [] if given is None else [_video(given)]
    is_frames = given and (isinstance(given[0], Image.Image) or len(getattr(given[0], "shape", ())) == 3)
    return [_video(video) for video in ([given] if is_frames else given)]


def _video(given: Any) -> object:
    if isinstance(given, bytes | str):
        return given
    frames, metadata = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if isinstance(frames, list):
        frames = [frame.convert("RGB") if isinstance(frame, Image.Image) else frame for frame in frames]
    array = np.asarray(frames)
    if array.ndim == 4 and array.shape[1] == 3 != array.shape[3]:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] != 3 or array.dtype != np.uint8:
        raise ValueError(
            "a video must be a file's bytes, a URL, or uint8 frames of [frames, height, width, 3], perhaps paired with "
            f"their metadata. Given: {type(given).__name__} of {array.dtype} {list(array.shape)}"
        )
    line = json.dumps(dict(metadata or {}), default=to_json).encode()
    return b"shardline frames\n" + line + b"\n" + safetensors.numpy.save({"frames": np.ascontiguousarray(array)})


def _message(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": [_part(part) for part in content]} if isinstance(content, list) else message


def _part(part: object) -> object:
    match part:
        case str():
            return {"type": "text", "text": part}
        case {"image_pil": image}:
            return {"type": "image_url", "image_url": {"url": image}}
    return part
