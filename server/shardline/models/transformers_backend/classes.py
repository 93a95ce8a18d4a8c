"""Finds transformers' class for a checkpoint without a native family, or why there is none that generates text."""

from typing import Any, cast

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from shardline.checkpoint.config import Config
from shardline.checkpoint.task import is_encoder
from shardline.errors import Problem, describe

DECODER_ONLY = "Serve a decoder-only language model"


def model_class(config: Config) -> type[PreTrainedModel]:
    name = f"{config.name} ({config.model_type})"
    if config.whole.is_encoder_decoder:
        raise Problem(f"{name} is an encoder-decoder model", DECODER_ONLY)
    if is_encoder(config.whole):
        raise Problem(f"{name} is an encoder, which does not generate text", DECODER_ONLY)
    if "reference_sliding_attention" in (getattr(config.text, "layer_types", None) or ()):
        raise Problem(
            f"{name} has a sliding window that starts where the prompt ends, which is not supported",
            "Serve it with transformers",
        )

    found: Any = None
    if config.remote_code and (reference := config.whole.auto_map.get("AutoModelForCausalLM")):
        try:
            found = get_class_from_dynamic_module(reference, config.folder)
        except Exception as error:
            raise Problem(f"The code of {name} does not load: {describe(error)}", "Install what it needs") from error
    elif config.text is not config.whole and type(config.whole) in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        # Only the class that saved the tensors knows their names.
        found = MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config.whole)]
    elif type(config.whole) in MODEL_FOR_CAUSAL_LM_MAPPING:
        found = MODEL_FOR_CAUSAL_LM_MAPPING[type(config.whole)]
    if not isinstance(found, type) or not issubclass(found, PreTrainedModel):
        raise Problem(f"{name} is no causal language model", DECODER_ONLY)
    return found


def language_model(model: PreTrainedModel) -> PreTrainedModel:
    """The innermost model of text alone, which takes the embeddings."""
    return cast(PreTrainedModel, model.get_submodule(_text_models(model)[-1]))


def text_modules(model: PreTrainedModel) -> list[str]:
    """Of a model with towers: the paths of its language model and its head."""
    head = model.get_output_embeddings()
    return [_text_models(model)[0], *(name for name, module in model.named_modules() if module is head)]


def _text_models(model: PreTrainedModel) -> list[str]:
    """From the outermost inwards."""
    kind, embedding = type(model.config.get_text_config()), model.get_input_embeddings()
    models = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and type(module.config) is kind
    }
    return [name for name, module in models.items() if embedding in module.modules()] or list(models)


def towers(model: PreTrainedModel) -> list[str]:
    """The models within this one that text does not pass through, such as a vision tower."""
    if model.config.get_text_config() is model.config:
        return []
    embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    models = [f"{name}." for name, module in model.named_modules() if name and isinstance(module, PreTrainedModel)]
    decoder = max((name for name in models if embedding.startswith(name)), key=len, default="")
    return [name[:-1] for name in models if not embedding.startswith(name) and not name.startswith(decoder)]
