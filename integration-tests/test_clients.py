"""The `text-generation`, `huggingface_hub` and `openai` packages, unchanged, against SmolLM2-135M-Instruct."""

import asyncio
import inspect
import json
import re
from typing import Literal

import huggingface_hub
import huggingface_hub.errors
import openai
import pydantic
import pytest
import text_generation

from harness import PATIENCE, SMOLLM, Server

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # text-generation's `.dict()`

KEY = "sesame"
PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Zürich"]
    celsius: bool


SCHEMA = Weather.model_json_schema() | {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "In a city", "parameters": SCHEMA}}]
NAMED = {"type": "function", "function": {"name": "weather"}}
SHORT = {"temperature": 0, "max_tokens": 5}
ENOUGH = {"temperature": 0, "max_tokens": 80}


@pytest.fixture(scope="module")
def server():
    with Server(SMOLLM, "--api-key", KEY, "--enable-prefill-logprobs", "--max-total-tokens", 1000) as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(scope="module")
def text(server):
    answer = server.generate(PROMPT, max_new_tokens=5)["generated_text"]
    assert answer.startswith(" Paris")
    return answer


@pytest.fixture(scope="module")
def reply(server):
    return server.post("/v1/chat/completions", messages=QUESTION, **SHORT)["choices"][0]["message"]["content"]


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture
def do():
    """Gives a call's result, whether the client is sync or async, and a stream as a list."""

    async def collect(stream):
        return [item async for item in stream]

    async def wait(awaitable):
        return await awaitable

    def finish(result):
        if inspect.isawaitable(result):
            result = runner.run(wait(result))
        if inspect.isasyncgen(result) or isinstance(result, openai.AsyncStream):
            return runner.run(collect(result))
        return list(result) if inspect.isgenerator(result) or isinstance(result, openai.Stream) else result

    with asyncio.Runner() as runner:
        yield finish


@pytest.fixture
def tgi(server, is_async):
    kind = text_generation.AsyncClient if is_async else text_generation.Client
    return kind(server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=PATIENCE)


@pytest.fixture
def hub(server, is_async, do):
    kind = huggingface_hub.AsyncInferenceClient if is_async else huggingface_hub.InferenceClient
    client = kind(base_url=server.url, api_key=KEY, timeout=PATIENCE)
    yield client
    do(client.close())


@pytest.fixture
def gpt(server, is_async, do):
    client = (openai.AsyncOpenAI if is_async else openai.OpenAI)(
        base_url=f"{server.url}/v1", api_key=KEY, max_retries=0
    )
    yield client
    do(client.close())


