"""What a GPU has left for the cache, measured by running the largest step and encoding the largest image."""

import gc
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from loguru import logger

from shardline.backends.batch import PAGE_TOKENS, Batch, Limits, Row
from shardline.backends.batch_sampler import Column, SamplingStep
from shardline.backends.interface import Backend, Draw
from shardline.hardware.memory import free_memory
from shardline.models.interface import Model
from shardline.models.pooling import PoolingModel


def profile_free_memory(model: Model, backend: Backend[Any], limits: Limits) -> int:
    """Compiles the model with a cache of one page a group, and one state. All ranks must call it together."""
    torch.cuda.empty_cache()  # what loading left behind
    groups = len(model.cache.windows)
    forward, batch = model.compile(groups, replace(limits, state_slots=1)), largest_step(limits, groups)
    sampler, logits = backend.batch_sampler(limits), forward(batch)
    if isinstance(model, PoolingModel):
        pass  # its vectors are on the host already
    elif sampler is None:
        backend.sample(logits, [Draw(1, 2, 0.5, 0.5, 0.5)] * len(logits))
    else:  # the model's own logprobs take the most
        rows = np.arange(len(logits))
        step = SamplingStep(np.zeros((len(rows), len(Column))), raw_rows=rows, top_rows=rows, top_n=1)
        sampler.launch(logits, sampler.fill_in(batch.tokens), step)()
    # torch still holds all that the step took, and `forward` the graphs and workspaces.
    spare = free_memory(backend.device)
    del forward, sampler, logits
    gc.collect()
    torch.cuda.empty_cache()
    return spare


def profile_image_memory(encode_largest: Callable[[], None], device: torch.device) -> int:
    """What a vision tower takes at its peak. Images are encoded beside the steps, so the two peaks add up."""
    torch.cuda.empty_cache()
    free = free_memory(device)
    try:
        encode_largest()
        taken = max(0, free - free_memory(device))
    except torch.OutOfMemoryError:
        logger.warning("The largest image does not fit the GPU's memory, so none is set aside: large images will fail")
        taken = 0
    torch.cuda.empty_cache()
    return taken


def largest_step(limits: Limits, groups: int) -> Batch:
    """Prompts that are as long as can be, with as many logits as can be. Their keys all land on one page."""
    count = min(limits.tokens, limits.rows * limits.length)
    sizes = {first: min(limits.length, count - first) for first in range(0, count, limits.length)}
    rows = [
        Row(first, size, 0, [array("I", [group] * -(-size // PAGE_TOKENS)) for group in range(groups)])
        for first, size in sizes.items()
    ]
    positions = [position for row in rows for position in range(row.size)]
    return Batch(rows, [0] * count, positions, range(min(count, limits.rows)), may_replay=False)
