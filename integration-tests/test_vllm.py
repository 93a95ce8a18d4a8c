"""A server that was started with vLLM's flags, and vLLM's routes and fields on it."""

import json
from importlib.metadata import version

import pytest
import torch

import tiny
from harness import SHARDLINE, Server, last_line, run
from shardline.checkpoint import config_files, rope
from shardline.checkpoint.config import read_config
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.source import locate

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 400}
THETA = {"rope_type": "default", "rope_theta": 500.0}
CHAT = [{"role": "user", "content": "the cat"}]
GREEDY = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
ROUTES = {
    "/v1/completions": {"prompt": "the cat", "max_tokens": 1},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
    "/v1/responses": {"input": "the cat", "max_output_tokens": 1},
    "/v1/messages": {"messages": CHAT, "max_tokens": 1},
}


@pytest.fixture(scope="module")
def model():
    """As the server's overrides make it."""
    return tiny.model(rope_parameters=THETA | YARN)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tiny.save(tiny.model(rope_parameters=THETA), tmp_path_factory.mktemp("model"))
    tiny.adapter(model, folder / "lora", target_modules=["q_proj"])
    (folder / "lora/generation_config.json").write_text('{"top_k": 50}')
    flags = ["--served-model-name", "first", "second", "--max-model-len", "0.7k", "--dtype", "auto", "-tp", 1]
    flags += ["--enable-lora", "--lora-modules", f"tuned={folder / 'lora'}", "--max_num_seqs", 4, "--enforce-eager"]
    flags += ["--hf-overrides", json.dumps({"rope_scaling": YARN}), "--override-generation-config.top_k", 1]
    flags += ["--chat-template", "{{ mood }}{{ enable_thinking }}" + tiny.TEMPLATE]
    flags += ["--default-chat-template-kwargs", '{"mood": "calm", "enable_thinking": false}']
    with Server(None, *flags, command=(SHARDLINE, "serve", folder), env={"VLLM_API_KEY": "secret"}) as running:
        assert running.http.post("/tokenize", json={"prompt": "a"}).status_code == 401
        running.http.headers["Authorization"] = "Bearer secret"
        yield running


def test_the_flags_take_effect_and_the_log_says_how(server, model):
    tiny.assert_matches(server, model, lengths=(3, 90))
    for line in ("--max-model-len is --max-total-tokens here", "--enable-lora has no effect", "INFO Connected"):
        assert line in server.log
    listed = [
        (entry["id"], entry["parent"], entry["max_model_len"]) for entry in server.http.get("/v1/models").json()["data"]
    ]
    assert listed == [("first", None, 700), ("second", None, 700), ("tuned", "first", 700)]
    assert server.http.get("/version").json() == {"version": version("shardline")}
    body = {"prompt": "the", "max_tokens": 8, "n": 4, "temperature": 5}
    for name in ("first", "tuned"):
        assert len({choice["text"] for choice in server.post("/v1/completions", **body, model=name)["choices"]}) == 1
    assert len({choice["text"] for choice in server.post("/v1/completions", **body, top_k=0)["choices"]}) > 1


@pytest.mark.parametrize("route", ROUTES)
def test_a_reply_names_what_answered_and_another_name_is_not_found(server, route):
    for given, named in [(None, "first"), ("second", "first"), ("tuned", "tuned")]:
        assert server.post(route, model=given, **ROUTES[route])["model"] == named
    assert server.post(route, model="first", adapter_id="tuned", **ROUTES[route])["model"] == "tuned"
    assert "tunde" in str(server.post(route, 404, model="tunde", stream=True, **ROUTES[route])["error"])


def test_a_requests_own_template_variables_and_thinking_win(server):
    def start(**fields):
        return server.post("/chat_tokenize", messages=CHAT, **fields)["templated_text"].partition("<|turn|>")[0]

    assert start() == "calmFalse"
    assert start(chat_template_kwargs={"mood": "glad"}, reasoning_effort="high") == "gladTrue"


