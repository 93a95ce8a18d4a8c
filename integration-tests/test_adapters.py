"""Whatever peft saves gives peft's answer."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from harness import Server, last_line, refusal, run, wait_for

ALL = {"target_modules": "all-linear"}
KINDS = {
    "all-linear": ALL,
    "regex": {"target_modules": r".*layers\.[02]\.(self_attn\.k|mlp\.up)_proj", "safetensors": False},
    "patterns": ALL | {"rank_pattern": {"v_proj": 3, "layers.1.mlp.down_proj": 18}, "alpha_pattern": {"1.*q_proj": 30}},
    "rslora": ALL | {"use_rslora": True, "r": 16},
    "dora": {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
    "saved": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "embed_tokens", "norm", "k_proj"]},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": list(range(10, 300, 2))},
    "new-embedding": {"target_modules": ["embed_tokens"], "retrain_embedding": True},
    "some-layers": {"target_modules": ["gate_proj", "v_proj"], "layers_to_transform": [1]},
    "biases": {"target_modules": ["q_proj", "up_proj"], "bias": "all", "lora_bias": True},
}


def matches_all_at_once(server, models):
    """First requests too, and /health answers meanwhile."""
    prompt = tiny.text(50)

    def ask(name):
        return server.generate(prompt, adapter_id=name, max_new_tokens=8, top_n_tokens=5)

    with ThreadPoolExecutor(len(models)) as pool:
        together = pool.map(ask, models)
        assert server.http.get("/health").status_code == 200
        together = list(together)
    for name, model in models.items():
        tiny.assert_matches(server, model, lengths=(3, 50), new_tokens=4, adapter_id=name)
    assert len({str(answer) for answer in together}) == len(models)
    return together, [ask(name) for name in models]


def adapters(model, folder, kinds):
    models = {name: tiny.adapter(model, folder / name, **settings) for name, settings in kinds.items()}
    return {None: model} | models, ("--lora-adapters", ",".join(f"{name}={folder / name}" for name in models))


@pytest.mark.parametrize("flags", [(), ("--disable-custom-kernels",)], ids=["cpu", "reference"])
def test_every_kind_matches_and_shares_steps_with_the_others(flags, tmp_path):
    model = tiny.model("qwen3", head_dim=14, attention_bias=True, tie_word_embeddings=bool(flags))
    models, listed = adapters(model, tmp_path, KINDS)
    with Server(tiny.save(model, tmp_path / "base"), *listed, *flags, *tiny.SMALL_CHUNKS) as server:
        together, alone = matches_all_at_once(server, models)
        assert flags or together == alone


@pytest.mark.parametrize(
    ("model_type", "settings", "kinds"),
    [
        (
            "gpt2",  # fused, and stored the other way round
            {"num_key_value_heads": ..., "intermediate_size": ...},
            {
                "a": {"target_modules": ["c_attn", "wpe"], "modules_to_save": ["c_fc", "ln_2"]},
                "b": ALL | {"use_dora": True},
            },
        ),
        (
            "gemma2",
            {"head_dim": 14},
            {name: KINDS[name] for name in ("embeddings", "saved", "tokens", "new-embedding")},
        ),
        ("olmo2", {"attention_bias": True, "tie_word_embeddings": True}, KINDS),
    ],
)
def test_other_layouts_and_the_fallback_match(model_type, settings, kinds, tmp_path):
    model = tiny.model(model_type, **settings)
    models, listed = adapters(model, tmp_path, kinds)
    with Server(tiny.save(model, tmp_path / "base"), *listed, *tiny.SMALL_CHUNKS) as server:
        matches_all_at_once(server, models)


def test_a_bare_path_is_its_id_offline_and_an_unknown_id_lists_the_known(llama_folder, tmp_path):
    checkpoint = tmp_path / "checkpoint-10"
    model = tiny.adapter(tiny.load(llama_folder), checkpoint, **ALL)
    torch.save({"state": object}, checkpoint / "optimizer.pt")
    with Server(llama_folder, env={"LORA_ADAPTERS": str(checkpoint), "HF_HUB_OFFLINE": "1"}) as server:
        tiny.assert_matches(server, model, lengths=[9], adapter_id=str(checkpoint))
        assert [entry["id"] for entry in server.http.get("/v1/models").json()["data"]] == [
            str(llama_folder),
            str(checkpoint),
        ]
        for name, adapter in [(str(checkpoint), str(checkpoint)), ("tgi", None)]:
            chosen = server.post("/v1/completions", model=name, prompt="the", max_tokens=9, temperature=0)["choices"][0]
            assert chosen["text"] == server.generate("the", adapter_id=adapter, max_new_tokens=9)["generated_text"]
        assert server.post("/v1/completions", model="tunde", prompt="the", max_tokens=1)["model"] == str(llama_folder)
        assert (server.log.count("unknown model"), f'"tunde", and "{llama_folder}" answers' in server.log) == (1, True)
        error = server.post("/generate", 422, inputs="the", parameters={"adapter_id": "other"})["error"]
        assert f'no adapter "other". Known: ["{checkpoint}"]' in error
        assert "--enable-adapter-api" in server.post("/v1/unload_lora_adapter", 422, lora_name=str(checkpoint))["error"]


def spoiled(source, folder, change=None, **config):
    shutil.copytree(source, folder)
    tensors = {name: value.clone() for name, value in load_file(source / "adapter_model.safetensors").items()}
    save_file(change(tensors) if change else tensors, folder / "adapter_model.safetensors")
    tiny.edit_json(folder / "adapter_config.json", **config)
    return folder


def test_an_adapter_that_does_not_fit_stops_the_start_and_inspect_knows(llama_folder, tmp_path):
    tiny.adapter(tiny.model(intermediate_size=80), tmp_path, target_modules=["up_proj"], layers_to_transform=[0])
    line = refusal(llama_folder, "--lora-adapters", tmp_path)
    assert "layers.0.mlp.up_proj.lora_B.weight is [80, 5] where [74, 5] is expected" in line
    assert last_line(run("inspect", llama_folder, "--lora-adapters", tmp_path).stderr) == line


def test_adapters_come_and_go_while_serving(tmp_path):
    model = tiny.model("mistral", max_position_embeddings=10**6, sliding_window=40)
    models, _ = adapters(model, tmp_path, {"a": ALL, "b": ALL | {"seed": 1}})
    flags = ("--enable-adapter-api", "--api-key", "key", "--max-adapter-memory", 0)
    with Server(tiny.save(model, tmp_path / "base"), *flags) as server, ThreadPoolExecutor() as pool:

        def load(name, folder, status=200):
            return server.post("/v1/load_lora_adapter", status, lora_name=name, lora_path=str(folder))

        assert server.http.post("/v1/load_lora_adapter", json={}).status_code == 401
        server.http.headers["Authorization"] = "Bearer key"
        load("a", tmp_path / "a")
        load("b", tmp_path / "b")
        assert "not in use" in load("a", tmp_path / "b", 422)["error"]

        # With no memory to keep both, each evicts the other and comes back on use.
        loads = server.metric("shardline_adapter_loads_total")
        matches_all_at_once(server, models)
        assert server.metric("shardline_adapter_loads_total") >= loads + 3

        first = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
        faults = [
            (lambda t: t | {first.replace("up_proj", "w3"): t[first].clone()}, {}, "w3.lora_A.weight matches nothing"),
            (lambda t: {n: v for n, v in t.items() if n != first}, {}, "0.mlp.up_proj.lora_B.weight is empty, lacks"),
            (None, {"peft_type": "IA3"}, "only LORA"),
            (None, {"init_lora_weights": "pissa"}, "change the base weights"),
        ]
        for number, (change, config, cause) in enumerate(faults):
            assert cause in load("bad", spoiled(tmp_path / "a", tmp_path / str(number), change, **config), 422)["error"]

        long = pool.submit(server.post, "/v1/completions", model="a", prompt="the", max_tokens=3000, ignore_eos=True)
        wait_for(lambda: server.metric("tgi_batch_current_size") == 1, "the request to run")
        successes = server.metric("tgi_request_success")
        server.post("/v1/unload_lora_adapter", lora_name="a")
        assert server.metric("tgi_request_success") == successes + 1, "the unload waits for its request"
        assert long.result()["usage"]["completion_tokens"] == 3000
        assert 'Known: ["b"]' in server.post("/generate", 422, inputs="the", parameters={"adapter_id": "a"})["error"]

        assert "no adapter" in server.post("/v1/completions", 422, model="a", prompt="the")["error"]

        # The same name for other content must not find the old one's prefixes.
        load("a", tmp_path / "b")
        tiny.assert_matches(server, models["b"], lengths=[50], adapter_id="a")
