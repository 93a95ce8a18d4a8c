"""A tiny model with adapters, and seeded requests that use all its features, for the chaos and soak runs."""

import json
import random
import re
from contextlib import contextmanager
from dataclasses import dataclass

import tiny
import tiny_vision
from harness import Server

ADAPTERS = ("first", "second", "late")  # the last is loaded through the API, so that no flag can bring it back
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "legs": {"enum": [0, 2, 4]}},
    "required": ["name", "legs"],
    "additionalProperties": False,
}
GRAMMARS = ({"type": "json", "value": SCHEMA}, {"type": "regex", "value": "([a-z]{2,6} ){3,9}[0-9]{4}"})
# What may differ between two answers to one request.
INCIDENTAL = re.compile(
    rb'"(id|item_id|previous_response_id)":"[^"]*"|"(created|created_at|completed_at|cached_tokens)":\d+'
    # The Messages API splits the prompt's tokens into those from the prefix cache and the others.
    rb'|"input_tokens":\d+,"cache_read_input_tokens":\d+'
)


@contextmanager
def serving(folder, *flags, api_key=None, model=None):
    """Of a vision model, unless given another. The cache is so small that requests are preempted."""
    if model is None:
        model, _ = tiny_vision.build("qwen2_5_vl", folder / "model")
    else:
        tiny.save(model, folder / "model")
    for seed, name in enumerate(ADAPTERS):
        tiny.adapter(model, folder / name, seed=seed, target_modules=["q_proj", "down_proj"] if seed else "all-linear")
    *listed, late = ADAPTERS
    adapters = ("--enable-adapter-api", "--lora-adapters", ",".join(f"{name}={folder / name}" for name in listed))
    sizes = ("--max-batch-total-tokens", 1536, "--max-image-memory", 1, "--cpu-threads", 1, *tiny.SMALL_CHUNKS)
    with Server(folder / "model", *adapters, *sizes, *flags, env={"API_KEY": api_key or ""}) as server:
        if api_key:
            server.http.headers["Authorization"] = f"Bearer {api_key}"
        server.post("/v1/load_lora_adapter", lora_name=late, lora_path=str(folder / late))
        yield server


@dataclass(frozen=True)
class Request:
    route: str
    body: dict
    streamed: bool
    features: frozenset = frozenset()
    earlier: dict | None = None  # the body of a stored response that this one continues


@dataclass(frozen=True)
class Answer:
    status: int
    content: bytes

    @classmethod
    def of(cls, status, content):
        return cls(status, INCIDENTAL.sub(b"", content))

    @property
    def error_type(self):
        """Also of an error that ends a stream, whose status is 200 by then."""
        found = re.search(rb'[,{]"error_type":"([^"]+)"', self.content)
        return found and found[1].decode()


def request(seed, with_images=True):
    """Half of the images and most of the prompts' starts are shared with other requests, so both caches get hits."""
    draw = random.Random(seed)
    lead, question = tiny.text(30, draw.randrange(4)), tiny.text(draw.randint(1, 30), seed)
    pictures = [draw.choice([draw.randrange(6), draw.getrandbits(32)]) for _ in range(draw.choice([0, 0, 0, 1, 2]))]
    images = [tiny_vision.picture(20 + number % 41, 20 + number % 37, number) for number in pictures if with_images]
    adapter, grammar = draw.choice([None, None, *ADAPTERS]), draw.choice([None] * 4 + [*GRAMMARS])
    length, streamed = draw.randint(1, 120), draw.random() < 0.7
    sampling = draw.choice([{}, {"temperature": 0.8}, {"temperature": 1.2, "top_p": 0.9, "repetition_penalty": 1.2}])
    shared = sampling | {"seed": draw.getrandbits(32), "stop": draw.choice([[], [], ["river"]])}
    used = {"image": images, "adapter": adapter, "grammar": grammar}
    features = frozenset(name for name, value in used.items() if value)

    if draw.random() < 0.5:
        parameters = shared | {"max_new_tokens": length, "adapter_id": adapter, "grammar": grammar, "details": True}
        body = {"inputs": tiny_vision.markdown([lead, *images, question]), "parameters": parameters}
        return Request("/generate_stream" if streamed else "/generate", body, streamed, features)
    parts = [{"type": "image_url", "image_url": {"url": tiny_vision.data_url(image)}} for image in images]
    messages = [
        {"role": "system", "content": lead},
        {"role": "user", "content": [*parts, {"type": "text", "text": question}]},
    ]
    body = {"temperature": 0, "model": adapter, "messages": messages, "max_tokens": length, "response_format": grammar}
    return Request("/v1/chat/completions", body | shared | {"logprobs": True, "stream": streamed}, streamed, features)


def in_any_api(request, seed):
    """A third of the chats become requests to the Responses API, and a third to the Messages API."""
    draw, chat = random.Random(seed), request.body
    route = draw.choice([request.route, "/v1/responses", "/v1/messages"])
    if "messages" not in chat or route == request.route:
        return request
    lead, (*parts, question) = (message["content"] for message in chat["messages"])
    urls, grammar = [part["image_url"]["url"] for part in parts], chat["response_format"]
    body = {key: chat[key] for key in chat.keys() & {"model", "temperature", "top_p", "repetition_penalty", "seed"}}
    body |= {"stream": request.streamed}
    # Neither API has regexes.
    schema = {"type": "json_schema", "schema": SCHEMA} if grammar else None
    if route == "/v1/messages":
        content = [*({"type": "image", "source": {"type": "url", "url": url}} for url in urls), question]
        body |= {"system": lead, "messages": [{"role": "user", "content": content}], "max_tokens": chat["max_tokens"]}
        body |= {"stop_sequences": chat["stop"], "output_config": {"format": schema}}
        return Request(route, body, request.streamed, request.features | {"Messages"})
    content = [*({"type": "input_image", "image_url": url} for url in urls), question]
    earlier = draw.choice([None, body | {"input": lead, "max_output_tokens": 9, "stream": False}])
    body |= {"input": [{"role": "user", "content": content}], "max_output_tokens": chat["max_tokens"]}
    body |= {"text": {"format": schema}, "top_logprobs": 1}
    return Request(route, body, request.streamed, request.features | {"Responses"}, earlier)


def ask(server, request, on_event=lambda: None):
    """The body is whole but for keep-alive comments. `on_event` may raise, which closes the connection."""
    body = request.body
    if request.earlier:
        body = body | {"previous_response_id": server.post(request.route, **request.earlier)["id"]}
    with server.http.stream("POST", request.route, json=body) as response:
        if response.headers.get("content-type") != "text/event-stream":
            return Answer.of(response.status_code, response.read())
        events, rest = [], b""
        for received in response.iter_bytes():
            *complete, rest = (rest + received).split(b"\n\n")
            for event in complete:
                if not event.startswith(b":"):
                    events.append(event)
                    on_event()
        return Answer.of(response.status_code, b"\n\n".join([*events, rest]))


def finish(report):
    """Ends a script whose report has a list of `faults`."""
    print(json.dumps(report, indent=2))
    raise SystemExit(1 if report["faults"] else 0)
