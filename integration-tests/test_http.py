"""The wire formats, on a tiny model."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

import tiny
from harness import Server, wait_for

HELLO = [{"role": "user", "content": "the cat"}]
CONTEXT = 100_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tiny.model("mistral", max_position_embeddings=CONTEXT, sliding_window=40)
    model.lm_head.weight.data[:4] = 0  # so that no greedy answer ends by itself
    with Server(tiny.save(model, tmp_path_factory.mktemp("model")), "--payload-limit", 1_000_000) as running:
        yield running


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_generate_has_details_only_when_asked_and_timing_headers(server):
    response = server.http.post("/generate", json={"inputs": "the 字", "parameters": {"max_new_tokens": 3}})
    assert list(response.json()) == ["generated_text"]
    assert (response.headers["x-generated-tokens"], response.headers["x-compute-characters"]) == ("3", "5")
    assert all(response.headers[f"x-{name}-time"].isdigit() for name in ("total", "validation", "queue", "inference"))

    details = server.generate("the", max_new_tokens=3)["details"]
    assert details | {"tokens": 3} == {
        "finish_reason": "length",
        "generated_tokens": 3,
        "seed": None,
        "prefill": [],
        "tokens": 3,
    }
    assert [list(token) for token in details["tokens"]] == [["id", "text", "logprob", "special"]] * 3


def test_a_stream_counts_from_one_and_ends_with_the_text(server):
    parameters = {"max_new_tokens": 3, "details": True, "seed": 5, "do_sample": True}
    *first, last = server.events("/generate_stream", inputs="the cat", parameters=parameters)
    assert [(event["index"], event["generated_text"], event["details"]) for event in first] == [
        (1, None, None),
        (2, None, None),
    ]
    length = len(server.token_ids("the cat"))
    assert last["details"] == {"finish_reason": "length", "generated_tokens": 3, "seed": 5, "input_length": length}
    assert last["generated_text"] == server.generate("the cat", **parameters)["generated_text"]


def test_the_root_route_gives_a_list_with_the_prompt(server):
    text = server.generate("the", max_new_tokens=4)["generated_text"]
    assert server.post("/", inputs="the", parameters={"max_new_tokens": 4}) == [{"generated_text": "the" + text}]


def test_a_request_without_parameters_samples(server):
    def start(**body):
        events = server.events("/generate_stream", inputs="the", **body)
        return [event["token"]["id"] for event, _ in zip(events, range(30), strict=False)]

    assert start(parameters={}) == start(parameters={}) != start()


def test_tokenize_gives_byte_offsets(server):
    spans = server.post("/tokenize", inputs="café the")
    assert [span["id"] for span in spans] == tiny.tokenizer().encode("café the")
    assert (spans[-1]["text"], spans[-1]["start"], spans[-1]["stop"]) == (" the", 5, 9)


def test_truncate_keeps_the_last_tokens(server):
    tail = " the cat sat"
    truncated = server.generate(tiny.text(20) + tail, truncate=len(server.token_ids(tail)), max_new_tokens=3)
    assert truncated == server.generate(tail, max_new_tokens=3)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"temperature": 0}, "`temperature` must be strictly positive. Given: 0"),
        ({"top_p": 1.5}, "`top_p` must be > 0.0 and < 1.0. Given: 1.5"),
        ({"top_k": -3}, "`top_k` must be >= 1. Given: -3"),
        ({"max_new_tokens": 0}, "`max_new_tokens` must be >= 1. Given: 0"),
        ({"frequency_penalty": 3}, "`frequency_penalty` must be >= -2.0 and <= 2.0. Given: 3"),
        ({"top_n_tokens": 21}, "`top_n_tokens` must be at most 20 (--max-top-n-tokens). Given: 21"),
        ({"truncate": CONTEXT}, f"`truncate` must be >= 1 and <= {CONTEXT - 1}. Given: {CONTEXT}"),
        ({"stop": ["a"] * 65}, "the number of `stop` sequences must be at most 64 (--max-stop-sequences). Given: 65"),
    ],
)
def test_validation_gives_the_limit_and_the_value(server, parameters, message):
    expected = {"error": f"Input validation error: {message}", "error_type": "validation"}
    assert server.post("/generate", 422, inputs="the", parameters=parameters) == expected
    assert list(server.events("/generate_stream", inputs="the", parameters=parameters)) == [expected]


def test_what_would_crash_a_step_never_reaches_one(server):
    assert "vocabulary ends at 330" in server.post("/v1/completions", 422, prompt=[5, 331])["error"]
    assert "cannot be empty" in server.post("/generate", 422, inputs="")["error"]
    assert "cannot be empty" in server.post("/v1/completions", 422, prompt=[[]])["error"]
    for extreme in (1e-300, 1e300):
        answer = server.generate(
            "the cat", temperature=extreme, repetition_penalty=extreme, top_k=2**62, max_new_tokens=3, seed=0
        )
        assert answer["details"]["generated_tokens"] >= 1


def test_new_tokens_that_cannot_fit_are_refused_with_all_numbers(server):
    error = server.post("/v1/completions", 422, prompt=[5] * (CONTEXT - 10), max_tokens=11)["error"]
    assert f"<= {CONTEXT}. Given: {CONTEXT - 10} `inputs` tokens and 11 `max_new_tokens`" in error


def test_a_text_far_beyond_the_limit_is_refused_or_truncated_without_tokenizing_all_of_it(llama_folder):
    flood = "the cat " * 3_000_000
    with Server(llama_folder) as server:
        assert "at most 399 tokens. Given: about 900" in server.post("/generate", 422, inputs=flood)["error"]
        assert "Given: about 900" in server.post("/tokenize", 422, inputs=flood)["error"]
        truncated = {"truncate": 9, "max_new_tokens": 2}
        assert server.generate(flood, **truncated) == server.generate(flood[-80:], **truncated)
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())
        assert int(peak[1]) < 400_000


def test_bodies_that_are_not_requests_get_plain_statuses(server):
    def status(content, kind="application/json"):
        return server.http.post("/generate", content=content, headers={"content-type": kind}).status_code

    assert [status("{"), status("{}", "text/plain"), status("{}"), status(" " * 1_000_001)] == [400, 415, 422, 413]


def test_the_hubs_client_generates_streams_and_chats(server):
    hub = InferenceClient(base_url=server.url, token="none")
    text = server.generate("the", max_new_tokens=5)["generated_text"]
    assert hub.text_generation("the", max_new_tokens=5, return_full_text=False) == text
    assert "".join(hub.text_generation("the", max_new_tokens=5, stream=True)) == text
    assert hub.chat_completion(HELLO, max_tokens=2, temperature=0).usage.completion_tokens == 2
    with pytest.raises(ValidationError, match="temperature"):
        hub.text_generation("the", temperature=-1)


def test_openais_client_completes_a_batch_in_order(client):
    prompts = [tiny.text(90), "the", "cat"]
    answer = client.completions.create(model="x", prompt=prompts, max_tokens=4, temperature=0, logprobs=2)
    alone = [
        client.completions.create(model="x", prompt=p, max_tokens=4, temperature=0).choices[0].text for p in prompts
    ]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(alone))
    assert (answer.usage.completion_tokens, len(answer.choices[0].logprobs.token_logprobs)) == (12, 4)


def test_openais_client_streams_chat_with_usage(client):
    request = {"model": "x", "messages": HELLO, "max_tokens": 6, "seed": -3, "top_p": 1, "presence_penalty": 0.5}
    whole = client.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    assert [len(entry.top_logprobs) for entry in whole.choices[0].logprobs.content] == [2] * 6
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * 5
    assert (chunks[-1].choices[0].finish_reason, last.choices, last.usage.completion_tokens) == ("length", [], 6)


def test_max_completion_tokens_alone_limits_chat(server):
    answer = server.post("/v1/chat/completions", messages=HELLO, max_completion_tokens=1, temperature=0)
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (1, "length")


def test_chat_without_max_tokens_runs_to_the_end_of_the_context(llama_folder):
    with Server(llama_folder) as server:
        for more in ({}, {"max_tokens": None}):
            answer = server.post("/v1/chat/completions", messages=HELLO, ignore_eos=True, **more)
            assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (400, "length")


def test_the_log_starts_before_the_shard_and_ends_with_the_version_and_the_playground(server):
    lines, version = server.log.splitlines(), server.info["version"]
    assert f"Starting Shardline {version} with " in lines[0]
    ready = next(number for number, line in enumerate(lines) if line.endswith(f"Ready on {server.url}"))
    assert lines[ready + 1].endswith("Connected")
    assert lines[ready + 2].endswith(f"Shardline {version} has its playground at {server.url}/playground")


def test_a_failures_line_names_the_adapter_as_text(server):
    response = server.http.post("/generate", json={"inputs": "the", "parameters": {"adapter_id": "a\nb"}})
    assert response.status_code == 422
    assert rf'Failure id="{response.headers["x-request-id"]}" adapter="a\nb" route="/generate"' in server.log


def test_each_request_is_counted_and_logged_once(server):
    limit = {"max_new_tokens": 1}
    requests = {
        "/generate": {"inputs": "secret", "parameters": limit | {"seed": 41, "do_sample": True}},
        "/generate_stream": {"inputs": "secret", "parameters": limit},
        "/": {"inputs": "secret", "parameters": limit},
        "/v1/completions": {"prompt": "secret", "max_tokens": 1},
        "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    }
    wait_for(lambda: server.metric("tgi_batch_current_size") == 0, "earlier requests to end")
    for route, body in requests.items():
        count, log = server.metric("tgi_request_count"), server.log
        response = server.http.post(route, json=body)
        assert response.status_code == 200
        assert server.metric("tgi_request_count") == count + 1
        (line,) = server.log.removeprefix(log).splitlines()
        times = "total_time", "validation_time", "queue_time", "inference_time", "time_per_token"
        assert re.search(f'route="{route}" ' + "".join(rf"{name}=[\d.]+[nµm]?s " for name in times), line)
        assert f'id="{response.headers["x-request-id"]}" route=' in line
        assert not re.search(r"Some\(|None", line)
    assert response.json()["id"] == f"chatcmpl-{response.headers['x-request-id']}"
    assert " seed=41 " in server.log
    assert "secret" not in server.log
    assert server.metric('tgi_request_duration_bucket{le="+Inf"}') == server.metric("tgi_request_success")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled_and_its_pages_are_freed(server, stream):
    dropped = 'tgi_request_failure{err="dropped"}'
    wait_for(lambda: server.metric("tgi_batch_current_size") == 0, "earlier requests to end")
    before = server.metric(dropped)
    body = json.dumps({"prompt": "the", "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with ThreadPoolExecutor() as pool:
        with socket.create_connection(("127.0.0.1", server.port)) as leaver:
            leaver.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_for(lambda: server.metric("shardline_cache_pages_held") > 0, "the request to run")
            stayer = pool.submit(server.post, "/v1/completions", prompt="cat", max_tokens=3000, ignore_eos=True)
            wait_for(lambda: server.metric("tgi_batch_current_size") == 2, "both to run")
        assert stayer.result()["usage"]["completion_tokens"] == 3000
    wait_for(lambda: server.metric("shardline_cache_pages_held") == 0, "the pages to be freed")
    assert server.metric(dropped) == before + 1
    assert server.generate("the", max_new_tokens=2)["details"]["generated_tokens"] == 2
