"""`shardline bench` against a mock with other servers' habits and faults. A real server is in test_harnesses.py."""

import json
import math
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from shardline.bench import plot
from shardline.bench.__main__ import app
from shardline.bench.stats import Latency, Level, Timing

MODEL = "<b>&$\\x$字\x1b"
ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
WORD = {"choices": [{"delta": {"content": "a"}}]}
END = {"choices": [{"delta": {}, "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5}}


class Mock(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, text):
        with suppress(ConnectionError):  # one failure ends the other requests
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": MODEL}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, self.headers["Authorization"], body))
        status, events = self.server.answer()
        self.reply(status, ": hello\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events))


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as running:
        running.asked, running.url = [], f"http://127.0.0.1:{running.server_port}"
        running.answer = lambda: (200, [ROLE, WORD, WORD, WORD, END, USAGE])
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def bench(tmp_path):
    def run(url, *words):
        usual = ["--concurrency=1,3", "--rounds=2", "--new-tokens=5", "--seed=0", f"--output={tmp_path}/v1.5"]
        return CliRunner().invoke(app, [url, *usual, *words])

    return run


def test_a_connection_that_the_server_drops_between_requests_is_opened_again(mock, bench, monkeypatch):
    def answer_one_request_without_saying_so(self):
        self.handle_one_request()
        mock.dropped += bool(self.rfile.readline())

    def reply(self, status, text):
        self.wfile.write(f"HTTP/1.1 {status} OK\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())

    mock.dropped = 0
    monkeypatch.setattr(Mock, "handle", answer_one_request_without_saying_so)
    monkeypatch.setattr(Mock, "reply", reply)
    assert bench(mock.url).exit_code == 0
    assert mock.dropped > 0


def levels(folder):
    return json.loads((folder / "v1.5.json").read_text())["levels"]


def test_a_level_has_all_its_clients_open_at_once_and_every_prompt_is_new(mock, bench, tmp_path):
    together, usual = threading.Barrier(3, timeout=60), mock.answer

    def answer():
        if len(mock.asked) > 3:  # past the warm-up and the first level
            together.wait()
        return usual()

    mock.answer = answer
    result = bench(mock.url + "/v1/", "--chat", "--api-key=secret", "--shared-words=9", "--prompt-words=20")
    assert result.exit_code == 0, result.output
    counts = [(level["requests"], level["prompt_tokens"], level["new_tokens"]) for level in levels(tmp_path)]
    assert counts == [(2, 14, 10), (6, 42, 30)]
    assert {(path, key, body["model"]) for path, key, body in mock.asked} == {
        ("/v1/chat/completions", "Bearer secret", MODEL)
    }
    prompts = [tuple(body["messages"][0]["content"].split()) for *_, body in mock.asked]
    assert (len(set(prompts)), len({words[:9] for words in prompts}), {*map(len, prompts)}) == (9, 3, {29})
    assert "secret" not in (tmp_path / "v1.5.json").read_text()
    assert "<b>&$\\x$字" in ElementTree.parse(tmp_path / "v1.5.svg").getroot().itertext()


def test_without_usage_the_events_with_text_are_counted_and_that_is_said(mock, bench, tmp_path):
    mock.answer = lambda: (200, [ROLE, WORD, WORD, WORD, END])
    result = bench(mock.url, "--no-ignore-eos")
    assert [level["new_tokens"] for level in levels(tmp_path)] == [6, 18]
    assert "no usage" in result.output
    assert "3.0 tokens on average, not 5" in result.output
    assert not any("ignore_eos" in body for *_, body in mock.asked)


@pytest.mark.parametrize(
    ("status", "events", "cause"),
    [
        (429, [], "Lower --concurrency"),
        (401, [], "--api-key"),
        (200, [WORD, {"error": {"message": "out of luck"}}], "out of luck"),
        (200, [WORD], "no whole stream"),
        (200, [[1, 2]], "OpenAI's format"),
    ],
)
def test_a_failure_names_its_cause_and_keeps_the_levels_before_it(mock, bench, tmp_path, status, events, cause):
    usual = mock.answer
    mock.answer = lambda: (status, events) if len(mock.asked) > 3 else usual()
    result = bench(mock.url)
    assert result.exit_code == 1
    assert cause in result.output.splitlines()[-1]
    assert [level["concurrency"] for level in levels(tmp_path)] == [1]


def test_bad_arguments_are_refused_before_any_load(mock, bench, tmp_path):
    assert "--concurrency" in bench(mock.url, "--concurrency=1,0").output
    assert "no folder" in bench(mock.url, f"--output={tmp_path}/absent/x").output
    assert "no HTTP address" in bench(mock.url.replace("http", "ftp")).output
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "server is running" in bench(f"127.0.0.1:{deaf.getsockname()[1]}").output
    assert not mock.asked


def test_figures_follow_from_the_timings():
    timings = [Timing([1, 3, 6], 7, 10, 3), Timing([2, 3], 4, 20, 5)]
    level = Level.of(2, timings, seconds=8, cpu_seconds=2)
    assert (level.tokens_per_second, level.requests_per_second, level.client_cpu) == (1, 0.25, 0.25)
    assert (level.first_token_ms, level.token_gap_ms) == (Latency(1000, 2000), Latency(2000, 3000))
    assert Latency.of(range(200, 0, -1)) == Latency(100_000, 198_000)


def test_points_lie_on_a_scale_from_zero_and_one_token_answers_have_no_gaps():
    measured = [Level.of(count, [Timing([1], 1, 1, 1)] * count, 1, 0) for count in (1, 2, 4)]
    rates, _, gaps = plot.sweep_figure("", measured).axes
    assert list(rates.lines[0].get_ydata()) == [1, 2, 4]
    assert [label.get_text() for label in rates.get_xticklabels()] == ["1", "2", "4"]
    assert rates.get_ylim()[0] == 0 < 4 < rates.get_ylim()[1]
    assert all(math.isnan(gap) for line in gaps.lines for gap in line.get_ydata())


def test_it_does_not_import_torch():
    code = "import sys, shardline.bench.__main__; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
