"""Turns a family's spec into that of an embedding model or a classifier, which has a pooler for its output head."""

import copy
from types import ModuleType

from msgspec import structs

from shardline.checkpoint.config import Config
from shardline.checkpoint.pooler import Linear, Pooler
from shardline.checkpoint.task import Task, is_encoder
from shardline.layers.attention import Attention
from shardline.layers.bidirectional_attention import BidirectionalAttention
from shardline.layers.decoder_layer import LayerSpec
from shardline.models.families import bert, modernbert
from shardline.models.families.common import NotNative
from shardline.models.spec import ModelSpec

# Each also has `classifier(config)`.
ENCODERS = {"bert": bert, "modernbert": modernbert, "roberta": bert, "xlm-roberta": bert}
# The decoders that transformers also runs with tokens that attend to later ones, as in EmbeddingGemma.
_BIDIRECTIONAL = ("gemma3_text", "llama", "mistral", "qwen2", "qwen3")


def pooling_spec(family: ModuleType, config: Config, task: Task) -> ModelSpec:
    if config.text is not config.whole:
        raise NotNative("pooling beside a vision tower")
    spec: ModelSpec
    if family in ENCODERS.values():
        spec, pooler = family.spec(config.text), task.pooler or family.classifier(config.text)
    else:
        causal = copy.copy(config.text)
        if getattr(causal, "use_bidirectional_attention", False):
            causal.use_bidirectional_attention = False
        spec = family.spec(causal)
        score = Linear("score", spec.embed_size or spec.hidden_size, task.width, bias=False)
        pooler = task.pooler or Pooler(("lasttoken",), (score,))
        if is_encoder(config.whole):
            if config.model_type not in _BIDIRECTIONAL or task.pooler is None:
                raise NotNative("bidirectional attention")
            spec = structs.replace(spec, layers=tuple(_bidirectional(layer, config) for layer in spec.layers))
        elif pooler.modes != ("lasttoken",):  # a long prompt comes in chunks, and may start in the prefix cache
            raise NotNative("pooling of other tokens than the last")
    pooling: ModelSpec = structs.replace(spec, pooler=pooler, tied_head=spec.tied_head and pooler.reads_logits)
    return pooling


def _bidirectional(layer: LayerSpec, config: Config) -> LayerSpec:
    mixer = layer.mixer
    if type(mixer) is not Attention or (
        mixer.window and not getattr(config.text, "use_bidirectional_attention", False)
    ):
        raise NotNative("bidirectional attention with such a window")
    window = mixer.window and mixer.window - _own_tokens_in_window(config)
    return structs.replace(layer, mixer=BidirectionalAttention(**structs.asdict(structs.replace(mixer, window=window))))


def _own_tokens_in_window(config: Config) -> int:
    """Gemma 3's config halves a bidirectional window. Some versions of transformers then add the token itself."""
    halved: int = config.text.from_dict({"sliding_window": 2, "use_bidirectional_attention": True}).sliding_window
    return halved - 1
