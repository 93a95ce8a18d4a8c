import os
import shutil

import pytest
import torch
import transformers

pytest.register_assert_rewrite("harness", "in_process", "tiny", "tiny_vision")

import tiny  # noqa: E402

torch.set_num_threads(1)  # the other core is a server's, or the other test worker's
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    """Shared: not to be changed."""
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def spare_cpus(monkeypatch):
    """A shard starts no more threads than it has CPUs. This lets it start three on any machine."""
    cpus = os.sched_getaffinity(0) | {10_000, 10_001}
    monkeypatch.setattr("os.sched_getaffinity", lambda _: cpus)


@pytest.fixture
def folder(llama_folder, tmp_path):
    """A tiny Llama to spoil."""
    return shutil.copytree(llama_folder, tmp_path / "model")
