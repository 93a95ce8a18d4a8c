"""Decoders without a native family run through transformers, on the paged cache."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import in_process
import tiny
from harness import Server, refusal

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


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_an_architecture_matches(model_type, tmp_path):
    model = tiny.model(model_type, **ARCHITECTURES[model_type])
    assert in_process.assert_matches(tiny.save(model, tmp_path), model).model.implementation == "transformers"


def test_a_server_batches_caches_prefixes_and_switches_the_rope(tmp_path):
    model = tiny.model("olmo2", rope_parameters=LONGROPE | {"original_max_position_embeddings": 60})
    with Server(tiny.save(model, tmp_path), *tiny.SMALL_CHUNKS) as server:
        tiny.assert_matches(server, model)
        assert server.info["model_implementation"] == "transformers"
        assert "transformers implementation" in server.log
        assert "Loading weights: 36 of 36 tensors" in server.log
        assert server.metric("shardline_cached_tokens_total") > 0


def test_a_wrapped_bin_in_16_bits_is_served_as_stored(tmp_path):
    model = tiny.model("mixtral", **EXPERTS).to(torch.bfloat16)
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


def test_a_model_whose_tokens_meet_outside_attention_is_refused(folder):
    _, env = with_remote_code(folder, "hidden.cumsum(1)")
    assert "homemade cannot run on the paged cache" in refusal(folder, "--trust-remote-code", env=env)
