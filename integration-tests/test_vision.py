"""Vision families, with adapters, chunking and both caches, against transformers and peft."""

import copy
import json

import peft
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import tiny
import tiny_vision
from harness import Server
from tiny_vision import assert_matches, data_url, markdown, picture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
A, B, C = picture(70, 45), picture(30, 61, seed=1), picture(70, 45, seed=2)
LEAD = "<s>" + tiny.text(20)
PROMPTS = [
    [LEAD, A, tiny.text(30, 1)],
    [LEAD, C, tiny.text(30, 1)],  # the same tokens, and another picture
    [LEAD, A, " and ", B, tiny.text(9)],
    ["<s>", B, A, "the"],
    [LEAD],
]


@pytest.mark.parametrize("family", tiny_vision.MARKUP)
def test_a_family_matches_with_and_without_an_adapter_cold_and_warm(family, tmp_path):
    # Half are saved with the names from before transformers 4.52.
    old_names = family in ("qwen2_vl", "gemma3", "mllama")
    model, processor = tiny_vision.build(family, tmp_path / "model", save_original_format=old_names)
    models = {
        None: model,
        "a": tiny.adapter(model, tmp_path / "a", target_modules="all-linear", use_dora=family == "mllama"),
    }
    with Server(tmp_path / "model", "--lora-adapters", f"a={tmp_path}/a", "--max-batch-prefill-tokens", 25) as server:
        cold = assert_matches(server, processor, family, PROMPTS, models)
        hits = server.metric("shardline_cached_tokens_total")
        assert assert_matches(server, processor, family, PROMPTS, models) == cold
        assert server.metric("shardline_cached_tokens_total") > hits
        assert server.metric("shardline_image_encodings_total") == 3 * 2
        assert server.info["max_batch_prefill_tokens"] == (36 if family == "gemma3" else 25)

        parts = [{"type": "image_url", "image_url": {"url": data_url(A)}}, {"type": "text", "text": "the cat"}]
        theirs = [{"role": "user", "content": [{"type": "image", "image": A}, parts[1]]}]
        expected = processor.apply_chat_template(theirs, add_generation_prompt=True, tokenize=True)[0]
        messages = [{"role": "user", "content": parts}]
        assert [
            token["id"] for token in server.post("/chat_tokenize", messages=messages)["tokenize_response"]
        ] == expected
        assert server.post("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]["prompt_tokens"] == len(
            expected
        )


@pytest.mark.parametrize("family", ["qwen2_5_vl", "mllama"])
def test_128000_positions_are_served_with_no_flags(family, tmp_path):
    tiny_vision.build(family, tmp_path, positions=128_000)
    with Server(tmp_path) as server:
        assert (server.info["max_total_tokens"], server.info["max_input_tokens"]) == (128_000, 127_999)
        image = markdown([A])
        inputs = image + " the" * (14_815 - len(server.token_ids(image)))
        response = server.http.post("/generate", json={"inputs": inputs, "parameters": {"max_new_tokens": 2}})
        assert (response.status_code, response.headers["x-prompt-tokens"]) == (200, "14815")


