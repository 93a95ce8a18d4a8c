"""A model that is split over ranks gives one rank's logprobs, over the whole vocabulary."""

from itertools import groupby

import numpy as np
import pytest

import ranks
import tiny
import tiny_vision
from in_process import Prompt
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.distributed.rank import Rank
from shardline.proto import shard_pb2 as pb
from shardline.worker.service import Shard
from test_adapters import ALL, KINDS
from test_families import FAMILIES, NO_GQA
from test_quantization import TOKENS, expected, written  # noqa: F401 (a fixture)


def tokens(count, seed=0):
    """From all over the vocabulary, so that each rank has some to embed."""
    return np.random.default_rng(seed).integers(0, 331, count).tolist()


# The first step has no logits.
PROMPTS = [Prompt(tokens(90)), Prompt(list(range(100, 331)))]


def assert_same(folder, count, prompts, **options):
    whole = ranks.logprobs(folder, 1, prompts, **options)
    np.testing.assert_allclose(ranks.logprobs(folder, count, prompts, **options), whole, atol=1e-3, rtol=0)
    return whole


# Those left out are the plainer of a family's two cases.
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("llama 2", "phi-2", "opt")])
def test_two_shards_match_one(name, tmp_path):
    model_type, settings = FAMILIES[name]
    assert_same(tiny.save(tiny.model(model_type, **settings), tmp_path), 2, PROMPTS)


@pytest.mark.parametrize("model_type", ["qwen2", "olmo3"])
def test_shards_share_key_value_heads_if_there_are_too_few(model_type, tmp_path):
    assert_same(tiny.save(tiny.model(model_type, num_attention_heads=4, head_dim=14), tmp_path), 4, PROMPTS)


def test_three_shards_give_the_same_bits_whatever_shares_the_step(tmp_path):
    tiny.save(tiny.model(num_key_value_heads=3), tmp_path)
    alone = ranks.logprobs(tmp_path, 3, PROMPTS[:1])
    assert np.array_equal(ranks.logprobs(tmp_path, 3, [Prompt(tokens(7)), *PROMPTS])[1], alone[0])


@pytest.mark.parametrize(
    ("model_type", "settings", "kinds", "reference"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, KINDS, False),
        ("qwen3", {"head_dim": 14, "attention_bias": True, "tie_word_embeddings": True}, KINDS, True),
        ("phi3", {"num_key_value_heads": 1}, {"dora": ALL | {"use_dora": True}}, False),
        (
            "gpt2",
            NO_GQA,
            {
                "saved": {"target_modules": ["wpe"], "modules_to_save": ["c_attn", "c_proj", "ln_2"]},
                "dora": ALL | {"use_dora": True},
            },
            False,
        ),
    ],
)
def test_every_kind_of_adapter_is_split_with_its_model(model_type, settings, kinds, reference, tmp_path):
    model = tiny.model(model_type, **settings)
    for name, kind in kinds.items():
        tiny.adapter(model, tmp_path / name, **kind)
    prompts = [Prompt(tokens(30), name and tmp_path / name) for name in (None, *kinds)]
    base, *adapted = assert_same(tiny.save(model, tmp_path / "base"), 2, prompts, disable_custom_kernels=reference)
    assert all(np.abs(answer - base).max() > 0.01 for answer in adapted)


# test_shards.py has Gemma 3 and Qwen2.5-VL.
@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "mllama"])
def test_two_shards_see_images_as_one_does(family, tmp_path):
    model, processor = tiny_vision.build(family, tmp_path / "model")
    tiny.adapter(model, tmp_path / "adapter", **ALL)

    def prompt(seed, adapter=None):
        image = tiny_vision.picture(70, 45, seed)
        ids = tiny_vision.inputs_for(processor, family, ["<s>the", image, "a cat"])["input_ids"][0].tolist()
        runs = groupby(range(len(ids)), lambda position: ids[position] == model.config.image_token_id)
        spans = [range(run[0], run[-1] + 1) for run in (list(run) for filled, run in runs if filled)]
        return Prompt(ids, adapter, [(tiny_vision.for_shard(image), spans)])

    prompts = [prompt(0), prompt(1), prompt(0, tmp_path / "adapter"), Prompt(tokens(9))]
    first, second, adapted, _ = assert_same(tmp_path / "model", 2, prompts)
    assert min(np.abs(second - first).max(), np.abs(adapted - first).max()) > 0.01


def test_weights_quantized_at_load_are_split_without_changing_their_values(tmp_path):
    model = tiny.model("phi3", hidden_size=96, intermediate_size=200, tie_word_embeddings=True)
    tiny.adapter(model, tmp_path / "dora", **ALL, use_dora=True)
    prompts = [Prompt(tokens(30)), Prompt(tokens(30), tmp_path / "dora")]
    rounded = assert_same(tiny.save(model, tmp_path / "base"), 2, prompts, quantize="int4")
    assert np.abs(rounded - ranks.logprobs(tmp_path / "base", 1, prompts)).max() > 0.01


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("ct-act-order", False),
        ("awq", False),
        ("bnb-nf4-qlora", False),
        ("ct-fp8-blocks", True),
        ("mxfp4", False),
        ("modelopt-nvfp4", False),
    ],
)
def test_two_shards_give_what_a_quantized_checkpoints_own_tool_gives(name, reference, written):  # noqa: F811
    (found,) = ranks.logprobs(written(name), 2, [Prompt(TOKENS)], dtype="float32", disable_custom_kernels=reference)
    np.testing.assert_allclose(found[0], expected(name)[-1].log_softmax(-1), atol=1e-3, rtol=0)


def test_a_rank_holds_half_of_the_weights_and_of_the_cache(llama_folder, tmp_path):
    def describe(count):
        shard = Shard(CheckpointOptions(str(llama_folder)), DeviceOptions(device="cpu", cpu_threads=1), tmp_path)
        return shard.describe(pb.DescribeRequest(rank=pb.Rank(count=count)))

    whole, half = describe(1), describe(2)
    assert half.model.weight_bytes / whole.model.weight_bytes == pytest.approx(0.5, abs=0.01)
    assert 2 * half.cache.page_bytes == whole.cache.page_bytes


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_rank_whose_partner_is_gone_leaves_with_status_75(tmp_path, shared_memory):
    places = [Rank(index, 2, 1, f"file://{tmp_path}/meet") for index in range(2)]
    pair = [
        ranks.forks().Process(target=ranks.sum_then_leave, args=(rank, 3 + rank.index, shared_memory))
        for rank in places
    ]
    for process in pair:
        process.start()
    for process in pair:
        process.join()
    assert [process.exitcode for process in pair] == [0, 75]
