"""One decoder layer: a mixer, a feed-forward network, and the norms around them."""

from typing import Generic, Literal

from msgspec import Struct
from msgspec.structs import replace

from shardline.backends.interface import Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.layers.attention import Attention
from shardline.layers.bidirectional_attention import BidirectionalAttention
from shardline.layers.cache import CacheSlot, CacheSpec
from shardline.layers.cross_attention import CrossAttention, CrossDense
from shardline.layers.dense import Dense
from shardline.layers.dense_and_experts import DenseAndExperts
from shardline.layers.experts import Experts
from shardline.layers.full_norm_attention import FullNormAttention
from shardline.layers.gated_delta import GatedDelta
from shardline.layers.kind import ForwardContext, Kind, Sublayer
from shardline.layers.latent_attention import LatentAttention
from shardline.layers.latent_experts import LatentExperts
from shardline.layers.parameters import ModuleSpec, NormSpec, Parameters
from shardline.layers.shared_attention import SharedAttention
from shardline.layers.short_conv import ShortConv
from shardline.layers.state_space import StateSpace
from shardline.layers.tensor_parallel import TensorRank

# A mixer is where tokens meet. A feed-forward network takes each token alone.
Mixer = (
    Attention
    | SharedAttention
    | BidirectionalAttention
    | FullNormAttention
    | LatentAttention
    | CrossAttention
    | GatedDelta
    | StateSpace
    | ShortConv
)
FeedForward = Dense | Experts | DenseAndExperts | LatentExperts | CrossDense

# Where a layer's norms stand. "pre": before each sublayer. "output": after each. "sandwich": both of those.
# "post": after each sum with the residual stream. "parallel": one, before both sublayers, which run side by side.
NormOrder = Literal["pre", "output", "sandwich", "post", "parallel"]
_NORM_NAMES = {"pre": ("norm",), "output": ("out_norm",), "sandwich": ("norm", "out_norm"), "post": ("norm",)}


class Norms(Struct, frozen=True):
    spec: NormSpec
    order: NormOrder = "pre"
    skips_first: bool = False  # the mixer's input has just been normalized


class LayerSpec(Struct, frozen=True):
    mixer: Mixer | None
    ffn: FeedForward | None
    norms: Norms
    residual_scale: float = 1  # of what each sublayer adds to the residual stream

    @property
    def kinds(self) -> dict[str, Kind]:
        """By the prefix of their norms' names."""
        kinds: list[Kind] = [kind for kind in (self.mixer, self.ffn) if kind is not None]
        return dict(zip(("attn", "mlp") if len(kinds) == 2 else ("only",), kinds, strict=True))

    @property
    def norm_modules(self) -> list[str]:
        if self.norms.order == "parallel":
            return ["attn_norm"]
        return [
            f"{name}_{suffix}"
            for name, kind in self.kinds.items()
            for suffix in _NORM_NAMES[self.norms.order]
            if not (kind.normalizes and suffix == "norm")
        ][self.norms.skips_first :]

    def cache(self) -> CacheSpec | None:
        return self.mixer.cache() if self.mixer else None

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        modules = dict.fromkeys(self.norm_modules, self.norms.spec.module(hidden_size))
        for kind in self.kinds.values():
            modules |= kind.modules(hidden_size)
        return modules

    def split(self, rank: TensorRank) -> tuple["LayerSpec", dict[str, TensorSlice]]:
        mixer, mixer_slices = self.mixer.split(rank) if self.mixer else (None, {})
        ffn, ffn_slices = self.ffn.split(rank) if self.ffn else (None, {})
        return replace(self, mixer=mixer, ffn=ffn), mixer_slices | ffn_slices


class DecoderLayer(Generic[Weight]):
    """The last layer with a cache of its own keeps only the tokens whose logits are wanted."""

    def __init__(
        self, spec: LayerSpec, hidden_size: int, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool
    ) -> None:
        self._order = spec.norms.order
        self._residual_scale = spec.residual_scale
        self._hidden_size = hidden_size
        self._sublayers = {name: kind.load(parameters, slot, is_last) for name, kind in spec.kinds.items()}
        self._norms = {name: parameters.norm(name, spec.norms.spec) for name in spec.norm_modules}
        self._drops_at_end = is_last and not any(sublayer.drops_tokens for sublayer in self._sublayers.values())

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        if self._order == "parallel":
            x = self._side_by_side(context, x)
        else:
            for name, sublayer in self._sublayers.items():
                x = self._with_residual(context, name, sublayer, x)
        return context.ops.logit_tokens(x) if self._drops_at_end else x

    def _with_residual(
        self, context: ForwardContext[Value, Weight], name: str, sublayer: Sublayer[Weight], x: Value
    ) -> Value:
        ops, norm, out_norm = context.ops, self._norms.get(f"{name}_norm"), self._norms.get(f"{name}_out_norm")
        result = self._run(context, sublayer, ops.norm(x, norm) if norm and self._order != "post" else x)
        if sublayer.drops_tokens:
            x = ops.logit_tokens(x)
        if out_norm:
            result = ops.norm(result, out_norm)
        x = sublayer.add_to_residual(ops, x, result)
        return ops.norm(x, norm) if norm and self._order == "post" else x

    def _side_by_side(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops, (mixer, ffn) = context.ops, self._sublayers.values()
        normed = ops.norm(x, self._norms["attn_norm"])
        mixed = self._run(context, mixer, normed)
        if mixer.drops_tokens:
            x, normed = ops.logit_tokens(x), ops.logit_tokens(normed)
        return ops.add(x, ops.add(mixed, self._run(context, ffn, normed)))

    def _run(self, context: ForwardContext[Value, Weight], sublayer: Sublayer[Weight], x: Value) -> Value:
        result = sublayer(context, x)
        if not sublayer.reduces:
            result = context.all_reduce(result, self._hidden_size)
        return result if self._residual_scale == 1 else context.ops.scale(result, self._residual_scale)
