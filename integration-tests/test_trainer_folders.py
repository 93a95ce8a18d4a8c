"""What trainers and peft leave behind, and settings that transformers obeys: each is obeyed or refused."""

import copy
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

import tiny
from in_process import InProcess, Prompt, assert_logprobs, assert_matches, random_prompt
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.errors import Problem
from shardline.proto import shard_pb2 as pb
from shardline.startup.planner import make_plan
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


SAVED = ALL | {"modules_to_save": ["embed_tokens", "lm_head"]}
# Each with the size that the vocabulary of 331 is resized to.
RESIZED = {
    "retrained": (333, SAVED),
    "as TRL adds them": (
        333,
        ALL | {"trainable_token_indices": {"embed_tokens": [331, 332]}, "modules_to_save": ["lm_head"]},
    ),
    "untouched": (384, ALL),
    "low rank": (340, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "smaller": (320, SAVED),
    "smaller, low rank": (320, {"target_modules": ["embed_tokens", "lm_head"]}),
}


def resized(model, size):
    torch.manual_seed(size)
    model = copy.deepcopy(model)
    model.resize_token_embeddings(size, mean_resizing=False)
    return model


def resized_adapters(base, folder):
    """peft's models, and for each a prompt with its last tokens. The base's are last."""
    models, prompts = [], []
    for kind, (size, settings) in RESIZED.items():
        if base.config.tie_word_embeddings and "trainable_token_indices" in settings:
            settings = settings | {"modules_to_save": None}  # peft cannot run both on one tensor
        models.append(tiny.adapter(resized(base, size), folder / kind, **settings))
        models[-1].save_pretrained(folder / kind, save_embedding_layers=True)  # as it does where it finds the base
        prompts.append(Prompt([size - 1, *random_prompt(30, vocabulary=320).tokens, size - 2], folder / kind))
    return [*models, base], [*prompts, random_prompt(40)]


@pytest.mark.parametrize(
    ("model_type", "tied", "options"),
    [("llama", True, {}), ("phi", False, {}), ("llama", False, {"disable_custom_kernels": True}), ("olmo2", True, {})],
    ids=["tied", "head bias", "reference", "transformers"],
)
def test_adapters_with_other_vocabularies_share_steps_with_the_base(model_type, tied, options, tmp_path):
    base = tiny.model(model_type, tie_word_embeddings=tied, hidden_size=72)
    models, prompts = resized_adapters(base, tmp_path)
    found = InProcess(tiny.save(base, tmp_path / "base"), spare_tokens=60, **options).logprobs(prompts)
    for answer, prompt, model in zip(found, prompts, models, strict=True):
        assert_logprobs([answer], [prompt], model)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_spare_tokens_change_no_bit_of_the_base(quantize, tmp_path):
    folder, prompts = tiny.save(tiny.model(hidden_size=192), tmp_path), [random_prompt(40)]
    plain, roomy = (InProcess(folder, quantize=quantize, spare_tokens=spare).logprobs(prompts) for spare in (0, 700))
    assert np.array_equal(plain, roomy)


def test_trained_rows_are_enough_for_a_tied_model_and_what_else_is_missing_is_named(folder, tmp_path):
    base, rows = tiny.model(tie_word_embeddings=True), {"trainable_token_indices": [331, 332]}
    model = tiny.adapter(resized(base, 333), tmp_path / "rows", **ALL | rows)
    prompts = [Prompt([5, 331, 332], tmp_path / "rows")]
    assert_logprobs(InProcess(tiny.save(base, tmp_path / "base"), spare_tokens=2).logprobs(prompts), prompts, model)
    with pytest.raises(Problem, match=r"adds 2 tokens, and this server has room for 1.*--max-added-tokens 2"):
        InProcess(tmp_path / "base", spare_tokens=1).logprobs(prompts)
    with pytest.raises(Problem, match=r"lacks their rows of the output head.*save_embedding_layers"):
        InProcess(folder, spare_tokens=2).logprobs(prompts)


def describe(model_id, scratch, pinned=None, adapters=(), **options):
    scratch.mkdir(exist_ok=True)
    request = pb.DescribeRequest(pinned=pinned, adapters=[pb.AdapterSource(path=str(path)) for path in adapters])
    return make_plan(CheckpointOptions(str(model_id), **options), DeviceOptions(cpu_threads=1), scratch, request)[0]


def test_an_adapter_as_the_model_finds_its_base_or_asks_for_it(folder, tmp_path):
    out, scratch = tmp_path / "out", tmp_path / "scratch"
    tiny.adapter(tiny.model(), out / "checkpoint-5", **ALL)
    (problem,) = describe(out, scratch).problems
    assert "/scratch/elsewhere/base" in problem.cause
    assert "--base-model" in problem.remedy
    assert describe(out, scratch, base_model=str(folder)).default_adapter.source.revision == "checkpoint-5"
    assert "not a LoRA adapter" in describe(folder, scratch, base_model=str(folder)).problems[0].cause

    tiny.edit_json(out / "checkpoint-5/adapter_config.json", base_model_name_or_path=str(folder))
    first = describe(out, scratch)
    assert not first.problems
    shutil.copytree(out / "checkpoint-5", out / "checkpoint-6")
    assert describe(out, scratch).pinned.revision == "checkpoint-6"
    assert describe(out, scratch, first.pinned).pinned == first.pinned, "a restart keeps to its checkpoint"
    shutil.rmtree(out / "checkpoint-5")
    again = describe(out, scratch, first.pinned)
    assert (list(again.problems), again.pinned) == ([], first.pinned), "nor does it need that folder to find the base"


def test_an_adapter_has_its_own_text_files_and_the_bases_for_the_rest(folder, tmp_path):
    (folder / "chat_template.jinja").unlink()
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=tiny.TEMPLATE)
    names = ("none", "template", "same template", "tokenizer")
    for name in names:
        tiny.adapter(tiny.model(), tmp_path / name, **ALL)
    for name in names[1:3]:
        (tmp_path / name / "chat_template.jinja").write_text("Say: {{ messages[0].content }}")
    own = copy.deepcopy(tiny.tokenizer())
    own.add_special_tokens({"eos_token": "<done>"})
    own.chat_template = None
    own.save_pretrained(tmp_path / "tokenizer")

    found = describe(folder, tmp_path / "scratch", adapters=[tmp_path / name for name in names])
    none, template, same, tokenizer = found.adapters
    assert not none.text_key
    assert template.text.chat_template_source == "chat_template.jinja"
    assert template.text.tokenizer == found.text.tokenizer
    assert (same.text_key, same.HasField("text")) == (template.text_key, False)
    assert tokenizer.text.chat_templates == found.text.chat_templates
    assert list(tokenizer.text.eos_ids) == [*found.text.eos_ids, own.eos_token_id]


def test_an_adapter_is_not_made_from_base_weights_that_have_been_overwritten(folder, tmp_path):
    tiny.adapter(tiny.model(), tmp_path / "dora", **ALL, use_dora=True)
    shard = InProcess(folder)
    tiny.save(tiny.model(), folder)
    with pytest.raises(Problem, match=r"model.safetensors has changed since it was opened"):
        shard.logprobs([random_prompt(9, adapter=tmp_path / "dora")])
