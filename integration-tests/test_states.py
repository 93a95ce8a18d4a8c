"""Recurrent states through a server: the prefix cache hits, and nothing that the scheduler does changes an answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tiny
from harness import Server, wait_for
from in_process import random_prompt
from test_hybrids import hybrid

# Few tokens to choose from, so that an answer repeats itself and drafts are both accepted and rejected.
NARROW = {"logit_bias": dict.fromkeys(("7", "8", "9"), 20), "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(hybrid("qwen3.5", max_position_embeddings=2000), tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def plain(folder):
    with Server(folder, "--speculate", 0) as server:
        yield server


def ids(length, seed):
    return random_prompt(length, seed, vocabulary=300).tokens


def complete(server, prompt, **body):
    """The prompt tokens that were computed, and the answer."""
    answer = server.post("/v1/completions", prompt=prompt, **{"max_tokens": 1, "logprobs": 1} | body)
    usage = answer["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"], answer["choices"][0]


def test_a_repeated_prompt_and_the_third_with_a_shared_prefix_are_mostly_cached(plain):
    (cold, first), (warm, second) = (complete(plain, ids(700, 1), max_tokens=70, seed=1) for _ in range(2))
    assert (cold, second) == (700, first)
    assert warm <= 32
    computed = [complete(plain, ids(1000, 2) + ids(150, seed))[0] for seed in (3, 4, 5)]
    assert computed[0] == 1150
    assert computed[2] <= 150 + 32


def test_a_conversations_next_turn_computes_only_what_is_new(plain):
    letter = {str(plain.token_ids("x")[0]): 100}
    messages, before = [], 0
    for turn in range(3):
        messages.append({"role": "user", "content": tiny.text(60, turn)})
        answer = plain.post("/v1/chat/completions", messages=messages, max_tokens=150, logit_bias=letter)
        messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        assert before - answer["usage"]["prompt_tokens_details"]["cached_tokens"] <= 32
        before = answer["usage"]["total_tokens"]
    assert plain.metric("shardline_state_checkpoints") > 0
    assert plain.metric("shardline_state_slots_held") == 0
    assert plain.metric("shardline_state_slots") == plain.info["state_slots"] > 0


def test_load_preemption_drafts_and_a_kill_change_no_byte(folder, plain):
    def ask(server, number, max_tokens=150):
        sampling = {"temperature": 0} if number % 2 else {"temperature": 0.7, "seed": number}
        prompt = ids(70, 6) + ids(20 + 23 * number, number)
        return complete(server, prompt, max_tokens=max_tokens, **NARROW | sampling)[1]

    expected = [ask(plain, number) for number in range(6)]
    flags = ("--max-batch-total-tokens", 704, "--speculate", 3, *tiny.SMALL_CHUNKS)
    with Server(folder, *flags) as busy, ThreadPoolExecutor(12) as pool:
        assert [ask(busy, number) for number in range(2)] == expected[:2]
        assert busy.metric("tgi_request_skipped_tokens_sum") > 0
        assert list(pool.map(ask, [busy] * 12, [*range(6)] * 2)) == expected * 2
        assert busy.metric("shardline_preemptions_total") > 0

        shard, generated = busy.shard, busy.metric("shardline_generated_tokens_total")
        answers = pool.map(ask, [busy] * 12, [*range(6)] * 2)
        wait_for(lambda: busy.metric("shardline_generated_tokens_total") > generated + 50, "some tokens")
        shard.kill()
        assert list(answers) == expected * 2
        wait_for(lambda: busy.metric("shardline_shard_restarts_total") == 1, "the restart")
