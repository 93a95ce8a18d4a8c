"""The memory that a server takes to start on, and generate from, an AWQ checkpoint of Mistral 7B's shape."""

import json
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from servers import serving, shardline

HIDDEN, MLP, KEYS, LAYERS, GROUP = 4096, 14336, 1024, 32, 128
VOCABULARY = 32000
MATRICES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}
CONFIG = {
    "model_type": "mistral",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "sliding_window": None,
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
}


def write_checkpoint(folder: Path) -> None:
    """Every layer has the same random weights, in a file of its own."""
    torch.manual_seed(0)
    layer = {f"{name}_layernorm.weight": torch.ones(HIDDEN).half() for name in ("input", "post_attention")}
    for name, (outputs, inputs) in MATRICES.items():
        for part, rows in (("qweight", inputs), ("qzeros", inputs // GROUP)):
            layer[f"{name}.{part}"] = torch.randint(-(2**31), 2**31, (rows, outputs // 8), dtype=torch.int32)
        layer[f"{name}.scales"] = (0.002 * torch.rand(inputs // GROUP, outputs)).half()
    outer = {f"{name}.weight": 0.02 * torch.randn(VOCABULARY, HIDDEN).half() for name in ("embed_tokens", "lm_head")}
    files = [{f"model.layers.{index}.{name}": value for name, value in layer.items()} for index in range(LAYERS)]
    for number, tensors in enumerate([*files, outer | {"model.norm.weight": torch.ones(HIDDEN).half()}], 1):
        save_file(tensors, folder / f"model-{number:05}-of-{LAYERS + 1:05}.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))

    words = models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0")
    tokenizer = Tokenizer(words)
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2").save_pretrained(folder)


def peak_bytes(process: psutil.Process) -> int:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_checkpoint(folder)
        size, start = sum(path.stat().st_size for path in folder.glob("*.safetensors")), time.monotonic()
        with serving(shardline(name, "--device", "cpu"), Path(tempfile.gettempdir()) / "awq_memory.log") as port:
            seconds = time.monotonic() - start
            body = {"inputs": " ".join(f"w{index}" for index in range(10, 42)), "parameters": {"max_new_tokens": 16}}
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/generate", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            with urllib.request.urlopen(request) as response:
                text = json.load(response)["generated_text"]
            processes = psutil.Process().children(recursive=True)
            peak, resident = sum(map(peak_bytes, processes)), sum(p.memory_info().rss for p in processes)
    print(f"Checkpoint: {size / 1e9:.2f} GB. Ready after {seconds:.0f} s. Generated: {text}")
    print(f"Resident memory of all the server's processes: {resident / 1e9:.2f} GB, at most {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
