"""Agent SDKs on their defaults, and the Responses and Messages APIs, against a model that is built to recite.

Each of the model's tokens decides the next. The chat template starts a script with a cue, and gives the cue for the
final answer only if the call and its result have come back to it whole.
"""

import asyncio
import json
import socket
from contextlib import ExitStack

import httpx
import openai
import pydantic
import pytest
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

import tiny
from harness import Server

KEY, MODEL, CONTEXT = "sesame", "any-model", 2000
QUESTION, THOUGHT, RESULT = "Weather in Oslo?", "The tool knows.", "17 degrees"
ASK = [{"role": "user", "content": QUESTION}]
HI = [{"role": "user", "content": "Hi"}]
CALL = ["<tool_call>", '\n{"name": "weather", "arguments": {"city": "O', "sl", 'o"}}\n', "</tool_call>"]
SCRIPTS = [
    ["<ask>", "<think>", "The tool", " knows.", "</think>", *CALL],
    ["<report>", '{"city":"Os', 'lo","celsius":1', "7}"],
    ["<final>", '<tool_call>\n{"name": "final_result", "arguments": {"city": "Os', 'lo", "celsius": 17}}\n', CALL[-1]],
    ["<hello>", "Hello", " there", ", friend!"],
]
# What the model says after a cue if a grammar rules its script out: openai-agents turns thinking off, and litellm asks
# the Messages API for JSON by forcing a call.
FORCED = {
    "<ask>": CALL,
    "<report>": ['<tool_call>\n{"name": "json_tool_call", "arguments": {"city": "Os', *SCRIPTS[2][2:]],
    "<hello>": ['<tool_call>\n{"name": "clock", "arguments": {}}\n', CALL[-1]],
}
TEMPLATE = """
{%- if show %}{{ raise_exception([messages, tools] | tojson) }}{% endif %}
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<|turn|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or "" }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{% set last = messages[-1] %}
{%- if "17 degrees" in (last.content or "") %}
    {%- set call = messages[-2].tool_calls[0] %}
    {%- if call.id == last.tool_call_id and call.function.arguments.city == "Oslo" %}
        {{- "<final>" if "final_result" in (tools or []) | tojson else "<report>" }}
    {%- endif %}
{%- elif "Oslo" in (last.content or "") %}<ask>
{%- elif "Hi" in (last.content or "") %}<hello>
{%- endif %}{% endif %}"""


class City(pydantic.BaseModel, extra="forbid"):
    city: str


class Report(City):
    celsius: int


REPORT = Report(city="Oslo", celsius=17)
FUNCTION = {"name": "weather", "description": "Today's", "parameters": City.model_json_schema()}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function"} | FUNCTION]
MESSAGES_TOOLS = [{"name": "weather", "description": "Today's", "input_schema": FUNCTION["parameters"]}]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # about litellm's own types
streamed_or_not = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def weather(city: str) -> str:
    """Today's"""
    return RESULT if city == "Oslo" else "unknown"


def save_reciting_model(folder):
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    scripts = [*SCRIPTS, *FORCED.values()]
    backend.add_tokens([token for script in scripts for token in script])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)
    model = tiny.model(vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, num_hidden_layers=1)
    following = {token: after for script in scripts for token, after in zip(script, [*script[1:], "</s>"], strict=True)}
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        for axis, pair in enumerate(following.items()):
            token, after = tokenizer.convert_tokens_to_ids(pair)
            model.model.embed_tokens.weight[token, axis], model.lm_head.weight[after, axis] = 1, 10
        for cue, (second_choice, *_) in FORCED.items():
            model.lm_head.weight[tokenizer.convert_tokens_to_ids(second_choice), list(following).index(cue)] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--api-key", KEY, "--max-response-memory", 1, "--max-concurrent-requests", 2, "--max-shard-restarts", 0)
    with Server(save_reciting_model(tmp_path_factory.mktemp("model")), *flags) as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(autouse=True)
