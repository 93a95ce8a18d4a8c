"""A trainer's view of a running server: its adapters' own tokens, pauses, and new weights under load."""

import copy
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import tiny
from harness import Server, is_gone, last_line, wait_for
from test_trainer_folders import ALL, SAVED, resized

TEMPLATE = "{% for m in messages %}<ask>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<done>{% endif %}"
QUESTION = [{"role": "user", "content": "the cat"}]
LONG = {"prompt": "the", "ignore_eos": True, "temperature": 0}


def base_model(scale=1):
    model = tiny.model("mistral", vocab_size=len(tiny.tokenizer()), max_position_embeddings=10**6, sliding_window=40)
    model.model.norm.weight.data *= scale
    return model


def adapter_with_tokens(base, folder):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["<ask>"])
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = TEMPLATE
    model = tiny.adapter(resized(base, len(tokenizer)), folder, **SAVED)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    return model, tokenizer


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The last two tests swap the weights, and then end the server."""
    folder, base = tmp_path_factory.mktemp("run"), base_model()
    flags = ("--enable-adapter-api", "--api-key", "key", "--max-concurrent-requests", 8, "--max-shard-restarts", 1)
    flags += ("--speculate", 0)  # or a greedy stream, which repeats itself, might end before it is paused
    with Server(tiny.save(base, folder / "base"), *flags) as server, ThreadPoolExecutor(16) as pool:
        server.http.headers["Authorization"] = "Bearer key"
        yield SimpleNamespace(server=server, folder=folder, base=base, pool=pool)


def load(server, name, folder, status=200, **more):
    return server.post("/v1/load_lora_adapter", status, lora_name=name, lora_path=str(folder), **more)


def complete(server, **body):
    return server.post("/v1/completions", **{"prompt": tiny.text(30), "max_tokens": 6, "temperature": 0} | body)


def logprobs(server, **body):
    return tuple(complete(server, logprobs=0, ignore_eos=True, **body)["choices"][0]["logprobs"]["token_logprobs"])


def assert_speaks_with_own_tokens(server, model, tokenizer, /, **named):
    ask, done = tokenizer.convert_tokens_to_ids(["<ask>", "<done>"])
    chat = {"messages": QUESTION, "max_tokens": 4, "return_token_ids": True} | named
    reply = server.post("/v1/chat/completions", **chat, logit_bias={ask: 100}, logprobs=True, top_logprobs=1)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert reply["prompt_token_ids"] == prompt
    assert reply["choices"][0]["message"]["content"] == "<ask>" * 4
    assert reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["token"] == "<ask>"
    assert server.post("/v1/chat/completions", **chat, logit_bias={done: 100})["choices"][0]["token_ids"] == [done]
    forced = complete(server, guided_regex="<ask>", logit_bias={ask: 100}, return_token_ids=True, **named)["choices"][0]
    assert (forced["text"], forced["token_ids"][0]) == ("<ask>", ask)

    # Its generation_config.json leaves one token to sample from.
    sampled = server.post("/v1/completions", prompt=prompt, max_tokens=1, logprobs=0, **named)["choices"][0]
    assert sampled["logprobs"]["token_logprobs"] == [0]
    scored = complete(server, prompt=prompt, echo=True, logprobs=0, max_tokens=0, **named)["choices"][0]
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    assert scored["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)
    assert scored["text"] == "<ask>the cat<done>"


def test_an_adapter_has_its_own_tokens_template_and_ending_and_the_base_none_of_them(run):
    server, size = run.server, run.base.config.vocab_size
    model, tokenizer = adapter_with_tokens(run.base, run.folder / "tokens")
    load(server, "tokens", run.folder / "tokens")
    flat = {"temperature": 50, "max_tokens": 400, "n": 8, "ignore_eos": True, "return_token_ids": True, "seed": 0}
    beside = run.pool.submit(complete, server, **flat)
    assert_speaks_with_own_tokens(server, model, tokenizer, model="tokens")
    assert max(max(choice["token_ids"]) for choice in beside.result()["choices"]) == size - 1
    for named in ({"model": "tokens"}, {"adapter_id": "tokens"}):
        assert server.post("/tokenize", **named, prompt="<ask>")["tokens"] == [size]
        assert server.post("/detokenize", **named, tokens=[size])["prompt"] == "<ask>"
        assert server.post("/chat_tokenize", **named, messages=QUESTION)["templated_text"] == "<ask>the cat<done>"
    assert len(server.token_ids("<ask>")) > 1
    assert f"ends at {size - 1}" in server.post("/v1/completions", 422, prompt=[size])["error"]


def test_a_trainers_batch_queues_and_its_routes_need_the_key(run):
    server, prompts = run.server, [[4 + index, 5] for index in range(100)]
    choices = complete(server, prompt=prompts, n=3, max_tokens=2, temperature=1, return_token_ids=True)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices[::3]] == prompts
    config = server.http.get("/server_info", params={"config_format": "json"}).json()["vllm_config"]
    assert (config["model_config"]["dtype"], config["model_config"]["logprobs_mode"]) == (
        "torch.float32",
        "processed_logprobs",
    )
    assert "/update_weights_from_disk" in server.post("/init_weight_transfer_engine", 422)["error"]
    assert "mode" in server.post("/pause?mode=nap", 422)["error"]
    for method, route in [("GET", "/server_info"), ("POST", "/pause"), ("POST", "/update_weights_from_disk")]:
        assert server.http.request(method, route, headers={"Authorization": "Bearer other"}).status_code == 401


def test_a_reset_or_another_salt_finds_no_cached_prefix(run):
    def cached(**more):
        return (
            complete(run.server, prompt=tiny.text(30, 5) * 2, **more)["usage"]["prompt_tokens_details"]["cached_tokens"]
            > 0
        )

    assert [cached(), cached(), cached(cache_salt="v1"), cached(cache_salt="v1")] == [False, True, False, True]
    assert run.server.post("/reset_prefix_cache") == {"success": True}
    assert [cached(), cached()] == [False, True]


@pytest.mark.parametrize("mode", ["wait", "keep", "abort"])
def test_a_pause_holds_new_requests_and_deals_with_open_ones_as_asked(run, mode):
    server = run.server
    stream = server.events("/v1/completions", **LONG, max_tokens=2000, stream=True)
    next(stream)
    server.post(f"/pause?mode={mode}&clear_cache=False")
    assert server.metric("tgi_batch_current_size") == (mode == "keep")
    steps = server.metric('tgi_batch_inference_count{method="decode"}')
    held = run.pool.submit(complete, server)
    wait_for(lambda: server.metric("tgi_queue_size") == 1, "the new request")
    assert server.http.get("/is_paused").json() == {"is_paused": True}
    assert server.metric('tgi_batch_inference_count{method="decode"}') == steps > 0
    server.post("/resume")
    assert held.result()["choices"]
    *rest, _ = stream
    assert "aborted by /pause" in rest[-1]["error"]["message"] if mode == "abort" else len(rest) == 1999


def test_an_adapter_as_the_model_answers_every_request_and_can_be_replaced(tmp_path):
    base, out = base_model(), tmp_path / "out"
    model, tokenizer = adapter_with_tokens(base, out / "checkpoint-20")
    plain = tiny.adapter(base, out / "checkpoint-3", **ALL)
    flags = ("--base-model", tiny.save(base, tmp_path / "base"), "--lora-adapters", f"early={out}@checkpoint-3")
    with Server(out, *flags, "--enable-adapter-api", "--max-added-tokens", 0, "--num-shard", 2) as server:
        assert "Using checkpoint-20" in server.log
        assert [entry["id"] for entry in server.http.get("/v1/models").json()["data"]] == [str(out), "early"]
        assert_speaks_with_own_tokens(server, model, tokenizer)
        tiny.assert_matches(server, plain, lengths=[9], adapter_id="early")
        assert len(server.post("/tokenize", model="early", prompt="<ask>")["tokens"]) > 1
        assert "load_inplace" in load(server, str(out), out / "checkpoint-3", 422)["error"]
        load(server, str(out), out / "checkpoint-3", load_inplace=True)
        tiny.assert_matches(server, plain, lengths=[9])
        shutil.rmtree(out / "checkpoint-20")
        (shard := server.shard).kill()
        wait_for(lambda: is_gone(shard), "the shard's end")
        tiny.assert_matches(server, plain, lengths=[9])


def test_no_request_fails_or_mixes_versions_across_swaps_of_an_adapter_and_of_the_weights(run):
    server, folder = run.server, run.folder
    known, answers, progress = set(), [], threading.Semaphore(0)

    def note_version():
        known.update((logprobs(server), logprobs(server, model="policy")))

    def ask(index):
        progress.acquire()
        return logprobs(server, **({"model": "policy"} if index % 4 else {}))

    def under_load(change):
        """The next 25 requests are sent around it, and go on for as long as it takes."""
        batch = [run.pool.submit(ask, index) for index in range(25)]
        with ThreadPoolExecutor(1) as own:
            changed = own.submit(change)
            for _ in batch:
                progress.release()
            while not changed.done():
                answers.append(logprobs(server, model="policy", max_tokens=6))
                assert server.http.get("/health").status_code == 200
                threading.Event().wait(0.05)
        answers.extend(future.result() for future in batch)
        note_version()
        return changed.result()

    def swap_adapter(seed):
        tiny.adapter(run.base, folder / "policy", seed=seed, **ALL)  # over the one that is being served
        under_load(lambda: load(server, "policy", folder / "policy", load_inplace=True))

    def swap_weights(path, status=200):
        return under_load(lambda: server.post("/update_weights_from_disk", status, model_path=str(path)))

    tiny.adapter(run.base, folder / "policy", **ALL)
    load(server, "policy", folder / "policy")
    note_version()
    for seed in (1, 2, 3):
        swap_adapter(seed)

    # As trainers save it: in another dtype, in a checkpoint-N, and with no tokenizer.
    newer = base_model(scale=0.5).to(torch.bfloat16)
    newer.save_pretrained(folder / "out/checkpoint-1")
    expected = complete(server, **LONG, max_tokens=300, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"]
    frozen = server.events("/v1/completions", **LONG, max_tokens=300, logprobs=0, stream=True)
    chunks = [next(frozen)]
    server.post("/pause?mode=keep")
    queued = run.pool.submit(logprobs, server)
    swapped = server.post("/update_weights_from_disk", model_path=str(folder / "out"))
    assert (swapped["revision"], swapped["weight_version"], queued.done()) == ("checkpoint-1", 1, False)
    server.post("/resume")
    chunks += [*frozen][:-1]
    assert [chunk["choices"][0]["logprobs"]["token_logprobs"][0] for chunk in chunks] == expected
    assert queued.result() not in known
    tiny.assert_matches(server, tiny.load(folder / "out/checkpoint-1"), lengths=[9])
    note_version()
    assert queued.result() in known

    swap_adapter(4)
    tiny.model("mistral", vocab_size=run.base.config.vocab_size, max_position_embeddings=10**6).save_pretrained(
        folder / "unfit"
    )
    assert "does not fit the model that is being served" in swap_weights(folder / "unfit", 422)["error"]
    swap_weights(tiny.save(base_model(scale=2), folder / "final"))
    swap_adapter(5)
    swap_adapter(6)
    assert len(known) == 3 + 9, "three bases, and the adapter on them in nine ways"
    assert len(answers) >= 200
    assert set(answers) <= known
    assert server.metric("shardline_shard_restarts_total") == 0


def test_a_restart_serves_the_same_weights_and_adapters_or_says_that_it_cannot(run):
    server, folder = run.server, run.folder
    served = server.http.get("/server_info").json()["vllm_config"]["model_config"]["model"]
    for name in ("kept", "changed"):
        tiny.adapter(run.base, folder / name, **ALL)
        load(server, name, folder / name)
    before = logprobs(server), logprobs(server, model="kept")
    tiny.adapter(run.base, folder / "changed", seed=1, **ALL)
    (shard := server.shard).kill()
    wait_for(lambda: is_gone(shard), "the shard's end")
    assert (logprobs(server), logprobs(server, model="kept")) == before
    assert (
        "have changed since it was registered"
        in server.post("/v1/completions", 424, model="changed", prompt="a")["error"]
    )

    stream = server.events("/v1/completions", **LONG, max_tokens=10**5, stream=True)
    next(stream)
    shutil.copy(tiny.save(base_model(scale=3), folder / "other") / "model.safetensors", served)
    server.shard.kill()
    assert "have changed on disk" in [*stream][-2]["error"]["message"]
    assert server.process.wait() == 1
    assert f"The weights of {served} have changed on disk" in last_line(server.log)