def content(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def arguments(chunks):
    calls = [call for chunk in chunks for choice in chunk.choices for call in choice.delta.tool_calls or []]
    assert calls[0].function.name == "weather"
    return "".join(call.function.arguments or "" for call in calls)


def test_text_generation_generates_and_streams(tgi, do, text):
    answer = do(tgi.generate(PROMPT, max_new_tokens=5, decoder_input_details=True, top_n_tokens=2))
    assert (answer.generated_text, answer.details.finish_reason) == (text, "length")
    assert "".join(token.text for token in answer.details.prefill) == PROMPT
    assert [token.logprob is None for token in answer.details.prefill] == [True, False, False, False, False]
    assert [top[0].id for top in answer.details.top_tokens] == [token.id for token in answer.details.tokens]
    events = do(tgi.generate_stream(PROMPT, max_new_tokens=5))
    assert "".join(event.token.text for event in events) == events[-1].generated_text == text


def test_text_generation_samples_stops_and_follows_grammars(tgi, do):
    best = do(tgi.generate(PROMPT, max_new_tokens=2, do_sample=True, best_of=2, typical_p=0.9, watermark=True))
    assert len(best.details.best_of_sequences) == 1
    stopped = do(tgi.generate(PROMPT, stop_sequences=["Paris"], return_full_text=True))
    assert (stopped.generated_text, stopped.details.finish_reason) == (f"{PROMPT} Paris", "stop_sequence")
    grammar = text_generation.types.Grammar
    answer = do(tgi.generate(PROMPT, max_new_tokens=80, grammar=grammar(type="json", value=SCHEMA)))
    Weather.model_validate_json(answer.generated_text)
    events = do(tgi.generate_stream(PROMPT, grammar=grammar(type="regex", value="[0-9]{3}")))
    assert re.fullmatch("[0-9]{3}", events[-1].generated_text)


def test_text_generation_chats_and_calls_tools(tgi, do, reply):
    assert do(tgi.chat(QUESTION, **SHORT)).choices[0].message.content == reply
    (call,) = do(tgi.chat(QUESTION, tools=TOOLS, tool_choice="weather", **ENOUGH)).choices[0].message.tool_calls
    Weather.model_validate_json(call["function"]["arguments"])


def test_text_generation_streams_a_chat_up_to_the_end_mark_that_it_cannot_read_from_tgi_either(tgi, do, reply):
    chunks = []

    async def read(pending):
        async for chunk in await pending:
            chunks.append(chunk)

    stream = tgi.chat(QUESTION, stream=True, **SHORT)
    with pytest.raises(json.JSONDecodeError) as raised:
        do(read(stream)) if inspect.isawaitable(stream) else chunks.extend(stream)
    assert (content(chunks), raised.value.doc.strip()) == (reply, "[DONE]")


def test_text_generation_raises_its_own_errors(tgi, do):
    for method in (tgi.generate, tgi.generate_stream):
        with pytest.raises(text_generation.errors.ValidationError, match="must be <= 1000"):
            do(method(PROMPT, max_new_tokens=999))


def test_hub_generates_streams_and_follows_grammars(hub, do, text):
    asked = {"max_new_tokens": 5, "return_full_text": False}
    assert do(hub.text_generation(PROMPT, **asked)) == text
    assert "".join(do(hub.text_generation(PROMPT, stream=True, **asked))) == text
    whole = do(hub.text_generation(PROMPT, details=True, **asked))
    events = do(hub.text_generation(PROMPT, details=True, stream=True, **asked))
    assert [dict(event.token) for event in events] == list(map(dict, whole.details.tokens))
    assert events[-1].details.finish_reason == whole.details.finish_reason == "length"
    asked |= {"max_new_tokens": 80, "grammar": {"type": "json", "value": SCHEMA}}
    Weather.model_validate_json(do(hub.text_generation(PROMPT, **asked)))


def test_hub_chats_with_schemas_and_tools(hub, do, reply):
    assert do(hub.chat_completion(QUESTION, **SHORT)).choices[0].message.content == reply
    assert content(do(hub.chat_completion(QUESTION, stream=True, **SHORT))) == reply
    form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
    answer = do(hub.chat_completion(QUESTION, response_format=form, **ENOUGH))
    Weather.model_validate_json(answer.choices[0].message.content)
    forced = {"tools": TOOLS, "tool_choice": NAMED} | ENOUGH
    (call,) = do(hub.chat_completion(QUESTION, **forced)).choices[0].message.tool_calls
    Weather.model_validate_json(call.function.arguments)
    assert arguments(do(hub.chat_completion(QUESTION, stream=True, **forced))) == call.function.arguments


def test_hub_raises_its_own_errors(hub, do):
    for stream in (False, True):
        with pytest.raises(huggingface_hub.errors.ValidationError, match="must be <= 1000"):
            do(hub.text_generation(PROMPT, max_new_tokens=999, stream=stream))


def test_openai_completes_and_streams(gpt, do, text):
    create = gpt.completions.create
    answer = do(create(model=SMOLLM, prompt=[PROMPT, PROMPT], n=2, echo=True, logprobs=2, **SHORT))
    assert [(choice.index, choice.text) for choice in answer.choices] == [(i, PROMPT + text) for i in range(4)]
    assert "".join(answer.choices[0].logprobs.tokens) == PROMPT + text
    chunks = do(create(model=SMOLLM, prompt=PROMPT, stream=True, **SHORT))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert do(create(model=SMOLLM, prompt=PROMPT, stop="aris", **SHORT)).choices[0].text == " P"


def test_openai_chats_and_streams(gpt, do, reply):
    asked = {"model": SMOLLM, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 5, "top_p": 1}
    answer = do(gpt.chat.completions.create(logprobs=True, top_logprobs=2, **asked))
    type(answer).model_validate(answer.to_dict())  # the package itself does not check what it is sent
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (reply, "length")
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == reply
    *chunks, last = do(gpt.chat.completions.create(stream=True, stream_options={"include_usage": True}, **asked))
    assert (content(chunks), chunks[-1].choices[0].finish_reason) == (reply, "length")
    assert (last.choices, last.usage.total_tokens) == ([], answer.usage.total_tokens)


def helper_result(gpt, do, **asked):
    """Through `.stream()`, which puts the deltas together."""

    async def with_async():
        async with gpt.chat.completions.stream(**asked) as stream:
            return await stream.get_final_completion()

    if isinstance(gpt, openai.AsyncOpenAI):
        return do(with_async())
    with gpt.chat.completions.stream(**asked) as stream:
        return stream.get_final_completion()


def test_openai_parses_a_pydantic_model_whole_and_streamed(gpt, do):
    asked = {"model": SMOLLM, "messages": QUESTION, "response_format": Weather, "n": 2} | ENOUGH
    whole, streamed = do(gpt.chat.completions.parse(**asked)), helper_result(gpt, do, **asked)
    expected = whole.choices[0].message.parsed
    assert isinstance(expected, Weather)
    found = [(one.message.role, one.message.parsed, one.finish_reason) for one in whole.choices + streamed.choices]
    assert found == [("assistant", expected, "stop")] * 4


def test_openai_calls_a_tool_and_sends_its_result_back(gpt, do):
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    asked = {"model": SMOLLM, "messages": QUESTION, "tools": tools, "tool_choice": "required"} | ENOUGH
    asked |= {"parallel_tool_calls": False}
    (whole,), (streamed,) = do(gpt.chat.completions.parse(**asked)).choices, helper_result(gpt, do, **asked).choices
    (call,), (joined,) = whole.message.tool_calls, streamed.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert (joined.type, joined.function, len(joined.id)) == ("function", call.function, len(call.id))
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"

    talk = [*QUESTION, streamed.message, {"role": "tool", "tool_call_id": joined.id, "content": "Sunny, 21 degrees"}]
    (answer,) = do(gpt.chat.completions.create(model=SMOLLM, messages=talk, tools=tools, **SHORT)).choices
    assert answer.message.content
    assert not answer.message.tool_calls


def test_openai_lists_the_model_and_raises_its_own_errors(gpt, do):
    assert [model.id for model in do(gpt.models.list()).data] == [SMOLLM]
    for stream in (False, True):
        with pytest.raises(openai.UnprocessableEntityError) as raised:
            do(gpt.chat.completions.create(model=SMOLLM, messages=QUESTION, temperature=-1, stream=stream))
        assert "temperature" in str(raised.value)
    with pytest.raises(openai.AuthenticationError):
        do(gpt.with_options(api_key=KEY.upper()).completions.create(model=SMOLLM, prompt=PROMPT))
