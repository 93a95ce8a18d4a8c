"""What each parameter does to the tokens, against transformers; and the routes that wrap the others."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import tiny
from harness import Server

HELLO = [{"role": "user", "content": "the cat"}]
EOS = 1


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tiny.save(model, tmp_path_factory.mktemp("model"))
    flags = ("--watermark-gamma", 0.25, "--watermark-delta", 3, "--max-batch-prefill-tokens", 100)
    with Server(folder, *flags, "--max-batch-size", 20, env={"COMPUTE_TYPE": "1-test"}) as running:
        yield running


def complete(server, **body):
    return server.post("/v1/completions", **{"prompt": "the cat", "return_token_ids": True} | body)


def greedy_ids(server, **body):
    return complete(server, temperature=0, **body)["choices"][0]["token_ids"]


@torch.no_grad()
def logprobs(model, ids):
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def follow(model, ids, count, *processors):
    """transformers' greedy tokens under `processors`."""
    ids = list(ids)
    for _ in range(count):
        scores = transformers.LogitsProcessorList(processors)(
            torch.tensor([ids]), model(torch.tensor([ids])).logits[:, -1]
        )
        ids.append(int(scores.argmax()))
    return ids[-count:]


def test_a_prompts_logprobs_are_transformers_in_slices_and_whatever_is_cached(server, model):
    prompts = [tiny.text(140), tiny.text(100), "the"]
    server.generate(prompts[0], max_new_tokens=1)
    with ThreadPoolExecutor() as pool:
        settings = {"decoder_input_details": True, "details": None, "max_new_tokens": 2, "temperature": 0.5, "top_k": 2}
        answers = list(pool.map(lambda prompt: server.generate(prompt, **settings), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        ids, (first, *rest) = server.token_ids(prompt), answer["details"]["prefill"]
        assert ([token["id"] for token in (first, *rest)], first["logprob"]) == (ids, None)
        expected = logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
        assert [token["logprob"] for token in rest] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("new", [0, 2])
def test_echo_gives_the_prompt_with_its_logprobs(server, model, new):
    prompt = "the 字 the"
    ids = server.token_ids(prompt)
    for given in (prompt, ids):
        answer = complete(server, prompt=given, echo=True, logprobs=2, max_tokens=new, temperature=0)
        (choice,), rest = answer["choices"], complete(server, prompt=given, max_tokens=2, temperature=0)["choices"][0]
        assert (choice["text"], answer["usage"]["completion_tokens"]) == (prompt + rest["text"] * bool(new), new)
        found = choice["logprobs"]
        assert (found["token_logprobs"][0], found["top_logprobs"][0], len(found["tokens"])) == (
            None,
            None,
            len(ids) + new,
        )
        assert found["text_offset"][len(ids) - 1] == len("the 字")
        best = [max(top.values()) for top in found["top_logprobs"][1 : len(ids)]]
        assert best == pytest.approx(logprobs(model, ids)[:-1].max(-1).values.tolist(), abs=1e-3)


def test_the_watermark_is_transformers(server, model):
    processor = transformers.WatermarkLogitsProcessor(331, "cpu", greenlist_ratio=0.25, bias=3)
    marked, plain = (server.generate("the cat", watermark=on, max_new_tokens=12)["details"] for on in (True, False))
    assert [token["id"] for token in marked["tokens"]] == follow(model, server.token_ids("the cat"), 12, processor)
    assert marked["tokens"] != plain["tokens"]


def test_logit_bias_and_min_tokens_are_transformers(server, model):
    prompt = server.token_ids("the cat")
    bias = transformers.SequenceBiasLogitsProcessor([[[EOS], 100.0], [[77], 4.0]])
    shortest = transformers.MinNewTokensLengthLogitsProcessor(len(prompt), 5, EOS)
    found = greedy_ids(server, logit_bias={str(EOS): 100, "77": 4}, min_tokens=5, max_tokens=9)
    assert (found, found[-1]) == (follow(model, prompt, 6, bias, shortest), EOS)


def test_stop_tokens_end_an_answer_and_special_tokens_can_be_kept(server):
    ids = greedy_ids(server, max_tokens=6)
    (choice,) = complete(server, temperature=0, stop_token_ids=[ids[3]], max_tokens=6)["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (ids[: ids.index(ids[3]) + 1], "stop")
    turns = {"logit_bias": {"2": 100}, "max_tokens": 2}
    texts = [complete(server, skip_special_tokens=skip, **turns)["choices"][0]["text"] for skip in (None, False)]
    assert texts == ["", "<|turn|><|turn|>"]


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({"min_p": 0.25, "temperature": 0.8}, [("TemperatureLogitsWarper", 0.8), ("MinPLogitsWarper", 0.25)]),
        (
            {"repetition_penalty": 3, "top_k": 9, "top_p": 0.8},
            [("RepetitionPenaltyLogitsProcessor", 3.0), ("TopKLogitsWarper", 9), ("TopPLogitsWarper", 0.8)],
        ),
    ],
)
def test_sampled_tokens_follow_transformers_distribution(server, model, settings, processors):
    prompt = server.token_ids(tiny.text(12))
    answers = [complete(server, prompt=prompt, n=100, seed=100 * i, max_tokens=1, **settings) for i in range(10)]
    seen = Counter(choice["token_ids"][0] for answer in answers for choice in answer["choices"])
    shape = transformers.LogitsProcessorList(getattr(transformers, name)(value) for name, value in processors)
    with torch.no_grad():
        expected = 1000 * shape(torch.tensor([prompt]), model(torch.tensor([prompt])).logits[:, -1]).softmax(-1)[0]
    assert set(seen) == set(expected.nonzero().flatten().tolist())
    chi_square = sum((seen[token] - expected[token]) ** 2 / expected[token] for token in seen)
    assert len(seen) > 2
    assert torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2), chi_square / 2) > 0.001


