"""What --quantize costs SmolLM2-135M in perplexity, beside llama.cpp's Q8_0 and Q4_0 on the same tokens."""

import hashlib
import math
import re
import subprocess
import tempfile
import time
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import gguf
import torch
import typer
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from torch import Tensor

from peer import Peer
from shardline.backends.batch import PAGE_TOKENS, Batch, Limits, Row
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.models.interface import Model
from shardline.proto.shard_pb2 import DescribeRequest, Description
from shardline.startup.planner import make_plan

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/common-licenses/GPL-3")
# As llama-perplexity does it: the text is cut into chunks, and the second half of each is scored.
CHUNK = 512


class Result(NamedTuple):
    perplexity: float
    weight_bytes: int


def load(model_id: str, quantize: str | None, threads: int, level: str | None = None) -> tuple[Model, Description]:
    with tempfile.TemporaryDirectory() as scratch:
        device = DeviceOptions(device="cpu", cpu_threads=threads, cpu_level=level)
        options = CheckpointOptions(model_id, quantize=quantize)
        description, plan = make_plan(options, device, Path(scratch), DescribeRequest())
        if plan is None or description.problems:
            raise SystemExit(description.problems[0].cause)
        start, model = time.process_time(), plan.load()
    typer.echo(f"{quantize or Path(model_id).name}: {time.process_time() - start:.1f} CPU seconds to load", err=True)
    return model, description


def chunk_logits(model: Model, ids: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each chunk, the logits that are scored and the tokens that follow. The next chunk overwrites the logits."""
    pages, scored = array("I", range(CHUNK // PAGE_TOKENS)), range(CHUNK // 2, CHUNK - 1)
    forward = model.compile(len(pages), Limits(CHUNK, CHUNK, CHUNK))
    for first in range(0, len(ids) - CHUNK + 1, CHUNK):
        tokens = ids[first : first + CHUNK]
        logits = forward(Batch([Row(0, CHUNK, 0, [pages])], tokens, range(CHUNK), scored))
        yield logits, torch.tensor(tokens[scored.start + 1 :])


def ours(text: str, quantize: str | None, threads: int, model_id: str = MODEL) -> Result:
    model, description = load(model_id, quantize, threads)
    # As llama.cpp tokenizes. `AutoTokenizer` splits digits differently, which would move every later chunk.
    ids = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(text).ids
    losses = [float(torch.nn.functional.cross_entropy(*chunk)) for chunk in chunk_logits(model, ids)]
    return Result(math.exp(sum(losses) / len(losses)), description.model.weight_bytes)


def peer(folder: Path, text: Path, kind: str, threads: int) -> Result:
    tools, weights = folder / "llama/bin", Peer(folder, threads, force_avx2=False).gguf("small", kind)
    command = [tools / "llama-perplexity", "-m", weights, "-f", text, "--no-escape", "-c", CHUNK, "-t", threads]
    output = subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True, errors="replace")
    (perplexity,) = re.findall(r"Final estimate: PPL = ([\d.]+)", output)
    return Result(float(perplexity), sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(weights).tensors))


def main(
    peer_folder: Annotated[Path, typer.Argument(help="Where build-peer has built llama.cpp")],
    text: Path = TEXT,
    threads: int = 2,
) -> None:
    typer.echo(f"{text}: SHA-256 {hashlib.sha256(text.read_bytes()).hexdigest()}", err=True)
    rows = {f"Shardline {code or 'bfloat16'}": ours(text.read_text(), code, threads) for code in (None, "int8", "int4")}
    rows |= {f"llama.cpp {kind}": peer(peer_folder, text, kind, threads) for kind in ("F16", "Q8_0", "Q4_0")}
    plain = rows["Shardline bfloat16"]
    print("| | Bits a weight | Perplexity | Change |\n|---|---|---|---|")
    for name, row in rows.items():
        bits, change = 16 * row.weight_bytes / plain.weight_bytes, row.perplexity / plain.perplexity - 1
        print(f"| {name} | {bits:.3f} | {row.perplexity:.3f} | {change:+.1%} |")


if __name__ == "__main__":
    typer.run(main)
