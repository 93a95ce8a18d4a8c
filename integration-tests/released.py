"""The public interface as lines of text, and the record of what has been released.

Each function describes one part of the installed Shardline. `assert_kept` fails if a line of released.txt is no longer
among them, so the interface can grow but not shrink. At a release, add that release's lines to the record:

    python integration-tests/released.py
"""

import dataclasses
import inspect
import json
import re
import tempfile
from pathlib import Path

import shardline
from harness import run

RECORD = Path(__file__).with_name("released.txt")
# What neither --help nor the manual lists, and the OpenAPI document does not.
HIDDEN_FLAGS = ("--max-input-length", "--docker-label", "-e")
HIDDEN_NUMBER_VARIABLES = ("MAX_INPUT_LENGTH", "SM_NUM_GPUS")
HIDDEN_ROUTES = ("/", "/ping", "/playground", "/docs/", "/api-doc/openapi.json")
JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def recorded():
    return {tuple(line.split(": ", 1)) for line in RECORD.read_text().splitlines()}


def assert_kept(part, lines):
    released = {line for its_part, line in recorded() if its_part == part}
    assert released, f"{RECORD.name} has no part called {part}"
    removed = sorted(released - set(lines))
    assert not removed, "released, and now gone:\n" + "\n".join(removed)


def _options(*subcommand):
    """Each option's spellings, variable and values, from --help."""
    for entry in re.split(r"\n(?= {2,6}-)", run(*subcommand, "--help").stdout)[1:]:
        spellings = re.findall(r"(?<!\S)--?[\w-]+", re.split(r"\s{2,}", entry.strip())[0])
        text = " ".join(entry.split())
        yield from spellings
        yield from (f"{spellings[-1]} reads {name}" for name in re.findall(r"\[env: (\w+)", text))
        for values in re.findall(r"\[possible values: (.+?)\]", text):
            yield from (f"{spellings[-1]} takes {value}" for value in values.split(", "))


def command_line():
    serving = set(_options())
    yield from serving
    tgi_names = re.findall(r"^\| `([\w-]+)` \|", run("manual").stdout.split("## TGI's")[1], re.MULTILINE)
    for name in (*HIDDEN_FLAGS, *tgi_names):
        if not name.startswith("-") or "unexpected argument" not in run(name, "--help").stderr:
            yield name
    yield from (name for name in HIDDEN_NUMBER_VARIABLES if "invalid value" in run(env={name: "many"}).stderr)
    for subcommand in ("start", "inspect", "serve", "bench"):
        own = set(_options(subcommand))
        if {
            line for line in serving if line.startswith("--") and line.split()[0] not in ("--version", "--port")
        } <= own:
            yield f"{subcommand} takes the server's flags"
        yield from (f"{subcommand} {line}" for line in (own if subcommand == "bench" else own - serving))


def _parameters(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self" and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name} takes {parameter.name}"
            if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
                yield f"{name} takes {parameter.name} at position {index}"
            if parameter.default is not parameter.empty:
                yield f"{name} takes {parameter.name}, by default {parameter.default!r}"


def python_api():
    for name in shardline.__all__:
        public = getattr(shardline, name)
        yield from _parameters(name, public)
        if dataclasses.is_dataclass(public):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(public))
        for method, function in inspect.getmembers(public, inspect.isfunction):
            if not method.startswith("_") or method in ("__enter__", "__exit__"):
                yield f"{name}.{method}"
                yield from _parameters(f"{name}.{method}", function)


def json_fields(value, path=""):
    """The path and type of everything in a JSON value."""
    if value is not None:
        yield f"{path or '.'} {JSON_TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from json_fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from json_fields(item, f"{path}[]")