def test_n_gives_the_answers_of_consecutive_seeds_and_counts_the_prompt_once(server):
    body = {"max_tokens": 5, "ignore_eos": True}
    answer = complete(server, prompt=["the", "cat"], n=2, seed=7, **body)
    alone = [complete(server, prompt=p, seed=seed, **body)["choices"][0] for p in ("the", "cat") for seed in (7, 8)]
    assert answer["choices"] == [choice | {"index": index} for index, choice in enumerate(alone)]
    prompt_tokens = len(server.token_ids("the")) + len(server.token_ids("cat"))
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (prompt_tokens, 20)

    usage = {"stream_options": {"include_usage": True}}
    *chunks, last, _ = server.events(
        "/v1/completions", prompt=["the", "cat"], n=2, seed=7, stream=True, **body, **usage
    )
    texts = ["".join(c["choices"][0]["text"] for c in chunks if c["choices"][0]["index"] == i) for i in range(4)]
    assert (texts, last["usage"]) == ([choice["text"] for choice in alone], answer["usage"])


def test_best_of_gives_the_highest_mean_logprob(server):
    def mean(sequence):
        return sum(token["logprob"] for token in sequence["tokens"]) / len(sequence["tokens"])

    for _ in range(8):
        details = server.generate("the", best_of=2, do_sample=True, max_new_tokens=4)["details"]
        (rival,) = details["best_of_sequences"]
        assert mean(details) >= mean(rival) - 1e-6
        again = server.generate("the", seed=rival["seed"], do_sample=True, max_new_tokens=4)
        assert again["generated_text"] == rival["generated_text"]

    assert server.generate("the", best_of=2, temperature=1.0, max_new_tokens=1)["details"]["best_of_sequences"]

    body = {"seed": 1, "max_tokens": 3, "logprobs": 0, "ignore_eos": True}
    best = max(complete(server, n=5, **body)["choices"], key=lambda choice: sum(choice["logprobs"]["token_logprobs"]))
    assert complete(server, best_of=5, **body)["choices"] == [best | {"index": 0}]


