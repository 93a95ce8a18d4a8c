"""Quantized checkpoints, as their own tools wrote them (see quantized/make.py), and --quantize."""

import json
import shutil
import tempfile
from array import array
from pathlib import Path

import pytest
import torch
from loguru import logger
from safetensors.torch import load_file, save_file
from transformers import Conv1D

import tiny
import tiny_vision
from harness import Server, run
from shardline.backends.batch import Batch, Limits, Row
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.quantization_config import detect
from shardline.checkpoint.slicing import TensorSlice
from shardline.checkpoint.source import locate
from shardline.checkpoint.storage import open_storage
from shardline.errors import Problem
from shardline.proto.shard_pb2 import AdapterSource, DescribeRequest
from shardline.quantization.rounding import in_six_bits, rounded
from shardline.quantization.stored import StoredQuantized, StoredTensor
from shardline.startup.planner import make_plan
from test_hub import hub  # noqa: F401 (a fixture)

WRITTEN = Path(__file__).with_name("quantized")
WORDS = {
    "awq": "AWQ, 4 bits",
    "gptq-4": "GPTQ, 4 bits",
    "gptq-4-act-order": "GPTQ, 4 bits, act-order",
    "gptq-8-v2": "GPTQ, 8 bits",
    "auto-round": "auto-round as GPTQ, 8 bits",
    "auto-round-asymmetric": "auto-round as GPTQ, 4 bits",
    "ct-w4a16": "compressed-tensors, W4A16",
    "ct-act-order": "compressed-tensors, W4A16",
    "ct-w8a16": "compressed-tensors, W8A16",
    "ct-w8a8": "compressed-tensors, W8A8",
    "ct-fp8": "compressed-tensors, FP8",
    "ct-fp8-blocks": "compressed-tensors, FP8",
    "fp8": "FP8",
    "bnb-nf4": "bitsandbytes, NF4",
    "bnb-nf4-qlora": "bitsandbytes, NF4",
    "bnb-int8": "bitsandbytes, 8 bits",
    "mxfp4": "MXFP4",
    "ct-mxfp4": "compressed-tensors, MXFP4",
    "ct-nvfp4": "compressed-tensors, NVFP4",
    "modelopt-nvfp4": "ModelOpt, NVFP4",
    "modelopt-fp8": "ModelOpt, FP8",
}
TOKENS = list(range(5, 245, 20))
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def written(tmp_path):
    def copy(name):
        folder = shutil.copytree(WRITTEN / name, tmp_path / name, ignore=shutil.ignore_patterns("expected.*"))
        tiny.tokenizer().save_pretrained(folder)
        return folder

    return copy


def plan_for(folder, quantize=None, request=None, **device):
    options = CheckpointOptions(str(folder), quantize=quantize)
    device = DeviceOptions(**{"dtype": "float32", "cpu_threads": 1} | device)
    return make_plan(options, device, Path(tempfile.mkdtemp(dir=folder.parent)), request or DescribeRequest())


def logits(folder, quantize=None, adapter=None, **device):
    """Through the shard's own loading, without the seconds that a process takes to start."""
    description, plan = plan_for(folder, quantize, **device)
    assert not description.problems
    model, count = plan.load(), len(TOKENS)
    forward = model.compile(1, Limits(count, count, count))
    row = Row(0, count, 0, [array("I", [0])])
    if adapter is not None:
        row = row._replace(adapter=model.adapter(plan.read_adapter(AdapterSource(path=str(adapter)), None).modules))
    return forward(Batch([row], TOKENS, range(count), range(count))).clone()


def problem(folder, quantize=None):
    (found,) = plan_for(folder, quantize)[0].problems
    return f"{found.cause}. {found.remedy}"


def expected(name):
    recorded = load_file(WRITTEN / name / "expected.safetensors")
    assert recorded["tokens"].tolist() == TOKENS
    return recorded["logits"]


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted.detach(), atol=2e-4, rtol=0)


def stored_tensors(folder):
    quantization = detect(json.loads((folder / "config.json").read_text()), folder, "the model", None)
    return open_storage(locate(str(folder), None, None), False, quantization, single_experts=True).tensors


