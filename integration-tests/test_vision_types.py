"""The generic encoder with each kind of tower and decoder, in process, against transformers and peft."""

import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import ranks
import tiny
import tiny_vision_types
from in_process import InProcess
from model_types import TOLERANCE
from shardline.errors import Problem
from tiny_vision import clip, for_shard, largest_error, picture

A, B, CLIP, WORDS = picture(120, 90), picture(64, 100, seed=1), clip(12, 64, 64), " the cat sat on the mat" * 6
IMAGES, VIDEO = ["<s>the", A, WORDS, B, "of"], ["<s>the", CLIP, WORDS, B, "of"]
SIZE = {"length": 1024, "prompts": 2}
NATIVE = [
    "gemma3",
    "idefics2",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "gemma4",
    "gemma4_unified",
    "mistral3",
    "kimi_k25",
    "llava",
    "ovis2_5",
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a type's folder, model and processor."""
    made = {}

    def build(model_type):
        if model_type not in made:
            folder = tmp_path_factory.mktemp(model_type)
            made[model_type] = folder, *tiny_vision_types.build(model_type, folder)
        return made[model_type]

    return build


def prompt_of(shard, parts):
    markup = {type(A): shard.model.vision.image.markup, np.ndarray: shard.model.vision.video.markup}
    text = "".join(markup.get(type(part), part) for part in parts)
    return shard.prompt_with(text, [for_shard(part) for part in parts if not isinstance(part, str)])


@pytest.mark.parametrize("model_type", [*NATIVE, "llama4", "glm4v", "granite4_vision", "granite_docling"])
def test_images_and_text_match_cold_warm_in_chunks_and_with_drafts(model_type, built):
    folder, model, processor = built(model_type)
    shard = InProcess(folder, **SIZE)
    assert (shard.model.implementation == "native") == (model_type in NATIVE)
    for parts in (IMAGES, ["<s>" + WORDS]):
        assert largest_error(shard, processor, model, parts, drafts=True) < TOLERANCE


@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma4"])
def test_a_trainers_adapter_on_all_linear_layers_gives_pefts_logprobs(model_type, built, tmp_path):
    folder, model, processor = built(model_type)
    adapted, shard = tiny.adapter(model, tmp_path / "lora", target_modules="all-linear"), InProcess(folder, **SIZE)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    transformers.Trainer(adapted, arguments, processing_class=processor).save_model(saved := tmp_path / "checkpoint-1")
    for parts in (IMAGES, VIDEO):
        assert largest_error(shard, processor, adapted, parts, saved) < TOLERANCE
    assert largest_error(shard, processor, adapted, IMAGES) > 10 * TOLERANCE


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "gemma4_unified"])
def test_the_reference_back_end_and_two_shards_agree_with_one(model_type, built):
    folder = built(model_type)[0]
    shard = InProcess(folder, **SIZE)
    prompts = [prompt_of(shard, VIDEO)]
    expected = shard.logprobs(prompts)
    for count, options in ((1, {"disable_custom_kernels": True}), (2, {})):
        np.testing.assert_allclose(
            ranks.logprobs(folder, count, prompts, length=1024, **options), expected, atol=TOLERANCE
        )


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", "gemma4_unified"])
def test_company_chunks_and_the_prefix_cache_change_no_bit_of_a_quantized_model(model_type, built):
    shard = InProcess(built(model_type)[0], quantize="int8", dtype="bfloat16", **SIZE)
    prompt, other = prompt_of(shard, IMAGES), prompt_of(shard, ["<s>", B, WORDS])
    alone = shard.logprobs([prompt], chunk=1024)[0]
    for how in ({}, {"warm": True}):
        assert np.array_equal(shard.logprobs([other, prompt], **how)[1], alone)


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "mistral3", "llava", "kimi_k25"])
def test_todays_tensor_names_give_what_the_releases_names_give(model_type, built, tmp_path):
    folder, model, processor = built(model_type)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert largest_error(InProcess(tmp_path, **SIZE), processor, model, IMAGES) < TOLERANCE


