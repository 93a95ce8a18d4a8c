"""The native families. Each is a module with `NAMES` and `spec(config)`."""

from loguru import logger
from msgspec.structs import replace

from shardline.checkpoint.config import Config, named_feature_layers
from shardline.checkpoint.names import TensorNames
from shardline.layers.bidirectional_attention import BidirectionalAttention
from shardline.layers.cache import PagedKV
from shardline.models.families import (
    deepseek,
    gemma,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm2,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    mixtral,
    mllama,
    nemotron_h,
    olmo3,
    opt,
    phi,
    phi3,
    qwen,
    qwen3_5,
    qwen3_moe,
    qwen3_vl,
    smollm3,
)
from shardline.models.families.common import NotNative
from shardline.models.families.tasks import ENCODERS, pooling_spec
from shardline.models.spec import ModelSpec

_FAMILIES = {
    "deepseek_v3": deepseek,
    "gemma2": gemma,
    "gemma3_text": gemma,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": deepseek,
    "gpt2": gpt2,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "granitemoehybrid": granite_hybrid,
    "lfm2": lfm2,
    "lfm2_moe": lfm2,
    "llama": llama,
    "minimax_m2": minimax_m2,
    "ministral3": ministral3,
    "mistral": mistral,
    "mixtral": mixtral,
    "mllama_text_model": mllama,
    "nemotron_h": nemotron_h,
    "olmo3": olmo3,
    "opt": opt,
    "phi": phi,
    "phi3": phi3,
    "qwen2": qwen,
    "qwen2_5_vl_text": qwen,
    "qwen2_vl_text": qwen,
    "qwen3": qwen,
    "qwen3_5_moe_text": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_5,
    "qwen3_vl_moe_text": qwen3_vl,
    "qwen3_vl_text": qwen3_vl,
    "smollm3": smollm3,
}


def native_spec(config: Config) -> tuple[ModelSpec, TensorNames] | None:
    """None if transformers has to run the model."""
    family = (_FAMILIES | ENCODERS if config.task else _FAMILIES).get(config.text.model_type)
    is_nested = config.text is not config.whole
    if family is None or config.remote_code or (is_nested and not config.is_image_text):
        return None
    try:
        spec: ModelSpec = pooling_spec(family, config, config.task) if config.task else family.spec(config.text)
        if not any(
            isinstance(layer.cache(), PagedKV) or isinstance(layer.mixer, BidirectionalAttention)
            for layer in spec.layers
        ):
            raise NotNative("form without attention layers")
        if is_nested:
            spec = _with_images(spec, config)
    except NotNative as variant:
        logger.info(f"The native {config.model_type} model has no {variant}")
        return None
    if is_nested and family is gemma4:
        spec = replace(spec, read_as=gemma4.read_as(config.whole))
    return spec, family.NAMES


def _with_images(spec: ModelSpec, config: Config) -> ModelSpec:
    # LLaVA and its like put a plain head on any language model, and scale an image's embeddings as they do a text's.
    is_scaled = (spec.embed_scale, spec.logit_scale, spec.logit_cap) != (1, 1, None)
    if is_scaled and config.text.model_type != f"{config.model_type}_text":
        raise NotNative(f"form with {config.text.model_type}'s multipliers")
    if config.image_feature_layers >= len(spec.layers) or named_feature_layers(config.whole):
        raise NotNative("form with image features at those layers")
    return replace(
        spec,
        tied_head=spec.tied_head or getattr(config.whole, "tie_word_embeddings", False),
        embeds_images=spec.image_kv is None,
        image_feature_layers=config.image_feature_layers,
    )
