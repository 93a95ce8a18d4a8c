"""Texts a second with all-MiniLM-L6-v2: Shardline over HTTP, beside sentence-transformers and ONNX Runtime in process.

The peers get their best case: texts sorted by length, in the size of batch that is fastest for each on this machine.
"""

import base64
import http.client
import json
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import numpy as np
import onnxruntime
import torch
import typer
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from servers import serving, shardline
from shardline.hardware.host import usable_cores

MODEL, ONNX_EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
BATCH_SIZES = (4, 16, 32)
TEXTS_PER_REQUEST, OPEN_REQUESTS = 32, 4

Vectors = NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]


def mixed_texts(count: int) -> list[str]:
    """Runs of 4 to 128 words of Python's own manual, with as many queries and sentences as paragraphs."""
    words = [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
    rng = random.Random(0)
    spans = ((rng.randrange(len(words) - 128), round(2 ** rng.uniform(2, 7))) for _ in range(count))
    return [" ".join(words[first : first + length]) for first, length in spans]


def over_http(port: int, texts: list[str]) -> Vectors:
    def ask(first: int) -> list[Vectors]:
        body = {"input": texts[first : first + TEXTS_PER_REQUEST], "encoding_format": "base64", "truncate": True}
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            connection.request("POST", "/v1/embeddings", json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise SystemExit(response.read())
            return [np.frombuffer(base64.b64decode(one["embedding"]), "<f4") for one in json.load(response)["data"]]

    with ThreadPoolExecutor(OPEN_REQUESTS) as pool:
        return np.concatenate(list(pool.map(ask, range(0, len(texts), TEXTS_PER_REQUEST))))


class OnnxRuntime:
    def __init__(self, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(hf_hub_download(ONNX_EXPORT, "onnx/model.onnx"), options)
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(MAX_TOKENS)

    def encode(self, texts: list[str], batch_size: int) -> Vectors:
        tokens = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(ids) for ids in tokens]), []
        for first in range(0, len(texts), batch_size):
            batch = [tokens[index] for index in order[first : first + batch_size]]
            ids = np.array([own + [0] * (len(batch[-1]) - len(own)) for own in batch])
            inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}
            sums = ((ids > 0).astype(np.float32)[:, None] @ self.session.run(None, inputs)[0])[:, 0]
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(vectors)[np.argsort(order)]


def timed(embed: Embed, texts: list[str]) -> tuple[float, Vectors]:
    start = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - start, vectors


def at_its_best(name: str, encode: Callable[..., Vectors], texts: list[str]) -> dict[str, Embed]:
    """Tries each size on every sixteenth run of the sorted texts, which needs no more padding than all of them do."""
    run = max(BATCH_SIZES)
    sample = [text for index, text in enumerate(sorted(texts, key=len)) if index // run % 16 == 8] or texts
    encode(sample[-run:], batch_size=run)
    size = min(BATCH_SIZES, key=lambda size: timed(partial(encode, batch_size=size), sample)[0])
    return {f"{name}, batches of {size}": partial(encode, batch_size=size)}


def main(
    count: Annotated[int, typer.Option("--texts", min=1)] = 2000,
    rounds: Annotated[int, typer.Option(min=1, help="The engines take turns, and each one's best round counts.")] = 2,
    bfloat16: Annotated[bool, typer.Option(help="Also compare in bfloat16, for a CPU that computes in it.")] = False,
) -> None:
    texts, threads = mixed_texts(count), usable_cores()
    torch.set_num_threads(threads)
    onnx = OnnxRuntime(threads)
    peers = at_its_best("sentence-transformers, float32", SentenceTransformer(MODEL, device="cpu").encode, texts)
    peers |= at_its_best("ONNX Runtime, float32", onnx.encode, texts)
    engines, variants = dict(peers), {"float32": ["--dtype", "float32"], "int8": ["--quantize", "int8"]}
    if bfloat16:
        narrow = SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": torch.bfloat16})
        engines |= at_its_best("sentence-transformers, bfloat16", narrow.encode, texts)
        variants["bfloat16"] = ["--dtype", "bfloat16"]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as servers:
        for name, flags in variants.items():
            command = shardline(MODEL, "--device", "cpu", "--cpu-threads", threads, *flags)
            port = servers.enter_context(serving(command, Path(scratch) / name))
            engines[f"Shardline, {name}"] = partial(over_http, port)
            over_http(port, texts[:TEXTS_PER_REQUEST])
        results = [{name: timed(embed, texts) for name, embed in engines.items()} for _ in range(rounds)]

    speeds = {name: count / min(result[name][0] for result in results) for name in engines}
    best, expected = max(speeds[name] for name in peers), results[0][next(iter(peers))][1]
    lengths = [len(encoding) for encoding in onnx.tokenizer.encode_batch_fast(texts)]
    print(f"{count} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all, on {threads} threads\n")
    print("| | Texts a second | Beside the faster float32 peer | Least cosine to sentence-transformers |")
    print("|---|---|---|---|")
    for name, speed in speeds.items():
        vectors = results[0][name][1]
        cosine = ((vectors * expected).sum(1) / np.linalg.norm(vectors, axis=1)).min()
        print(f"| {name} | {speed:.0f} | {speed / best:.2f}x | {cosine:.4f} |")


if __name__ == "__main__":
    typer.run(main)
