"""One forward pass of a transformers model, from token ids to logits."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shardline.models.transformers_backend.rotary import RotaryHooks


class ModelCall:
    def __init__(self, model: PreTrainedModel, vocab_size: int, device: torch.device, spare_tokens: int = 0) -> None:
        self.model = model
        self.vocab_size = vocab_size
        self.width = vocab_size + spare_tokens  # of the logits
        self.device = device
        self.arguments = inspect.signature(model.forward).parameters.keys()
        self.rotary = RotaryHooks(model)

    def ids(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def __call__(self, tokens: Sequence[int], wanted: Sequence[int], **inputs: Any) -> tuple[Tensor, Any]:
        """The float32 logits of the `wanted` tokens, and the model's whole output."""
        kept = self.ids(wanted or [0])  # some classes cannot do without any
        if "logits_to_keep" in self.arguments:
            inputs["logits_to_keep"] = kept
        output = self.model(input_ids=self.ids(tokens)[None], return_dict=True, **inputs)
        logits = output.logits[0] if len(output.logits[0]) == len(kept) else output.logits[0, kept]
        if (missing := self.width - logits.shape[1]) > 0:
            logits = torch.nn.functional.pad(logits, (0, missing))
        return logits[: len(wanted), : self.width].float(), output
