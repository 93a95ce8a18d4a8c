"""All that the native decoder needs to know about a model, and the tensors that follow from it."""

from msgspec import Struct

from shardline.errors import Problem
from shardline.layers.cache import CacheGroups, ImageKVSpec
from shardline.layers.decoder_layer import LayerSpec
from shardline.layers.kind import Kind
from shardline.layers.parameters import ModuleSpec, NormSpec
from shardline.layers.rotary import Rope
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
    prediction_layers: int = 0  # for multi-token prediction: a checkpoint may store them after the others, unused

    embed_size: int | None = None  # if set, linear layers lead to the hidden size and back
    embed_scale: float = 1
    extra_embeddings: int = 0  # tokens that can be read but not written
    embeds_images: bool = False
    learned_positions: int | None = None
    position_offset: int = 0

    def __post_init__(self) -> None:
        if not self.layers:
            raise Problem("config.json has no layers", "Set num_hidden_layers to the number that the model has")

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
        return max(sum(kind.extra_activations(self.hidden_size) for kind in kinds) for kinds in layers)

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
        if self.embed_size:
            modules |= {"project_in": ModuleSpec((hidden, embed)), "project_out": ModuleSpec((embed, hidden))}
        if self.learned_positions:
            modules["positions"] = ModuleSpec((self.learned_positions + self.position_offset, hidden), precision="full")
        if self.final_norm:
            modules["norm"] = self.final_norm.module(hidden)
        for index, layer in enumerate(self.layers):
            modules |= {f"layers.{index}.{name}": module for name, module in layer.modules(hidden).items()}
        return {f"text.{name}": module for name, module in modules.items()}

    def tensor_shapes(self) -> dict[str, Shape]:
        shapes = {}
        for name, module in self.modules().items():
            shapes[f"{name}.weight"] = module.shape
            if module.bias:
                shapes[f"{name}.bias"] = module.shape[:1]
        return shapes
