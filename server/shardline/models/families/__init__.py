"""The native families. Each is a module with `NAMES` and `spec(config)`."""

from loguru import logger
from msgspec.structs import replace

from shardline.checkpoint.config import Config
from shardline.checkpoint.names import TensorNames
from shardline.models.families import gemma, gpt2, llama, mistral, mllama, opt, phi, phi3, qwen
from shardline.models.families.common import NotNative
from shardline.models.spec import ModelSpec

_FAMILIES = {
    "gemma2": gemma,
    "gemma3_text": gemma,
    "gpt2": gpt2,
    "llama": llama,
    "mistral": mistral,
    "mllama_text_model": mllama,
    "opt": opt,
    "phi": phi,
    "phi3": phi3,
    "qwen2": qwen,
    "qwen2_5_vl_text": qwen,
    "qwen2_vl_text": qwen,
    "qwen3": qwen,
}


def native_spec(config: Config) -> tuple[ModelSpec, TensorNames] | None:
    """None if transformers has to run the model."""
    family = _FAMILIES.get(config.text.model_type)
    if family is None or config.remote_code or (config.text is not config.whole and not config.has_vision):
        return None
    try:
        spec: ModelSpec = family.spec(config.text)
    except NotNative as variant:
        logger.info(f"The native {config.model_type} decoder has no {variant}")
        return None
    if config.has_vision:
        tied = spec.tied_head or getattr(config.whole, "tie_word_embeddings", False)
        spec = replace(spec, tied_head=tied, embeds_images=spec.image_kv is None)
    return spec, family.NAMES
