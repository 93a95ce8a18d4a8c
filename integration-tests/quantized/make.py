"""Has each format's own tool quantize a tiny random model, and records the logits of that tool's dequantized weights.

The tools are too heavy for the tests, so their output is committed. In an environment of its own:

    pip install autoawq==0.2.9 gptqmodel==7.7.0 auto-round==0.16.1 llmcompressor==0.15.0 bitsandbytes==0.50.2
    python make.py [NAME ...]

Their pins disagree, so that takes --no-deps. `ct-act-order` needs compressed-tensors 0.13.0 in front on PYTHONPATH:
later versions no longer write it. On two cores, gptqmodel needs GPTQMODEL_CPU_WORKERS=2.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
import tiny  # noqa: E402

SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_hidden_layers": 1}
TOKENS = list(range(5, 245, 20))
KEPT = ("config.json", "quantize_config.json", "quant_config.json")


def original(folder, model_type="llama", dtype=torch.float16, **settings):
    torch.manual_seed(0)
    model = tiny.model(model_type, **SIZES | {"vocab_size": 320, "tie_word_embeddings": True} | settings)
    # Groups of one sign have a zero of 0, on which the conventions of GPTQ differ.
    next(value for name, value in model.named_parameters() if "down" in name or "mlp.c_proj" in name).data[:3].abs_()
    return tiny.save(model.to(dtype), folder)


def samples():
    ids = torch.randint(4, 300, (8, 1, 64), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]


def autoawq(source, target):
    """Its quantizer needs a transformers that is long gone, so this calls its rounding and its packing directly."""
    transformers.activations.PytorchGELUTanh = transformers.activations.GELUTanh
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, weights = AutoModelForCausalLM.from_pretrained(source), {}
    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, 64, True
    for name, layer in list(model.model.layers.named_modules(prefix="model.layers")):
        if isinstance(layer, torch.nn.Linear) and "k_proj" not in name:
            layer.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(layer.weight.data)
            packed = WQLinear_GEMM.from_linear(layer, 4, 64, False, scales.t().contiguous(), zeros.t().contiguous())
            model.set_submodule(name, packed)
            weights[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 64).T
    settings = AwqConfig(q_group_size=64, modules_to_not_convert=["k_proj"])
    model.config.quantization_config = settings.to_transformers_dict()
    model.save_pretrained(target)
    return weights


def gptqmodel(source, target, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(
        str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **settings), dtype=torch.float16
    )
    model.quantize(samples())
    model.save(str(target))
    loaded = GPTQModel.load(str(target), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    return {name: layer.float().dequantize_weight().T for name, layer in layers_with(loaded, "qweight")}


def auto_round(source, target, **settings):
    from auto_round import AutoRound

    rounder = AutoRound(str(source), iters=0, disable_opt_rtn=True, group_size=32, device_map="cpu", **settings)
    saved = rounder.quantize_and_save(str(target.with_name("rounded")), format="auto_round")[1]
    shutil.copytree(saved if isinstance(saved, str) else saved[0], target)
    settings = transformers.AutoRoundConfig(backend="torch")
    loaded = AutoModelForCausalLM.from_pretrained(target, quantization_config=settings, dtype=torch.float32)
    return {name: layer.float()(torch.eye(layer.infeatures)).T for name, layer in layers_with(loaded, "qweight")}


def llmcompressor(source, target, scheme, ignore=("lm_head",), **changes):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme, changes.pop("targets", ["Linear"]))
    if "block_structure" in changes:
        group.input_activations.group_size = changes["block_structure"][1]
    for name, value in changes.items():
        setattr(group.weights, name, value)
    model = AutoModelForCausalLM.from_pretrained(source)
    data = torch.utils.data.DataLoader(samples(), batch_size=None) if scheme == "FP8" else None
    oneshot(model=model, recipe=QuantizationModifier(config_groups={"all": group}, ignore=list(ignore)), dataset=data)
    model.save_pretrained(target, save_compressed=True)

    from compressed_tensors.compressors import BaseCompressor

    layout = json.loads((target / "config.json").read_text())["quantization_config"]["format"]
    decompress = BaseCompressor.get_value_from_registry(layout).decompress
    return {name: decompress(parts, group)["weight"] for name, parts in stored_with(target, "weight_scale")}


def compressed_act_order(source, target):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = AutoModelForCausalLM.from_pretrained(source)
    arguments = quantization.QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    settings = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, settings)
    for _, layer in layers_with(model, "weight_g_idx"):
        layer.weight_g_idx.data = (torch.randperm(layer.in_features) // 32).int()
        groups = layer.weight[:, layer.weight_g_idx.argsort()].unflatten(1, (-1, 32))
        layer.weight_scale.data = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)[0]
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    tensors = compressor.compress(model)
    model.config.save_pretrained(target)
    compressor.update_config(target)
    save_file({name: x for name, x in tensors.items() if name != "lm_head.weight"}, target / "model.safetensors")
    decompress = compressor.quantization_compressor["pack-quantized"].decompress_weight
    return {name: decompress(parts, arguments) for name, parts in stored_with(target, "weight_scale")}


def fp8_blocks(source, target):
    """transformers' quantizer wants a GPU, so this calls its two conversions directly."""
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    owner, tensors = SimpleNamespace(quantization_config=settings), load_file(source / "model.safetensors")
    tensors |= Fp8Quantize(owner).convert({name: x for name, x in tensors.items() if name.endswith("proj.weight")})
    target.mkdir()
    save_file(tensors, target / "model.safetensors")
    tiny.edit_json(Path(shutil.copy(source / "config.json", target)), quantization_config=settings.to_dict())
    dequantize = partial(Fp8Dequantize(owner)._dequantize_one, output_dtype=torch.float32)
    return {name: dequantize(x["weight"], x["weight_scale_inv"]) for name, x in stored_with(target, "weight_scale_inv")}


