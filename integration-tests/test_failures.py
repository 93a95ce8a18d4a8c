"""A failed start ends with its cause and a remedy, and `shardline inspect` sees it coming."""

import json
import os
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import tiny
from harness import last_line, refusal, run

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 269060552\n"


def with_tensors(change):
    def spoil(folder):
        tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
        save_file(change(tensors), folder / "model.safetensors")

    return spoil


def with_config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def architecture(model_type, **settings):
    return lambda folder: AutoConfig.for_model(model_type, **settings).save_pretrained(folder)


def without(tensors, name):
    return {key: value for key, value in tensors.items() if key != name}


def as_bin(folder, content=None, **options):
    torch.save(content or load_file(folder / "model.safetensors"), folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


def missing_part(folder):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    files = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def adapter(folder):
    (folder / "config.json").unlink()
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "/scratch/elsewhere/base"}))


def enormous(folder):
    """A vocabulary of two terabytes, in a sparse file."""
    rows, tensors = 2**32 - 1, load_file(folder / "model.safetensors")
    shapes = {name: [rows, 60] if value.shape[0] == 331 else list(value.shape) for name, value in tensors.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * torch.Size(shape).numel()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    tiny.edit_json(folder / "config.json", vocab_size=rows)


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def rename_and_reshape(tensors):
    renamed = {name.replace("2.mlp.up_proj", "2.mlp.w3"): value for name, value in tensors.items()}
    return renamed | {"model.norm.weight": torch.ones(7)}


FAILURES = {
    "truncated safetensors": (
        lambda folder: os.truncate(folder / "model.safetensors", 9000),
        "model.safetensors is truncated: it has 9000 bytes",
    ),
    "truncated bin": (lambda folder: os.truncate(as_bin(folder), 9000), "pytorch_model.bin is truncated"),
    "bare pickle": (lambda folder: as_bin(folder, _use_new_zipfile_serialization=False), "saved before 1.6"),
    "lfs pointer": (
        lambda folder: (folder / "model.safetensors").write_text(LFS_POINTER),
        "Git LFS pointer, not the file itself. Run `git lfs pull`",
    ),
    "missing part": (missing_part, "model.safetensors.index.json names model-00002-of-00002.safetensors"),
    "renamed and misshapen tensors": (
        with_tensors(rename_and_reshape),
        "missing: layers.2.mlp.up_proj.weight; left over: model.layers.2.mlp.w3.weight; "
        "misshapen: model.norm.weight is [7] where [60] is expected",
    ),
    "untied and no head": (
        with_tensors(lambda tensors: without(tensors, "lm_head.weight")),
        "missing: lm_head.weight. Save the model with its output head",
    ),
    "unmerged zero-3": (
        with_tensors(lambda tensors: {name: torch.empty(0) for name in tensors}),
        "ZeRO-3 save does before its merge. Merge the checkpoint with the zero_to_fp32.py",
    ),
    "adapter": (adapter, "Pass --base-model"),
    "invalid json": (lambda folder: (folder / "config.json").write_text('{"a": 1,}'), "config.json is invalid JSON"),
    "too little memory": (enormous, "Too little memory: the weights need 1920.0 GiB"),
    "unknown rope": (with_config(rope_parameters={"rope_type": "spiral"}), "unknown rope type spiral"),
    "no context length": (with_config(max_position_embeddings=...), "pass --max-total-tokens"),
    "empty window": (with_config(model_type="mistral", sliding_window=0), "sliding window of 0"),
    "encoder": (architecture("roberta", architectures=["RobertaForCausalLM"]), "(roberta) is an encoder"),
    "no decoder": (architecture("vit"), "(vit) is no causal language model"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_the_last_line_names_the_cause(name, folder):
    spoil, expected = FAILURES[name]
    spoil(folder)
    assert expected in refusal(folder)


def test_no_such_folder(tmp_path):
    assert f"No such folder: {tmp_path}/out/checkpoint-1" in refusal("./out/checkpoint-1", cwd=tmp_path)


def test_learned_positions_bound_the_length_even_if_the_config_does_not_state_them(tmp_path):
    sizes = {"num_key_value_heads": ..., "intermediate_size": ..., "max_position_embeddings": 1024}
    tiny.edit_json(tiny.save(tiny.model("gpt2", **sizes), tmp_path) / "config.json", n_positions=...)
    assert "beyond the model's 1024 positions" in refusal(tmp_path, "--max-total-tokens", 4096)


def test_a_pickle_is_never_run(folder):
    as_bin(folder, {"weight": Trap(folder / "sprung")})
    assert "objects other than tensors" in refusal(folder)
    assert not (folder / "sprung").exists()


def test_inspect_describes_a_model_that_would_start_without_reading_its_weights(folder):
    done = run("inspect", folder)
    assert done.returncode == 0, done.stderr
    report = dict((line[:18].strip(), line[18:]) for line in done.stdout.splitlines())  # noqa: C402
    assert report["Context length"] == "400 (max_position_embeddings in config.json)"
    assert report["Layout"] == "30 tensors in model.safetensors, float32"
    assert [report[name] for name in ("Family", "Dtype", "Chat template")] == [
        "llama",
        "float32",
        "chat_template.jinja",
    ]
    assert "for the weights" in report["Memory"]


def test_inspect_lists_every_problem(folder):
    (folder / "tokenizer.json").unlink()
    enormous(folder)
    done = run("inspect", folder, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["would_start"], report["family"]) == (1, False, "llama")
    assert report["weight_bytes"] > report["free_bytes"]
    tokenizer, memory = report["problems"]
    assert ("--tokenizer" in tokenizer["remedy"], "Too little memory" in memory["cause"]) == (True, True)
    assert tokenizer["cause"] in last_line(done.stderr)


def test_inspect_checks_the_flags_as_the_server_does(folder):
    done = run("inspect", folder, "--max-total-tokens", 401)
    assert (done.returncode, last_line(done.stderr)) == (1, refusal(folder, "--max-total-tokens", 401))
    assert "401 is beyond the model's 400 positions" in done.stderr
    assert "--max-batch-size" in last_line(run("inspect", folder, "--max-concurrent-requests", 10**9).stderr)
