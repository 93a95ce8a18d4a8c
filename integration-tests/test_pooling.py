"""Tiny embedding models and classifiers in process, against transformers, sentence-transformers and peft."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

import ranks
import tiny
from in_process import InProcess, Prompt, random_prompt
from shardline.errors import Problem

MODERN = {"local_attention": 20, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2}
BIASES = {"norm_bias": True, "mlp_bias": True, "attention_bias": True, "classifier_pooling": "mean"}
BIDIRECTIONAL_GEMMA = {"use_bidirectional_attention": True, "head_dim": 16, "sliding_window": 40}
# The model type, its settings, and whether it is native.
ENCODERS = {
    "bert": ("bert", {}, True),
    "roberta": ("roberta", {"type_vocab_size": 1}, True),
    "xlm-roberta": ("xlm-roberta", {"type_vocab_size": 1}, True),
    "modernbert": ("modernbert", MODERN, True),
    "modernbert, biases": ("modernbert", MODERN | BIASES, True),
    "mpnet": ("mpnet", {}, False),
    "distilbert": ("distilbert", {"hidden_dim": 74}, False),
}
DECODERS = {
    "qwen3": ("qwen3", {"head_dim": 16}, True),
    "gpt2": ("gpt2", {}, True),
    "gpt_neox": ("gpt_neox", {}, False),
}


def build(auto, model_type, settings, **more):
    config = AutoConfig.for_model(model_type, **tiny.SIZES | settings | more)
    return tiny.randomize(auto.from_config(config, attn_implementation="eager"))


def prompts_for(model):
    """One has the padding token, after which RoBERTa counts positions differently. One is a pair, if types matter."""
    prompts = [
        Prompt([2 + token for token in random_prompt(length, length, 329).tokens]) for length in (1, 30, 97, 200)
    ]
    prompts[2].tokens[40] = 1
    if getattr(model.config, "type_vocab_size", 0) > 1:
        prompts[1].pooled = {"token_types": [0] * 11 + [1] * 19}
    return prompts


@torch.no_grad()
def outputs(model, prompt):
    types = {"token_type_ids": torch.tensor([types])} if (types := prompt.pooled.get("token_types")) else {}
    return model(input_ids=torch.tensor([prompt.tokens]), **types)[0][0].numpy()


def save_embedder(model, folder, *after, **settings):
    """Gives sentence-transformers' model, as loaded from what it saved."""
    transformer = modules.Transformer(str(tiny.save(model, folder / "base")))
    transformer.modality_config.pop("message", None)
    transformer.tokenizer.pad_token = "</s>"
    SentenceTransformer(modules=[transformer, *after], device="cpu", **settings).save(
        str(folder / "model"), create_model_card=False
    )
    return SentenceTransformer(str(folder / "model"), device="cpu")


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, np.stack(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("case", ENCODERS.values(), ids=ENCODERS)
def test_an_encoder_without_its_files_gives_its_tokens_mean_with_the_same_bytes_in_any_batch(case, tmp_path):
    model = build(AutoModelForMaskedLM, *case[:2])
    shard, prompts = InProcess(tiny.save(model, tmp_path)), prompts_for(model)
    assert (shard.model.implementation == "native") == case[2]
    assert (shard.model.pooling.whole_inputs, shard.cache.groups, shard.model.pooling.labels) == (True, [], [])
    found = shard.vectors(prompts)
    assert_close(found, [outputs(model.base_model, prompt).mean(0) for prompt in prompts])
    assert np.array_equal(found[::-1], np.concatenate([shard.vectors([prompt]) for prompt in prompts[::-1]]))


@pytest.mark.parametrize("case", (ENCODERS | DECODERS).values(), ids=ENCODERS | DECODERS)
def test_a_classifier_matches_with_and_without_an_adapter_that_retrains_its_head(case, tmp_path):
    model = build(AutoModelForSequenceClassification, *case[:2], id2label=dict(enumerate("abc")))
    adapted = tiny.adapter(model, tmp_path / "a", target_modules="all-linear", task_type="SEQ_CLS")
    shard, prompts = InProcess(tiny.save(model, tmp_path / "model")), prompts_for(model)
    assert (shard.model.implementation == "native", shard.model.pooling.labels) == (case[2], list("abc"))
    prompts[1].adapter = prompts[3].adapter = tmp_path / "a"
    assert_close(shard.vectors(prompts), [outputs(adapted if one.adapter else model, one) for one in prompts], 3e-4)


@pytest.mark.parametrize("options", [{}, {"disable_custom_kernels": True}], ids=["cpu", "reference"])
def test_sentence_transformers_files_decide_the_pooling_the_head_the_prompts_and_the_length(options, tmp_path):
    torch.manual_seed(0)
    pooling = modules.Pooling(60, modules.Pooling.POOLING_MODES, include_prompt=False)
    head = modules.Dense(360, 20), modules.LayerNorm(20), modules.Dense(20, 20, False, None, use_residual=True)
    theirs = save_embedder(
        build(AutoModel, "bert", {}), tmp_path, pooling, *head, modules.Normalize(), prompts={"q": "a cat"}
    )
    tiny.edit_json(tmp_path / "model/sentence_bert_config.json", max_seq_length=77)
    shard, texts = InProcess(tmp_path / "model", **options), [f" {tiny.text(words)}" for words in (1, 20)]
    described = shard.model.pooling
    assert (described.dimensions, described.normalized, described.skips_prompt) == (20, True, True)
    assert (described.prompts["q"], shard.model.context.length, shard.model.context.limit) == ("a cat", 77, 400)
    skipped = {"skipped_tokens": len(theirs.tokenizer.encode("a cat"))}
    found = shard.vectors([Prompt(theirs.tokenizer.encode(f"a cat{text}"), pooled=skipped) for text in texts])
    assert_close(found / np.linalg.norm(found, axis=1, keepdims=True), theirs.encode(texts, prompt_name="q"))


@pytest.mark.parametrize(
    ("model_type", "settings", "mode", "implementation", "whole_inputs"),
    [
        ("qwen3", {"head_dim": 16}, "lasttoken", "native", False),
        ("qwen3", {"head_dim": 16}, "weightedmean", "transformers", True),
        ("llama", {"is_causal": False}, "mean", "native", True),
        ("gemma3_text", BIDIRECTIONAL_GEMMA, "mean", "native", True),
    ],
)
def test_a_decoder_embeds(model_type, settings, mode, implementation, whole_inputs, tmp_path):
    theirs = save_embedder(build(AutoModel, model_type, settings), tmp_path, modules.Pooling(60, mode))
    shard, texts = InProcess(tmp_path / "model"), [tiny.text(words) for words in (2, 90)]
    assert (shard.model.implementation, shard.model.pooling.whole_inputs) == (implementation, whole_inputs)
    found = shard.vectors([Prompt(theirs.tokenizer.encode(text)) for text in texts])
    assert_close(found, theirs.encode(texts, batch_size=1))


def test_a_language_model_reranks_by_two_of_its_logits(tmp_path):
    model = tiny.model("qwen3", head_dim=16, tie_word_embeddings=True)
    tiny.save(model, tmp_path)
    listed = [("", "base.modules.transformer.Transformer"), ("1_LogitScore", "cross_encoder.modules.LogitScore")]
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in listed],
        "sentence_bert_config.json": {"transformer_task": "text-generation", "modality_config": {"message": {}}},
        "1_LogitScore/config.json": {"true_token_id": 7, "false_token_id": 9},
    }
    (tmp_path / "1_LogitScore").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    shard, prompts = InProcess(tmp_path), prompts_for(model)
    assert (len(shard.model.pooling.labels), shard.model.pooling.HasField("chat")) == (1, True)
    logits = [outputs(model, prompt)[-1] for prompt in prompts]
    assert_close(shard.vectors(prompts), [last[[7]] - last[9] for last in logits], 3e-4)


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_an_embedder_takes_an_adapter_that_also_reaches_its_unused_pooler_and_quantizes(model_type, tmp_path):
    model = build(AutoModel, model_type, {}, hidden_size=96)
    adapted = tiny.adapter(model, tmp_path / "a", target_modules=["dense"])
    prompts = [random_prompt(50), random_prompt(50, adapter=tmp_path / "a")]
    expected = np.stack([outputs(one, prompts[0]).mean(0) for one in (model, adapted)])
    assert_close(InProcess(tiny.save(model, tmp_path / "model")).vectors(prompts), expected)
    rounded = InProcess(tmp_path / "model", quantize="int8").vectors(prompts)
    errors = np.linalg.norm(rounded - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert 1e-4 < errors.min() <= errors.max() < 0.1 * np.linalg.norm(expected[0] - expected[1])


def test_an_adapter_that_sentence_transformers_saved_has_its_own_dense_layer_or_is_refused(tmp_path):
    theirs = save_embedder(build(AutoModel, "bert", {}), tmp_path, modules.Pooling(60), modules.Dense(60, 8))
    tokens, tuned = theirs.tokenizer.encode("a cat"), tmp_path / "tuned"
    before = theirs.encode(["a cat"])
    theirs.add_adapter(LoraConfig(target_modules=["query"], init_lora_weights=False))
    theirs[2].linear.reset_parameters()
    theirs.save(str(tuned), create_model_card=False)
    after, prompts = theirs.encode(["a cat"]), [Prompt(tokens), Prompt(tokens, adapter=tuned)]
    shard = InProcess(tmp_path / "model")
    assert_close(shard.vectors(prompts), [*before, *after])
    for base in ("model", "base"):  # the second has no Dense layer
        tiny.edit_json(tuned / "adapter_config.json", base_model_name_or_path=str(tmp_path / base))
        assert_close(InProcess(tuned).vectors(prompts[1:]), after)
    tiny.edit_json(tuned / "2_Dense/config.json", activation_function="torch.nn.ReLU")
    with pytest.raises(Problem, match="other pooling, modules or prompts"):
        shard.vectors(prompts[1:])


def test_an_encoder_is_split_over_shards(tmp_path):
    model = build(AutoModel, "bert", {})
    prompts = prompts_for(model)
    assert_close(
        ranks.logprobs(tiny.save(model, tmp_path), 2, prompts), [outputs(model, one).mean(0) for one in prompts]
    )


def test_the_first_berts_names_for_a_layer_norm_are_read(tmp_path):
    model = build(AutoModel, "bert", {})
    stored = load_file(tiny.save(model, tmp_path) / "model.safetensors")
    old = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for name, x in stored.items()}
    save_file(old | {"embeddings.position_ids": torch.arange(400)[None]}, tmp_path / "model.safetensors")
    assert_close(InProcess(tmp_path).vectors([random_prompt(9)]), [outputs(model, random_prompt(9)).mean(0)])


