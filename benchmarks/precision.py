"""How far the CPU kernels' rounding moves SmolLM2-135M's predictions from float32, beside bfloat16 arithmetic."""

from pathlib import Path

import torch
import typer
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from perplexity import CHUNK, MODEL, TEXT, chunk_logits, load
from shardline.backends.cpu.abi import available_levels

CHUNKS = 4


def transformers_logits(ids: list[int], dtype: torch.dtype, inputs: torch.dtype) -> Tensor:
    """Of the same tokens as `chunk_logits`. The inputs of the linear layers are rounded to `inputs`."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, arguments: arguments[0].to(inputs).to(dtype))
    with torch.no_grad():
        logits: Tensor = model(torch.tensor(ids).view(-1, CHUNK)).logits
    return logits[:, CHUNK // 2 : -1].flatten(0, 1).float()


def main(text: Path = TEXT, threads: int = 2) -> None:
    ids = AutoTokenizer.from_pretrained(MODEL)(text.read_text()).input_ids[: CHUNKS * CHUNK]
    exact = transformers_logits(ids, torch.float32, torch.float32).log_softmax(-1)

    def report(name: str, logits: Tensor) -> None:
        divergence = nn.functional.kl_div(logits.log_softmax(-1), exact, reduction="batchmean", log_target=True)
        print(f"| {name} | {divergence:.1e} |", flush=True)

    print("| | KL divergence |\n|---|---|")
    report("transformers, bfloat16", transformers_logits(ids, torch.bfloat16, torch.bfloat16))
    report("transformers, float32 with bfloat16 inputs", transformers_logits(ids, torch.float32, torch.bfloat16))
    for level in (level for level in available_levels() if level != "portable"):
        model, _ = load(MODEL, None, threads, level)
        report(f"Shardline, `{level}`", torch.cat([logits.clone() for logits, _ in chunk_logits(model, ids)]))


if __name__ == "__main__":
    typer.run(main)