def test_tokenize_and_detokenize_are_transformers(server):
    text, tokenizer = tiny.text(20) + "<|end|>", tiny.tokenizer()
    ids = tokenizer.encode(text)
    pieces = tokenizer.convert_ids_to_tokens(ids)
    expected = {"count": len(ids), "max_model_len": 700, "tokens": ids, "token_strs": pieces}
    assert server.post("/tokenize", model="first", prompt=text, return_token_strs=True) == expected
    assert server.post("/detokenize", tokens=ids) == {"prompt": text}
    chat = server.post("/tokenize", messages=CHAT, add_generation_prompt=False)
    assert tokenizer.decode(chat["tokens"]) == "calmFalse" + tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert "ends at 330" in server.post("/detokenize", 422, tokens=[331])["error"]
    assert "`chat_template`" in server.post("/tokenize", 422, messages=CHAT, chat_template="x")["error"]
    server.post("/tokenize", 404, model="tunde", prompt="a")
    server.post("/detokenize", 404, model="tunde", tokens=[5])


@pytest.mark.parametrize(
    ("route", "fields", "top_n"),
    [
        ("/v1/completions", {"prompt": tiny.text(70)}, 0),
        ("/v1/completions", {"prompt": tiny.text(9), "echo": True, "logprobs": 4}, 2),
        ("/v1/chat/completions", {"messages": CHAT}, 3),
    ],
)
@torch.no_grad()
def test_prompt_logprobs_and_their_ranks_are_transformers(server, model, route, fields, top_n):
    answer = server.post(route, prompt_logprobs=top_n, return_token_ids=True, **fields, **GREEDY)
    (choice,) = answer["choices"]
    ids, (first, *found) = choice["prompt_token_ids"], (answer if "messages" in fields else choice)["prompt_logprobs"]
    assert first is None
    for token, entries, row in zip(
        ids[1:], found, model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1), strict=True
    ):
        assert list(map(int, entries)) == list(dict.fromkeys([token, *row.topk(top_n).indices.tolist()]))
        for id_, entry in entries.items():
            logprob = row[int(id_)]
            assert entry["logprob"] == pytest.approx(logprob.item(), abs=1e-3)
            assert (row > logprob + 1e-4).sum() < entry["rank"] <= (row > logprob - 1e-4).sum()
            assert entry["decoded_token"] == tiny.tokenizer().decode(int(id_))
    if "echo" in fields:
        assert max(map(len, choice["logprobs"]["top_logprobs"][1 : len(ids)])) == 4


@pytest.mark.parametrize(
    "fields", [{"prompt_logprobs": 1, "stream": True}, {"prompt_logprobs": -1}, {"prompt_logprobs": 21}]
)
def test_prompt_logprobs_that_cannot_be_given_are_refused(server, fields):
    assert "`prompt_logprobs`" in server.post("/v1/completions", 422, prompt="the", **fields)["error"]


def config_with(folder, scratch, **options):
    source = locate(str(folder), None, None)
    staged = config_files.stage(config_files.fetch(source, False), scratch / "staged")
    return read_config(source, CheckpointOptions(str(folder), **options), staged)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "stated",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
        {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    ],
)
def test_an_override_of_rope_replaces_only_what_it_names_in_either_spelling(folder, tmp_path, stated, nested):
    tiny.edit_json(folder / "config.json", **stated)
    if nested:
        text = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": text}))
    for overrides, expected in [
        ({"rope_scaling": YARN}, ("yarn", 2, 500)),
        ({"rope_parameters": YARN}, ("yarn", 2, 500)),
        ({"rope_scaling": None}, ("default", None, 500)),
        ({"rope_theta": 9.0}, ("linear", 3, 9)),
    ]:
        config = config_with(folder, tmp_path, overrides=json.dumps(overrides | {"max_position_embeddings": 77}))
        found = rope.rope_parameters(config.text)[None]
        assert (found["rope_type"], found.get("factor"), found["rope_theta"], config.context.length) == (*expected, 77)


def test_dynamic_scaling_without_a_factor_lets_a_flag_ask_for_a_longer_context(folder, tmp_path):
    config = config_with(folder, tmp_path, rope_scaling="dynamic", rope_factor=1.0)
    assert (config.context.length, config.context.limit, config.rope_switch.follows_length) == (400, 6400, True)


def test_a_failed_start_names_the_flag_as_it_was_written(llama_folder):
    assert "--max-model-len 1024 is beyond" in last_line(run("inspect", llama_folder, "--max-model-len", "1K").stderr)
    assert "--max-modle-len" in last_line(run("serve", llama_folder, "--max-modle-len", 9).stderr)
