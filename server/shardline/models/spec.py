"""All that the native decoder needs to know about a model, and the tensors that follow from it."""

from collections.abc import Sequence

from msgspec import Struct

from shardline.checkpoint.pooler import Pooler
from shardline.errors import Problem
from shardline.layers.cache import CacheGroups, ImageKVSpec, SharedKV
from shardline.layers.decoder_layer import LayerSpec
from shardline.layers.kind import Kind
from shardline.layers.parameters import ModuleSpec, NormSpec
from shardline.layers.per_layer_embedding import PerLayerEmbeddingSpec
from shardline.layers.rotary import Rope
from shardline.layers.typed_positions import TypedPositions
from shardline.quantization.stored import Shape


class ModelSpec(Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None
    tied_head: bool
    head_bias: bool = False
    logit_scale: float = 1
    logit_cap: float | None = None
    prediction_layers: int = 0  # for multi-token prediction: a checkpoint may store them after the others
    feeds_prediction_head: bool = False  # every token's last hidden state is needed, and not only the logit tokens'
    is_prediction_head: bool = False  # it reads a hidden state beside each token

    embed_size: int | None = None  # if set, linear layers lead to the hidden size and back
    embed_scale: float = 1
    extra_embeddings: int = 0  # tokens that can be read but not written
    embeds_images: bool = False
    image_feature_layers: int = 0  # the first layers, to whose output more features of each image are added
    learned_positions: int | None = None
    position_offset: int = 0
    typed_positions: TypedPositions | None = None
    embed_norm: NormSpec | None = None
    read_as: tuple[tuple[int, int], ...] = ()  # pairs of a token, and the one that is embedded in its place
    per_layer_embedding: PerLayerEmbeddingSpec | None = None
    layer_scales: bool = False  # each layer ends by multiplying the residual stream by a learned number
    pooler: Pooler | None = None  # of a model that does not generate

    def __post_init__(self) -> None:
        if not self.layers:
            raise Problem("config.json has no layers", "Set num_hidden_layers to the number that the model has")

    @property
    def has_head(self) -> bool:
        """Without one, a step gives the last hidden states."""
        return self.pooler is None or self.pooler.reads_logits

    @property
    def is_encoder(self) -> bool:
        """It has no KV cache, so each input is computed whole and nothing is ever decoded."""
        return self.pooler is not None and not self.cache_groups.windows

    @property
    def max_positions(self) -> int | None:
        """If they are learned."""
        return self.typed_positions.length if self.typed_positions else self.learned_positions

    @property
    def kinds(self) -> list[Kind]:
        """Each once."""
        return list(dict.fromkeys(kind for layer in self.layers for kind in layer.kinds.values()))

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(rope for kind in self.kinds for rope in kind.ropes()))

    @property
    def extra_activations(self) -> int:
        """Layers reuse each other's buffers."""
        layers = (layer.kinds.values() for layer in dict.fromkeys(self.layers))
        most = max(sum(kind.extra_activations(self.hidden_size) for kind in kinds) for kinds in layers)
        return most + (4 * len(self.layers) * self.per_layer_embedding.size if self.per_layer_embedding else 0)

    @property
    def last_full_layer(self) -> int:
        """The last that needs every token. Those after it have shared KV, and take only the tokens with logits."""
        if self.feeds_prediction_head or (self.pooler and not self.pooler.reads_one_token):
            return len(self.layers)
        return max(index for index, layer in enumerate(self.layers) if not isinstance(layer.cache(), SharedKV))

    @property
    def unused_modules(self) -> set[str]:
        """By canonical name."""
        kinds = ((index, kind) for index, layer in enumerate(self.layers) for kind in layer.kinds.values())
        return {f"text.layers.{index}.{name}" for index, kind in kinds for name in kind.unused_modules()}

    @property
    def fused_modules(self) -> dict[str, dict[str, Sequence[int]]]:
        """As `Kind.fused_modules`, by canonical name."""
        by_kind = {kind: kind.fused_modules() for kind in self.kinds}
        return {
            f"text.layers.{index}.{name}": {f"text.layers.{index}.{part}": rows for part, rows in parts.items()}
            for index, layer in enumerate(self.layers)
            for kind in layer.kinds.values()
            for name, parts in by_kind[kind].items()
        }

    @property
    def cache_groups(self) -> CacheGroups:
        return CacheGroups.of([layer.cache() for layer in self.layers])

    @property
    def image_kv(self) -> ImageKVSpec | None:
        """Absent unless layers attend to images."""
        return next((cache for kind in self.kinds if isinstance(cache := kind.cache(), ImageKVSpec)), None)

    def modules(self) -> dict[str, ModuleSpec]:
        """By canonical name. Quantization errors cost most in the embedding and the head."""
        hidden, embed = self.hidden_size, self.embed_size or self.hidden_size
        modules = {
            "head": ModuleSpec((self.vocab_size, embed), self.head_bias, "high"),
            "embed": ModuleSpec((self.vocab_size + self.extra_embeddings, embed), precision="high"),
        }
        if not self.has_head:
            del modules["head"]
        if self.typed_positions:
            modules |= self.typed_positions.modules(hidden)
        if self.embed_norm:
            modules["embed_norm"] = self.embed_norm.module(hidden)
        if self.embed_size:
            modules |= {"project_in": ModuleSpec((hidden, embed)), "project_out": ModuleSpec((embed, hidden))}
        if self.learned_positions:
            modules["positions"] = ModuleSpec((self.learned_positions + self.position_offset, hidden), precision="full")
        if self.final_norm:
            modules["norm"] = self.final_norm.module(hidden)
        for index, layer in enumerate(self.layers):
            modules |= {f"layers.{index}.{name}": module for name, module in layer.modules(hidden).items()}
        if self.per_layer_embedding:
            modules |= self.per_layer_embedding.modules(self.vocab_size, hidden, len(self.layers))
        if self.is_prediction_head and self.final_norm:
            modules |= dict.fromkeys(("mtp.embed_norm", "mtp.hidden_norm"), self.final_norm.module(hidden))
            modules["mtp.project"] = ModuleSpec((hidden, 2 * hidden))
        if self.layer_scales:
            modules |= {f"layers.{index}.scale": ModuleSpec((1,), adaptable=False) for index in range(len(self.layers))}
        return {f"text.{name}": module for name, module in modules.items()}

    def tensor_shapes(self) -> dict[str, Shape]:
        shapes = {}
        for name, module in self.modules().items():
            shapes[f"{name}.weight"] = module.shape
            if module.bias:
                shapes[f"{name}.bias"] = module.shape[:1]
        return shapes
