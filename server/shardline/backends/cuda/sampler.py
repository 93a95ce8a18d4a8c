"""Samples a whole step in a few launches. Each sequence's last token and token counts stay on the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline.backends.batch_sampler import Column, Sampled, SamplingStep
from shardline.backends.cuda.kernels import logits as kernels
from shardline.backends.cuda.kernels.sampling import sample
from shardline.backends.cuda.runtime import Runtime


class CudaSampler:
    def __init__(self, runtime: Runtime, slots: int, width: int) -> None:
        self._runtime = runtime
        self._width = width
        self._last_tokens = torch.zeros(1 + slots, dtype=torch.int64, device=runtime.device)
        self._counts = torch.empty(1 + slots, width, dtype=torch.int32, device=runtime.device)

    def count(self, slot: int, history: Sequence[int], prompt_length: int) -> None:
        with self._runtime.current():
            counts, ids = self._counts[slot].zero_(), np.array(history, np.int64)
            # An image's token may have no logit.
            prompt, generated = (self._upload(part[part < self._width]) for part in np.split(ids, [prompt_length]))
            counts.index_fill_(0, prompt, kernels.IN_PROMPT)
            counts.index_add_(0, generated, counts.new_full(generated.shape, kernels.GENERATED.value))

    def fill_in(self, tokens: Sequence[int]) -> Tensor:
        with self._runtime.current():
            return kernels.fill_in(self._upload(np.array(tokens, np.int64)), self._last_tokens)

    def launch(self, logits: Tensor, tokens: Tensor, step: SamplingStep) -> Callable[[], Sampled]:
        if logits.shape != (len(step.table), self._width) or logits.stride(1) != 1:
            raise ValueError("the logits are not this back end's, or not one row for each of the table's")
        with self._runtime.current():
            results = self._sample(logits, tokens, step) if len(logits) else ()
            on_host = [self._runtime.download(values) for values in results]
            wait = self._runtime.fence()

        def collect() -> Sampled:
            wait()
            arrays = [values.numpy() for values in on_host]
            ranks = arrays.pop(1) if step.ranks else np.zeros(0, np.int32)
            return _decode(step, ranks, *arrays)

        return collect

    def _sample(self, logits: Tensor, tokens: Tensor, step: SamplingStep) -> list[Tensor]:
        table = self._upload(step.table)
        raw_rows = self._upload(step.raw_rows) if len(step.raw_rows) else None
        raw = None if raw_rows is None else logits.index_select(0, raw_rows).log_softmax(1)
        for row, ids, delta in step.watermarks:
            logits[row, self._runtime.upload(ids)] += delta
        if step.table[:, Column.REPETITION : Column.FIRST_BIAS].any():
            # Never empty, so that one compiled kernel serves every step.
            masks = np.frombuffer(bytearray().join(step.masks or [b"\0"]), np.uint8).reshape(len(step.masks) or 1, -1)
            biases = np.concatenate([*step.biases, np.zeros((1, 2))])
            kernels.process(logits, table, tokens, self._counts, self._upload(masks), self._upload(biases))
        drawn = sample(logits, table)
        if raw is not None and raw_rows is not None:
            logits.index_copy_(0, raw_rows, raw)
        results = [kernels.accept(logits, table, drawn, tokens, self._counts, self._last_tokens)]
        if step.ranks:
            del raw
            results.append(
                _ranks(logits, torch.where(table[:, Column.SLOT] > 0, results[0][:, 0], table[:, Column.TARGET]))
            )
        if len(step.top_rows):
            results.append(kernels.top_keys(logits, self._upload(step.top_rows), step.top_n))
        return results

    def _upload(self, values: np.ndarray) -> Tensor:
        return self._runtime.upload(torch.from_numpy(values))


def _ranks(scores: Tensor, tokens: Tensor) -> Tensor:
    tokens = tokens.long().clamp(0, scores.shape[1] - 1)[:, None]
    own, is_lower_id = scores.gather(1, tokens), torch.arange(scores.shape[1], device=scores.device) < tokens
    return torch.where(is_lower_id, scores >= own, scores > own).sum(1, dtype=torch.int32) + 1


def _decode(
    step: SamplingStep, ranks: np.ndarray, accepted: np.ndarray | None = None, keys: np.ndarray | None = None
) -> Sampled:
    """A row's scores are its logprobs plus a constant, which the drawn token's score and logprob give away."""
    accepted = np.zeros((0, 4)) if accepted is None else accepted
    logprobs, scores, targets = accepted[:, 1:].astype(np.float32).T
    raw = step.raw_rows[np.isfinite(logprobs[step.raw_rows])]
    logprobs[raw] = scores[raw]
    ids, top = kernels.from_keys(np.zeros((0, 0), np.int64) if keys is None else keys)
    with np.errstate(invalid="ignore"):
        top = top - scores[step.top_rows, None] + logprobs[step.top_rows, None]
        return Sampled(accepted[:, 0].astype(np.int64), logprobs, targets - scores + logprobs, ids, top, ranks)
