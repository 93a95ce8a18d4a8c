"""Embedding models and rerankers behind a server, through real clients, against sentence-transformers."""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel

import tiny
from harness import Server, refusal, wait_for
from in_process import InProcess, Prompt
from shardline import LLM, PoolingParams
from test_docs import PAGES, Reader, examples
from test_pooling import build, save_embedder

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
OTHER_EMBEDDERS = [
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has 3.7 million inhabitants.",
    "  Spaces,\ttabs and\nlines around [SEP] and </s> ",
    "Où est la gare ? Где вокзал? 火车站在哪里？ أين المحطة؟ 🚉",
    "a",
]
LONG = " ".join(f"Stone {number} lies by the river." for number in range(100))  # beyond any of these models


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def embed(server, texts, **fields):
    answer = client_of(server).embeddings.create(**{"model": "any", "input": texts} | fields)
    return np.array([one.embedding for one in answer.data], np.float32)


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def server():
    with Server(MINILM, "--enable-adapter-api", "--max-request-memory", 32, "--max-embedding-inputs", 3000) as running:
        yield running


@pytest.fixture(scope="module")
def reranker():
    with Server(RERANKER, "--served-model-name", "any", "--task", "score") as running:
        yield running


def assert_matches(server, theirs):
    expected, hub = theirs.encode([*TEXTS, LONG], batch_size=1), InferenceClient(server.url)
    assert_close(embed(server, [*TEXTS, LONG], extra_body={"truncate": True}), expected)
    assert_close(hub.feature_extraction(TEXTS[2])[0], expected[2])
    assert_close(hub.sentence_similarity(TEXTS[0], TEXTS[1:]), theirs.similarity(expected[0], expected[1:-1])[0])


def test_minilm_matches_sentence_transformers(server, minilm):
    assert_matches(server, minilm)
    assert (server.info["task"], server.info["max_input_tokens"]) == ("embed", 256)
    assert server.info["speculate"] == 0


@pytest.mark.parametrize("name", OTHER_EMBEDDERS)
def test_another_real_embedder_matches_sentence_transformers(name):
    with Server(name, wait=False) as server:
        theirs = SentenceTransformer(name, device="cpu")
        server.wait_until_ready()
        assert_matches(server, theirs)


def test_a_real_reranker_matches_sentence_transformers_through_each_client(reranker):
    documents = [*TEXTS, LONG]
    logits = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in documents], batch_size=1)
    order, scores = np.argsort(-logits).tolist(), 1 / (1 + np.exp(-logits))

    body = {"query": QUERY, "documents": documents, "truncate": True, "raw_scores": True, "return_documents": True}
    results = client_of(reranker).post("/rerank", body=body, cast_to=object)["results"]
    assert [(one["index"], one["document"]["text"]) for one in results] == [(at, documents[at]) for at in order]
    assert_close([one["relevance_score"] for one in results], logits[order])

    client = cohere.ClientV2("unused", base_url=reranker.url)
    best = client.rerank(model="any", query=QUERY, documents=documents, top_n=2, max_tokens_per_doc=4096).results
    assert_close([(one.index, one.relevance_score) for one in best], [(at, scores[at]) for at in order[:2]])

    (only,) = InferenceClient(reranker.url).text_classification([QUERY, TEXTS[0]], function_to_apply="none")
    assert_close(only.score, logits[0])
    ranked = reranker.post("/rerank", query=QUERY, texts=documents, truncate=True)
    assert_close([one["score"] for one in ranked], scores[order])
    assert_close(reranker.post("/predict", inputs=[[QUERY, TEXTS[1]]], raw_scores=True)[0][0]["score"], logits[1])


def test_a_served_name_is_the_only_one_that_is_answered(reranker):
    assert reranker.post("/v1/rerank", query="a", documents=["b"])["model"] == "any"
    assert "there is no `model`" in reranker.post("/v1/rerank", 404, model="b", query="a", documents=["b"])["error"]


def test_a_model_that_generates_is_not_started_to_embed(llama_folder):
    assert "the task pooling, but the checkpoint's files say generate" in refusal(llama_folder, "--runner", "pooling")


