"""The launcher's command line, and the life of its processes."""

import json
import os
import shutil
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import tiny
from harness import SHARDLINE, Server, environment, is_gone, last_line, refusal, run, wait_for

LONG = {"prompt": "the", "ignore_eos": True}


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A request with no token limit runs here for far longer than any test."""
    model = tiny.model("mistral", max_position_embeddings=10**7, sliding_window=40)
    return tiny.save(model, tmp_path_factory.mktemp("model"))


def socket_folder(server):
    words = server.shard.cmdline()
    return Path(words[words.index("--socket") + 1]).parent


def test_help_and_bad_flags_need_no_python(tmp_path):
    alone = shutil.copy(SHARDLINE, tmp_path)  # without the script that starts a shard

    def answer(*words, env=None):
        done = subprocess.run([alone, *words], capture_output=True, text=True, env=environment(env))
        return done.returncode, done.stdout + done.stderr

    code, text = answer("--help", env={"API_KEY": "hunter2"})
    assert (code, "MAX_TOTAL_TOKENS" in text, "hunter2" in text) == (0, True, False)
    for words, env, expected in [
        (["--modle-id", "x"], None, "--model-id"),
        ([], {"MODEL_ID": ""}, "No model is given"),
        (["start", "x", "--dtype", "int3"], None, "bfloat16"),
        (["start", "x"], {"MAX_TOTAL_TOKENS": "many"}, "--max-total-tokens"),
        (["start", "x", "--max-input-tokens=5", "--max-input-length=5"], None, "cannot be used with"),
        (["start", "x", "--rope-factor", "0.5"], None, "--rope-factor"),
        (["start", "x"], {"NGROK": "true"}, "--ngrok is refused"),
        (["start", "x", "--num-shard", "2"], {"SHARDED": "false"}, "--sharded contradicts --num-shard"),
        (["start", "x", "--num-shard", "3", "--nnodes", "2"], None, "a multiple of --nnodes"),
    ]:
        code, text = answer(*words, env=env)
        assert (code, expected in last_line(text)) == (2, True), text
    assert "Install Shardline with pip" in last_line(answer("start", "x", "--port", "0")[1])


def test_the_manuals_flags_are_the_launchers():
    assert (Path(__file__).parents[1] / "docs/flags.md").read_text() == run("manual").stdout, "run `shardline manual`"


def test_flags_come_from_the_environment_and_a_hostile_working_directory_is_harmless(folder):
    for module in ("random", "torch", "shardline"):
        (folder.parent / f"{module}.py").write_text("raise RuntimeError('shadowed')")
    env = {"MAX_TOTAL_TOKENS": "99", "MAX_INPUT_LENGTH": "50", "MAX_STOP_SEQUENCES": "1", "MODEL_ID": "not this"}
    env |= {"DTYPE": "", "NUM_SHARD": "", "TRUST_REMOTE_CODE": "false", "JSON_OUTPUT": "true", "PYTHONPATH": ":"}
    env |= {"SHARDLINE_CPU_LEVEL": "portable", "MAX_WAITING_TOKENS": "20", "API_KEY": "Key"}
    command = (SHARDLINE, "start", "model/")
    with Server(None, "--max-stop-sequences", 2, command=command, env=env, cwd=folder.parent) as server:
        info = server.info
        assert [info[f"max_{name}"] for name in ("total_tokens", "input_tokens", "stop_sequences")] == [99, 50, 2]
        assert (info["model_id"], "portable" in info["backend"]) == ("model/", True)
        for key, status in [("Bearer key", 401), ("Key", 401), ("Bearer Key", 200)]:
            assert (
                server.http.post("/tokenize", json={"inputs": "a"}, headers={"authorization": key}).status_code
                == status
            )
        messages = [json.loads(line)["message"] for line in server.log.splitlines()]
        assert any("--max-waiting-tokens has no effect" in message for message in messages)


def test_two_servers_share_a_machine_and_open_their_ports_after_warm_up(endless):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with Server(endless, "--port", port, wait=False) as first, Server(endless, wait=False) as second:
        folders = [socket_folder(first), socket_folder(second)]
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        assert folders[0] != folders[1]
        assert stat.S_IMODE(folders[0].stat().st_mode) == 0o700
        first.wait_until_ready()
        second.wait_until_ready()
        assert first.generate("the", max_new_tokens=3) == second.generate("the", max_new_tokens=3)
        assert f"Port {port} is already in use" in refusal(endless, "--port", port)
    assert not any(folder.exists() for folder in folders)


def test_no_child_outlives_a_killed_launcher_and_the_next_start_works(endless, tmp_path):
    flags = ("--shard-uds-path", tmp_path.parent / "k")
    for ready in (False, True):
        with Server(endless, *flags, wait=ready) as server:
            shard, left = server.shard, socket_folder(server)
            server.process.kill()
            wait_for(lambda shard=shard: is_gone(shard), "the shard to die")
        if not ready:
            first = left
    assert not first.exists(), "the second start sweeps up after the first"


def test_sigterm_lets_a_request_finish_while_overload_and_health_answer(endless):
    with Server(endless, "--max-concurrent-requests", 1) as server, ThreadPoolExecutor() as pool:
        (shard := server.shard).suspend()  # so that the answer cannot end first
        before = server.metric("tgi_request_count")
        answer = pool.submit(server.post, "/v1/completions", max_tokens=4000, **LONG)
        # Not the size of the batch, which stays as it is while the suspended shard holds an earlier step.
        wait_for(lambda: server.metric("tgi_request_count") == before + 1, "the request to arrive")
        assert server.http.get("/health").status_code == 200
        assert server.post("/generate", 429, inputs="the")["error_type"] == "overloaded"
        os.killpg(server.process.pid, signal.SIGTERM)
        wait_for(lambda: "Shutting down" in server.log, "the shutdown")
        shard.resume()
        assert answer.result()["usage"]["completion_tokens"] == 4000
        assert server.process.wait() == 0
        assert is_gone(shard)


def test_without_restarts_a_dead_shard_fails_open_requests_and_the_last_line_names_the_signal(endless):
    with Server(endless, "--max-shard-restarts", 0) as server, ThreadPoolExecutor() as pool:
        answer = pool.submit(server.post, "/v1/completions", 424, **LONG)
        wait_for(lambda: server.metric("tgi_batch_current_size") == 1, "the request to run")
        server.shard.send_signal(signal.SIGSEGV)
        assert answer.result()["error_type"] == "generation"
        assert server.process.wait() == 1
        assert "SIGSEGV" in last_line(server.log)


def test_as_a_containers_first_process_it_reaps_orphans_and_a_second_signal_ends_it(endless, tmp_path):
    unshare = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child")
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a PID namespace")
    (tmp_path / "sitecustomize.py").write_text("import os; os.system('sleep 0.1 &')")
    with Server(endless, command=(*unshare, SHARDLINE), env={"PYTHONPATH": str(tmp_path)}) as server:
        (first,) = psutil.Process(server.process.pid).children()
        wait_for(lambda: len(first.children()) == 1, "the orphan to be reaped")
        events = server.events("/v1/completions", stream=True, **LONG)
        next(events)
        first.terminate()
        wait_for(lambda: "Shutting down" in server.log, "the shutdown")
        assert server.process.poll() is None
        first.terminate()
        assert server.process.wait() == 0


def test_a_shard_killed_while_loading_is_named(endless):
    with Server(endless, wait=False) as server:
        server.shard.terminate()
        assert server.process.wait() == 1
        assert "killed by signal: 15 (SIGTERM)" in last_line(server.log)


@pytest.fixture
def small_cgroup():
    """A memory limit for the test's own processes, inside the cgroup that they are in anyway."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    name, limit = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    group = Path("/sys/fs/cgroup", name, groups[name].lstrip("/"), f"shardline-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        if not (group / limit).exists():
            pytest.skip("the memory controller is not delegated")
        yield group / limit, ("sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "-", SHARDLINE)
    finally:
        wait_for(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
        group.rmdir()


def test_the_oom_killer_is_named(endless, small_cgroup):
    limit, command = small_cgroup
    limit.write_text(str(60 << 20))
    assert "OOM killer" in refusal(endless, command=command)


def test_a_cgroup_limit_lowers_the_budget_and_the_log_says_so(folder, small_cgroup):
    limit, command = small_cgroup
    limit.write_text(str(1536 << 20))
    tiny.edit_json(folder / "config.json", max_position_embeddings=4_000_000)
    with Server(folder, command=command) as server:
        assert 100_000 < server.info["max_total_tokens"] < 1_000_000
        assert "lowered by memory: 4000000 tokens need 5.7 GiB of cache" in server.log
        assert "--max-total-tokens" in server.log


@pytest.mark.parametrize(
    ("module", "code", "expected"),
    [
        ("torch", "raise OSError('libcudnn.so.9: cannot open shared object file')", "libcudnn.so.9: cannot open"),
        ("grpc", "import a_missing_dependency", "No module named 'a_missing_dependency'"),
    ],
)
def test_a_failed_import_gives_its_real_error(endless, tmp_path, module, code, expected):
    (tmp_path / f"{module}.py").write_text(code)
    assert expected in refusal(endless, env={"PYTHONPATH": str(tmp_path)})
    assert expected in last_line(run("inspect", endless, env={"PYTHONPATH": str(tmp_path)}).stderr)
