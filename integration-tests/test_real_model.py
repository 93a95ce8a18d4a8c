"""SmolLM2-135M-Instruct: right answers, the same under any load, in little memory."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import tiny
from harness import SMOLLM, Server, wait_for

PROMPTS = [
    "The capital of France is",
    "a",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "SELECT name, COUNT(*) FROM orders WHERE",
    'fn main() {\n\tlet words: Vec<&str> = "a b".split(',
    '{"name": "Ada", "languages": [',
    "<ul>\n  <li>Apples</li>\n  <li>",
    "中国的首都是北京，日本的首都是",
    "吾輩は猫である。名前は",
    "안녕하세요, 오늘 날씨가",
    "🦀🦀🦀 I love Rust 🎉 and 👩‍👩‍👧",
    "Über den Wolken muss die Freiheit wohl",
    "Привет! Как у тебя",
    "مرحبا بالعالم، كيف",
    "12 + 30 = 42\n7 * 8 =",
    "   \n\n\t  ",
    "<|im_start|>user\nName three colours.<|im_end|>\n<|im_start|>assistant\n",
    "Once upon a time, in a village by the sea, " * 9,
    "\\int_0^1 x^2 \\, dx = \\frac{",
    "".join(f"Entry {n}: the lamp in room {n * n % 97} is {['off', 'on'][n % 3 > 0]}.\n" for n in range(270)),
]
SEEDED = {"max_new_tokens": 50, "temperature": 1.1, "top_p": 0.95, "repetition_penalty": 1.2, "seed": 7}
SEEDED |= {"frequency_penalty": 0.3, "top_n_tokens": 3}
STORY = "Once upon a time, in a village by the sea, " * 9 + "there"


@pytest.fixture(scope="module")
def server():
    with Server(SMOLLM, "--cpu-threads", 2) as running:
        yield running


@pytest.fixture(scope="module")
def exact():
    return tiny.load(SMOLLM, attn_implementation="sdpa")


@torch.no_grad()
def logprobs(model, prompt_ids, tokens):
    """transformers' distribution before each of `tokens`."""
    ids = torch.tensor([prompt_ids + [token["id"] for token in tokens[:-1]]])
    return model(ids, logits_to_keep=len(tokens), use_cache=False).logits[0].float().log_softmax(-1)


def test_it_rests_in_little_memory(server):
    processes = [psutil.Process(server.process.pid), server.shard]
    probe = "import psutil, torch; print(psutil.Process().memory_info().rss)"
    torch_bytes, weight_bytes = int(subprocess.check_output([sys.executable, "-c", probe])), 269e6
    assert sum(process.memory_info().rss for process in processes) < torch_bytes + weight_bytes + 600e6


def threads(pid):
    """Each thread's state, and how often it has gone to sleep."""
    found = {}
    for path in Path(f"/proc/{pid}/task").glob("*/status"):
        with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
            fields = dict(line.split(":", 1) for line in path.read_text().splitlines())
            found[path.parent.name] = (fields["State"].split()[0], int(fields["voluntary_ctxt_switches"]))
    return found


def test_at_rest_no_thread_spins_or_polls(server):
    """Counts, not times: a thread that spins is never seen asleep, and one that polls falls asleep often."""
    server.generate("Hello", max_new_tokens=2)
    pids, samples = (server.process.pid, server.shard.pid), []
    for _ in range(60):
        samples.append(threads(pids[0]) | threads(pids[1]))
        time.sleep(0.01)
    for thread in samples[0].keys() & samples[-1].keys():
        states, sleeps = zip(*(sample[thread] for sample in samples), strict=True)
        assert "S" in states, f"thread {thread} spins"
        assert sleeps[-1] - sleeps[0] < len(samples) / 2, f"thread {thread} polls"


def test_float32_gives_transformers_tokens_and_logprobs(exact):
    with Server(SMOLLM, "--dtype", "float32") as server:
        assert len(server.token_ids(PROMPTS[-1])) > 4000
        for prompt in PROMPTS:
            tokens = server.generate(prompt, max_new_tokens=12)["details"]["tokens"]
            expected = logprobs(exact, server.token_ids(prompt), tokens).max(-1)
            assert [token["id"] for token in tokens] == expected.indices.tolist(), prompt[:40]
            assert [token["logprob"] for token in tokens] == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_the_default_precision_is_no_further_from_float32_than_transformers_bfloat16(server, exact):
    rounded = tiny.load(SMOLLM, torch.bfloat16, attn_implementation="sdpa")
    ours, theirs = [], []
    for prompt in PROMPTS:
        details = server.generate(prompt, max_new_tokens=12, top_n_tokens=5)["details"]
        ids = torch.tensor([[token["id"] for token in top] for top in details["top_tokens"]])
        found = torch.tensor([[token["logprob"] for token in top] for top in details["top_tokens"]])
        truth, peer = (
            logprobs(m, server.token_ids(prompt), details["tokens"]).gather(1, ids) for m in (exact, rounded)
        )
        ours.append((found - truth).abs())
        theirs.append((peer - truth).abs())
    assert torch.cat(ours).mean() <= torch.cat(theirs).mean()
    assert torch.cat(ours).max() <= torch.cat(theirs).max()


