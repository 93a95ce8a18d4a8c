"""Starts the installed `shardline` command as a user would, and talks to it over loopback."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

SHARDLINE = Path(sys.executable).with_name("shardline")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 240  # seconds; only a broken test waits this long


def environment(more=None):
    """Ours, less whatever the launcher would take for a flag."""
    flags = ("HOSTNAME", "PORT", "MODEL_ID", "REVISION", "API_KEY", "DTYPE", "TOKENIZER", "LOG_LEVEL")
    ours = {name: value for name, value in os.environ.items() if name not in flags}
    # A tiny model gains nothing from a second thread, and the other core is the other test worker's.
    return ours | {"SHARDLINE_CPU_THREADS": "1"} | (more or {})


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run(*words, env=None, cwd=None):
    """For a command that ends by itself."""
    command = [SHARDLINE, *map(str, words)]
    return subprocess.run(command, env=environment(env), cwd=cwd, capture_output=True, text=True, timeout=PATIENCE)


def last_line(output):
    """Of a failed start, which has no traceback and ends with a cause and a remedy."""
    assert "Traceback" not in output, output
    line = output.splitlines()[-1]
    assert re.fullmatch(r"Error: .+\. [A-Z].+\.", line), output
    return line


def refusal(model, *flags, **how):
    with Server(model, *flags, wait=False, **how) as server:
        wait_for(lambda: server.process.poll() is not None or "Ready" in server.log, "the refusal")
        assert server.process.returncode == 1, server.log
        return last_line(server.log)


class Server:
    def __init__(self, model, *flags, env=None, cwd=None, wait=True, command=(SHARDLINE,)):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        words = [*command, *(["--model-id", model] if model else []), "--hostname", "127.0.0.1", "--port", 0, *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, words)), env=environment(env), cwd=cwd, stdout=log, stderr=log, start_new_session=True
            )
        # An idle connection is given up before the shortest --client-timeout of any test would close it.
        self.http = httpx.Client(timeout=PATIENCE, trust_env=False, limits=httpx.Limits(keepalive_expiry=1))
        if wait:
            try:
                self.wait_until_ready()
            except BaseException:
                self.__exit__()
                raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._folder.cleanup()

    def wait_until_ready(self):
        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"Ready on (http://[\d.]+:(\d+))", self.log)

        found = wait_for(address, "the server")
        self.url, self.port = found[1], int(found[2])
        self.http.base_url = self.url

    @property
    def log(self):
        """With all that the launcher has logged so far: the thread that writes the log sleeps once it is done."""

        def is_written():
            with suppress(FileNotFoundError, ProcessLookupError):
                tasks = Path(f"/proc/{self.process.pid}/task").glob("*/stat")
                return not any(re.search(r"\(log\) [RD]", task.read_text()) for task in tasks)

        wait_for(is_written, "the log")
        return self._log.read_text()

    @property
    def shard(self):
        def find():
            children = psutil.Process(self.process.pid).children()
            return [child for child in children if "--socket" in child.cmdline()]

        return wait_for(find, "the shard")[0]

    @property
    def info(self):
        return self.http.get("/info").json()

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def post(self, route, status=200, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == status, response.text
        return response.json()

    def events(self, route, **body):
        with self.http.stream("POST", route, json=body) as response:
            assert response.headers["content-type"] == "text/event-stream", response.read()
            for line in response.iter_lines():
                if line.startswith("data: "):
                    yield line[6:] if line == "data: [DONE]" else json.loads(line[6:])

    def generate(self, inputs, **parameters):
        return self.post("/generate", inputs=inputs, parameters={"details": True} | parameters)

    def token_ids(self, inputs):
        return [token["id"] for token in self.post("/tokenize", inputs=inputs)]
