"""How many ranks there are, and what each holds."""

import pytest

from shardline.distributed.rank import Rank, choose_rank
from shardline.distributed.shard_plan import ShardPlan
from shardline.errors import Problem
from shardline.hardware.gpus import Gpu, Gpus
from shardline.layers.attention import Attention
from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.parameters import NormSpec
from shardline.models.spec import ModelSpec
from shardline.proto import shard_pb2 as pb

MLP = Dense(size=18_944, activation="silu")
QWEN_7B = ModelSpec(
    vocab_size=152_064,
    hidden_size=3584,
    layers=(LayerSpec(Attention(heads=28, kv_heads=4, head_size=128, scale=1), MLP, Norms(NormSpec(1e-6))),),
    final_norm=None,
    tied_head=False,
)


def choose(gpus, spec=QWEN_7B, nodes=1, **asked):
    gpus = Gpus(tuple(Gpu(index, f"GPU-{index}", "card", 2**35, (9, 0)) for index in range(gpus)))
    return choose_rank(pb.Rank(**asked), "qwen2", spec, gpus, nodes)


@pytest.mark.parametrize(("gpus", "hosts", "count"), [(0, 1, 1), (0, 2, 2), (1, 1, 1), (3, 1, 2), (8, 1, 4), (2, 2, 4)])
def test_the_default_is_the_most_cards_that_divide_the_model(gpus, hosts, count):
    assert choose(gpus, hosts=hosts).count == count


@pytest.mark.parametrize(
    ("gpus", "nodes", "hosts", "count"), [(0, 2, 1, 2), (0, 2, 2, 4), (0, 3, 1, 1), (0, 8, 1, 4), (1, 2, 1, 1)]
)
def test_on_cpus_the_default_is_a_rank_for_each_numa_node(gpus, nodes, hosts, count):
    assert choose(gpus, nodes=nodes, hosts=hosts).count == count


def test_a_rank_knows_its_place_on_its_host():
    local_rank = choose(2, index=3, count=4, hosts=2).local_rank
    assert (local_rank.index, local_rank.ranks) == (1, 2)


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [
        (0, {"count": 7}, "7 shards cannot divide .* 28 attention heads over 4 .* --num-shard 1, 2, 4 or 28"),
        (3, {"count": 3}, r"--num-shard 1 or 2\."),
        (3, {"count": 4}, "need 4 GPUs, but 3 are usable. Pass --num-shard 2"),
        (0, {"count": 2, "hosts": 4}, "spread evenly over 4 hosts. Pass --num-shard 4 or 28"),
        (0, {"hosts": 3}, "3 hosts cannot divide .* --nnodes 1, 2, 4 or 28"),
    ],
)
def test_a_count_that_cannot_work_is_refused_with_those_that_can(gpus, asked, expected):
    with pytest.raises(Problem, match=expected):
        choose(gpus, **asked)


def test_a_model_that_transformers_runs_takes_one_card_and_refuses_more():
    assert choose(4, spec=None).count == 1
    for asked in ({"count": 2}, {"hosts": 2}):
        with pytest.raises(Problem, match="qwen2 model runs on transformers' own code"):
            choose(4, spec=None, **asked)


@pytest.mark.parametrize(("count", "step"), [(2, 128), (4, 128), (28, 32)])
def test_the_feed_forward_units_are_dealt_evenly_and_between_quantized_groups(count, step):
    parts = [ShardPlan(QWEN_7B, Rank(i, count, 1, "")).slices["text.layers.0.mlp.down"].ranges[0] for i in range(count)]
    assert [unit for part in parts for unit in part] == list(range(MLP.size))
    assert all(part.start % step == 0 for part in parts)
    assert max(map(len, parts)) - min(map(len, parts)) <= step