@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma4", "mistral3", "kimi_k25", "llava", "llama4"])
def test_a_merge_without_processor_files_takes_images(model_type, tmp_path):
    model, processor = tiny_vision_types.build(model_type, tmp_path, processor=None)
    (tmp_path / "processor_config.json").unlink()
    shard = InProcess(tmp_path, length=2048, prompts=1)
    assert "defaults" in shard.model.vision.processor_source
    assert largest_error(shard, processor, model, ["<s>", A, "the"], chunk=2048) < TOLERANCE


def test_an_audio_tower_and_an_adapters_changes_to_it_are_passed_over(tmp_path):
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    model, processor = tiny_vision_types.build("gemma4", tmp_path / "model", audio_config=audio)
    adapted = tiny.adapter(model, tmp_path / "lora", target_modules="all-linear")
    assert any("audio_tower" in name and "lora_A" in name for name, _ in adapted.named_parameters())
    shard = InProcess(tmp_path / "model", **SIZE)
    assert largest_error(shard, processor, adapted, IMAGES, tmp_path / "lora") < TOLERANCE


@pytest.mark.parametrize(("model_type", "cause"), [("paligemma", "prefix language"), ("unlimited_ocr", "prompt ends")])
def test_a_model_whose_mask_depends_on_where_the_prompt_ends_is_refused(model_type, cause, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, architectures=["ModelForConditionalGeneration"])
    config.save_pretrained(tiny.save(tiny.model("llama"), tmp_path))
    with pytest.raises(Problem, match=cause):
        InProcess(tmp_path)


def test_a_model_whose_image_positions_do_not_move_with_the_text_serves_text_only(built):
    assert "positions for an image depend" in InProcess(built("hunyuan_vl")[0]).model.vision.image.error


@pytest.mark.parametrize("model_type", ["fuyu", "blip-2"])
def test_a_model_that_takes_an_image_only_before_its_prompt_says_so(model_type, built):
    assert "before the whole prompt" in InProcess(built(model_type)[0]).model.vision.image.error


def test_idefics2_gets_its_processors_tokens_whatever_follows_an_image(built):
    folder, _, processor = built("idefics2")
    shard = InProcess(folder, **SIZE)
    for after in ([], ["the"], [" the"], ["\nthe"], ["é"], ["<b>"], ["<end_of_utterance>"], [B, B, "the"]):
        parts = ["<s>", A, *after]
        text = "".join(part if isinstance(part, str) else processor.image_token for part in parts)
        assert prompt_of(shard, parts).tokens == processor(text=text, add_special_tokens=False).input_ids[0]


def test_a_processors_copies_of_an_image_count_towards_the_bound_on_decoding(built):
    image = for_shard(Image.new("1", (8000, 8000)))
    image.max_pixels = 8000**2
    with pytest.raises(Problem, match="Decoding would take"):
        InProcess(built("idefics2")[0]).shard.assets.inspect_image(image)


def test_idefics2_with_a_normalizer_of_its_own_serves_text_only(built, tmp_path):
    shutil.copytree(built("idefics2")[0], tmp_path, dirs_exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(file := str(tmp_path / "tokenizer.json"))
    tokenizer.normalizer = tokenizers.normalizers.Prepend(" ")
    tokenizer.save(file)
    assert "has a normalizer" in InProcess(tmp_path).model.vision.image.error


def test_a_tower_that_lacks_a_tensor_is_named_at_the_start(built, tmp_path):
    folder, model, _ = built("qwen3_vl")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors: dict[str, torch.Tensor] = model.state_dict()
    del tensors["model.visual.merger.linear_fc1.weight"]
    model.save_pretrained(tmp_path, state_dict=tensors)
    with pytest.raises(Problem, match=r"visual\.merger\.linear_fc1\.weight"):
        InProcess(tmp_path)
