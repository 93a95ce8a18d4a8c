"""An encoder's self-attention, in which an input's tokens all see each other. It keeps nothing between steps."""

from shardline.backends.interface import BidirectionalSettings, Value, Weight
from shardline.layers.attention import Attention
from shardline.layers.cache import CacheSlot
from shardline.layers.kind import ForwardContext, Sublayer
from shardline.layers.parameters import Parameters


class BidirectionalAttention(Attention, frozen=True, kw_only=True):
    """Its `window` counts the keys on either side of a token. It has no cap, sinks, gate or scaling of queries."""

    def cache(self) -> None:  # type: ignore[override]
        return None

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _EncoderAttention(self, parameters.within("attn"), is_last)


class _EncoderAttention(Sublayer[Weight]):
    def __init__(self, spec: BidirectionalAttention, parameters: Parameters[Weight], is_last: bool) -> None:
        self.drops_tokens = is_last
        self._rope = spec.rope
        self._qkv = parameters.linear(*spec.projections)
        self._out = parameters.linear("o")
        norms = [parameters.norm(name, spec.qk_norm) for name in ("q_norm", "k_norm") if spec.qk_norm]
        self._settings = BidirectionalSettings(
            spec.heads, spec.kv_heads, spec.head_size, spec.scale, spec.window, *norms
        )

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops, cos_sin = context.ops, context.cos_sin[self._rope] if self._rope else None
        attended = ops.bidirectional_attention(ops.linear(x, self._qkv), cos_sin, self._settings)
        return ops.linear(ops.logit_tokens(attended) if self.drops_tokens else attended, self._out)