@pytest.mark.parametrize(
    ("saved", "model_type", "architecture", "cause"),
    [
        (AutoModel, "bert", "BertForSequenceClassification", "missing: classifier"),
        (AutoModel, "mpnet", "MPNetForSequenceClassification", "missing: classifier"),
        (AutoModel, "llama", "LlamaForSequenceClassification", "missing: score.weight"),
        (AutoModelForSequenceClassification, "llama", "LlamaForCausalLM", "left over: score.weight"),
        (AutoModelForSequenceClassification, "bert", "BertModel", "left over: classifier"),
        (AutoModel, "bert", "BertForTokenClassification", "whose task is not supported"),
    ],
)
def test_no_head_is_made_up_or_dropped(saved, model_type, architecture, cause, tmp_path):
    tiny.edit_json(tiny.save(build(saved, model_type, {}), tmp_path) / "config.json", architectures=[architecture])
    with pytest.raises(Problem, match=cause):
        InProcess(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "1_Pooling/config.json").unlink(), "lacks 1_Pooling/config.json"),
        (lambda folder: (folder / "2_Dense/model.safetensors").unlink(), "missing: 2_Dense.linear"),
        (lambda folder: tiny.edit_json(folder / "1_Pooling/config.json", pooling_mode="median"), "median"),
        (lambda folder: tiny.edit_json(folder / "2_Dense/config.json", in_features=7), "takes 7 values"),
        (lambda folder: tiny.edit_json(folder / "2_Dense/config.json", activation_function="a.B"), "activation a.B"),
        (lambda folder: (folder / "modules.json").write_text('[{"path": "", "type": "a.B"}]'), "starts with a.B"),
    ],
)
def test_a_module_that_cannot_be_obeyed_is_refused(spoil, cause, tmp_path):
    save_embedder(build(AutoModel, "bert", {}), tmp_path, modules.Pooling(60), modules.Dense(60, 8))
    spoil(tmp_path / "model")
    with pytest.raises(Problem, match=cause):
        InProcess(tmp_path / "model")
