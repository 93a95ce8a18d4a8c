"""What a back end provides. `Value` is its activations, [tokens, width]; `Weight` is its matrices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from shardline.backends.batch import Batch, Frequencies, Limits
from shardline.backends.batch_sampler import BatchSampler
from shardline.backends.packing import Packing

Value = TypeVar("Value")
Weight = TypeVar("Weight")
Weight_contra = TypeVar("Weight_contra", contravariant=True)

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity"]
# Runs one step. Gives float32 logits, [logit tokens, vocabulary], valid until the next step.
Forward = Callable[[Batch], Tensor]


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor  # float32, as is the bias
    bias: Tensor | None
    eps: float
    centered: bool  # layer norm rather than RMS norm


@dataclass(frozen=True)
class StateShape:
    """Every state slot holds `layers` recurrent layers' states, in float32.

    A layer's is its convolution's last `taps - 1` inputs, and a matrix of [key_size, value_size] for each head.
    """

    layers: int
    channels: int
    taps: int
    heads: int = 0
    key_size: int = 0
    value_size: int = 0

    @property
    def values(self) -> int:
        """Of all heads together."""
        return self.heads * self.value_size


NO_STATE = StateShape(layers=0, channels=0, taps=1)


@dataclass(frozen=True)
class CacheShape:
    """Every page holds `slots` layers of one group."""

    slots: int
    kv_heads: int
    head_size: int
    # If set, values are not given or stored apart: they are the last so many of each key, as in latent attention.
    latent_size: int | None = None
    state: StateShape = NO_STATE
    # Each group's own shape, if their heads differ. They share one pool, whose pages fit the largest.
    by_group: tuple["CacheShape", ...] = ()

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    @property
    def halves(self) -> int:
        """Keys and values, or keys alone."""
        return 1 if self.latent_size else 2

    @property
    def shapes(self) -> tuple["CacheShape", ...]:
        """Each once."""
        return tuple(dict.fromkeys(self.by_group)) or (self,)

    def of_group(self, group: int) -> "CacheShape":
        return self.by_group[group] if self.by_group else self


class QueryScaling(NamedTuple):
    """A query at position `p` is multiplied by `1 + beta * log(1 + p // length)`."""

    beta: float
    length: int


@dataclass(frozen=True)
class AttentionSettings:
    heads: int
    scale: float
    window: int | None  # keys that a token sees, its own included
    soft_cap: float | None
    query_norm: Norm | None
    key_norm: Norm | None
    group: int  # which of a row's page tables
    slot: int  # which part of each page
    logits_only: bool = False  # the result may be anything for a token whose logits are not wanted
    sinks: Tensor | None = None  # float32, [heads]: the score of one more key, whose value is zero
    query_scaling: QueryScaling | None = None
    value_norm: Norm | None = None
    always_causal: bool = False  # even among an image's tokens


@dataclass(frozen=True)
class BidirectionalSettings:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # keys that a token sees on either side of its own
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class Routing:
    """Chooses each token's experts from the router's logits. Of equal scores, the lower index wins."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: Tensor | None = None  # float32, [experts]: added to the scores for the choice, but not for the weights
    groups: int = 1  # of consecutive experts
    top_groups: int = 1  # experts come only from these, which have the highest sums of their best two
    normalize: bool = True  # the chosen scores are divided by their sum plus `eps`
    eps: float = 1e-20
    scale: float = 1  # of the weights, after that
    expert_scales: Tensor | None = None  # float32, [experts]: likewise, for each expert


@dataclass(frozen=True)
class ClampedSwiglu:
    """GPT-OSS's gate: `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `limit` and `u` within it either way."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class ExpertSettings:
    routing: Routing
    activation: Activation | ClampedSwiglu
    gated: bool = True  # as in `Ops.activate`


@dataclass(frozen=True, eq=False)
class ConvSettings:
    weight: Tensor  # float32, [taps, channels]; the last tap is for the token itself
    bias: Tensor  # float32, [channels]
    silu: bool  # of the result
    column: int  # of the first channel in the input
    layer: int  # which part of each state slot


@dataclass(frozen=True, eq=False)
class Decay:
    """A token's time step is `softplus(gate + bias)`, and multiplies the state by `exp(rate * step)`."""

    column: int  # of the first head's gate
    bias: Tensor  # float32, [heads], as are the rates
    rates: Tensor


@dataclass(frozen=True)
class DeltaSettings:
    key_heads: int  # consecutive heads share a query and a key
    decay: Decay
    beta_column: int  # of the first head's gate whose sigmoid scales the update
    layer: int


