"""A second start does without transformers, and comes to the same model."""

import pytest

import tiny
from harness import Server
from shardline.checkpoint import config_files
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.source import locate
from shardline.proto.shard_pb2 import Description
from shardline.startup import cache
from shardline.startup.resolver import resolve
from test_families import FAMILIES, LONGROPE


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def entry_path(folder, **options):
    files = config_files.fetch(locate(str(folder), None, None), with_code=False)
    return cache.entry_path(files, CheckpointOptions(str(folder), **options))


DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}
LONG = {"partial_rotary_factor": 0.8, "original_max_position_embeddings": 64, "rope_scaling": LONGROPE}


@pytest.mark.parametrize(("model_type", "settings"), [*FAMILIES.values(), ("phi3", LONG), ("llama", DYNAMIC)])
def test_what_is_loaded_is_what_was_resolved(model_type, settings, tmp_path):
    folder, found = tiny.save(tiny.model(model_type, **settings), tmp_path / "model"), Description()
    source = locate(str(folder), None, None)
    files = config_files.fetch(source, with_code=False)
    resolved = resolve(source, files, CheckpointOptions(str(folder)), tmp_path, found)
    cache.store(resolved.cacheable(found), entry_path(folder))
    loaded = cache.load(entry_path(folder))
    assert loaded.native == resolved.native
    assert Description.FromString(loaded.description) == found


def test_any_change_to_a_side_file_or_a_flag_is_a_miss(folder):
    places = [entry_path(folder), entry_path(folder, rope_factor=2.0)]
    for file in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"):
        (folder / file).write_text((folder / file).read_text() + " ")
        places.append(entry_path(folder))
    assert len(set(places)) == len(places)
    assert entry_path(folder, tokenizer="other") is None


def test_a_server_starts_again_with_transformers_broken_and_survives_a_damaged_entry(folder, home, tmp_path):
    def answer(**env):
        with Server(folder, env=env) as server:
            return server.info, server.post("/v1/completions", prompt="the", seed=1, max_tokens=9)["choices"]

    first = answer()
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\ndef refuse(event, given):\n    assert event != 'import' or given[0] != 'transformers'\n"
        "sys.addaudithook(refuse)"
    )
    assert answer(PYTHONPATH=str(tmp_path)) == first
    (entry,) = (home / "shardline").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert cache.load(entry) is None
