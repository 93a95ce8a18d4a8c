"""As make.py, for mixtures of experts in 4-bit floats and in ModelOpt's formats.

transformers holds a layer's experts in one parameter, where releases have them one by one. So each tool's own rounding,
packing and unpacking is called on the saved tensors.

    pip install nvidia-modelopt==0.49.0 compressed-tensors==0.21.0
    python make_experts.py [NAME ...]
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from make import HERE, TOKENS, original, tiny
from safetensors.torch import load_file, save_file

torch.jit.script = lambda function: function  # ModelOpt calls it on import, and torch has dropped it

QWEN = {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96}


def each_linear(tensors, quantize):
    """`quantize(weight)` gives a module's tensors, and the weight that they stand for."""
    stored, plain = dict(tensors), dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, plain[name] = quantize(stored.pop(name).float())
        stored |= {name.removesuffix("weight") + part: values for part, values in parts.items()}
    return stored, plain


def modelopt(tensors, algorithm):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def nvfp4(weight):
        packed, scale, second = NVFP4QTensor.quantize(weight, 16)
        parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": second}
        plain = packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
        return parts | {"input_scale": torch.tensor(0.1)}, plain

    def fp8(weight):
        packed, scale = FP8QTensor.quantize(weight)
        parts = {"weight": packed._quantized_data, "weight_scale": scale.squeeze(), "input_scale": torch.tensor(0.1)}
        return parts, packed.dequantize(scale=scale)

    settings = convert_hf_quant_config_format({"quantization": {"quant_algo": algorithm, "group_size": 16}})
    return *each_linear(tensors, nvfp4 if algorithm == "NVFP4" else fp8), settings


def compressed(tensors, preset):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, layout = preset_name_to_scheme(preset, ["Linear"]), f"{preset[:5].lower()}-pack-quantized"
    compressor = BaseCompressor.get_value_from_registry(layout)

    def quantize(weight):
        groups, parts = weight.unflatten(1, (-1, scheme.weights.group_size)), {"weight": weight}
        if preset.startswith("NV"):
            parts["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        bounds = groups.amin(-1), groups.amax(-1)
        parts["weight_scale"] = calculate_qparams(*bounds, scheme.weights, parts.get("weight_global_scale"))[0]
        parts = compressor.compress(parts, scheme)
        # The tool unpacks to bfloat16, which is exact only before the global scale.
        plain = compressor.decompress({k: v for k, v in parts.items() if "global" not in k}, scheme)["weight"]
        return parts, plain.float() / parts.get("weight_global_scale", 1)

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, ignore=["lm_head", "re:.*mlp.gate$"])
    return *each_linear(tensors, quantize), config.model_dump(mode="json")


def mxfp4(tensors):
    """ModelOpt rounds and packs; transformers, which reads GPT-OSS's release, unpacks."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, plain = dict(tensors), dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        weight = stored.pop(name).transpose(1, 2).contiguous()
        packed, scales = MXFP4QTensor.quantize(weight, 32)
        blocks, scales = packed._quantized_data.view(*weight.shape[:2], -1, 16), scales.view(*weight.shape[:2], -1)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales)
    return stored, plain, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


CHECKPOINTS = {
    "mxfp4": (mxfp4, GPT_OSS),
    "ct-mxfp4": (partial(compressed, preset="MXFP4A16"), QWEN),
    "ct-nvfp4": (partial(compressed, preset="NVFP4A16"), QWEN),
    "modelopt-nvfp4": (partial(modelopt, algorithm="NVFP4"), QWEN),
    "modelopt-fp8": (partial(modelopt, algorithm="FP8"), QWEN),
}


@torch.no_grad()
def record(name, source):
    quantize, settings = CHECKPOINTS[name]
    tensors = load_file(original(source, dtype=torch.bfloat16, head_dim=16, **settings) / "model.safetensors")
    tensors = {key: values.clone() for key, values in tensors.items()}
    stored, plain, quantization = quantize(tensors)
    assert all((plain[key].float() - x.float()).norm() <= 0.3 * x.float().norm() for key, x in tensors.items())
    save_file({key: values.float().contiguous() for key, values in plain.items()}, source / "model.safetensors")
    folder, tokens = HERE / name, torch.tensor(TOKENS)
    folder.mkdir(exist_ok=True)
    save_file({"tokens": tokens, "logits": tiny.load(source)(tokens[None]).logits[0]}, folder / "expected.safetensors")
    save_file({key: values.contiguous() for key, values in stored.items()}, folder / "model.safetensors")
    tiny.edit_json(Path(shutil.copy(source / "config.json", folder)), quantization_config=quantization)


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        with tempfile.TemporaryDirectory() as scratch:
            record(name, Path(scratch))
