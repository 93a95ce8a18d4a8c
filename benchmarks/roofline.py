"""The roofline: a step takes at least its bytes over the memory bandwidth, and its operations over the peak rate."""

import json
import math
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from workloads import Workload

# With a 16-bit scale for every 32 quantized weights. Q4_K_M counts as its narrowest type.
_BYTES_PER_WEIGHT = {"16": 2, "int8": 8.5 / 8, "int4": 4.5 / 8, "Q4_K_M": 4.5 / 8}
# The delta rule's three multiply-adds: to read the state with the key, to update it, and to read it with the query.
_OPERATIONS_PER_STATE = 6


def measure(folder: Path, threads: int, force_avx2: bool) -> dict[str, float]:
    """The rates that `limits.c` prints."""
    source, program = Path(__file__).with_name("limits.c"), folder / "limits"
    target = "-march=haswell" if force_avx2 else "-march=native"
    subprocess.run(["cc", "-O2", "-pthread", target, source, "-o", program], check=True)
    rates: dict[str, float] = json.loads(subprocess.check_output([program, str(threads)]))
    return rates


@dataclass(frozen=True)
class Sizes:
    """What a model's steps read and compute, in numbers, over all its layers."""

    body: int  # weights that every token goes through
    head: int
    keys: int  # of one token, as are its values
    queries: int
    experts: int = 0  # the weights of all of them
    active: float = 0  # the share of those that one token goes through
    state: int = 0  # the float32 recurrent state of one sequence

    @staticmethod
    def of(folder: Path) -> "Sizes":
        config, weights = json.loads((folder / "config.json").read_text()), Counter[bool]()
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys() if ".layers." in name}  # noqa: SIM118
            for name, shape in shapes.items():
                weights[".experts." in name] += math.prod(shape) * (len(shape) > 1)
        recurrent = config.get("layer_types", []).count("linear_attention")
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        per_head = (config["num_hidden_layers"] - recurrent) * size
        state = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
        experts = config.get("num_experts") or config.get("num_local_experts")
        return Sizes(
            body=weights[False],
            head=config["vocab_size"] * config["hidden_size"],
            keys=per_head * config["num_key_value_heads"],
            queries=per_head * config["num_attention_heads"],
            experts=weights[True],
            active=config["num_experts_per_tok"] / experts if experts else 0,
            state=recurrent and recurrent * math.prod(config[name] for name in state),
        )


def tokens_per_second(sizes: Sizes, weights: str, work: Workload, rates: dict[str, float]) -> float:
    """All clients' prompts in one step, then all their tokens together. A shared prefix is computed and read once."""
    operands = "int4" if weights == "Q4_K_M" else weights

    def step(tokens: int, logits: int, keys_read: int, keys_attended: float) -> float:
        # An expert is read if any token chooses it, and tokens choose at random.
        read = sizes.body + sizes.head + sizes.experts * (1 - (1 - sizes.active) ** tokens)
        caches = keys_read * 2 * sizes.keys * 2 + logits * sizes.state * 4
        reading = (read * _BYTES_PER_WEIGHT[weights] + caches) / rates["bandwidth"]
        matmuls = 2 * (tokens * (sizes.body + sizes.experts * sizes.active) + logits * sizes.head)
        mixing = keys_attended * 4 * sizes.queries + tokens * _OPERATIONS_PER_STATE * sizes.state
        return max(reading, matmuls / rates.get(operands, rates["float"]) + mixing / rates["float"])

    clients, shared, own = work.clients, work.shared_words, work.own_words
    wave = step(clients * own, clients, shared, clients * own * (shared + own / 2))
    for length in range(own + 1, own + work.new_tokens):
        wave += step(clients, clients, shared + clients * length, clients * (shared + length))
    prefix = step(shared, 0, 0, shared**2 / 2) if shared else 0
    return work.requests * work.new_tokens / (prefix + wave * work.requests / clients)