def only_the_server(server, monkeypatch):
    """Points the SDKs at the server as a user would, turns off all else that they reach for, and holds them to it."""
    variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url, "no_proxy": "*"}
    variables |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY, "OPENAI_AGENTS_DISABLE_TRACING": "true"}
    variables |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    variables |= {"LITELLM_MODE": "PRODUCTION"}  # or it reads .env files
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    strays, connect, resolve = [], socket.socket.connect, socket.getaddrinfo

    def check(host, port):
        if (host, port) != ("127.0.0.1", server.port):
            strays.append((host, port))
            raise OSError("the tests reach only their own server")

    monkeypatch.setattr(socket.socket, "connect", lambda self, address: check(*address[:2]) or connect(self, address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **more: check(*args[:2]) or resolve(*args, **more))
    yield
    assert not strays
    assert "unknown field" not in server.log


@pytest.fixture
def gpt():
    with openai.OpenAI(_strict_response_validation=True, max_retries=0) as client:
        yield client


@pytest.fixture
def claude():
    import anthropic  # like the other SDKs, only in the worker that runs this file

    with anthropic.Anthropic(_strict_response_validation=True, max_retries=0) as client:
        yield client


def respond(gpt, streamed, **body):
    if not streamed:
        return gpt.responses.parse(model=MODEL, **body)
    with gpt.responses.stream(model=MODEL, **body) as stream:
        return stream.get_final_response()


def message(claude, streamed, **body):
    body = {"model": MODEL, "max_tokens": 4096} | body
    if not streamed:
        return claude.messages.parse(**body)
    with claude.messages.stream(**body) as stream:
        return stream.get_final_message()


# A whole loop with each SDK: a call, its result, and a structured answer.


@streamed_or_not
def test_a_loop_with_openais_chat_completions(gpt, streamed):
    def chat(messages):
        tools = [openai.pydantic_function_tool(City, name="weather")]
        body = {"model": MODEL, "messages": messages, "tools": tools, "response_format": Report}
        if not streamed:
            return gpt.chat.completions.parse(**body).choices[0].message
        with gpt.chat.completions.stream(**body) as stream:
            return stream.get_final_completion().choices[0].message

    first = chat(ASK)
    (call,) = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(call.function.parsed_arguments.city)}
    assert chat([*ASK, first, result]).parsed == REPORT


@streamed_or_not
@pytest.mark.parametrize("history", ["items", "previous_response_id", "item_reference"])
def test_a_loop_with_openais_responses(gpt, streamed, history):
    shared = {"tools": [openai.pydantic_function_tool(City, name="weather")], "text_format": Report}
    first = respond(gpt, streamed, input=QUESTION, **shared)
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": weather(call.parsed_arguments.city)}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    second = {
        "items": {"input": [*ASK, *first.output, result], "store": False},
        "previous_response_id": {"input": [result], "previous_response_id": first.id},
        "item_reference": {"input": [*ASK, *references, result]},
    }
    assert respond(gpt, streamed, **second[history], **shared).output_parsed == REPORT


@streamed_or_not
def test_a_loop_with_anthropics_messages(claude, streamed):
    shared = {"system": "Be brief.", "tools": MESSAGES_TOOLS, "output_format": Report}
    first = message(claude, streamed, messages=ASK, **shared)
    call = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = message(claude, streamed, messages=history, **shared)
    assert (first.stop_reason, second.stop_reason, second.parsed_output) == ("tool_use", "end_turn", REPORT)


@streamed_or_not
@pytest.mark.parametrize("api", ["responses", "chat"])
def test_a_loop_with_openai_agents(api, streamed):
    import agents

    async def run():
        async with openai.AsyncOpenAI() as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            model = agents.OpenAIChatCompletionsModel(MODEL, client) if api == "chat" else None
            agent = agents.Agent("forecaster", model=model, tools=[agents.function_tool(weather)], output_type=Report)
            if not streamed:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    assert (result.final_output, len(result.raw_responses)) == (REPORT, 2)


@streamed_or_not
@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic"])
def test_a_loop_with_pydantic_ai(provider, streamed):
    import pydantic_ai

    async def run():
        async with pydantic_ai.Agent(f"{provider}:{MODEL}", output_type=Report, tools=[weather]) as agent:
            if not streamed:
                result = await agent.run(QUESTION)
                return result.output, result.usage.requests
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output(), result.usage.requests

    assert asyncio.run(run()) == (REPORT, 2)


