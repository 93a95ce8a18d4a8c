"""Tokenizers and chat templates give transformers' ids and text."""

import json
import tempfile
from pathlib import Path

import pytest
import sentencepiece
from jinja2 import TemplateError
from transformers import AutoTokenizer

import tiny
from harness import Server, refusal
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.proto.shard_pb2 import DescribeRequest
from shardline.startup.planner import make_plan

TEXTS = [
    "the cat",
    " leading  and double spaces ",
    "中文 🦀 naïve\r\n\ttabs",
    "<s>the</s> cat<|endoftext|>",
    "e\u0301 12345",
]
MESSAGES = [
    {"role": "system", "content": "  be brief \n"},
    {"role": "user", "content": "what's <b>2 & 2</b>, \"o'neil\"? 中文 🦀"},
    {"role": "assistant", "content": "<think>hm</think>\n\nfour", "name": "bot"},
    {"role": "user", "content": "thanks a lot"},
]
DATA = {"z": [1, 2.5, 1e-7, 1e22, 3.0, True, None], "a": {"é<": "🦀\n'\"", "empty": [], "none": {}}}

# One template holds them all, and a request picks one by its number.
SNIPPETS = [
    "{{ messages[0].content.strip().title() }}|{{ messages[1].content.split() }}|{{ ''.split() }}{{ ''.split(',') }}",
    "{{ ' a  b c '.split(' ', maxsplit=2) }}{{ ' a  b c '.rsplit(None, 1) }}{{ 'a.b.c'.rsplit('.', 1) }}",
    "{{ messages[2].content.split('</think>')[-1].lstrip('\\n') }}{{ messages[1].content.startswith(('x', 'wh')) }}",
    "{{ messages[1].content | title }}|{{ messages[1].content.title() }}|{{ messages[0].content | trim | capitalize }}",
    "{{ data | tojson }}{{ messages | tojson(indent=2) }}{{ data | tojson(indent=0) }}",
    "{{ data | tojson(ensure_ascii=True, sort_keys=True, separators=(',', ':')) }}",
    "{% for key, value in data.items() %}{{ key }}={{ value is mapping }} {% endfor %}{{ data.get('q', 'unset') }}",
    "{{ data.a.copy() }} {{ true }} {{ none }} {{ 7 / 2 }} {{ 7 // 2 }} {{ ['a', 1, none] | string }}",
    "{{ strftime_now('%Y') | length }} {{ strftime_now('%d %b %Y').split() | length }}",
    "{% for m in messages %}\n    {% if m.role == 'system' %}\n{% continue %}\n    {% endif %}\n  {{ m.role }}\n"
    "    {% if loop.index0 == 2 %}{% break %}{% endif %}\n{% endfor %}\n",
    "{% for m in messages %}{% if m.role == 'assistant' %}\n{%- generation -%} {{ m.content }}{% endgeneration %}\n"
    "{% endif %}{% endfor %}",
    "{% set ns = namespace(last=-1) %}{% for m in messages[::-1] %}{% if m.name is defined %}"
    "{% set ns.last = loop.revindex %}{% endif %}{% endfor %}{{ ns.last }}",
    "{{ messages | selectattr('role', 'equalto', 'user') | list | length }}{{ messages[3].content | wordcount }}",
    "{{ bos_token }}{{ eos_token }}{{ unk_token }}{{ add_generation_prompt }}{{ nothing is defined }}",
    "{% for x in [tools, 'a', data, [1], 3] %}{{ x is none }}{{ x is iterable }}{{ x is sequence }} {% endfor %}",
    "{% macro tag(name, end=false) %}<{{ '/' if end }}{{ name | upper }}>{% endmacro %}{{ tag('a') ~ tag('b', true) }}",
    "{{ messages[3].content.replace('a', 'b', 1).removeprefix('th').removesuffix('t') }}{{ '7'.zfill(3) }}",
    "{{ 'a=b=c'.partition('=') }}{{ 'a=b=c'.rpartition('=')[2] }}{{ 'b字b'.find('b', 1) }}{{ [4, 5].index(5) }}",
]
RAISING = "{{ raise_exception('Roles must alternate') }}"


