"""Runs a decoder whose tokens meet only in attention on the paged KV cache. A step is one long sequence to it."""

from array import array
from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from shardline.backends.batch import Batch, Row
from shardline.models.interface import CacheNeeds
from shardline.models.transformers_backend.attention import AttentionHooks
from shardline.models.transformers_backend.call import ModelCall

PLAIN_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})


def may_be_paged(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> bool:
    """As far as the class and the config tell. Sparse attention must show here: it is dense in a short probe."""
    text = config.get_text_config()
    return (
        set(getattr(text, "layer_types", None) or ()) <= PLAIN_LAYERS
        and model_class._can_set_attn_implementation()
        and not getattr(text, "alibi", False)
    )


class PagedRunner:
    limitations: tuple[str, ...] = ()

    def __init__(self, call: ModelCall, hooks: AttentionHooks) -> None:
        self._call, self._hooks = call, hooks
        self.forward(Batch([Row(0, 2, 0, [])], [0, 0], [0, 1], [1]))
        self.cache = CacheNeeds(hooks.page_bytes, hooks.layout.windows)

    def allocate(self, pages: int) -> None:
        self._hooks.allocate(pages)

    def forward(self, batch: Batch) -> Tensor:
        self._hooks.begin(batch)
        self._call.rotary.runs = [(slice(row.first, row.first + row.size), row.rope_length) for row in batch.rows]
        positions = self._call.ids(batch.positions)[None]
        return self._call(batch.tokens, batch.logit_tokens, position_ids=positions, use_cache=False)[0]

    def probe(self, tokens: Sequence[int], sizes: Sequence[int], leads: bool = False) -> list[Tensor]:
        """The logits of `tokens` in chunks of `sizes`. Each follows two tokens of another sequence, or `leads` them."""
        groups, found, position = len(self.cache.windows), [], 0
        self.allocate(2 * groups)
        tables = [[array("I", [first + group]) for group in range(groups)] for first in (0, groups)]
        for step, size in enumerate(sizes):
            own = Row(0 if leads else 2, size, position, tables[0]), tokens[position : position + size]
            other = Row(size if leads else 0, 2, 2 * step, tables[1]), [tokens[-1 - step]] * 2
            rows, ids = zip(*((own, other) if leads else (other, own)), strict=True)
            positions = [row.position + index for row in rows for index in range(row.size)]
            wanted = range(own[0].first, own[0].first + size)
            found.append(self.forward(Batch(rows, [*ids[0], *ids[1]], positions, wanted)))
            position += size
        return found
