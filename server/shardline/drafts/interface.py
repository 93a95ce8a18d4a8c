"""What a model with a draft model compiles to."""

from dataclasses import dataclass

from torch import Tensor

from shardline.backends.batch import Batch
from shardline.backends.interface import Forward


@dataclass(frozen=True)
class DraftedForward:
    """Both take the target model's page tables, state slots and adapters."""

    step: Forward  # the target's pass, and whatever keeps the draft model's cache up with it
    draft: Forward  # the draft model's pass, over one token a row. The next `step` overwrites what it writes

    def __call__(self, batch: Batch) -> Tensor:
        return self.step(batch)