def dequantized(folder):
    """transformers' model with the weights as we read them, which the recorded logits vouch for."""
    plain = shutil.copytree(folder, folder.with_name("dequantized"))
    save_file({t.name: t.read().contiguous() for t in stored_tensors(folder)}, plain / "model.safetensors")
    tiny.edit_json(plain / "config.json", quantization_config=...)
    return tiny.load(plain)


def edit_tensors(folder, changes, file="model.safetensors"):
    """`...` removes one."""
    tensors = {name: value.clone() for name, value in load_file(folder / file).items()} | changes
    save_file({name: value for name, value in tensors.items() if value is not ...}, folder / file)


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=settings | changes)


@pytest.mark.parametrize("name", WORDS)
def test_a_checkpoint_gives_the_logits_of_its_tools_dequantized_weights(name, written):
    folder, wanted = written(name), expected(name)
    assert plan_for(folder, request=DescribeRequest(headers_only=True))[0].model.quantization == WORDS[name]
    assert_close(logits(folder), wanted)
    assert_close(logits(folder, disable_custom_kernels=True), wanted)
    # As it is served by default: in 16 bits, with activations rounded for the integer kernels.
    assert (logits(folder, dtype=None) - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("name", WORDS)
def test_a_ranks_cut_of_a_stored_matrix_is_that_part_of_the_whole(name):
    matrices = [tensor for tensor in stored_tensors(WRITTEN / name) if isinstance(tensor, StoredQuantized)]
    assert len(matrices) >= 3
    for matrix in matrices:
        whole = matrix.read()
        rows = TensorSlice(0, [range(3, 12), range(17, 32)]).of(matrix).unpack(range(24)).dequantize()
        assert torch.equal(rows, torch.cat([whole[3:12], whole[17:32]]))
        columns = TensorSlice(1, [range(21, 64)]).of(matrix).unpack(range(len(whole))).dequantize()
        assert torch.equal(columns, whole[:, 21:64])


@pytest.mark.parametrize("name", ["awq", "gptq-4-act-order", "bnb-int8"])
def test_the_memory_check_counts_packed_bytes(name, written):
    folder = written(name)
    on_disk = sum(value.nbytes for value in load_file(folder / "model.safetensors").values())
    if name == "bnb-int8":  # on the transformers back end, the kernels get a copy of a tied head
        on_disk += load_file(folder / "model.safetensors")["model.embed_tokens.weight"].nbytes
    assert plan_for(folder, dtype=None)[0].model.weight_bytes == pytest.approx(on_disk, rel=0.05)


def test_autogptqs_older_files_and_its_biases_of_zeros(written):
    folder = written("gptq-4-act-order")
    tiny.edit_json(folder / "config.json", quantization_config=...)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": true, "sym": false}')
    edit_tensors(folder, {f"{DOWN}.bias": torch.zeros(64), "gptq_bits": torch.tensor([4])})
    weights = (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_close(logits(folder), expected("gptq-4-act-order"))

    weights.rename(folder / "model.safetensors")
    edit_tensors(folder, {f"{DOWN}.bias": torch.ones(64)})
    with pytest.raises(Problem, match=r"down_proj\.bias is not zero"):
        logits(folder)


def test_a_layers_tensors_may_lie_in_several_files_under_autogptqs_names(written):
    folder = written("gptq-4-act-order")
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"gptq_model-4bit-32g-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "gptq_model-4bit-32g.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    assert_close(logits(folder), expected("gptq-4-act-order"))


@pytest.mark.parametrize(("name", "part", "blank"), [("gptq-8-v2", "g_idx", 0), ("ct-w4a16", "weight_g_idx", -1)])
def test_a_group_index_that_was_never_filled_in_means_groups_in_order(name, part, blank, written):
    folder = written(name)
    (matrix,) = (tensor for tensor in stored_tensors(folder) if tensor.name == f"{DOWN}.weight")
    assert matrix.unpack(range(8)).scales.shape[1] > 1
    edit_tensors(folder, {f"{DOWN}.{part}": torch.full((192,), blank, dtype=torch.int32)})
    assert_close(logits(folder), expected(name))


def test_symmetric_gptq_is_read_whichever_zero_points_its_config_names(written):
    folder = written("gptq-4")
    edit_settings(folder, checkpoint_format="gptq_v2")
    assert_close(logits(folder), expected("gptq-4"))

    edit_settings(folder, checkpoint_format="gptq")
    zeros = {name: value for name, value in load_file(folder / "model.safetensors").items() if "qzeros" in name}
    edit_tensors(folder, {name: value + 0x11111111 for name, value in zeros.items()})
    assert_close(logits(folder), expected("gptq-4"))


def test_int8_in_a_gpus_tile_order_is_refused_on_loading(written):
    folder = written("bnb-int8")
    edit_tensors(folder, {f"{DOWN}.weight_format": torch.tensor(3, dtype=torch.uint8)})
    with pytest.raises(Problem, match=r"down_proj\.weight is in a GPU's tile order"):
        logits(folder)


def test_nf4_that_cannot_stay_packed_is_warned_of(written):
    warnings = []
    sink = logger.add(warnings.append, level="WARNING")
    try:
        plain = [
            t for t in stored_tensors(written("bnb-nf4")) if t.outputs_first and not isinstance(t, StoredQuantized)
        ]
        stored_tensors(written("awq"))
    finally:
        logger.remove(sink)
    (warning,) = warnings
    assert "held unquantized" in warning
    assert plain[0].name.removesuffix(".weight") in warning


def test_autoawqs_older_files(written):
    folder = written("awq")
    tiny.edit_json(folder / "config.json", quantization_config=...)
    assert "with its quantization_config" in problem(folder)
    (folder / "quant_config.json").write_text('{"zero_point": true, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}')
    assert_close(logits(folder, "awq"), expected("awq"))


@pytest.mark.parametrize("name", ["bnb-nf4-qlora", "ct-w4a16"])
def test_a_pickle_holds_a_quantized_checkpoint_as_well(name, written):
    folder = written(name)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_close(logits(folder), expected(name))


@pytest.mark.parametrize("method", ["fp8", "fbgemm_fp8"])
def test_fp8_as_autofp8_and_fbgemm_name_it(method, written):
    folder = written("ct-fp8")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": method, "activation_scheme": "static"})
    assert_close(logits(folder, "fp8"), expected("ct-fp8"))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("awq", {"quant_method": "hqq"}, "with hqq, which is not supported; AWQ (GEMM), GPTQ"),
        ("awq", {"version": "gemv"}, "AWQ in the gemv layout, which is not supported"),
        ("gptq-4", {"bits": 3}, "GPTQ at 3 bits, which is not supported"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "GPTQ in the marlin layout, which"),
        ("gptq-4", {"group_size": "all"}, "is malformed (ValueError"),
        ("auto-round", {"data_type": "mx_fp"}, "auto-round in mx_fp, which"),
        ("bnb-nf4", {"bnb_4bit_quant_type": "fp4"}, "bitsandbytes in fp4, which"),
        ("ct-w4a16", {"format": "marlin-24"}, "in the marlin-24 layout, which"),
        ("ct-w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "in the sparse-24-bitmask layout, which"),
        ("ct-w8a8", {"transform_config": {"config_groups": {"u": {}}}}, "with transforms, which"),
        ("ct-w8a8", {"config_groups": {"a": {"weights": {"num_bits": 2}}}}, "int weights of 2 bits, which"),
        ("ct-w8a8", {"config_groups": [3]}, "is malformed (AttributeError"),
        ("gptq-4-act-order", {"quant_method": "awq", "format": "gemm", "checkpoint_format": None}, "does not fit its"),
    ],
)
def test_a_format_that_cannot_be_read_is_refused_by_name(name, changes, cause, written):
    folder = written(name)
    edit_settings(folder, **changes)
    assert cause in problem(folder)


@pytest.mark.parametrize(
    ("name", "part", "value", "cause"),
    [
        ("awq", "qzeros", ..., "down_proj does not fit its format: qzeros is missing"),
        ("awq", "scales", torch.ones(3, 60), "scales is [3, 60] where [any, 64] is expected"),
        ("awq", "qweight", torch.ones(192, 8), "qweight is float32"),
        ("awq", "act.scales", torch.ones(192), "AWQ has scaled the activation model.layers.0.mlp.down_proj.act"),
        ("gptq-4", "g_idx", torch.zeros(100, dtype=torch.int32), "qweight has 24 rows for 100 inputs"),
        ("ct-w8a8", "weight_scale", torch.ones(64, 5), "5 groups do not divide 192"),
        ("ct-w8a8", "weight_scale", ..., "the config does not describe: model.layers.0.mlp.down_proj.weight"),
        ("ct-w4a16", "weight_global_scale", torch.ones(1), "left over: model.layers.0.mlp.down_proj.weight_global"),
        ("bnb-nf4-qlora", "weight.quant_state.bitsandbytes__nf4", torch.ones(4).byte(), "nf4 is unreadable"),
    ],
)
def test_a_damaged_layer_is_named_before_anything_loads(name, part, value, cause, written):
    folder = written(name)
    edit_tensors(folder, {f"{DOWN}.{part}": value})
    assert cause in problem(folder)


def test_a_group_that_does_not_exist_is_named_on_loading(written):
    folder = written("gptq-4")
    edit_tensors(folder, {f"{DOWN}.g_idx": torch.ones(192, dtype=torch.int32)})
    with pytest.raises(Problem, match="g_idx names a group outside 0 to 0"):
        logits(folder)


def test_the_flag_must_agree_with_the_checkpoint(written, folder):
    awq = written("awq")
    for flag in ("gptq", "int4", "bitsandbytes"):
        assert f"--quantize {flag} is given, but {awq} is quantized with AWQ" in problem(awq, flag)
    assert plan_for(awq, "marlin")[0].model.quantization == "AWQ, 4 bits (in place of --quantize marlin)"
    assert "names no quantization" in problem(folder, "awq")
    assert "--quantize exl2 is not supported. Pass one of int8, int4, eetq" in problem(folder, "exl2")


def test_tgis_names_say_what_they_stand_for(folder):
    names = {"int8": ["eetq", "bitsandbytes", "fp8"], "int4": ["bitsandbytes-nf4", "bitsandbytes-fp4", "marlin"]}
    for code, flags in names.items():
        for flag in flags:
            model = plan_for(folder, flag)[0].model
            assert model.quantization == f"{code} at load (the nearest to --quantize {flag})"
            assert model.weight_bytes == plan_for(folder, code)[0].model.weight_bytes


@torch.no_grad()
def round_in_place(model, code, native=True):
    """What --quantize should come to. A tower and the positions stay, and so does the embedding of a fallback."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    is_tied = ends[0].weight is ends[1].weight
    for name, module in model.named_modules():
        if module in ends:
            wanted = (native and module is ends[0]) or (module is ends[1] and not is_tied)
        else:
            wanted = isinstance(module, torch.nn.Linear | Conv1D) and "visual" not in name
        for matrices in module.parameters() if name.endswith(".experts") else ():
            for matrix in matrices:
                tensor = StoredTensor(name, matrix.shape, matrix.dtype, matrix.clone)
                matrix.copy_(rounded(tensor, code).unpack(range(len(matrix))).dequantize())
        if wanted:
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            tensor = StoredTensor(name, weight.shape, weight.dtype, weight.clone)
            sensitive = module in ends or name.endswith("v_proj")
            if native:
                sensitive |= name.endswith("k_proj") and len(weight) < len(
                    model.get_submodule(name[:-6] + "q_proj").weight
                )
                sensitive |= model.config.num_hidden_layers == 16 and (".0.mlp." in name or ".15.mlp." in name)
            is_six = native and code == "int4" and module in ends and weight.shape[1] % 32 == 0
            quantized = in_six_bits(tensor) if is_six else rounded(tensor, code, sensitive)
            weight.copy_(quantized.unpack(range(len(weight))).dequantize())
    return model


@pytest.mark.parametrize(
    ("model_type", "code", "settings"),
    [
        ("llama", "int4", {"tie_word_embeddings": True}),
        ("llama", "int4", {"num_hidden_layers": 16}),
        ("llama", "int4", {"hidden_size": 96}),
        ("phi3", "int8", {}),
        ("gpt2", "int4", {"intermediate_size": ...}),
        ("olmo2", "int4", {}),
        ("olmo2", "int8", {"tie_word_embeddings": True}),
        ("olmoe", "int4", {"num_experts": 3, "num_experts_per_tok": 2}),
    ],
)
def test_quantizing_at_load_gives_the_logits_of_the_rounded_weights(model_type, code, settings, tmp_path):
    model = tiny.model(model_type, **settings)
    folder, before = tiny.save(model, tmp_path / "model"), model(torch.tensor([TOKENS])).logits[0]
    after = round_in_place(model, code, native="olmo" not in model_type)(torch.tensor([TOKENS])).logits[0]
    assert (after - before).abs().max() > 0.005
    assert_close(logits(folder, code), after)


def test_experts_that_transformers_would_fuse_stay_quantized(tmp_path):
    model = tiny.model("olmoe", num_experts=3, num_experts_per_tok=2, num_hidden_layers=1)
    folder, changes = tiny.save(model, tmp_path / "model"), {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if ".experts." in name or "self_attn" in name:
            changes |= {name: (weight * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}
    assert sum(".experts." in name for name in changes) == 18
    changes = {name: value for name, value in changes.items() if "_norm" not in name}
    plain_bytes = plan_for(folder)[0].model.weight_bytes
    edit_tensors(folder, changes)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    wanted = dequantized(folder)(torch.tensor([TOKENS])).logits[0]
    # As AutoGPTQ saves one for each.
    weights = {name: value for name, value in changes.items() if name.endswith(".weight")}
    edit_tensors(folder, {name.replace(".weight", ".bias"): torch.zeros(len(w)) for name, w in weights.items()})
    assert_close(logits(folder), wanted)
    assert_close(logits(folder, disable_custom_kernels=True), wanted)
    assert plain_bytes - plan_for(folder)[0].model.weight_bytes > 2 * (9 * 60 * 74)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bnb-nf4-qlora", {"target_modules": "all-linear"}),
        ("awq", {"target_modules": "all-linear", "use_dora": True}),
        ("ct-w4a16", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("ct-w8a8", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        ("bnb-int8", {"target_modules": "all-linear", "use_dora": True}),
    ],
)
def test_an_adapter_gives_what_peft_gives_on_the_dequantized_weights(name, settings, written, tmp_path):
    folder = written(name)
    adapted = tiny.adapter(dequantized(folder), tmp_path / "adapter", **settings)
    assert_close(logits(folder, adapter=tmp_path / "adapter"), adapted(torch.tensor([TOKENS])).logits[0])


def test_two_shards_serve_act_order_with_an_adapter_and_the_prefix_cache(written, tmp_path):
    folder = written("gptq-4-act-order")
    model = dequantized(folder)
    adapted = tiny.adapter(model, tmp_path / "tuned", target_modules="all-linear", use_dora=True)
    flags = ("--num-shard", 2, "--dtype", "float32", "--lora-adapters", f"tuned={tmp_path / 'tuned'}")
    with Server(folder, *flags, *tiny.SMALL_CHUNKS) as server:
        assert WORDS["gptq-4-act-order"] in server.log
        tiny.assert_matches(server, model)
        tiny.assert_matches(server, adapted, adapter_id="tuned")


def test_a_vision_model_with_a_quantized_tower_and_an_adapter_on_it(tmp_path):
    folder = tmp_path / "model"
    model, processor = tiny_vision.build("qwen2_5_vl", folder)
    changes = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if weight.dim() == 2 and "embed" not in name:
            changes |= {name: (weight * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}
    edit_tensors(folder, changes)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = (module.weight.data * 64).to(torch.float8_e4m3fn).float() / 64
    adapted = tiny.adapter(model, tmp_path / "tuned", target_modules=["qkv", "q_proj"], use_dora=True)
    prompts = [["the cat", tiny_vision.picture(40, 24), "sat"]]
    with Server(folder, "--lora-adapters", f"tuned={tmp_path / 'tuned'}") as server:
        tiny_vision.assert_matches(server, processor, "qwen2_5_vl", prompts, {None: model, "tuned": adapted})


def test_inspect_shows_the_format_without_downloading_the_weights(written, hub):  # noqa: F811
    hub.folder = written("bnb-nf4-qlora")  # whose shapes are not in the header
    env = hub.env | {"HF_TOKEN": "hf_test", "QUANTIZE": "bitsandbytes-nf4"}
    result = run("inspect", "org/tiny", "--revision", "v2", env=env)
    assert result.returncode == 0, result.stderr
    assert "bitsandbytes, NF4" in result.stdout
    assert "model.safetensors" not in hub.downloads