def bitsandbytes(source, target, **settings):
    from bitsandbytes import functional

    settings = transformers.BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, device_map="cpu")
    model.save_pretrained(target)
    if settings.load_in_8bit:
        rows = stored_with(target, "SCB")
        return {name: functional.int8_vectorwise_dequant(parts["weight"], parts["SCB"]) for name, parts in rows}
    weights = {}
    for name, layer in layers_with(model, "quant_storage"):
        layer.weight.quant_state.dtype = torch.float32
        weights[name] = functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return weights


def layers_with(model, attribute):
    return [(name, layer) for name, layer in model.named_modules() if hasattr(layer, attribute)]


def stored_with(folder, part):
    """Each such module's tensors, with the scales in float32 so that the tool's products are not rounded."""
    tensors = {name: x.float() if "scale" in name else x for name, x in load_file(folder / "model.safetensors").items()}
    for module in [name.removesuffix(part) for name in tensors if name.endswith(part)]:
        yield module[:-1], {name.removeprefix(module): x for name, x in tensors.items() if name.startswith(module)}


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
BFLOAT = {"dtype": torch.bfloat16}
UNTIED = BFLOAT | {"tie_word_embeddings": False}
# How to quantize, and what.
CHECKPOINTS = {
    "awq": (autoawq, {"model_type": "qwen2"}),
    "gptq-4": (partial(gptqmodel, bits=4, group_size=-1, act_group_aware=False), {}),
    "gptq-4-act-order": (partial(gptqmodel, bits=4, group_size=32, desc_act=True, sym=False), {}),
    "gptq-8-v2": (
        partial(gptqmodel, bits=8, group_size=32, sym=False, format="gptq_v2", dynamic={".*up_proj": {"bits": 4}}),
        {},
    ),
    "auto-round": (partial(auto_round, bits=8), {}),
    "auto-round-asymmetric": (partial(auto_round, bits=4, sym=False), {}),
    "ct-w4a16": (partial(llmcompressor, scheme="W4A16_ASYM", group_size=32, targets=["Linear", "Embedding"]), UNTIED),
    "ct-act-order": (compressed_act_order, {}),
    "ct-w8a16": (partial(llmcompressor, scheme="W8A16", group_size=64), BFLOAT),
    "ct-w8a8": (partial(llmcompressor, scheme="W8A8", ignore=()), UNTIED),
    "ct-fp8": (partial(llmcompressor, scheme="FP8"), BFLOAT),
    "ct-fp8-blocks": (partial(llmcompressor, scheme="FP8_BLOCK", block_structure=[32, 32]), BFLOAT),
    "fp8": (fp8_blocks, BFLOAT),
    "bnb-nf4": (partial(bitsandbytes, **NF4), {"model_type": "gpt2", "n_inner": 72, "intermediate_size": ...}),
    "bnb-nf4-qlora": (
        partial(bitsandbytes, **NF4, bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage="bfloat16"),
        BFLOAT | {"intermediate_size": 160},
    ),
    "bnb-int8": (partial(bitsandbytes, load_in_8bit=True), {"model_type": "olmo2"}),
}


@torch.no_grad()
def record(source, target, weights, folder):
    model = tiny.load(source)
    assert weights
    for name, weight in weights.items():
        layer = model.get_submodule(name)
        weight = weight.T if isinstance(layer, transformers.Conv1D) else weight
        assert (weight - layer.weight).norm() < 0.3 * layer.weight.norm(), name
        layer.weight.copy_(weight)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (weights_file,) = target.glob("*.safetensors")
    shutil.copyfile(weights_file, folder / "model.safetensors")
    for path in (target / name for name in KEPT if (target / name).exists()):
        shutil.copyfile(path, folder / path.name)
    tokens = torch.tensor(TOKENS)
    save_file({"tokens": tokens, "logits": model(tokens[None]).logits[0]}, folder / "expected.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        quantize, settings = CHECKPOINTS[name]
        with tempfile.TemporaryDirectory() as scratch:
            source, target = original(Path(scratch) / "source", **settings), Path(scratch) / "target"
            record(source, target, quantize(source, target), HERE / name)