def _schema_fields(schema, components, path="", within=()):
    """By path, so that the names of the schemas themselves are free to change."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if name not in within:
            yield from _schema_fields(components[name], components, path, (*within, name))
        return
    types = schema.get("type", [])
    types = [kind for kind in ([types] if isinstance(types, str) else types) if kind != "null"]
    yield from (f"{path or '.'} {kind}" for kind in types)
    yield from (f"{path} = {value}" for value in schema.get("enum", ()))
    parts = [(path, part) for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ())]
    parts += [(f"{path}.{key}", part) for key, part in schema.get("properties", {}).items()]
    parts += [(f"{path}[]", schema["items"])] if schema.get("items") else []
    for inner_path, part in parts:
        if not part:  # any JSON value
            yield f"{inner_path} any"
        yield from _schema_fields(part, components, inner_path, within)


def http_api(server):
    document = server.http.get("/api-doc/openapi.json").json()
    for route, methods in document["paths"].items():
        for method, operation in methods.items():
            name = f"{method.upper()} {route}"
            yield name
            bodies = {"request": operation.get("requestBody"), "response": operation["responses"]["200"]}
            for direction, body in bodies.items():
                schema = (body or {}).get("content", {}).get("application/json", {}).get("schema", {})
                # These two take the other routes' bodies, whose fields stand under those routes.
                depth = {"/invocations": 1, "/vertex": 2}.get(route, 99)
                fields = _schema_fields(schema, document["components"]["schemas"])
                yield from (f"{name} {direction} {field}" for field in fields if field.count(".") <= depth)
    yield from (f"GET {route}" for route in HIDDEN_ROUTES if server.http.get(route).status_code == 200)

    # The document has no schema for a route's events, nor its headers.
    tgi = {"inputs": "the cat", "parameters": {"max_new_tokens": 2, "details": True, "top_n_tokens": 1}}
    openai = {"max_tokens": 2, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    streams = {
        "/generate_stream": tgi,
        "/v1/completions": openai | {"prompt": "the cat"},
        "/v1/chat/completions": openai | {"messages": [{"role": "user", "content": "the cat"}], "logprobs": True},
    }
    for route, body in streams.items():
        events = [event for event in server.events(route, **body) if event != "[DONE]"]
        yield from (f"POST {route} event {field}" for event in events for field in json_fields(event))
    headers = server.http.post("/generate", json=tgi).headers
    yield from (f"POST /generate header {name}" for name in headers if name.startswith("x-"))
    yield from (f"POST /generate error {field}" for field in json_fields(server.post("/generate", 422, inputs="")))


def metrics(server):
    """Some appear only after their first event, so the server must have been overloaded with varied requests."""
    text = server.http.get("/metrics").text
    yield from re.findall(r"^# TYPE (\w+ \w+)$", text, re.MULTILINE)
    for name, labels in re.findall(r"^(\w+?)(?:_bucket|_sum|_count)?\{(.*)\}", text, re.MULTILINE):
        yield from (f"{name} has the label {label}" for label in re.findall(r'(\w+)="', labels))


def inspect_json(model):
    return json_fields(json.loads(run("inspect", model, "--json").stdout))


def bench_json(path):
    return json_fields(json.loads(path.read_text()))


def main():
    import soak
    import tiny
    import traffic
    from harness import Server

    parts = {"command line": set(command_line()), "python": set(python_api())}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with Server(tiny.save(tiny.model(), folder / "llama")) as server:
            run("bench", server.url, "--concurrency=1", "--prompt-words=9", "--new-tokens=20", "--seed=0", cwd=folder)
            parts |= {"http": set(http_api(server)), "bench.json": set(bench_json(folder / "bench.json"))}
        parts["inspect --json"] = set(inspect_json(folder / "llama"))
        with traffic.serving(folder, "--max-concurrent-requests", 2) as server:
            soak.run(server, clients=4, seconds=5)
            parts["metrics"] = set(metrics(server))
    lines = {(part, line) for part, found in parts.items() for line in found} | recorded()
    RECORD.write_text("".join(f"{part}: {line}\n" for part, line in sorted(lines)))


if __name__ == "__main__":
    main()