def test_templates_render_as_in_transformers(folder):
    branches = [
        f"{{% if case == {number} %}}{snippet}{{% endif %}}" for number, snippet in enumerate([*SNIPPETS, RAISING])
    ]
    (folder / "chat_template.jinja").write_text(
        "".join(branches) + "{% if case == -1 %}" + tiny.TEMPLATE + "{% endif %}"
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def theirs(case, messages=MESSAGES, **options):
        return tokenizer.apply_chat_template(messages, tokenize=False, case=case, data=DATA, **options)

    with Server(folder) as server:

        def ours(case, messages=MESSAGES):
            body = {"messages": messages, "chat_template_kwargs": {"case": case, "data": DATA}}
            answer = server.http.post("/chat_tokenize", json=body).json()
            return answer.get("templated_text", answer)

        cases = range(-1, len(SNIPPETS))
        assert [ours(case) for case in cases] == [theirs(case, add_generation_prompt=True) for case in cases]
        assert ours(-1, MESSAGES[:3]) == theirs(-1, MESSAGES[:3], continue_final_message=True)

        with pytest.raises(TemplateError, match="Roles must alternate"):
            theirs(len(SNIPPETS))
        error = server.post(
            "/v1/chat/completions", 422, messages=MESSAGES, chat_template_kwargs={"case": len(SNIPPETS)}
        )
        assert (error["error_type"], "Roles must alternate" in error["error"]) == ("template_error", True)


def write_template(folder, place, template):
    if place == "chat_template.jinja":
        (folder / place).write_text(template)
    elif place == "chat_template.json":
        (folder / place).write_text(json.dumps({"chat_template": template}))
    else:
        named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": template}]
        tiny.edit_json(folder / "tokenizer_config.json", chat_template=named if place == "a list" else template)


@pytest.mark.parametrize(
    "places",
    [
        ["chat_template.jinja"],
        ["chat_template.json"],
        ["tokenizer_config.json"],
        ["a list"],
        ["chat_template.jinja", "tokenizer_config.json", "chat_template.json"],
        ["tokenizer_config.json", "chat_template.json"],
    ],
    ids=", ".join,
)
def test_a_template_is_found_with_transformers_precedence(places, folder):
    (folder / "chat_template.jinja").unlink()
    for place in places:
        write_template(folder, place, f"from {place}")
    with tempfile.TemporaryDirectory() as scratch:
        description, _ = make_plan(
            CheckpointOptions(str(folder)), DeviceOptions(cpu_threads=1), Path(scratch), DescribeRequest()
        )
    assert description.text.chat_templates["default"] == f"from {places[0]}"
    if places != ["chat_template.json"]:  # which only processors read
        assert AutoTokenizer.from_pretrained(folder).get_chat_template() == f"from {places[0]}"


def only_sentencepiece(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(tiny.text(20, seed) for seed in range(200)),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=325,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    )
    (folder / "tokenizer.json").unlink()


def only_vocabulary_and_merges(folder):
    tiny.tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    (folder / "tokenizer.json").unlink()


def overridden_and_truncating(folder):
    """The class has its own normalizer and splitting, whatever tokenizer.json says."""
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    tiny.edit_json(folder / "tokenizer.json", truncation=truncation)


@pytest.mark.parametrize("change", [only_sentencepiece, only_vocabulary_and_merges, overridden_and_truncating])
def test_the_routers_ids_and_text_are_autotokenizers(change, folder):
    change(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with Server(folder) as server:
        assert [server.token_ids(text) for text in TEXTS] == [tokenizer.encode(text) for text in TEXTS]
        assert len(server.token_ids(TEXTS[2])) > 5
        tiny.assert_matches(server, tiny.load(folder), lengths=[20])


def test_the_tokenizer_and_the_template_can_come_from_elsewhere(folder, llama_folder, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    assert "has no tokenizer" in refusal(folder)
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbfmine:\r\n{{ messages[-1].content }}")
    with Server(folder, "--tokenizer", llama_folder, "--chat-template", tmp_path / "mine.jinja") as server:
        assert server.token_ids("the cat") == tiny.tokenizer().encode("the cat")
        assert server.post("/chat_tokenize", messages=MESSAGES)["templated_text"] == "mine:\nthanks a lot"


def test_chat_stops_at_the_end_of_turn_without_a_generation_config(tmp_path):
    model, end = tiny.model("phi"), tiny.tokenizer().convert_tokens_to_ids("<|end|>")
    model.lm_head.bias.data[end] = 100
    (tiny.save(model, tmp_path) / "generation_config.json").unlink()
    with Server(tmp_path) as server:
        answer = server.post("/v1/chat/completions", messages=MESSAGES, temperature=0)
        choice = answer["choices"][0]
        assert (choice["finish_reason"], choice["message"]["content"], answer["usage"]["completion_tokens"]) == (
            "stop",
            "",
            1,
        )
        assert server.generate("the", max_new_tokens=3)["details"]["finish_reason"] == "length"