def test_minilm_in_int8_keeps_a_cosine_of_099_and_its_bytes_in_any_batch(minilm):
    texts, shard = [*TEXTS, LONG[:900]], InProcess(MINILM, quantize="int8")
    prompts = [Prompt(ids) for ids in minilm.tokenizer(texts)["input_ids"]]
    found = shard.vectors(prompts)
    assert 0.99 < minilm.similarity_pairwise(found, minilm.encode(texts)).min() < 0.99999
    assert np.array_equal(found, np.concatenate([shard.vectors([prompt]) for prompt in prompts]))


def test_ids_floats_dimensions_and_truncation_do_what_they_say(server, minilm):
    whole, ids = embed(server, TEXTS), minilm.tokenizer(TEXTS)["input_ids"]
    assert np.array_equal(embed(server, ids, encoding_format="float"), whole)
    assert np.array_equal(embed(server, ids[0]), whole[:1])
    assert np.array_equal(np.float32(server.post("/embed", inputs=TEXTS)), whole)
    assert_close(embed(server, TEXTS, dimensions=9), whole[:, :9] / np.linalg.norm(whole[:, :9], axis=1)[:, None])
    assert server.post("/v1/embeddings", input=TEXTS)["usage"]["prompt_tokens"] == sum(map(len, ids))
    for side, kept in [("right", "one two"), ("left", "three four")]:
        cut = server.post("/embed", inputs="one two three four", truncate_prompt_tokens=4, truncation_direction=side)
        assert cut == server.post("/embed", inputs=kept)