@dataclass(frozen=True, eq=False)
class ScanSettings:
    groups: int  # consecutive heads share B and C
    decay: Decay
    skip: Tensor  # float32, [heads]: Mamba's D
    step_limits: tuple[float, float]
    layer: int


@dataclass(frozen=True)
class GatedNormSettings:
    norm: Norm  # RMS, with the weights of one group or of all
    group_size: int
    column: int  # of the first gate
    gate_first: bool  # the gate applies before the norm, rather than after it


@dataclass(frozen=True)
class Delta:
    """A change to some outputs of a linear layer: `keep * outputs + x @ down.T @ up.T + shift`."""

    down: Tensor  # [rank, inputs]
    up: Tensor | None  # [outputs, rank]; without it, `down` leads straight to the outputs
    keep: Tensor | None = None  # [outputs], float32, as is `shift`
    shift: Tensor | None = None
    column: int = 0  # of the first output

    @property
    def width(self) -> int:
        return len(self.down if self.up is None else self.up)

    def merged(self, weight: Tensor) -> Tensor:
        """The matrix that gives the same outputs by itself, but for `shift`."""
        change = self.down.float() if self.up is None else self.up.float() @ self.down.float()
        return (change + weight.to(change) * (1 if self.keep is None else self.keep[:, None])).to(self.down.dtype)

    def apply(self, x: Tensor, outputs: Tensor) -> Tensor:
        change = x.to(self.down.dtype) @ self.down.T
        change = (change if self.up is None else change @ self.up.T).float()
        changed = change + (outputs if self.keep is None else outputs * self.keep)
        return (changed if self.shift is None else changed + self.shift).to(outputs.dtype)


@dataclass(frozen=True)
class AdapterWeights(Generic[Weight]):
    """What one adapter changes, on the back end's device and in its dtype."""

    linears: dict[Weight, list[Delta]] = field(default_factory=dict)
    embeddings: dict[Weight, Tensor] = field(default_factory=dict)
    norms: dict[Norm, Norm] = field(default_factory=dict)


class Draw(NamedTuple):
    """How to sample one row. Zero switches a filter off; a temperature of zero is greedy."""

    temperature: float
    top_k: int
    top_p: float
    typical_p: float
    uniform: float  # in [0, 1): the point of the cumulative distribution, in order of ids, to take


