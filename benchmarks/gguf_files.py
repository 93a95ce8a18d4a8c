"""Shardline and llama.cpp on the same GGUF files, which llama.cpp's own tools make: token ids, perplexity, memory."""

import json
import multiprocessing
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Annotated

import httpx
import psutil
import typer

import perplexity
from peer import Peer
from servers import serving, shardline
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.proto.shard_pb2 import DescribeRequest
from shardline.startup.planner import make_plan

TEXTS = (
    "The capital of France is Paris, and it's been so since 987.",
    "  Two leading spaces,\ttabs\t\tand a trailing one ",
    "First line\r\nsecond line\n\n\nthird   line\n",
    "def area(r):\n    return 3.14159 * r ** 2  # I'LL check",
    "1234567890 + 0.5e-10 = 1,234,567,890.00 (±3%)",
    "Übermäßig große Straßenbahnhaltestellen",
    "L'été, où ça? Cafe\u0301 ou café!",
    "Tiếng Việt có rất nhiều dấu",
    "Съешь же ещё этих мягких французских булок",
    "Ξεσκεπάζω την ψυχοφθόρα βδελυγμία",
    "مرحبا بالعالم، كيف حالك؟ ١٢٣",
    "שָׁלוֹם עולם",
    "नमस्ते दुनिया, आप कैसे हैं? १२३",
    "สวัสดีครับ วันนี้อากาศดีมาก",
    "北京是中国的首都，有三千多年的历史。",
    "吾輩は猫である。名前はまだ無い。カタカナ",
    "다람쥐 헌 쳇바퀴에 타고파",
    "🦀 👩‍👩‍👧 🇳🇱 ✓ ∑x²",
    "https://example.com/a_b?c=d&e=%20#f <b>bold</b>",
    "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n",
)


def equal_texts(peer: Peer, path: Path) -> int:
    """How many of the texts a running Shardline and llama-tokenize turn into the same ids."""
    flags = ("--cpu-threads", peer.threads, "--max-total-tokens", 512)
    command = [peer.folder / "llama/bin/llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape"]
    with serving(shardline(str(path), *flags), peer.folder / "shardline.log") as port:
        url = f"http://127.0.0.1:{port}/tokenize"
        ours = [httpx.post(url, json={"inputs": text}, trust_env=False).raise_for_status().json() for text in TEXTS]
    words = list(map(str, command))
    theirs = (subprocess.run(words, input=text.encode(), capture_output=True, check=True).stdout for text in TEXTS)
    return sum([token["id"] for token in one] == json.loads(other) for one, other in zip(ours, theirs, strict=True))


def resident_bytes(path: Path, threads: int) -> int:
    """What loading the weights adds to a new process's resident memory."""
    with tempfile.TemporaryDirectory() as scratch:
        options = CheckpointOptions(str(path)), DeviceOptions(device="cpu", cpu_threads=threads)
        description, plan = make_plan(*options, Path(scratch), DescribeRequest())
        if plan is None or description.problems:
            raise SystemExit(description.problems[0].cause)
        before, _model = psutil.Process().memory_info().rss, plan.load()
        return psutil.Process().memory_info().rss - before


def main(
    peer_folder: Annotated[Path, typer.Argument(help="For llama.cpp and weights")],
    model: Annotated[list[str] | None, typer.Option(help="As in compare.py; by default small and dense")] = None,
    kind: Annotated[list[str] | None, typer.Option("--type", help="By default Q8_0, Q6_K and Q4_K_M")] = None,
    text: Path = Path("/usr/share/common-licenses/GPL-3"),
    threads: int = 2,
) -> None:
    peer = Peer(peer_folder.expanduser().absolute(), threads, force_avx2=False)
    peer.build()
    print("| Model | Type | Texts with equal ids | File | Resident | Perplexity | llama.cpp's | Difference |")
    print("|---" * 8 + "|")
    for name, own in product(model or ("small", "dense"), kind or ("Q8_0", "Q6_K", "Q4_K_M")):
        path, scores = peer.gguf(name, own), " | | "
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            resident, size = pool.submit(resident_bytes, path, threads).result(), path.stat().st_size
        if name == "small":  # the others have random weights
            ours = perplexity.ours(text.read_text(), None, threads, str(path)).perplexity
            theirs = perplexity.peer(peer.folder, text, own, threads).perplexity
            scores = f"{ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.2%}"
        memory = f"{size / 2**20:.0f} MiB | {resident / 2**20:.0f} MiB, {resident / size:.2f}x"
        print(f"| {name} | {own} | {equal_texts(peer, path)} of {len(TEXTS)} | {memory} | {scores} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