@streamed_or_not
@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "anthropic"])
def test_a_loop_with_litellm(server, provider, streamed):
    import litellm

    def chat(messages, **more):
        base = server.url if provider == "anthropic" else f"{server.url}/v1"
        more |= {"api_base": base, "api_key": KEY, "tools": CHAT_TOOLS, "stream": streamed}
        answer = litellm.completion(f"{provider}/{MODEL}", messages, **more)
        return (litellm.stream_chunk_builder(list(answer)) if streamed else answer).choices[0].message

    first = chat(ASK)
    (call,) = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
    assert Report.model_validate_json(chat([*ASK, first, result], response_format=Report).content) == REPORT


# What reaches the template


def shown(server, route, **body):
    """The messages and tools that the template gets, which it raises as an error."""
    error = server.http.post(route, json=body | {"chat_template_kwargs": {"show": True}}).json()["error"]
    text = error if isinstance(error, str) else error["message"]
    assert text.startswith("Template error"), text
    return json.JSONDecoder().raw_decode(text[text.index("[[") :])[0]


def test_one_conversation_reaches_the_template_alike_in_all_three_apis(server):
    cities = {"a" * 9: "Oslo", "b" * 9: "Bonn"}
    functions = {id: {"name": "weather", "arguments": json.dumps({"city": city})} for id, city in cities.items()}
    calls = [{"id": id, "type": "function", "function": function} for id, function in functions.items()]
    chat = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "reasoning_content": THOUGHT, "content": "Looking.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": f"Sun in {city}"} for id, city in cities.items()),
        *HI,
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        *({"type": "function_call", "call_id": id} | function for id, function in functions.items()),
        *({"type": "function_call_output", "call_id": id, "output": f"Sun in {city}"} for id, city in cities.items()),
        *HI,
    ]
    said = [{"type": "thinking", "thinking": THOUGHT, "signature": "x"}, {"type": "text", "text": "Looking."}]
    said += [{"type": "tool_use", "id": id, "name": "weather", "input": {"city": city}} for id, city in cities.items()]
    results = [{"type": "tool_result", "tool_use_id": id, "content": f"Sun in {city}"} for id, city in cities.items()]
    results += [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
    turns = [*ASK, {"role": "assistant", "content": said}, {"role": "user", "content": results}]

    expected = shown(server, "/v1/chat/completions", messages=chat, tools=CHAT_TOOLS)
    assert len(expected[0]) == len(chat)
    assert shown(server, "/v1/responses", instructions="Be brief.", input=items, tools=RESPONSES_TOOLS) == expected
    body = {"system": [{"type": "text", "text": "Be brief."}], "messages": turns, "tools": MESSAGES_TOOLS}
    assert shown(server, "/v1/messages", **body) == expected
    tokens = server.post("/chat_tokenize", messages=chat, tools=CHAT_TOOLS)["tokenize_response"]
    assert server.post("/v1/messages/count_tokens", **body) == {"input_tokens": len(tokens)}


def test_a_failed_result_and_a_document_reach_the_model_as_text(server):
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain."}}
    blocks = [{"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": "no city"}, document]
    turns = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": blocks}]
    messages, _ = shown(server, "/v1/messages", messages=turns)
    assert [each["content"] for each in messages[-2:]] == ["Error: no city", "Notes\n\nRain.\n\n"]


def test_reasoning_comes_back_from_the_opaque_fields_alone(server):
    thinking = {"type": "adaptive", "display": "omitted"}
    said = server.post("/v1/messages", messages=ASK, tools=MESSAGES_TOOLS, thinking=thinking)["content"]
    assert said[0]["thinking"] == ""
    messages, _ = shown(server, "/v1/messages", messages=[*ASK, {"role": "assistant", "content": said}, *HI])
    assert messages[1]["reasoning_content"] == THOUGHT

    body = {"input": ASK, "tools": RESPONSES_TOOLS, "include": ["reasoning.encrypted_content"], "store": False}
    reasoning, call = server.post("/v1/responses", **body)["output"]
    messages, _ = shown(server, "/v1/responses", input=[*ASK, reasoning | {"content": None}, call, *HI])
    assert messages[1]["reasoning_content"] == THOUGHT


# Answers


def test_the_events_of_a_response_build_the_unstreamed_one(gpt):
    body = {"model": MODEL, "input": QUESTION, "tools": RESPONSES_TOOLS}
    events = list(gpt.responses.create(**body, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [event.type.removeprefix("response.") for event in events]
    assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == (
        "created in_progress output_item.added content_part.added reasoning_text.delta reasoning_text.done "
        "content_part.done output_item.done output_item.added function_call_arguments.delta "
        "function_call_arguments.done output_item.done completed"
    ).split()
    joined = ["".join(e.delta for e in events if e.type.endswith("delta") and e.output_index == at) for at in (0, 1)]
    assert (joined[0], json.loads(joined[1])) == (THOUGHT, {"city": "Oslo"})
    for response in (events[-1].response, gpt.responses.create(**body)):
        assert [response.output[0].content[0].text, response.output[1].arguments] == joined
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_a_cut_response_is_incomplete_and_has_its_logprobs(gpt):
    body = {"model": MODEL, "input": "Hi", "max_output_tokens": 2, "top_logprobs": 1}
    *_, last = gpt.responses.create(**body, stream=True)
    assert last.type == "response.incomplete"
    for response in (last.response, gpt.responses.create(**body)):
        (item,) = response.output
        assert (response.status, item.status) == ("incomplete", "incomplete")
        assert (response.incomplete_details.reason, response.output_text) == ("max_output_tokens", "Hello there")
        assert [entry.top_logprobs[0].token for entry in item.content[0].logprobs] == ["Hello", " there"]


@streamed_or_not
def test_a_message_says_why_it_ended(claude, streamed):
    def ending(messages=HI, **more):
        answer = message(claude, streamed, messages=messages, **more)
        return answer.content[0].text, answer.stop_reason, answer.stop_sequence

    assert ending() == ("Hello there, friend!", "end_turn", None)
    assert ending(max_tokens=1) == ("Hello", "max_tokens", None)
    assert ending(stop_sequences=["zzz", "re,"]) == ("Hello the", "stop_sequence", "re,")
    assert ending([*HI, {"role": "assistant", "content": "Hello"}]) == (" there, friend!", "end_turn", None)
    room = CONTEXT - claude.messages.count_tokens(model=MODEL, messages=HI).input_tokens
    almost_full = [{"role": "user", "content": "Hi" + "z" * (room - 2)}]
    assert ending(almost_full) == ("Hello there", "model_context_window_exceeded", None)


@streamed_or_not
def test_a_messages_usage_counts_cached_tokens_apart(claude, streamed):
    body = {"messages": ASK, "tools": MESSAGES_TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    _, answer = (message(claude, streamed, **body) for _ in range(2))
    assert (answer.content[0].thinking, answer.content[1].input) == (THOUGHT, {"city": "Oslo"})
    counted = claude.messages.count_tokens(model=MODEL, **body).input_tokens
    assert 0 < answer.usage.cache_read_input_tokens == counted - answer.usage.input_tokens


def test_a_thinking_budget_ends_the_thoughts_in_both_apis(server):
    thinking = {"type": "enabled", "budget_tokens": 1}
    thought, call = server.post("/v1/messages", messages=ASK, tools=MESSAGES_TOOLS, thinking=thinking)["content"]
    assert (thought["thinking"], call["input"]) == ("The tool", {"city": "Oslo"})
    thought, call = server.post("/v1/responses", input=ASK, tools=RESPONSES_TOOLS, thinking_token_budget=1)["output"]
    assert (thought["content"][0]["text"], call["name"]) == ("The tool", "weather")


def test_a_call_that_is_cut_off_is_not_offered_to_be_run(server):
    body = {"tools": MESSAGES_TOOLS, "messages": ASK, "max_tokens": 6}
    answer = server.post("/v1/messages", **body)
    assert (answer["stop_reason"], answer["content"][-1]["input"]) == ("max_tokens", {})
    answer = server.post("/v1/messages", **body | {"max_tokens": 99, "stop_sequences": ["sl"]})
    assert answer["stop_reason"] != "tool_use"
    response = server.post("/v1/responses", input=ASK, tools=RESPONSES_TOOLS, max_output_tokens=6)
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


def test_a_chosen_tool_is_called_where_the_model_would_have_answered(server):
    clock = {"type": "function", "name": "clock"}
    for choice in (clock, {"type": "allowed_tools", "mode": "required", "tools": [clock]}):
        body = {"tools": [*RESPONSES_TOOLS, clock], "tool_choice": choice, "parallel_tool_calls": False}
        call = server.post("/v1/responses", input="Hi", **body)["output"][-1]
        assert (call["name"], json.loads(call["arguments"])) == ("clock", {})
    clock = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
    for choice in ({"type": "tool", "name": "clock"}, {"type": "any", "disable_parallel_tool_use": True}):
        answer = server.post("/v1/messages", messages=HI, tools=[clock], tool_choice=choice)
        assert (answer["stop_reason"], answer["content"][-1]["name"]) == ("tool_use", "clock")


def test_a_stored_conversation_goes_on_without_its_instructions_until_it_is_dropped(server, gpt):
    first = gpt.responses.create(model=MODEL, input="Hi", instructions="Be brief.")
    second = gpt.responses.create(model=MODEL, input="Hi again", previous_response_id=first.id)
    messages, _ = shown(server, "/v1/responses", input="Bye", previous_response_id=second.id)
    assert [each["content"] for each in messages] == ["Hi", first.output_text, "Hi again", first.output_text, "Bye"]

    # The template does not print an id, so this fills the store and not the context.
    ballast = [{"type": "function_call", "call_id": "x" * 400_000, "name": "weather", "arguments": "{}"}]
    filling = [gpt.responses.create(model=MODEL, input=[*HI, *ballast, *HI]) for _ in range(3)]
    assert gpt.responses.create(model=MODEL, input="Hi", previous_response_id=filling[-1].id).output_text
    for gone in (second, filling[0], gpt.responses.create(model=MODEL, input="Hi", store=False)):
        with pytest.raises(openai.NotFoundError, match="--max-response-memory") as raised:
            gpt.responses.create(model=MODEL, input="Hi", previous_response_id=gone.id)
        assert (raised.value.code, raised.value.param) == ("previous_response_not_found", "previous_response_id")
    repeated = [{"id": second.output[0].id}]
    assert server.post("/v1/responses", 404, input=repeated)["error"]["code"] == "item_not_found"


def test_both_packages_find_the_model_by_its_id(server, gpt, claude):
    import anthropic

    name = server.info["model_id"]
    assert gpt.models.retrieve(name).id == claude.models.retrieve(name).id == name
    assert [model.display_name for model in claude.models.list()] == [name]
    with pytest.raises(openai.NotFoundError, match="there is no `model`"):
        gpt.models.retrieve("another/model")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.models.retrieve("another/model")


# Errors


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0]", '"web_search"'),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", '"file_search"'),
        ({"input": [{"type": "compaction"}]}, "input[0]", '"compaction"'),
        ({"input": user({"type": "input_file"})}, "input[0].content[0]", '"input_file"'),
        ({"input": user({"type": "input_text", "text": 3})}, "input[0].content[0].text", "must be a string"),
        ({"input": []}, "input", "at least one"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "must be an object"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format", "/v1/chat/completions"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "/v1/chat/completions"),
        ({"bad_words": ["cat"]}, "bad_words", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", "must be >= 1"),
        ({"temperature": "hot"}, None, "temperature: invalid type"),
    ],
)
def test_a_response_that_cannot_be_served_is_refused_by_name(server, fields, param, words):
    error = server.post("/v1/responses", 400, **{"input": "Hi", "stream": True} | fields)["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert words in error["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, '`tools[0]` has the type "web_search_2'),
        ({"messages": user({"type": "document", "source": {"type": "base64"}})}, "reads no PDFs"),
        ({"messages": user({"type": "tool_use"})}, '`messages[0].content[0]` has the type "tool_use"'),
        ({"mcp_servers": [{"name": "files"}]}, "`mcp_servers` is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, '"compact_20260112"'),
        ({"thinking": {"type": "enabled"}}, "`thinking.budget_tokens` must be an integer"),
        ({"max_tokens": 0}, "`max_tokens` must be >= 1"),
        ({"stop_sequences": ["a"] * 65}, "the number of `stop_sequences`"),
        ({"messages": None}, "messages: invalid type"),
    ],
)
def test_a_message_that_cannot_be_served_is_refused_by_name(server, fields, words):
    body = server.post("/v1/messages", 400, **{"messages": HI, "max_tokens": 9, "stream": True} | fields)
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert words in body["error"]["message"]


def test_a_chat_that_is_too_long_is_an_overflow_to_the_clients_that_handle_one(server):
    import litellm
    import pydantic_ai

    long = [{"role": "user", "content": "z" * CONTEXT}]
    for provider, base in [("openai", "/v1"), ("hosted_vllm", "/v1"), ("anthropic", "")]:
        with pytest.raises(litellm.ContextWindowExceededError):
            litellm.completion(f"{provider}/{MODEL}", long, api_base=server.url + base, api_key=KEY)
    for provider in ("openai-chat", "openai-responses", "anthropic"):
        with pytest.raises(pydantic_ai.exceptions.ModelContextWindowExceededError):
            asyncio.run(pydantic_ai.Agent(f"{provider}:{MODEL}").run(long[0]["content"]))

    text = server.post("/v1/chat/completions", 422, messages=long)["error"]
    assert f"exceeds the context window: `messages` must have at most {CONTEXT - 1} tokens. Given: 20" in text
    text = server.post("/v1/chat/completions", 422, messages=user({"type": "text", "text": "z" * 1900}), max_tokens=200)
    assert "`max_completion_tokens` asks for 200 more" in text["error"]
    assert server.post("/v1/messages/count_tokens", messages=long)["input_tokens"] > CONTEXT


@pytest.mark.parametrize(
    "header", [{"x-stainless-lang": "js"}, {"user-agent": "ai/5.0.0 ai-sdk/provider-utils/3.0.0"}], ids=["openai", "ai"]
)
def test_a_client_that_needs_an_error_object_gets_one_and_others_keep_the_string(server, header):
    body = {"prompt": "z" * CONTEXT}
    response = server.http.post("/v1/completions", json=body, headers=header)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (422, "validation")
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
    assert "`inputs` must have at most" in server.post("/v1/completions", 422, **body)["error"]


def test_each_api_takes_the_key_in_its_own_way(server):
    def post(route, **headers):
        return httpx.post(server.url + route, json={"messages": HI}, headers=headers, trust_env=False)

    assert post("/v1/messages", **{"x-api-key": KEY}).status_code == 200
    assert post("/v1/messages", **{"x-api-key": "other", "authorization": f"Bearer {KEY}"}).status_code == 200
    refused = post("/v1/messages", **{"x-api-key": KEY.upper()})
    assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")
    assert refused.headers["request-id"] == refused.headers["x-request-id"]
    refused = post("/v1/responses", **{"x-api-key": KEY})
    assert (refused.status_code, refused.json()["error"]["code"]) == (401, "invalid_api_key")
    refused = post("/v1/chat/completions")
    assert (refused.status_code, refused.json()["error_type"]) == (401, "unauthorized")


def test_a_full_server_and_a_lost_shard_raise_each_packages_own_errors(server, gpt, claude):
    """The last test, since the server ends with its shard."""
    import anthropic

    shard = server.shard
    shard.suspend()  # so that the two streams stay open
    with ExitStack() as stack:
        try:
            responses = stack.enter_context(gpt.responses.create(model=MODEL, input="Hi", stream=True))
            messages = stack.enter_context(claude.messages.create(model=MODEL, messages=HI, max_tokens=9, stream=True))
            with pytest.raises(openai.RateLimitError):
                gpt.responses.create(model=MODEL, input="Hi")
            with pytest.raises(anthropic.OverloadedError):
                claude.messages.create(model=MODEL, messages=HI, max_tokens=9)
        finally:
            shard.kill()
        with pytest.raises(openai.APIError, match="failed during generation"):
            list(responses)
        with pytest.raises(anthropic.APIStatusError, match=r"failed during generation.*api_error"):
            list(messages)
