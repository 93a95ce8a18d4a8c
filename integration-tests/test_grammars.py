"""Structured output, on a random model, which keeps to no format by itself; and speculation, which changes nothing."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import tiny
from harness import Server
from schemas import SCHEMAS, STRING, record

HELLO = [{"role": "user", "content": "the cat"}]
PERSON = SCHEMAS[1]
# Or a random model would seldom end a string.
CLOSING = {str(tiny.tokenizer().convert_tokens_to_ids(token)): 4 for token in '"}]'}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def chain(links):
    definitions = {f"a{index}": {"$ref": f"#/$defs/a{index + 1}"} for index in range(links)}
    return {"$ref": "#/$defs/a0", "$defs": definitions | {f"a{links}": {"const": 7}}}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder, model = (
        tmp_path_factory.mktemp("files"),
        tiny.model("mistral", max_position_embeddings=4000, sliding_window=40),
    )
    tiny.adapter(model, folder / "lora", target_modules="all-linear")
    return tiny.save(model, folder / "model"), "--lora-adapters", f"lora={folder / 'lora'}"


@pytest.fixture(scope="module")
def server(flags):
    with Server(*flags, "--speculate", 0) as running:
        yield running


def chat(server, status=200, **body):
    return server.post("/v1/chat/completions", status, **{"messages": HELLO, "logit_bias": CLOSING, "seed": 0} | body)


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_every_sampled_answer_that_ends_by_itself_is_valid(server):
    ended = 0
    for schema in SCHEMAS:
        choices = chat(server, response_format=as_format(schema), n=10, max_tokens=200)["choices"]
        answers = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
        assert answers, schema
        for answer in answers:
            jsonschema.validate(json.loads(answer), schema, format_checker=jsonschema.FormatChecker())
        ended += len(answers)
    assert ended > 160


def test_each_spelling_of_a_schema_gives_the_same_answer(server):
    spellings = [
        {"type": "json", "value": PERSON},
        {"type": "json", "value": json.dumps(PERSON)},
        {"type": "json_object", "value": PERSON},
        {"type": "json_schema", "value": {"name": "person", "schema": PERSON}},
        as_format(PERSON),
    ]
    (native,) = {server.generate("the", grammar=grammar)["generated_text"] for grammar in spellings}
    (openai,) = {chat(server, response_format=each)["choices"][0]["message"]["content"] for each in spellings}
    assert [*json.loads(native)] == [*json.loads(openai)] == ["name", "age"]
    free = chat(server, response_format={"type": "json_object"}, max_tokens=3)["choices"][0]["message"]["content"]
    assert free.startswith("{")


def test_a_regex_constrains_one_request_of_a_step_and_not_the_other(server):
    plain = {"prompt": "the", "max_tokens": 3000, "ignore_eos": True, "seed": 1}
    events = server.events("/v1/completions", stream=True, **plain)
    first = next(events)
    answer = server.generate("the", grammar={"type": "regex", "value": r"(中|é|x){30}\d"}, do_sample=True, seed=0)
    assert re.fullmatch(r"[中éx]{30}[0-9]", answer["generated_text"])
    assert answer["details"]["finish_reason"] == "eos_token"
    beside = "".join(event["choices"][0]["text"] for event in [first, *events][:-1])
    assert beside == server.post("/v1/completions", **plain)["choices"][0]["text"]


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ({"type": "json", "value": record(a={"type": "strin"})}, "strin"),
        ({"type": "json", "value": "{"}, "it is not JSON"),
        ({"type": "json", "value": 3}, "must be an object"),
        ({"type": "json", "value": {"type": "integer", "minimum": 5, "maximum": 4}}, "minimum"),
        ({"type": "json", "value": {"$ref": "other.json"}}, "other.json"),
        ({"type": "json", "value": "[" * 101}, "--max-json-depth"),
        (
            {"type": "json", "value": record(**dict.fromkeys(map(str, range(300)), STRING)) | {"minProperties": 1}},
            "cost",
        ),
        ({"type": "json", "value": chain(11_000)}, "--max-grammar-cost"),
        ({"type": "regex", "value": "(a"}, "unclosed group"),
        ({"type": "regex", "value": "a" * 2**20}, "--max-grammar-bytes"),
    ],
)
def test_a_bad_grammar_is_refused_before_it_joins_a_batch(server, grammar, words):
    steps = server.metric('tgi_batch_inference_count{method="prefill"}')
    error = server.post("/generate", 422, inputs="the", parameters={"grammar": grammar})
    assert (error["error_type"], words in error["error"]) == ("validation", True), error
    assert server.metric('tgi_batch_inference_count{method="prefill"}') == steps
    assert server.generate("the", max_new_tokens=2)["details"]["generated_tokens"] == 2


def test_a_prompt_that_is_too_long_is_refused_before_its_grammar_is_compiled(server):
    error = server.post("/generate", 422, inputs="🦀 " * 5000, parameters={"grammar": {"type": "regex", "value": "(a"}})
    assert "`inputs` must have at most 3999 tokens" in error["error"]


def test_the_longest_chain_of_references_that_is_allowed_does_not_exhaust_the_stack(server):
    assert server.generate("the", grammar={"type": "json", "value": chain(9000)})["generated_text"] == "7"


def test_a_named_tools_arguments_keep_to_its_schema_and_stream_in_pieces(server):
    body = {"tools": [tool("a", record()), tool("b", PERSON)], "tool_choice": {"function": {"name": "b"}}}
    (choice,) = chat(server, **body)["choices"]
    ((call,), content) = choice["message"]["tool_calls"], choice["message"]["content"]
    assert (call["function"]["name"], content, choice["finish_reason"]) == ("b", None, "tool_calls")
    jsonschema.validate(json.loads(call["function"]["arguments"]), PERSON)

    *chunks, _ = server.events("/v1/chat/completions", messages=HELLO, logit_bias=CLOSING, seed=0, stream=True, **body)
    first, *rest = [delta for chunk in chunks for delta in chunk["choices"][0]["delta"]["tool_calls"] or ()]
    assert "".join(delta["function"]["arguments"] for delta in (first, *rest)) == call["function"]["arguments"]
    assert {(d["index"], d["id"], d["function"]["name"]) for d in rest} == {(0, first["id"], None)}
    assert (len(first["id"]), {chunk["choices"][0]["delta"]["role"] for chunk in chunks}) == (9, {"assistant"})


def test_required_calls_keep_to_their_own_schemas(server):
    schemas = {'say "it"': record(text=STRING), "walk": SCHEMAS[14], "rest": None}
    body = {"tools": [tool(*pair) for pair in schemas.items()], "tool_choice": "required", "n": 30, "max_tokens": 900}
    body["logit_bias"] = CLOSING | {str(tiny.tokenizer().convert_tokens_to_ids(",")): 4}
    for parallel in (True, False):
        choices = chat(server, parallel_tool_calls=parallel, **body)["choices"]
        turns = [choice["message"]["tool_calls"] for choice in choices if choice["finish_reason"] == "tool_calls"]
        assert (len(turns) > 20, max(map(len, turns)) > 1) == (True, parallel)
        functions = [call["function"] for turn in turns for call in turn]
        assert {function["name"] for function in functions} == set(schemas)
        for function in functions:
            jsonschema.validate(json.loads(function["arguments"]), schemas[function["name"]] or record())


def test_a_required_call_that_is_cut_short_leaves_no_text(server):
    (choice,) = chat(server, tools=[tool("a", PERSON)], tool_choice="required", max_tokens=6)["choices"]
    assert (choice["message"]["content"], choice["message"]["tool_calls"], choice["finish_reason"]) == (
        "",
        None,
        "length",
    )


def test_tools_that_cannot_be_called_are_refused(server):
    tools = [tool("a", PERSON)]
    for body in [{"tool_choice": "b"}, {"tools": [{"function": {}}]}]:
        assert chat(server, 422, **{"tools": tools} | body)["error_type"] == "tool_error"


def test_tools_with_a_response_format_give_a_call_or_an_answer_that_fits(server):
    body = {"tools": [tool("a", SCHEMAS[0])], "response_format": as_format(PERSON), "n": 30, "max_tokens": 200}
    choices = [choice for choice in chat(server, **body)["choices"] if choice["finish_reason"] != "length"]
    assert {choice["finish_reason"] for choice in choices} == {"stop", "tool_calls"}
    for message in (choice["message"] for choice in choices):
        for call in message["tool_calls"] or ():
            jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMAS[0])
        if not message["tool_calls"]:
            jsonschema.validate(json.loads(message["content"]), PERSON)


def test_vllms_fields_for_structured_output_are_obeyed(server):
    for body in [
        {"guided_json": {"const": 1.5}},
        {"guided_regex": r"1\.5"},
        {"guided_choice": ["1.5"]},
        {"structured_outputs": {"choice": ["1.5"], "disable_fallback": False}},
    ]:
        assert chat(server, **body)["choices"][0]["message"]["content"] == "1.5"
        assert server.post("/v1/completions", prompt="the", seed=0, **body)["choices"][0]["text"] == "1.5"
    assert "one format" in chat(server, 422, guided_regex="a", response_format=as_format(PERSON))["error"]
    assert "structured_outputs.grammar" in chat(server, 422, structured_outputs={"grammar": "a"})["error"]


def test_an_object_with_500_optional_properties_is_served(server):
    schema = {"type": "object", "properties": {f"key {index}": {"const": 1} for index in range(500)}}
    choices = chat(server, response_format=as_format(schema), n=4, max_tokens=30)["choices"]
    assert any('"' in choice["message"]["content"] for choice in choices)


def test_logprobs_give_each_tokens_own_bytes(server):
    answer = chat(server, guided_choice=["🦀 中"], logprobs=True, top_logprobs=1)["choices"][0]
    *entries, _ = answer["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "🦀 中"
    assert entries[0]["top_logprobs"][0]["bytes"] == entries[0]["bytes"] == [0xF0]


def test_speculation_changes_no_byte(server, flags):
    # With so few tokens to choose from, the text repeats itself, and drafts both hit and miss.
    few = {"logit_bias": {"40": 14, "41": 12, "42": 11}, "ignore_eos": True}
    bodies = [
        few | {"temperature": 0},
        few | {"seed": 1},
        few | {"seed": 2, "model": "lora", "frequency_penalty": 0.02, "repetition_penalty": 1.05, "min_p": 0.05},
        {"logit_bias": {"1": 100, "40": 20}, "min_tokens": 70, "seed": 3},
        {"seed": 4, "response_format": {"type": "regex", "value": "(one, two, (three|four); ){9}"}},
    ]

    def answer(server, body):
        return server.post("/v1/completions", prompt=tiny.text(20), max_tokens=200, logprobs=2, **body)["choices"]

    expected = [answer(server, body) for body in bodies]
    with Server(*flags, "--speculate", 4) as drafting, ThreadPoolExecutor() as pool:
        for body, plain in zip(bodies, expected, strict=True):
            accepted = drafting.metric("tgi_request_skipped_tokens_sum")
            assert answer(drafting, body) == plain
            assert drafting.metric("tgi_request_skipped_tokens_sum") > accepted, body
        assert list(pool.map(lambda body: answer(drafting, body), bodies)) == expected
        assert drafting.metric("shardline_cache_pages_held") == 0
