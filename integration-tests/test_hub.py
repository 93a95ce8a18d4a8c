"""Hub ids, against a small stand-in for the hub on loopback."""

import hashlib
import json
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from harness import SHARDLINE, Server, environment, refusal, run
from shardline.checkpoint import config_files
from shardline.checkpoint.source import locate
from shardline.checkpoint.storage import open_storage

SHA = "5" * 40
CHAT = {"messages": [{"role": "user", "content": "the cat"}], "max_tokens": 8, "temperature": 0}


class Hub(BaseHTTPRequestHandler):
    """Has one gated repository, `org/tiny` or just `tiny`, with one branch, `v2`."""

    def log_message(self, *_):
        pass

    def answer(self):
        path = self.path.partition("?")[0]
        if self.server.busy and (self.command, path) not in self.server.asked:
            self.server.asked.add((self.command, path))
            return self.send(self.server.busy, headers={"Retry-After": 0})
        found = re.fullmatch(
            r"(?:/api/models)?/(?:org/)?tiny(?:/(revision|resolve|tree|paths-info)/([^/]+)/?(.*))?", path
        )
        if not found:
            return self.send(404, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, name = found.groups()
        if revision not in (self.server.branch, self.server.sha, None):
            return self.send(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()} | {"optimizer.pt": b"unwanted"}
        if kind in ("tree", "paths-info"):
            entries = [{"type": "file", "path": file, "size": len(data), "oid": SHA} for file, data in files.items()]
            return self.send(200, json.dumps(entries).encode())
        if kind != "resolve":
            info = {"id": "org/tiny", "sha": self.server.sha, "siblings": [{"rfilename": file} for file in files]}
            return self.send(200, json.dumps(info).encode())
        if self.headers["Authorization"] != "Bearer hf_test":
            return self.send(401, headers={"X-Error-Code": "GatedRepo"})
        data, headers = files[name], {"X-Repo-Commit": self.server.sha, "ETag": hashlib.sha1(files[name]).hexdigest()}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.send(206, data[int(part[1]) : int(part[2]) + 1], headers)
        self.server.downloads.extend([name] * (self.command == "GET"))
        return self.send(200, data, headers)

    do_GET = do_HEAD = do_POST = answer

    def send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))


@pytest.fixture
def hub(llama_folder, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.downloads = llama_folder, []
        server.branch, server.sha, server.busy, server.asked = "v2", SHA, None, set()
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        server.env |= {"HF_TOKEN": "", "HF_HUB_CACHE": "", "HF_HUB_OFFLINE": ""}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_revision_downloads_with_the_token_and_then_starts_offline(hub, tmp_path):
    env = hub.env | {"HF_TOKEN": "hf_test"}
    inspected = run("inspect", "org/tiny", "--revision", "v2", env=env)
    assert inspected.returncode == 0, inspected.stderr
    assert "model.safetensors" not in hub.downloads

    with Server("org/tiny/", "--revision", "v2", env=env) as server:
        expected = server.post("/v1/chat/completions", **CHAT)["choices"]
        assert server.info["model_sha"] == SHA
        assert re.search(r"model\.safetensors: 100%", server.log), "no progress bar"
        assert "hf_test" not in server.log
    assert sorted(hub.downloads) == sorted(file.name for file in hub.folder.iterdir())
    assert (tmp_path / f"home/hub/models--org--tiny/snapshots/{SHA}/model.safetensors").exists()

    hub.folder = None  # any further call would fail
    with Server("org/tiny", "--revision", "v2", env=hub.env | {"HF_HUB_OFFLINE": "1"}) as server:
        assert server.post("/v1/chat/completions", **CHAT)["choices"] == expected
        assert (server.info["model_sha"], "offline mode is on" in server.log) == (SHA, True)


def test_tgis_download_command_leaves_all_that_an_offline_start_needs(hub):
    command = [SHARDLINE.with_name("text-generation-server"), "download-weights", "org/tiny", "--revision", "v2"]
    subprocess.run(
        [*command, "--extension", ".safetensors"], env=environment(hub.env | {"HF_TOKEN": "hf_test"}), check=True
    )
    assert sorted(hub.downloads) == sorted(file.name for file in hub.folder.iterdir())
    assert run("inspect", "org/tiny", "--revision", "v2", env=hub.env | {"HF_HUB_OFFLINE": "1"}).returncode == 0


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["org/tiny", "--revision", "v2"], "org/tiny is a gated repository, and no token is set. Request access"),
        (["org/tiny"], "org/tiny has no revision main"),
        (["org/tinny"], "No such folder or repository: org/tinny"),
    ],
)
def test_the_hubs_refusal_is_named(hub, words, expected):
    assert expected in refusal(*words, env=hub.env)


def test_no_network(hub):
    with socket.socket() as deaf:  # ours, and not listening
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"Cannot reach {endpoint} to fetch org/tiny" in refusal(
            "org/tiny", env=hub.env | {"HF_ENDPOINT": endpoint}
        )


@pytest.fixture
def fetch(hub, tmp_path, monkeypatch):
    """What a start, or with `headers_only` an inspection, does with the hub, in this process. Gives the commit."""
    endpoint, hub.branch = hub.env["HF_ENDPOINT"], "main"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))

    def fetch(name="org/tiny", headers_only=False, offline=False, token="hf_test"):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        monkeypatch.setenv("HF_TOKEN", token)
        source = locate(name, None, None)
        config_files.fetch(source, with_code=False)
        assert open_storage(source, headers_only).tensors
        return source.sha

    return fetch


def test_a_snapshot_without_weights_never_hides_one_with_them(hub, fetch, tmp_path):
    ref = tmp_path / "home/hub/models--org--tiny/refs/main"
    assert fetch() == SHA
    hub.sha = "6" * 40
    assert fetch(headers_only=True) == hub.sha
    config_files.fetch_from("org/tiny", None, with_code=False)  # as --tokenizer does
    assert ref.read_text() == fetch(offline=True) == SHA
    ref.write_text(hub.sha)  # as transformers does when it loads only a config
    assert fetch(offline=True) == SHA
    assert fetch() == fetch(offline=True) == hub.sha


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(status, hub, fetch, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.busy = status
    assert fetch() == SHA


def test_a_gated_model_is_served_from_the_cache_after_a_commit_that_we_may_not_read(hub, fetch):
    fetch()
    hub.sha = "6" * 40
    assert fetch(token="") == SHA


def test_a_cache_that_is_mounted_at_hf_home_is_found(hub, fetch, tmp_path):
    fetch()
    (tmp_path / "home/hub/models--org--tiny").rename(tmp_path / "home/models--org--tiny")
    hub.downloads.clear()
    assert (fetch(), fetch(offline=True), hub.downloads) == (SHA, SHA, [])


def test_a_name_without_an_owner_can_be_inspected(hub, fetch):
    assert fetch("tiny", headers_only=True) == SHA
    assert "model.safetensors" not in hub.downloads
