"""What trainers and peft leave behind, and settings that transformers obeys: each is obeyed or refused."""

import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

import tiny
from in_process import InProcess, assert_logprobs, assert_matches, random_prompt
from shardline.errors import Problem
from test_quantization import problem

ALL = {"target_modules": ["q_proj", "down_proj"]}
ROWS = list(range(10, 300, 2))
ADAPTERS = {
    "nora": ALL | {"init_lora_weights": "nora"},
    "mica": ALL | {"init_lora_weights": "mica"},
    "velora": ALL | {"velora_config": peft.VeloraConfig(num_groups=2)},
    "the head's rows": ALL | {"trainable_token_indices": {"lm_head": ROWS}},
    "the embedding's rows": ALL | {"trainable_token_indices": {"embed_tokens": ROWS}},
    "other rows in each": ALL | {"trainable_token_indices": {"embed_tokens": ROWS, "lm_head": ROWS[5:]}},
}


def test_adapters_on_a_tied_model_give_pefts_logprobs(tmp_path):
    base = tiny.model(tie_word_embeddings=True)
    models = [tiny.adapter(base, tmp_path / kind, **settings) for kind, settings in ADAPTERS.items()]
    prompts = [random_prompt(40, adapter=tmp_path / kind) for kind in ADAPTERS]
    found = InProcess(tiny.save(base, tmp_path / "base")).logprobs(prompts)
    for answer, prompt, model in zip(found, prompts, models, strict=True):
        assert_logprobs([answer], [prompt], model)


def test_embeddings_that_peft_saves_under_three_names_are_served(tmp_path):
    base = tiny.model()
    model = tiny.adapter(base, tmp_path / "first", **ALL, modules_to_save=["embed_tokens", "lm_head"])
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)  # as it does after a resize
    assert sum("lm_head" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors")) == 3
    prompts = [random_prompt(40, adapter=tmp_path / "adapter")]
    assert_logprobs(InProcess(tiny.save(base, tmp_path / "base")).logprobs(prompts), prompts, model)


def test_alora_is_refused_without_the_advice_to_merge_it(folder, tmp_path):
    tiny.adapter(tiny.model(), tmp_path / "adapter", **ALL, alora_invocation_tokens=[5, 6])
    with pytest.raises(Problem, match=r"only from its invocation tokens on.*Train a plain LoRA"):
        InProcess(folder).logprobs([random_prompt(9, adapter=tmp_path / "adapter")])


def test_an_output_folder_serves_its_newest_whole_checkpoint(folder, tmp_path):
    newest = tiny.model(num_hidden_layers=1)
    shutil.copytree(folder, tmp_path / "out/checkpoint-90")
    tiny.save(newest, tmp_path / "out/checkpoint-100")
    (shutil.copytree(folder, tmp_path / "out/checkpoint-110") / "model.safetensors").unlink()
    torch.save({}, tmp_path / "out/checkpoint-110/training_args.bin")
    assert_matches(tmp_path / "out", newest)


def test_the_weights_that_the_config_names_are_used(folder, tmp_path):
    prompts, other = [random_prompt(9)], tiny.model()
    before = InProcess(folder).logprobs(prompts)
    other.lm_head.weight.data *= 2
    shutil.copy(tiny.save(other, tmp_path / "other") / "model.safetensors", folder / "ema.safetensors")
    tiny.edit_json(folder / "config.json", transformers_weights="ema.safetensors")
    after = InProcess(folder).logprobs(prompts)
    assert_logprobs(after, prompts, tiny.load(folder))
    assert not np.allclose(before, after)
    tiny.edit_json(folder / "config.json", transformers_weights="../other/model.safetensors")
    assert "transformers_weights in config.json names ../other/model.safetensors" in problem(folder)


@pytest.mark.parametrize(
    ("file", "setting", "value"),
    [("config.json", "is_causal", False), ("tokenizer_config.json", "split_special_tokens", True)],
)
def test_a_setting_that_would_change_the_answer_is_refused_by_name(file, setting, value, folder):
    tiny.edit_json(folder / file, **{setting: value})
    assert setting in problem(folder)
