"""One model, saved in every way that trainers save it, gives the same logits."""

import codecs
import json
import shutil
import subprocess
import sys
from array import array
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Gemma3Config, Gemma3Model

import tiny
import tiny_vision
from harness import Server
from shardline.backends.batch import Batch, Limits, Row
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.proto.shard_pb2 import DescribeRequest
from shardline.startup.planner import make_plan

TOKENS = list(range(5, 35))


@pytest.fixture(scope="module")
def model():
    """A tied Gemma 3, with weights that every dtype holds exactly."""
    model = tiny.model("gemma3_text", head_dim=14, sliding_window=21, sliding_window_pattern=3)
    for parameter in model.parameters():
        parameter.data = (parameter.data * 64).round().clamp(-128, 128) / 64
    return model


@pytest.fixture
def saved(model, tmp_path):
    """Its folder without the weights, and the weights."""
    folder = tiny.save(model, tmp_path / "a model")
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return folder, tensors


def logits(folder, tmp_path):
    """Through the shard's own loading, without the seconds that a process takes to start."""
    (tmp_path / "scratch").mkdir()
    options = CheckpointOptions(str(folder)), DeviceOptions(dtype="float32", cpu_threads=1)
    description, plan = make_plan(*options, tmp_path / "scratch", DescribeRequest())
    assert not description.problems
    loaded = plan.load()
    tables = [array("I", [group]) for group in range(len(loaded.cache.windows))]
    return loaded.compile(len(tables), Limits(30, 30, 30))(
        Batch([Row(0, 30, 0, tables)], TOKENS, range(30), range(30))
    ).clone()


def plain(folder, tensors):
    save_file(tensors, folder / "model.safetensors")


def pickled(folder, tensors):
    torch.save(tensors, folder / "pytorch_model.bin")


def in_parts(folder, tensors, stem, suffix, index=True):
    files = {name: f"{stem}-0000{number % 3 + 1}-of-00003{suffix}" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensors[name] for name in tensors if files[name] == file}
        (torch.save if suffix == ".bin" else save_file)(part, folder / file)
    if index:
        (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"weight_map": files}))


def renamed(rename):
    return lambda folder, tensors: plain(folder, {rename(name): value for name, value in tensors.items()})


def with_head(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


def zero_merge(folder, tensors):
    """zero_to_fp32.py: views of one flat tensor, the tied head among them."""
    flat = torch.cat([value.flatten() for value in tensors.values()]).split([v.numel() for v in tensors.values()])
    views = {name: part.view(value.shape) for (name, value), part in zip(tensors.items(), flat, strict=True)}
    pickled(folder, views | {"lm_head.weight": views["model.embed_tokens.weight"]})


def zero_merge_into_a_folder(folder, tensors):
    (folder / "pytorch_model.bin").mkdir()
    in_parts(folder / "pytorch_model.bin", with_head(tensors), "pytorch_model", ".bin")


def beside_a_stale_bin(folder, tensors):
    plain(folder, tensors)
    pickled(folder, {name: value * 2 for name, value in tensors.items()})


def among_a_trainers_leftovers(folder, tensors):
    pickled(folder, tensors)
    for name in ("training_args.bin", "optimizer.pt", "rng_state.pth", "adapter_model.safetensors"):
        torch.save(Path("not a tensor"), folder / name)
    (folder / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    (folder / "trainer_state.json").write_text('{"cut off')
    (folder / "checkpoint-10").mkdir()
    (folder / "checkpoint-10/config.json").write_text("{}")
    plain(folder / "checkpoint-10", {"other": torch.ones(1)})


def with_vision(prefix):
    def write(folder, tensors):
        config = Gemma3Config(text_config=json.loads((folder / "config.json").read_text()), **tiny_vision.GEMMA_TOWER)
        config.save_pretrained(folder)
        tower = {
            name: value for name, value in Gemma3Model(config).state_dict().items() if "language_model" not in name
        }
        if prefix.startswith("model."):
            tower = {f"model.{name}": value for name, value in tower.items()}
        plain(folder, tower | {prefix + name.removeprefix("model."): value for name, value in tensors.items()})

    return write


def padded(folder, tensors):
    tensors["model.embed_tokens.weight"] = torch.cat([tensors["model.embed_tokens.weight"], torch.full((53, 60), 9.0)])
    plain(folder, with_head(tensors))


def edited_on_windows(encode):
    def write(folder, tensors):
        in_parts(folder, tensors, "model", ".safetensors")
        for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
            path.write_bytes(encode(path.read_text().replace("\n", "\r\n")))

    return write


LAYOUTS = {
    "safetensors": plain,
    "indexed safetensors": lambda folder, tensors: in_parts(folder, tensors, "model", ".safetensors"),
    "parts without their index": lambda folder, tensors: in_parts(folder, tensors, "model", ".safetensors", False),
    "bin": pickled,
    "indexed bin": lambda folder, tensors: in_parts(folder, tensors, "pytorch_model", ".bin"),
    "bin with strides": lambda folder, tensors: pickled(
        folder, {n: v.t().contiguous().t() for n, v in tensors.items()}
    ),
    "bin of a whole checkpoint": lambda folder, tensors: pickled(folder, {"state_dict": tensors, "epoch": 3}),
    "safetensors beside a stale bin": beside_a_stale_bin,
    "float16": lambda folder, tensors: plain(folder, {name: value.half() for name, value in tensors.items()}),
    "bfloat16": lambda folder, tensors: pickled(folder, {name: value.bfloat16() for name, value in tensors.items()}),
    "zero merge": zero_merge,
    "zero merge into a folder": zero_merge_into_a_folder,
    "text config, names before 4.52": renamed(lambda name: f"language_model.{name}"),
    "text config, names since 4.52": renamed(lambda name: name.replace("model.", "model.language_model.")),
    "vision config, names before 4.52": with_vision("language_model.model."),
    "vision config, names since 4.52": with_vision("model.language_model."),
    "base model alone": renamed(lambda name: name.removeprefix("model.")),
    "data parallel": renamed(lambda name: f"module.{name}"),
    "compiled": renamed(lambda name: f"_orig_mod.{name}".replace(".mlp.", "._orig_mod.mlp.")),
    "peft": renamed(lambda name: f"module.base_model.model.{name}"),
    "spare head": lambda folder, tensors: plain(folder, with_head(tensors)),
    "head without embedding": renamed(lambda name: name.replace("model.embed_tokens", "lm_head")),
    "saved rope buffers": lambda folder, t: plain(
        folder, t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(7)}
    ),
    "padded vocabulary": padded,
    "leftovers": among_a_trainers_leftovers,
    "byte order mark and CRLF": edited_on_windows(lambda text: codecs.BOM_UTF8 + text.encode()),
    "UTF-16": edited_on_windows(lambda text: text.encode("utf-16")),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_same_logits(name, model, saved, tmp_path):
    LAYOUTS[name](*saved)
    torch.testing.assert_close(logits(saved[0], tmp_path), model(torch.tensor([TOKENS])).logits[0], atol=1e-4, rtol=0)


def test_a_stored_head_that_differs_wins_over_the_tie_as_in_transformers(saved, tmp_path):
    folder, tensors = saved
    plain(folder, tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]})
    torch.testing.assert_close(
        logits(folder, tmp_path), tiny.load(folder)(torch.tensor([TOKENS])).logits[0], atol=1e-4, rtol=0
    )


