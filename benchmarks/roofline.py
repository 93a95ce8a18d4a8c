"""The roofline: a step takes at least its bytes over the memory bandwidth, and its operations over the peak rate."""

import json
import subprocess
from pathlib import Path

from checkpoints import layer_shapes
from workloads import Workload

# With a 16-bit scale for every 32 quantized weights.
_BYTES_PER_WEIGHT = {"16": 2, "int8": 8.5 / 8, "int4": 4.5 / 8}


def measure(folder: Path, threads: int, force_avx2: bool) -> dict[str, float]:
    """The rates that `limits.c` prints."""
    source, program = Path(__file__).with_name("limits.c"), folder / "limits"
    target = "-march=haswell" if force_avx2 else "-march=native"
    subprocess.run(["cc", "-O2", "-pthread", target, source, "-o", program], check=True)
    rates: dict[str, float] = json.loads(subprocess.check_output([program, str(threads)]))
    return rates


def tokens_per_second(config: dict[str, int], weights: str, work: Workload, rates: dict[str, float]) -> float:
    """All clients' prompts in one step, then all their tokens together. A shared prefix is computed and read once."""
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    shapes = layer_shapes(config)
    body, head = layers * sum(outputs * inputs for outputs, inputs in shapes.values()), config["vocab_size"] * hidden
    bytes_per_key, operations_per_key = layers * 2 * shapes["self_attn.k_proj"][0] * 2, layers * 4 * hidden

    def step(tokens: int, logits: int, keys_read: int, keys_attended: float) -> float:
        reading = ((body + head) * _BYTES_PER_WEIGHT[weights] + keys_read * bytes_per_key) / rates["bandwidth"]
        matmuls = 2 * (tokens * body + logits * head) / rates.get(weights, rates["float"])
        return max(reading, matmuls + keys_attended * operations_per_key / rates["float"])

    clients, shared, own = work.clients, work.shared_words, work.own_words
    wave = step(clients * own, clients, shared, clients * own * (shared + own / 2))
    for length in range(own + 1, own + work.new_tokens):
        wave += step(clients, clients, shared + clients * length, clients * (shared + length))
    prefix = step(shared, 0, 0, shared**2 / 2) if shared else 0
    return work.requests * work.new_tokens / (prefix + wave * work.requests / clients)
