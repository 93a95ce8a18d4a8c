"""Reasoning and tool calls, from a model that is built to recite: each of its tokens decides the next."""

import json

import openai
import pytest
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

import tiny
from harness import Server

SCRIPTS = {
    "<1>": ["<think>", "\nHm", ", yes.\n</", "think>\n\n", "Four."],
    "<2>": ["Looking.\n<tool", '_call>\n{"name": "weather", "argum', 'ents": {"city": "Köln"}}\n</tool_call>\n<t'],
    "<3>": ["[TOOL_CALLS]", '[{"name": "weather", "arguments": {"city": "Köln"}}', ', {"name": "time"}]'],
    "<4>": ["<|python_tag|>", '{"name": "weather", "parameters": {"city": "Köln"}}', '; {"name": "time"}'],
    "<5>": ["Hello", " there!"],
    "<6><think>": ["Musing.", "</think>", "Done."],
    "<8>": ["One moment. @", "@weather city", ": 29200;;"],
    "<7>": ["<tool_call>\n<function=weather>", "<parameter=city>\n29", "200", "\n</parameter></function></tool_call>"],
}
SCRIPTS["<2>"].append('ool_call>\n{"name": "time", "arguments": {}}\n</tool_call>')
SPECIAL = ["[TOOL_CALLS]", "<|python_tag|>"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": CITY}},
    {"type": "function", "function": {"name": "time", "parameters": {"type": "object", "properties": {}}}},
]
TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}
{% for call in m.tool_calls %}{{ call.id }} {{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}
{{ m.tool_call_id }}<|end|>{% endfor %}{{ script }}"""


def tokenizer_for(scripts, special, template):
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(special)
    backend.add_tokens([token for cue, script in scripts.items() for token in (cue, *script) if token not in special])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


def save_reciter(scripts, tokenizer, folder, certainty=10):
    model = tiny.model(vocab_size=len(tokenizer), max_position_embeddings=1000)
    pairs = [pair for cue, script in scripts.items() for pair in zip([cue, *script], [*script, "</s>"], strict=True)]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        for axis, pair in enumerate(pairs):
            token, following = tokenizer.convert_tokens_to_ids(pair)
            model.model.embed_tokens.weight[token, axis], model.lm_head.weight[following, axis] = 1, certainty
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tokenizer_for(SCRIPTS, SPECIAL, TEMPLATE)
    calls = {"open_pattern": r"\s*@@(?P<name>\w+) ", "close": ";;", "content": "kv-lines", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "<|end|>", "fields": {"content": {}, "tool_calls": calls}}
    return tokenizer


@pytest.fixture(scope="module")
def server(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_reciter(SCRIPTS, tokenizer, folder)
    with Server(folder) as running:
        yield running


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    completions = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).chat.completions

    def ask(script, **more):
        more |= {"model": "x", "messages": [{"role": "user", "content": "?"}], "temperature": 0, "max_tokens": 20}
        more["extra_body"] = {"chat_template_kwargs": {"script": script}} | more.get("extra_body", {})
        if request.param == "whole":
            return completions.create(**more).choices[0]
        with completions.stream(**more) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    return ask


@pytest.mark.parametrize(
    ("script", "reasoning", "answer"), [("<1>", "Hm, yes.", "Four."), ("<6><think>", "Musing.", "Done.")]
)
def test_reasoning_is_kept_apart_whether_the_model_or_the_template_opens_it(ask, script, reasoning, answer):
    message = ask(script).message
    assert (message.reasoning_content, message.content) == (reasoning, answer)


def test_a_grammar_begins_after_reasoning_that_the_template_opened(ask):
    message = ask(
        "<6><think>", response_format={"type": "json_schema", "json_schema": {"schema": {"const": 42}}}
    ).message
    assert (message.reasoning_content, message.content) == ("Musing.", "42")


@pytest.mark.parametrize(("script", "content"), [("<2>", "Looking."), ("<3>", None), ("<4>", None)])
def test_hermes_mistral_and_llama_calls_are_found(ask, script, content):
    choice = ask(script, tools=TOOLS)
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert calls == [("weather", {"city": "Köln"}), ("time", {})]
    assert (choice.message.content, choice.finish_reason) == (content, "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert len(ask(script, tools=TOOLS, parallel_tool_calls=False).message.tool_calls) == 1


def test_a_greeting_is_plain_content_and_none_finds_no_calls(ask):
    choice = ask("<5>", tools=TOOLS, tool_choice="auto")
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("Hello there!", None, "stop")
    assert ask("<2>", tools=TOOLS, tool_choice="none").message.content == "".join(SCRIPTS["<2>"])


def test_xml_arguments_are_typed_by_the_schema(ask):
    message = ask("<7>", tools=TOOLS).message
    assert (message.role, message.tool_calls[0].function.arguments) == ("assistant", '{"city": "29200"}')


def test_the_checkpoints_response_template_is_read_as_in_transformers(ask, tokenizer):
    expected = tokenizer.parse_response("".join(SCRIPTS["<8>"]), prefix="", tools=TOOLS)
    message = ask("<8>", tools=TOOLS).message
    calls = [{"name": c.function.name, "arguments": json.loads(c.function.arguments)} for c in message.tool_calls]
    assert (message.content, calls) == (expected["content"], [call["function"] for call in expected["tool_calls"]])


def test_thoughts_come_before_a_constrained_answer_if_thinking_is_on(ask):
    answer = {"type": "json_schema", "json_schema": {"schema": {"const": 42}}}
    message = ask("<1>", response_format=answer, reasoning_effort="high").message
    assert (message.reasoning_content, message.content) == ("Hm, yes.", "42")


def test_what_ends_an_answer_does_not_end_the_thoughts(ask, tokenizer):
    choice = ask("<1>", stop=["yes", "\n", "ur"])
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm, yes.", "Fo")
    choice = ask("<6><think>", extra_body={"stop_token_ids": tokenizer.convert_tokens_to_ids(["Musing.", "Done."])})
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("Musing.", "", "stop")


@pytest.mark.parametrize(
    ("body", "reasoning", "tokens"),
    [({}, "Hm, yes.", 2), ({"thinking_token_budget": 1}, "Hm", 1), ({"thinking_token_budget": 0}, None, 0)],
)
def test_a_budget_closes_the_thoughts_and_usage_counts_them(server, body, reasoning, tokens):
    answer = post(server, "<1>", **body)
    message = answer["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, "Done." if body else "Four.")
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == tokens


def post(server, script, status=200, **body):
    body = {"messages": [{"role": "user", "content": "?"}], "max_tokens": 20, "seed": 0} | body
    return server.post("/v1/chat/completions", status, chat_template_kwargs={"script": script}, **body)


def test_a_field_that_would_change_the_answer_is_refused_and_an_unknown_one_is_logged_once(server):
    for name, value in [
        ("bad_words", ["Hello"]),
        ("chat_template", "Hi"),
        ("functions", [{"name": "a"}]),
        ("modalities", ["text", "audio"]),
    ]:
        assert f"`{name}` is not supported" in post(server, "<5>", 422, **{name: value})["error"]
    for _ in range(2):
        post(server, "<5>", colour="blue", user="ada", bad_words=[], modalities=["text"], best_of=1)
    assert [line.split('"')[1] for line in server.log.splitlines() if "unknown field" in line] == ["colour"]


def test_the_spellings_that_clients_send_are_accepted(server):
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "refusal", "refusal": "I cannot"}]
    messages = [*conversation("", "system")[:3], {"role": "tool", "tool_call_id": "abc", "content": None}]
    messages += [{"role": "assistant", "content": parts}, {"role": "user", "content": "?"}]
    answer = post(server, "<5>", messages=messages, stop="", top_p=0, logit_bias=[], return_token_ids=True)
    assert answer["choices"][0]["message"]["content"] == "Hello there!"
    assert "assistant: I cannot" in answer["choices"][0]["prompt_text"]


def test_allowed_tools_are_the_only_ones_called_though_all_are_shown(server):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "time"}}]}
    body = {"tools": TOOLS, "parallel_tool_calls": False, "return_token_ids": True, "max_tokens": 99, "seed": 0}
    (choice,) = post(server, "<5>", tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, **body)["choices"]
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["time"]
    assert "weather" in choice["prompt_text"]


def test_an_agents_next_turn_comes_from_the_prefix_cache(server):
    messages = [{"role": "user", "content": "Rain in Köln?"}]
    first = post(server, "<4>", messages=messages, tools=TOOLS, return_token_ids=True)["choices"][0]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "No"} for call in first["message"]["tool_calls"]]
    second = post(server, "<5>", messages=[*messages, first["message"], *results], tools=TOOLS)
    shared = len(first["prompt_token_ids"]) - 1  # all but the cue
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == shared // 32 * 32 > 0


def conversation(arguments, first_role):
    call = {"id": "abc", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": first_role, "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abc", "content": "None."},
    ]


def test_tools_calls_and_results_reach_the_template_as_in_transformers(server, tokenizer):
    sent = server.post("/chat_tokenize", messages=conversation('{"city": "Köln"}', "developer"), tools=TOOLS)
    expected = tokenizer.apply_chat_template(conversation({"city": "Köln"}, "system"), tools=TOOLS, tokenize=False)
    assert sent["templated_text"] == expected


def test_a_template_that_knows_no_tools_is_given_them_as_text(llama_folder):
    with Server(llama_folder) as server:
        body = {"messages": conversation('{"city": "Köln"}', "system"), "tools": TOOLS, "tool_prompt": "Use them."}
        text = server.post("/chat_tokenize", **body)["templated_text"]
    assert 'Rain?\n\nTools: [{"type":"function","function":{"name":"weather"' in text
    assert (
        '<tool_call>{"name": "weather", "arguments": {"city":"Köln"}}</tool_call><|end|>\n<|turn|>tool\nNone.' in text
    )
    assert "Use them." in text


CHANNELS = {
    "<1>": ["<|channel|>", "analysis", "<|message|>", "Let me see.", "<|end|>", "<|start|>"],
    "<2>": [" to=functions.weather<|channel|>commentary json<|message|>", '{"city": "Kö', 'ln"}', "<|call|>", "More"],
}
CHANNELS["<1>"] += ["assistant<|channel|>final<|message|>", "Blue."]
CHANNEL_TOKENS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|call|>"]
CHANNEL_TEMPLATE = """Effort: {{ reasoning_effort }} {{ tools | tojson if tools }}{% for m in messages %}
<|start|>{{ m.role }}{% if m.thinking %}
<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}
{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}
 to=functions.{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>
{%- else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}
{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}{{ script }}"""


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    """So unsure of its script that it keeps to it only through its generation config. It drafts, too."""
    folder, tokenizer = tmp_path_factory.mktemp("channels"), tokenizer_for(CHANNELS, CHANNEL_TOKENS, CHANNEL_TEMPLATE)
    model = save_reciter(CHANNELS, tokenizer, folder, certainty=0.1)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "top_p": 7, "eos_token_id": 1}))
    with Server(folder, "--logprobs-mode", "raw_logprobs", "--speculate", 2) as running:
        yield running, model


def test_channels_go_to_their_fields(channels):
    server, _ = channels
    assert [server.info[key] for key in ("tool_call_parser", "reasoning_parser")] == ["harmony"] * 2
    (choice,) = post(server, "<1>", reasoning_effort="high", return_token_ids=True)["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("Let me see.", "Blue.")
    assert choice["prompt_text"].startswith("Effort: high")
    assert "<|end|>" not in choice["text"]
    assert "reasoning_content" not in post(server, "<1>", reasoning_effort="none")["choices"][0]["message"]


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_strict_call_streams_in_the_models_own_syntax_and_ends_at_its_token(channels, tool_choice):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    body = {"messages": [{"role": "user", "content": "?"}], "chat_template_kwargs": {"script": "<2>"}}
    *chunks, _ = channels[0].events("/v1/chat/completions", tools=tools, tool_choice=tool_choice, stream=True, **body)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    pieces = [call["function"]["arguments"] for delta in deltas for call in delta["tool_calls"] or ()]
    assert (pieces, {delta["content"] for delta in deltas}) == (['{"city": "Kö', 'ln"}'], {None})
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"


def test_the_checkpoints_sampling_values_are_the_defaults_only_on_openais_routes(channels):
    server, _ = channels
    assert "from generation_config.json: top_k 1 " in server.log
    assert "invalid top_p 7" in server.log

    def complete(**body):
        return server.post("/v1/completions", prompt="<1>", max_tokens=4, seed=0, **body)["choices"][0]["text"]

    assert complete() == "analysisLet me see." != complete(top_k=-1)
    assert server.generate("<1>", do_sample=True, seed=0, max_new_tokens=4)["generated_text"] != complete()


def test_raw_logprobs_are_the_models_own(channels):
    server, model = channels
    body = {"top_p": 0.1, "temperature": 0.5, "top_logprobs": 5, "max_tokens": 1, "return_token_ids": True}
    (choice,) = post(server, "<1>", **body)["choices"]
    expected = model(torch.tensor([choice["prompt_token_ids"]])).logits[0, -1].log_softmax(-1).topk(5).values.tolist()
    (entry,) = choice["logprobs"]["content"]
    assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(expected, abs=1e-4)
    assert entry["logprob"] == pytest.approx(expected[0], abs=1e-4)
