"""Decoders without a native family run through transformers, on the paged KV cache or on their own."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import in_process
import model_types
import tiny
import tiny_types
from harness import Server, refusal
from shardline.models.transformers_backend.page_layout import PageLayout
from shardline.startup import cache, resolver

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 5, "long_factor": [2, 3, 5, 7, 9], "factor": 4.0}

ARCHITECTURES = {
    "mixtral": EXPERTS | {"sliding_window": 21},
    "gpt_oss": EXPERTS | {"head_dim": 14, "sliding_window": 21},  # attention sinks
    "deepseek_v3": {  # keys and values of different sizes
        "num_key_value_heads": 6,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 22,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 18,
        "kv_lora_rank": 14,
        "qk_nope_head_dim": 10,
        "qk_rope_head_dim": 6,
        "v_head_dim": 9,
    },
    "llama4_text": EXPERTS
    | {
        "head_dim": 10,
        "intermediate_size_mlp": 74,
        "attention_chunk_size": 45,
        "floor_scale": 16,
        "no_rope_layers": [1, 0, 1],
    },
    "gpt_neox": {"num_key_value_heads": ..., "rotary_pct": 0.4},
    "gpt_bigcode": {"num_key_value_heads": ..., "intermediate_size": ...},  # learned positions
    "llama": {"hidden_act": "tanh"},  # a native family's variant that the native decoder lacks
}

REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

open({mark!r}, "w").close()

class HomemadeConfig(LlamaConfig):
    model_type = "homemade"

class HomemadeModel(LlamaForCausalLM):
    config_class = HomemadeConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, hidden: {change})
"""


@pytest.fixture
def never_native(monkeypatch):
    monkeypatch.setattr(resolver, "native_spec", lambda config: None)
    monkeypatch.setattr(cache, "entry_path", lambda files, options: None)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_an_architecture_matches_on_the_paged_cache(model_type, never_native, tmp_path):
    model = tiny.model(model_type, **ARCHITECTURES[model_type])
    shard = in_process.assert_matches(tiny.save(model, tmp_path), model)
    assert model_types.path_of(shard) == model_types.PAGED
    assert shard.model.backend.startswith("cpu")


@pytest.mark.parametrize(
    ("model_type", "path"),
    [
        ("bloom", model_types.STATES),
        ("deepseek_v32", model_types.STATES),  # sparse attention, which a short probe cannot tell from dense
        ("roberta", model_types.STATES),  # an encoder's class as a decoder, with positions of its own
        ("rwkv", model_types.STATES),  # it rescales its weights in place
        ("mamba", model_types.BY_TOKEN),
        ("recurrent_gemma", model_types.RECOMPUTED),  # its state is in its modules
        ("xlnet", model_types.REFUSED),
    ],
)
def test_the_probe_finds_a_way_that_is_right_or_refuses(model_type, path):
    def build(model_type, folder):
        return tiny_types.build(model_type, folder, **({"rescale_every": 2} if model_type == "rwkv" else {}))

    outcome, remark = model_types.try_type(model_type, build)
    assert outcome == path, remark
    assert path != model_types.REFUSED or "is not causal" in remark


@pytest.mark.parametrize("model_type", ["bart", "roberta"])
def test_wrong_positions_are_found_even_where_they_matter_less_than_rounding_may(model_type, tmp_path):
    model = tiny_types.build(model_type, tmp_path)
    for name, parameter in model.named_parameters():
        parameter.data *= 0.05 if "position" in name else 1
    shard = in_process.InProcess(tiny.save(model, tmp_path), dtype="bfloat16")
    assert model_types.path_of(shard) == model_types.STATES
    assert model_types.largest_error(shard, model, model_types.prompts_of(model_types.SEEDS[0])) < 0.08


def test_a_vision_checkpoint_serves_text_and_its_windows_have_their_own_pages(tmp_path, monkeypatch):
    monkeypatch.setattr("shardline.startup.resolver.native_spec", lambda _: None)
    model = tiny_types.build("gemma4", tmp_path)
    shard = in_process.assert_matches(tmp_path, model)
    assert shard.model.vision.image.error
    assert {group.window or None for group in shard.cache.groups} == {24, None}


def test_layers_of_any_widths_share_pages_without_overlap_or_much_waste():
    for layers in ([(9, 4)] * 5 + [(None, 8)], [(9, 4)] * 13 + [(None, 4)] * 12, [(None, 3), (None, 5)]):
        layout = PageLayout.of(layers)
        used = np.zeros((len(layout.windows), layout.width))
        for (window, width), (group, first) in zip(layers, layout.places, strict=True):
            assert layout.windows[group] == window
            used[group, first : first + width] += 1
        assert (used.max(), used.sum()) == (1, sum(width for _, width in layers))
        assert used.mean() > 0.85