def test_qwens_flat_config_from_before_transformers_4_52_matches(tmp_path):
    model, processor = tiny_vision.build("qwen2_5_vl", tmp_path, save_original_format=True)
    text = tiny.SIZES | {"rms_norm_eps": model.config.text_config.rms_norm_eps}
    rope = {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 2]}}
    tiny.edit_json(
        tmp_path / "config.json", text_config=..., sliding_window=32768, use_sliding_window=False, **text, **rope
    )
    sizes = {"min_pixels": 64, "max_pixels": 4096, "patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(sizes))
    (tmp_path / "processor_config.json").unlink(missing_ok=True)
    with Server(tmp_path) as server:
        assert_matches(server, processor, "qwen2_5_vl", [["<s>", picture(99, 80), "the"]], {None: model})
        assert server.info["max_total_tokens"] == 400


def test_gemma_answers_without_its_processor_offline_and_takes_an_adapter_of_its_text_part(tmp_path):
    model, processor = tiny_vision.build("gemma3", tmp_path / "model")
    for name in ("processor_config.json", "preprocessor_config.json"):
        (tmp_path / "model" / name).unlink(missing_ok=True)
    tiny.edit_json(tmp_path / "model/config.json", _name_or_path="google/gemma-3-4b-it")

    text_part = transformers.Gemma3ForCausalLM(model.config.text_config)
    text_part.model, text_part.lm_head = model.model.language_model, model.lm_head
    adapted = copy.deepcopy(model)
    merged = tiny.adapter(text_part, tmp_path / "text", target_modules=["q_proj", "down_proj"]).merge_and_unload()
    adapted.model.language_model = merged.model
    saved_whole = {"target_modules": ["patch_embedding"], "modules_to_save": ["multi_modal_projector"]}
    models = {None: model, "text": adapted, "whole": tiny.adapter(model, tmp_path / "whole", **saved_whole)}

    flags = ("--lora-adapters", f"text={tmp_path}/text,whole={tmp_path}/whole", "--disable-custom-kernels")
    with Server(tmp_path / "model", *flags, env={"HF_HUB_OFFLINE": "1"}) as server:
        assert "Image processor: from gemma3's defaults" in server.log
        assert_matches(server, processor, "gemma3", PROMPTS[:3], models)
        assert server.metric("shardline_image_encodings_total") == 3 * 2, "the text adapter shares the base's images"


def test_the_processor_comes_from_the_flag_or_the_base_or_its_absence_is_named(tmp_path):
    model, processor = tiny_vision.build("mllama", tmp_path / "base")
    model.save_pretrained(tmp_path / "merged")
    processor.tokenizer.save_pretrained(tmp_path / "merged")
    with Server(tmp_path / "merged") as server:
        assert "Serving text only: the checkpoint has no preprocessor_config.json" in server.log
        assert "preprocessor_config.json" in server.post("/generate", 422, inputs=markdown([A]))["error"]
        assert_matches(server, processor, "mllama", PROMPTS[-1:], {None: model})
    with Server(tmp_path / "merged", "--processor", tmp_path / "base", "--disable-custom-kernels") as server:
        assert "Image processor: from --processor" in server.log
        assert_matches(server, processor, "mllama", PROMPTS, {None: model})
    tiny.edit_json(tmp_path / "merged/config.json", _name_or_path=str(tmp_path / "base"))
    with Server(tmp_path / "merged") as server:
        assert "the base that config.json names" in server.log
        assert_matches(server, processor, "mllama", PROMPTS[:1], {None: model})


def test_the_real_smolvlm_describes_a_picture_also_with_an_adapter_from_a_trainer(tmp_path):
    scene = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(scene).ellipse((100, 50, 300, 250), "red")
    # One tile rather than thirteen, on which training would take minutes.
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 512})
    processor.save_pretrained(tmp_path / "processor")
    question = {"type": "text", "text": "What is in this picture?"}
    theirs = [{"role": "user", "content": [{"type": "image", "image": scene}, question]}]
    inputs = processor.apply_chat_template(
        theirs, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32, use_kernels=False)

    def describe(model):
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(ids, skip_special_tokens=True)

    expected = {SMOLVLM: describe(model)}
    answer = processor.tokenizer(" Ahoy, a crimson moon!", add_special_tokens=False, return_tensors="pt")["input_ids"]
    example = dict(inputs, input_ids=torch.cat([inputs["input_ids"], answer], 1), attention_mask=None)
    example["labels"] = torch.cat([torch.full_like(inputs["input_ids"], -100), answer], 1)
    lora = peft.LoraConfig(r=8, lora_alpha=32, target_modules=r".*(text_model.*(q|v|down)_proj|connector.*proj)")
    training = {"max_steps": 4, "save_steps": 4, "learning_rate": 4e-3, "per_device_train_batch_size": 1}
    arguments = transformers.TrainingArguments(tmp_path, **training, remove_unused_columns=False, use_cpu=True)
    trainer = transformers.Trainer(peft.get_peft_model(model, lora), arguments, lambda batch: example, [0])
    trainer.train()
    checkpoint = str(tmp_path / "checkpoint-4")
    expected[checkpoint] = describe(trainer.model.eval())
    assert "red" in expected[SMOLVLM].lower()
    assert expected[checkpoint] != expected[SMOLVLM]

    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(scene)}}, question]}]
    with Server(
        SMOLVLM, "--dtype", "float32", "--lora-adapters", checkpoint, "--processor", tmp_path / "processor"
    ) as server:
        for name, text in expected.items():
            found = server.post("/v1/chat/completions", model=name, messages=messages, temperature=0, max_tokens=12)
            assert found["choices"][0]["message"]["content"] == text
            assert found["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
