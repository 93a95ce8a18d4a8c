"""A shard that dies or hangs comes back, and nobody's answer shows it."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiny
from harness import Server, last_line, wait_for

LONG = {"prompt": tiny.text(40), "max_tokens": 3000, "ignore_eos": True, "seed": 1, "frequency_penalty": 0.1}
DEADLY_SEED = 666
# A bug in a kernel that only one request runs into.
CRASH = f"""
import ctypes, hashlib, struct
real = hashlib.blake2b
def crashing(data=b"", **options):
    return ctypes.string_at(0) if data[:8] == struct.pack("<Q", {DEADLY_SEED}) else real(data, **options)
hashlib.blake2b = crashing
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model = (
        tmp_path_factory.mktemp("files"),
        tiny.model("mistral", max_position_embeddings=10**7, sliding_window=40),
    )
    tiny.save(model, folder / "model")
    tiny.adapter(model, folder / "lora")
    (folder / "sitecustomize.py").write_text(CRASH)
    return folder


@pytest.fixture(scope="module")
def server(files):
    flags = ("--enable-adapter-api", "--step-timeout", 6, "--max-shard-restarts", 2)
    with Server(files / "model", *flags, env={"PYTHONPATH": str(files)}) as running:
        yield running


def begin(server, **body):
    """A stream that has had its first token."""
    events = server.events("/v1/completions", stream=True, **LONG | body)
    first = next(events)
    return lambda: "".join(event["choices"][0]["text"] for event in [first, *events][:-1])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_streams_carry_on_with_the_same_bytes_and_adapters_come_back(server, files, how):
    server.post("/v1/load_lora_adapter", lora_name=how.name, lora_path=str(files / "lora"))
    bodies = [{}, {"model": how.name}, {"response_format": {"type": "regex", "value": "[a-f ]+"}, "ignore_eos": False}]
    bodies[2]["logit_bias"] = {"1": -100, "3": -100}
    expected = [begin(server, **body)() for body in bodies]
    restarts, shard = server.metric("shardline_shard_restarts_total"), server.shard
    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(begin(server, **body)) for body in bodies]
        shard.send_signal(how)
        wait_for(lambda: server.http.get("/health").status_code == 503, "the restart")
        assert (server.http.get("/live").status_code, server.metric("shardline_ready")) == (200, 0)
        assert not streams[-1].done()
        late = pool.submit(lambda: begin(server, model=how.name)())
        assert [stream.result() for stream in [*streams, late]] == [*expected, expected[1]]
    assert server.metric("shardline_shard_restarts_total") == restarts + 1
    assert ("The shard hangs" if how == signal.SIGSTOP else "SIGKILL") in server.log
    assert not shard.is_running()


def test_a_request_that_kills_the_shard_fails_alone(server):
    expected = begin(server)()
    with ThreadPoolExecutor() as pool:
        innocent = pool.submit(begin(server))
        error = server.post("/v1/completions", 424, prompt="the", seed=DEADLY_SEED)
        assert "the shard dies whenever it runs this request" in error["error"]
        assert innocent.result() == expected
    assert "SIGSEGV" in server.log
    assert server.generate("the", max_new_tokens=1)["details"]["generated_tokens"] == 1


def test_when_restarts_fail_requests_get_the_cause_and_the_launcher_exits(server, files):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.post, "/v1/completions", 424, prompt="the", ignore_eos=True)
        wait_for(lambda: server.metric("tgi_batch_current_size") == 1, "the request to run")
        shutil.rmtree(files / "model")
        server.shard.kill()
        assert str(files / "model") in answer.result()["error"]
    assert server.process.wait() == 1
    assert "attempt 2 of 2" in server.log
    assert str(files / "model") in last_line(server.log)