@pytest.mark.parametrize(
    ("route", "body", "kind", "words"),
    [
        ("/generate", {"parameters": {"best_of": 2}}, "validation", "greedy"),
        ("/generate", {"parameters": {"best_of": 2, "top_k": 3, "seed": 1}}, "validation", "`seed`"),
        ("/generate", {"parameters": {"best_of": 3, "top_k": 3}}, "validation", "2 (--max-best-of). Given: 3"),
        ("/v1/completions", {"suffix": "x"}, "suffix not supported", "`suffix`"),
        ("/v1/completions", {"prompt": ["a"] * 33}, "batch size exceeded", "32 (--max-client-batch-size)"),
        ("/v1/completions", {"prompt": ["a"] * 2, "n": 65}, "validation", "128 (--max-concurrent-requests)"),
        ("/v1/completions", {"logit_bias": {"331": 1}}, "validation", "`logit_bias` holds the token 331"),
        ("/v1/completions", {"logit_bias": {"the": 1}}, "validation", "keyed by token ids"),
        ("/v1/completions", {"min_tokens": 3, "max_tokens": 2}, "validation", "`min_tokens` must be >= 0 and <= 2"),
        ("/v1/completions", {"images": ["data:;base64,"]}, "validation", "a model of text alone"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, route, body, kind, words):
    error = server.post(route, 422, **{"inputs": "the", "prompt": "the"} | body)
    assert (error["error_type"], words in error["error"]) == (kind, True), error


def test_sagemakers_and_vertexs_routes_go_by_the_bodys_shape(server):
    generate = {"inputs": "the", "parameters": {"max_new_tokens": 3}}
    chat, completion = {"messages": HELLO, "max_tokens": 3, "seed": 1}, {"prompt": "the", "max_tokens": 3, "seed": 1}
    assert server.post("/invocations", **generate) == server.post("/", **generate)
    for route, body in [("/v1/chat/completions", chat), ("/v1/completions", completion)]:
        assert server.post("/invocations", **body)["choices"] == server.post(route, **body)["choices"]
    assert "`inputs`, `messages` or `prompt`" in server.http.post("/invocations", json={}).text

    said = server.post("/v1/chat/completions", **chat)["choices"][0]["message"]["content"]
    expected = [server.post("/generate", **generate)["generated_text"], said]
    assert server.post("/vertex", instances=[generate, chat]) == {"predictions": expected}
    assert server.http.post("/generate", json=generate).headers["x-compute-type"] == "1-test"


def test_the_docs_page_brings_its_own_assets(server):
    assert "swagger-ui" in server.http.get("/docs", follow_redirects=True).text
    assert len(server.http.get("/docs/swagger-ui-bundle.js").content) > 100_000
    assert '"validatorUrl": "none"' in server.http.get("/docs/swagger-initializer.js").text
    assert "/vertex" in server.http.get("/api-doc/openapi.json").json()["paths"]


def test_every_metric_of_tgis_is_exported(server):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda count: complete(server, n=8, max_tokens=count, ignore_eos=True), (300, 5, 200, 9)))
    names = """request_count request_success request_failure batch_inference_count batch_inference_success
        batch_inference_failure batch_concat queue_size batch_current_size batch_current_max_tokens batch_total_tokens
        batch_max_total_tokens request_duration request_validation_duration request_queue_duration
        request_inference_duration request_mean_time_per_token_duration batch_inference_duration batch_forward_duration
        batch_decode_duration batch_filter_duration batch_concat_duration request_input_length request_generated_tokens
        request_max_new_tokens batch_next_size request_skipped_tokens"""
    lines = server.http.get("/metrics").text.splitlines()
    assert {line.split()[2] for line in lines if line.startswith("# TYPE tgi_")} == {f"tgi_{n}" for n in names.split()}