def among_others(server, others):
    """The seeded request, sent last so that it is the first to be preempted."""
    with ThreadPoolExecutor(others + 1) as pool:
        body = {"max_tokens": 70, "ignore_eos": True}
        before = server.metric("tgi_request_count")
        crowd = [pool.submit(server.post, "/v1/completions", prompt=tiny.text(3 + n, n), **body) for n in range(others)]
        wait_for(lambda: server.metric("tgi_request_count") == before + others, "the others to arrive")
        answer = server.generate(STORY, **SEEDED)
        assert [other.result()["usage"]["completion_tokens"] for other in crowd] == [70] * others
    return answer


def test_a_seeded_request_gives_the_same_bytes_whatever_surrounds_it(server):
    with Server(SMOLLM) as fresh:
        alone = fresh.generate(STORY, **SEEDED)
        assert (alone["details"]["generated_tokens"], fresh.metric("shardline_cached_tokens_total")) == (50, 0)
        assert fresh.generate(STORY, **SEEDED) == alone
        assert fresh.metric("shardline_cached_tokens_total") > 0
        assert fresh.generate(STORY, **SEEDED | {"seed": 8})["generated_text"] != alone["generated_text"]
    assert among_others(server, 15) == alone

    flags = ("--max-batch-prefill-tokens", 7, "--cpu-threads", 1, "--max-batch-total-tokens", 224)
    with Server(SMOLLM, *flags) as cramped:
        assert among_others(cramped, 2) == alone
        assert cramped.metric("shardline_preemptions_total") > 0
        # Two of a kind cannot both grow to their end here, so one of them is recomputed on the way.
        before = cramped.metric("shardline_preemptions_total")
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(lambda _: cramped.generate(STORY, **SEEDED), range(3))) == [alone] * 3
        assert cramped.metric("shardline_preemptions_total") > before


def test_the_budgets_are_the_models_context(server):
    assert (server.info["max_total_tokens"], server.info["max_input_tokens"]) == (8192, 8191)
    assert "max total tokens: 8192 (max_position_embeddings in config.json)" in server.log

    usage = server.post("/v1/completions", prompt=" word" * 8000, max_tokens=3, ignore_eos=True)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (8000, 3)
    error = server.post("/generate", 422, inputs=" word" * 9000)["error"]
    assert error == "Input validation error: `inputs` must have at most 8191 tokens. Given: 9000"


def test_chinese_and_emoji_stream_as_whole_characters(server):
    body = {"inputs": "饕餮🦀" * 8, "parameters": {"max_new_tokens": 27}}
    events = list(server.events("/generate_stream", **body))
    pieces = [event["token"]["text"] for event in events]
    assert "" in pieces, "no character spanned tokens"
    assert "".join(pieces) == events[-1]["generated_text"] == server.post("/generate", **body)["generated_text"]
    assert "".join(pieces).startswith("饕餮🦀饕餮🦀")
    assert not any("\ufffd" in piece for piece in pieces[:-1])


def test_a_stop_inside_a_token_ends_at_that_token(server):
    prompt = "apple banana cherry, " * 5 + "apple"
    answer = server.generate(prompt, stop=["bana"], max_new_tokens=9)
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == (" banana", "stop_sequence")
    choice = server.post("/v1/completions", prompt=prompt, stop=["bana"], max_tokens=9, temperature=0)["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == (" ", "stop")


def test_streamed_chat_holds_back_what_may_be_a_stop_string(server):
    def pieces(**more):
        body = {"messages": [{"role": "user", "content": "What is gravity?"}], "temperature": 0, "max_tokens": 12}
        events = list(server.events("/v1/chat/completions", stream=True, **body, **more))[:-1]
        return [event["choices"][0]["delta"]["content"] for event in events]

    plain = pieces()
    assert pieces(stop="".join(plain[4:7])) == [*plain[:4], "", "", ""]
    assert pieces(stop="".join(plain[4:6]) + "\0") == [*plain[:4], "", "", "".join(plain[4:7]), *plain[7:]]


def test_chat_without_max_tokens_runs_to_its_end(server):
    # An open question has near ties, after which a greedy answer may loop for ever at one vector level and not another.
    passage = (
        "The harbour opened at dawn, and the first boats left before the fog had lifted. Their crews carried bread, "
        "cheese and a flask of tea. By noon the nets were full of herring, and the wind had turned to the west. The "
        "oldest skipper, who had sailed those waters for forty years, gave the signal to return. On the quay, children "
        "waited with baskets, while the merchants argued about prices. In the evening, the whole village gathered in "
        "the hall to eat, to sing and to mend what the sea had torn. Nobody went home before midnight, and the lamps "
        "burned until the oil ran out."
    )
    messages = [{"role": "user", "content": f"Repeat this text exactly: {passage}"}]
    answer = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=None)
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert answer["usage"]["completion_tokens"] > 100
    assert "<|im_end|>" not in answer["choices"][0]["message"]["content"]