def test_a_vector_is_the_same_bytes_in_any_batch_with_an_adapter_and_across_a_crash(server, minilm, tmp_path):
    adapted = tiny.adapter(minilm[0].auto_model, tmp_path, target_modules=["query", "dense"])
    server.post("/v1/load_lora_adapter", lora_name="tuned", lora_path=str(tmp_path))
    texts, names = [LONG[: 7 * count] for count in range(1, 30)], ["any", "tuned"]
    alone = [np.concatenate([embed(server, text, model=name) for text in texts]) for name in names]
    mean = adapted(**minilm.tokenizer(texts[-1], return_tensors="pt"))[0][0].mean(0).detach().numpy()
    assert_close(alone[1][-1], mean / np.linalg.norm(mean))

    inputs, shard = server.metric("shardline_pooled_inputs_total"), server.shard
    shard.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(embed, server, texts[::-1], model=name) for name in names]
        wait_for(lambda: server.metric("tgi_batch_current_size"), "a step")
        shard.kill()
        assert np.array_equal([answer.result()[::-1] for answer in answers], alone)
    assert server.metric("shardline_shard_restarts_total") == 1
    assert server.metric("shardline_pooled_inputs_total") == inputs + 2 * len(texts)


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, 400, "`input[1]` must have at most 256 tokens. Given: 702"),
        ("/v1/embeddings", {"input": [[5] * 30_000]}, 400, "`input[0]` must have at most 256 tokens. Given: 30000"),
        ("/v1/embeddings", {"input": []}, 400, "`input` cannot be empty"),
        ("/v1/embeddings", {"input": [[]]}, 400, "`input[0]` has no tokens"),
        ("/v1/embeddings", {"input": [30522]}, 400, "vocabulary ends at 30521"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "`dimensions`"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, 400, "encoding_format: unknown variant"),
        ("/embed", {"inputs": "a", "truncate": "yes"}, 422, "truncate: invalid type"),
        ("/embed", {"inputs": "a", "prompt_name": "none"}, 422, "`prompt_name` must be one of the model's"),
        ("/embed", {"inputs": "a", "output_dtype": "int8"}, 422, "vectors are float32"),
        ("/embed", {"inputs": "a", "adapter_id": "none"}, 422, "there is no adapter"),
        ("/embed", {"inputs": ["a"] * 3001}, 422, "--max-embedding-inputs"),
        ("/embed", {"inputs": ["a"] * 3000}, 413, "the answer needs at least"),
        ("/embed", {"inputs": " " * 10**6}, 413, "--max-request-memory"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, 422, "Use /v1/embeddings or /embed"),
        ("/predict", {"inputs": "a"}, 422, "Use /v1/embeddings or /embed"),
        ("/generate", {"inputs": "a"}, 422, "Use /v1/embeddings or /embed"),
        ("/v1/completions", {"prompt": "a"}, 422, "Use /v1/embeddings or /embed"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, 422, "Use /v1/embeddings"),
        ("/v1/responses", {"input": "a"}, 400, "Use /v1/embeddings"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_no_memory_held(server, route, body, status, cause):
    response = server.http.post(route, json=body)
    assert (response.status_code, cause in response.text) == (status, True), response.text
    wait_for(lambda: server.metric("shardline_request_memory_bytes") == 0, "the memory")


def test_the_manuals_examples_run(server, reranker, tmp_path):
    reader = Reader(tmp_path)
    for example in examples(PAGES["embeddings.md"]):
        reader.run(example, reranker if "rerank" in example.code else server)


def test_a_decoder_embeds_from_python_with_its_prompts_in_chunks_and_from_the_prefix_cache(tmp_path):
    after, texts = (modules.Pooling(60, "lasttoken"), modules.Normalize()), [tiny.text(words) for words in (3, 60, 90)]
    theirs = save_embedder(build(AutoModel, "qwen3", {"head_dim": 16}), tmp_path, *after, prompts={"query": "a cat:"})
    expected = theirs.encode(texts, batch_size=1)
    with LLM(tmp_path / "model", runner="pooling", flags=tiny.SMALL_CHUNKS) as llm:
        cold, warm = ([one.outputs.embedding for one in llm.embed(texts)] for _ in range(2))
        assert cold == warm
        assert_close(cold, expected)
        (short,) = llm.embed(texts[1], prompt_name="query", pooling_params=PoolingParams(dimensions=7))
        options = {"prompt_name": "query", "truncate_dim": 7, "normalize_embeddings": True}
        assert_close(short.outputs.embedding, theirs.encode(texts[1], **options))
        assert_close([one.outputs.score for one in llm.score(texts[0], texts)], expected @ expected[0])
        with pytest.raises(ValueError, match=r"LLM\.embed"):
            llm.generate("a")


def test_a_decoder_reranks_from_python_through_its_chat_template(tmp_path):
    base = tiny.save(tiny.model("qwen3", head_dim=16, max_position_embeddings=100), tmp_path / "base")
    transformer = modules.Transformer(str(base), transformer_task="text-generation")
    transformer.tokenizer.pad_token = "</s>"
    CrossEncoder(modules=[transformer, LogitScore(7, 9)], device="cpu").save(str(tmp_path / "model"))
    query, documents = tiny.text(4), [tiny.text(words, 1) for words in (2, 9, 200)]
    expected = CrossEncoder(str(tmp_path / "model"), device="cpu").predict(
        [(query, one) for one in documents], batch_size=1
    )
    with LLM(tmp_path / "model") as llm:
        assert_close([one.outputs.score for one in llm.score(query, documents, truncate_prompt_tokens=-1)], expected)
        with pytest.raises(ValueError, match=r"`inputs\[2\]` must have at most 100 tokens"):
            llm.score(query, documents)


def test_a_swap_keeps_the_pooling_and_no_answer_mixes_two_models(server, minilm, tmp_path):
    """Last, because it changes the server's weights."""
    newer = copy.deepcopy(minilm)
    newer[0].auto_model.embeddings.LayerNorm.weight.data *= 0.5
    for name, prompts in {"prompted": {"query": "query: "}, "newer": {"query": ""}}.items():
        newer.prompts = prompts
        newer.save(str(tmp_path / name), create_model_card=False)
    refused = server.post("/update_weights_from_disk", 422, model_path=str(tmp_path / "prompted"))
    assert "its prompts are different" in refused["error"]

    texts = [f"Stone {number} lies by the river." for number in range(200)]
    (shard := server.shard).suspend()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(embed, server, texts)
        wait_for(lambda: server.metric("tgi_batch_current_size"), "a step")
        paused = pool.submit(server.post, "/pause")
        wait_for(lambda: server.http.get("/is_paused").json()["is_paused"], "the pause")
        shard.resume()
        paused.result()
        assert not answer.done()
        server.post("/update_weights_from_disk", model_path=str(tmp_path / "newer"))
        server.post("/resume")
        assert_close(answer.result()[::33], newer.encode(texts[::33]))