def test_rows_for_added_tokens_count_even_if_the_config_forgot_them(saved, tmp_path):
    plain(*saved)
    tiny.edit_json(saved[0] / "config.json", vocab_size=300)
    assert logits(saved[0], tmp_path).shape[1] == len(tiny.tokenizer())


def test_the_server_starts_on_many_of_these_at_once_under_a_path_with_a_tilde(model, saved, tmp_path):
    folder, tensors = saved
    zero_merge(folder, tensors)
    stored = torch.load(folder / "pytorch_model.bin")
    among_a_trainers_leftovers(folder, {f"module.language_model.{name}": value for name, value in stored.items()})
    (folder / "config.json").write_bytes(
        codecs.BOM_UTF8 + (folder / "config.json").read_bytes().replace(b"\n", b"\r\n")
    )
    with Server("~/a model/", env={"HOME": str(tmp_path)}) as server:
        tiny.assert_matches(server, model)


PEAK_PROBE = """
import re, sys, tempfile
from pathlib import Path
from shardline.checkpoint.options import CheckpointOptions
from shardline.backends.selection import DeviceOptions
from shardline.startup.planner import make_plan
from shardline.proto.shard_pb2 import DescribeRequest

def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

options = CheckpointOptions(sys.argv[1], quantize=sys.argv[3] or None), DeviceOptions(dtype="bfloat16")
description, plan = make_plan(*options, Path(sys.argv[2]), DescribeRequest())
Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
model = plan.load()
print(status("VmHWM") - before, description.model.weight_bytes)
"""


@pytest.mark.parametrize(
    ("model_type", "write", "quantize"),
    [("llama", plain, ""), ("llama", zero_merge, ""), ("olmo2", plain, ""), ("llama", plain, "int8")],
)
def test_weights_stream_in(model_type, write, quantize, tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "vocab_size": 8000}
    model = tiny.model(model_type, **sizes, tie_word_embeddings=True)
    folder = tmp_path / "model"
    model.config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    tensors = {name: value for name, value in model.state_dict().items() if name != "lm_head.weight"}
    write(folder, tensors)
    probe = [sys.executable, "-c", PEAK_PROBE, folder, tmp_path, quantize]
    peak, planned = map(int, subprocess.check_output(probe).split())
    shutil.rmtree(folder)
    loaded, largest = sum(2 * value.numel() for value in tensors.values()), max(v.nbytes for v in tensors.values())
    loaded *= 8.5 / 16 if quantize else 1
    if model_type == "olmo2":  # on the transformers back end, the kernels get a copy of a tied head
        loaded += 2 * model.lm_head.weight.numel()
    assert planned == pytest.approx(loaded, rel=0.01)
    # The kernels keep bfloat16 in twelve bits where they can.
    held = loaded if quantize else loaded * 12 / 16
    assert 0.9 * held < peak < 1.2 * loaded + largest