def test_a_server_on_a_models_own_cache_has_adapters_drafts_preemption_and_the_prefix_cache(tmp_path):
    model = tiny_types.build("mpt", tmp_path / "model")
    adapted = tiny.adapter(model, tmp_path / "lora", target_modules=["Wqkv"])
    flags = ("--lora-adapters", f"lora={tmp_path / 'lora'}", "--speculate", 2, "--max-batch-total-tokens", 416)
    with Server(tmp_path / "model", *flags, *tiny.SMALL_CHUNKS) as server:
        tiny.assert_matches(server, model)
        tiny.assert_matches(server, adapted, lengths=[40], adapter_id="lora")
        assert server.metric("shardline_cached_tokens_total") > 0
        body = {"prompt": [[token] * 9 for token in range(5, 9)], "max_tokens": 260, "logit_bias": {"7": 100}}
        answers = server.post("/v1/completions", **body)["choices"]
        assert len({answer["text"] for answer in answers}) == 1
        assert server.metric("shardline_preemptions_total") > 0
        assert server.metric("tgi_request_skipped_tokens_sum") > 0
        assert server.info["cache_pages"] == 0 < server.info["state_slots"]
        assert "own cache" in server.info["model_limitations"][-1]
        assert server.info["model_limitations"][-1] in server.log


def test_a_server_batches_caches_prefixes_and_switches_the_rope(tmp_path):
    model = tiny.model("olmo2", rope_parameters=LONGROPE | {"original_max_position_embeddings": 60})
    with Server(tiny.save(model, tmp_path), *tiny.SMALL_CHUNKS) as server:
        tiny.assert_matches(server, model)
        assert server.info["model_implementation"] == "transformers"
        assert "transformers implementation" in server.log
        assert "Loading weights: 36 of 36 tensors" in server.log
        assert server.metric("shardline_cached_tokens_total") > 0


def test_a_wrapped_bin_in_16_bits_is_served_as_stored(tmp_path):
    model = tiny.model("olmoe", num_experts=3, num_experts_per_tok=3).to(torch.bfloat16)
    tiny.save(model, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    torch.save({f"module._orig_mod.{name}": value for name, value in tensors.items()}, tmp_path / "pytorch_model.bin")
    expected = tiny.load(tmp_path)(torch.tensor([tiny.tokenizer().encode(tiny.text(30))])).logits[0, -1].log_softmax(-1)
    (tmp_path / "model.safetensors").unlink()
    with Server(tmp_path) as server:
        token = server.generate(tiny.text(30), max_new_tokens=1)["details"]["tokens"][0]
        assert token["logprob"] == pytest.approx(expected[token["id"]].item(), abs=0.15)
        assert server.info["model_dtype"] == "bfloat16"


def test_tensors_that_do_not_fit_are_named(tmp_path):
    tiny.save(tiny.model("olmo2"), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.stray.weight"] = tensors.pop("model.layers.1.mlp.up_proj.weight")
    tensors["model.norm.weight"] = torch.ones(7)
    save_file(tensors, tmp_path / "model.safetensors")
    line = refusal(tmp_path)
    assert "missing: model.layers.1.mlp.up_proj.weight; left over: model.stray.weight" in line
    assert "model.norm.weight is [7] where [60] is expected" in line


def with_remote_code(folder, change):
    mark = folder.parent / "ran"
    (folder / "homemade.py").write_text(REMOTE_CODE.format(mark=str(mark), change=change))
    classes = {"AutoConfig": "homemade.HomemadeConfig", "AutoModelForCausalLM": "homemade.HomemadeModel"}
    tiny.edit_json(folder / "config.json", model_type="homemade", auto_map=classes)
    return mark, {"HF_MODULES_CACHE": str(folder.parent / "modules")}


def test_remote_code_runs_only_when_trusted(folder):
    model = tiny.load(folder)
    model.model.norm.register_forward_hook(lambda module, inputs, hidden: hidden * 2)
    mark, env = with_remote_code(folder, "hidden * 2")
    assert "--trust-remote-code" in refusal(folder, env=env)
    assert not mark.exists()
    with Server(folder, "--trust-remote-code", env=env) as server:
        tiny.assert_matches(server, model)
    assert mark.exists()


def test_a_model_whose_tokens_see_later_ones_is_refused(folder):
    _, env = with_remote_code(folder, "hidden + hidden.mean(1, keepdim=True)")
    assert "homemade is not causal" in refusal(folder, "--trust-remote-code", env=env)
