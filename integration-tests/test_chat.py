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


@pytest.fixture(scope="module")
def tokenizer():
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([token for cue, script in SCRIPTS.items() for token in (cue, *script) if token not in SPECIAL])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def server(tokenizer, tmp_path_factory):
    model = tiny.model(vocab_size=len(tokenizer), max_position_embeddings=1000)
    pairs = [pair for cue, script in SCRIPTS.items() for pair in zip([cue, *script], [*script, "</s>"], strict=True)]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        for axis, pair in enumerate(pairs):
            token, following = tokenizer.convert_tokens_to_ids(pair)
            model.model.embed_tokens.weight[token, axis], model.lm_head.weight[following, axis] = 1, 10
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with Server(folder) as running:
        yield running


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    completions = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).chat.completions

    def ask(script, **more):
        more |= {"model": "x", "messages": [{"role": "user", "content": "?"}], "temperature": 0, "max_tokens": 20}
        more["extra_body"] = {"chat_template_kwargs": {"script": script}}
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