class Ops(Protocol[Value, Weight_contra]):
    def embed_tokens(self, table: Weight_contra, scale: float) -> Value: ...

    def embed_positions(self, table: Weight_contra, offset: int) -> Value: ...

    def linear(self, x: Value, weight: Weight_contra) -> Value: ...

    def grouped_linear(self, x: Value, weights: Sequence[Weight_contra]) -> Value:
        """Equal parts of each row, such as heads, each through its own matrix. Those are of one shape, unquantized."""

    def experts(
        self,
        x: Value,
        router_logits: Value,
        up: Sequence[Weight_contra],
        down: Sequence[Weight_contra],
        settings: ExpertSettings,
    ) -> Value:
        """Each token goes through `up[e]`, the activation and `down[e]` of each expert `e` that it is routed to.

        The weighted results are summed in the order of the routing, the best first. The matrices are as `linear` takes
        them: in any format, with biases, and changed by adapters.
        """

    def columns(self, sources: Sequence[tuple[Value, Sequence[int]]]) -> Value:
        """Those columns of each value, side by side. They may repeat, and mostly come in runs."""

    def add(self, x: Value, y: Value) -> Value: ...

    def scale(self, x: Value, factor: float) -> Value: ...

    def norm(self, x: Value, norm: Norm) -> Value:
        """A row that is several times as wide as the weights is normalized in so many groups."""

    def activate(self, x: Value, function: Activation, gated: bool) -> Value:
        """If `gated`, the function of the first half of each row times its second half."""

    def soft_cap(self, x: Value, cap: float) -> Value: ...

    def cos_sin(self, frequencies: Frequencies, scale: float) -> Value:
        """Each token's rope cosines, then sines."""

    def attention(self, qkv: Value, cos_sin: Value | None, settings: AttentionSettings) -> Value:
        """Normalizes and rotates queries and keys, writes keys and values to the cache, and attends causally.

        `qkv` holds all heads' queries, then keys, then values unless the cache has a `latent_size`.
        """

    def shared_attention(self, queries: Value, cos_sin: Value | None, settings: AttentionSettings) -> Value:
        """Attends to the keys and values that an earlier layer wrote.

        `queries` and the result are those of the logit tokens, and `cos_sin` is that of all tokens.
        """

    def bidirectional_attention(self, qkv: Value, cos_sin: Value | None, settings: BidirectionalSettings) -> Value:
        """As `attention`, but each row is a whole sequence whose tokens all see each other, and nothing is cached."""

    def causal_conv(self, x: Value, settings: ConvSettings) -> Value:
        """Convolves each channel with its own past. Like the next two, it reads and saves as `Row.state` says."""

    def gated_delta(self, qkv: Value, gates: Value, settings: DeltaSettings) -> Value:
        """Each head's matrix `S` decays, and gains `k ⊗ beta * (v - k · S)`. The result is `q · S / sqrt(key_size)`.

        `qkv` holds all queries, then keys, then values. Queries and keys are first scaled to unit length.
        """

    def selective_scan(self, xbc: Value, gates: Value, settings: ScanSettings) -> Value:
        """Each head's matrix `S` decays, and gains `B ⊗ step * x`. The result is `C · S + skip * x`.

        `xbc` holds all heads' `x`, then all groups' `B`, then their `C`.
        """

    def gated_norm(self, x: Value, gates: Value, settings: GatedNormSettings) -> Value:
        """Normalizes each group of a row by itself, and multiplies each value by the SiLU of its gate."""

    def embed_images(self, x: Value, depth: int = 0) -> Value:
        """Puts each row's image embeddings in place of its tokens'. At a `depth`, adds the features for that one."""

    def cross_attention(self, queries: Value, cache: CacheShape, settings: AttentionSettings) -> Value:
        """Attends to the images of each token's `CrossAttentionSpan`. The result for a token in none is arbitrary."""

    def add_gated(self, x: Value, y: Value, scale: float, after_image: bool) -> Value:
        """`x + scale * y` for tokens in a `CrossAttentionSpan`, `x` for others. `after_image` takes only such spans."""

    def logit_tokens(self, x: Value) -> Value:
        """Keeps the tokens whose logits are wanted. Later operations take only values of those."""

    def collective(self, x: Value, width: int, function: Callable[[Tensor, Tensor], None]) -> Value:
        """A value of `width`, which `function(x, result)` fills in every step: how ranks share their parts.

        Both are views of the step's tokens, which need not be contiguous. On a GPU the call may be captured.
        """


class Backend(Packing[Weight], Protocol[Weight]):
    name: str  # for people to read
    cpu_level: str | None  # the vector level of the CPU kernels, on the back end that has them
    device: torch.device
    dtype: torch.dtype
    prefill_tokens: int

    def page_bytes(self, cache: CacheShape) -> int: ...

    def state_bytes(self, state: StateShape) -> int:
        """Of one slot."""

    def compile(
        self, forward: Callable[[Ops[Any, Weight]], Any], cache: CacheShape, pages: int, limits: Limits
    ) -> Forward:
        """Allocates the cache and the state slots, without touching them."""

    def for_draft(self, shares_cache: bool) -> "Backend[Weight]":
        """A back end for a second model, whose passes take turns with this one's on the same threads or stream.

        If it `shares_cache`, its `compile` takes the cache and the state slots that this one's has last allocated.
        """

    def adapter(self, adapter_weights: AdapterWeights[Weight]) -> Any:
        """What `Row.adapter` takes. Like `image_kv`, it is called after `compile`, while steps run."""

    def image_kv(self, keys: Tensor, values: Tensor) -> Any:
        """What `ImageKV.state` takes, from [slots, tokens, kv heads, head size] each."""

    def upload(self, values: Tensor) -> Tensor:
        """Puts a small input of the sampler's on the device, without waiting for the work that is queued there."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[list[int], list[float]]:
        """Each row's token and its logprob, which is NaN if the logits are not finite.

        Leaves `logits` as the scores drawn from: the final logprobs, plus a constant for each row.
        """

    def batch_sampler(self, limits: Limits) -> BatchSampler | None:
        """After `compile`, on a back end whose steps run while the host goes on. It then takes `sample`'s place."""


class EagerBackend(Backend[Weight], Protocol):
    """A back end that also serves a model whose forward pass is torch's own, one operation at a time."""

    def matmul(self, weight: Weight) -> Callable[[Tensor], Tensor]:
        """Multiplies [..., inputs] by a matrix without a bias, and keeps the dtype."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float, window: int | None = None
    ) -> Tensor:
        """`Ops.bidirectional_attention` over sequences that lie one after another. All are [tokens, heads, size]."""

    def empty_logits(self, rows: int, width: int) -> Tensor:
        """Laid out as `sample` takes them."""
