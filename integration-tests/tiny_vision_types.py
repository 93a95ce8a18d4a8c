"""A tiny random checkpoint of any image-text model type, with its real processor.

Widths and depths are small. Patch and image sizes keep their defaults, on which configs and processors agree.
"""

import copy
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING, AutoModelForImageTextToText, PreTrainedConfig
from transformers.processing_utils import MODALITY_TO_AUTOPROCESSOR_MAPPING

import tiny
import tiny_types
from shardline.multimodal import processor_defaults
from tiny_types import FULL, LINEAR, ROPE, SLIDING

VOCABULARY, POSITIONS = 448, 8192
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    POSITIONS: "max_position_embeddings",
    64: """embed_dim out_hidden_size projection_hidden_size projector_hidden_size projector_input_dim
        projector_output_dim vision_output_dim projection_intermediate_size text_hidden_size mm_embed_dim
        output_proj_dims projection_dim alignment_intermediate_size projector_intermediate_size""",
    2: "num_hidden_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


def _mrope(*sections, **more):
    return {"text_config": {"rope_parameters": ROPE | {"mrope_section": list(sections)} | more}}


QWEN2, GLM = _mrope(2, 3, 3), _mrope(2, 1, 1, partial_rotary_factor=0.5)
GLM["tokens"] = {
    f"{kind}_{edge}_token": f"<|{word}_of_{kind}|>"
    for kind in ("image", "video")
    for edge, word in (("start", "begin"), ("end", "end"))
}
QWEN3 = _mrope(4, 2, 2) | {"vision_config": {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64}}
QWEN3["text_config"] |= {"num_hidden_layers": 3}
QWEN35 = _mrope(2, 1, 1, partial_rotary_factor=0.5)
QWEN35["text_config"] |= {"layer_types": [LINEAR, FULL]}
GEMMA = {"text_config": {"layer_types": [SLIDING, FULL]}}
# Fewer tokens for an image than the default, but more than a sliding window holds.
_BUDGET = {"max_soft_tokens": 70}
GEMMA4 = {
    "text_config": GEMMA["text_config"] | {"use_bidirectional_attention": "vision"},
    "vision_config": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "position_embedding_size": 128,
    }
    | {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16},
    "processor": {"image_processor": _BUDGET, "video_processor": _BUDGET | {"num_frames": 2}},
}
LLAMA4_TOWER = {"image_size": 56, "intermediate_size": 256}
# What the sizes alone do not settle: of the config, and under "processor" of that and its parts.
SETTINGS = {
    **dict.fromkeys(("qwen2_vl", "paddleocr_vl"), QWEN2),
    "qwen2_5_vl": QWEN2 | {"vision_config": {"fullatt_block_indexes": [1]}},
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "cosmos3_omni"), QWEN3),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), QWEN35),
    **dict.fromkeys(("glm4v", "glm4v_moe", "glm46v", "glm_ocr", "glmga"), GLM),
    "gemma3": GEMMA | {"vision_config": {"image_size": 64, "patch_size": 8}, "mm_tokens_per_image": 16},
    "gemma4": GEMMA4,
    "gemma4_unified": GEMMA4 | {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64}},
    "llava": {"vision_config": {"image_size": 56}},
    "llama4": {"vision_config": LLAMA4_TOWER, "tokens": {"image_token": "<|patch|>"}},
}


def _merged(base, more):
    nested = (key for key in base.keys() & more.keys() if isinstance(base[key], dict) and more[key])
    both = {key: _merged(base[key], more[key]) for key in nested}
    return base | more | {key: value for key, value in both.items() if key != "rope_parameters"}


def _small(config):
    """The settings that make a default config, and those inside it, small."""
    own = tiny_types.settings_for(type(config), dict.fromkeys(config.sub_configs, ...))
    own |= {name: SIZES[name] for name in SIZES.keys() & type(config).__dataclass_fields__.keys()}
    if "layer_types" in own or "layers_block_type" in own:
        own["num_hidden_layers"] = 4
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), PreTrainedConfig):
            kept = ("model_type", "image_size", "patch_size", "vision_use_head")
            own[name] = {key: value for key in kept if (value := getattr(inner, key, None)) not in (None, "")} | _small(
                inner
            )
    return own


def _tokenizer(kind):
    """With each token that the processor's source spells out, or asks a tokenizer for by name."""
    source = "".join(
        inspect.getsource(sys.modules[base.__module__]) for base in kind.__mro__ if ".models." in base.__module__
    )
    spelled = re.findall(r"""(?<=["'>}])(<[^\s"'{}<>]+>|\[[A-Z_]+\]|\]<\][a-z ]+\[>\[)(?=["'<{])""", source)
    asked = re.findall(r"""tokenizer(?:\.|, ["'])(\w+_token)(?:_id)?\b""", source)
    named = {name: f"<|{name}|>" for name in sorted({*asked} - {"bos_token", "eos_token", "pad_token", "unk_token"})}
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(sorted(set(spelled)))
    usual = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **usual)


def _processor(kind, config, settings):
    tokenizer, known = _tokenizer(kind), processor_defaults.of_parts(config)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        parts = {}
        for name in kind.get_attributes():
            modality = next(key for key in MODALITY_TO_AUTOPROCESSOR_MAPPING.keys() if key in name)  # noqa: SIM118
            if modality != "tokenizer":
                Path(folder, "preprocessor_config.json").write_text(
                    json.dumps(known.get(name, {}) | settings.get(name, {}))
                )
            parts[name] = (
                tokenizer
                if modality == "tokenizer"
                else MODALITY_TO_AUTOPROCESSOR_MAPPING[modality].from_pretrained(folder)
            )
    return kind.from_dict(processor_defaults.of_processor(config) | settings | parts)


def _name_tokens(config, processor, aliases):
    """Points each of the config's `*_token_id` at the processor's token of that name."""
    tokenizer, spare = processor.tokenizer, iter(range(VOCABULARY - 1, 0, -1))
    for field in sorted(name for name in vars(config) if re.fullmatch(r"\w+_token_(id|index)", name)):
        name = field.rpartition("_")[0]
        if name not in ("bos_token", "eos_token", "pad_token", "decoder_start_token"):
            token = aliases.get(name) or tokenizer.special_tokens_map.get(name) or getattr(processor, name, None)
            setattr(config, field, tokenizer.convert_tokens_to_ids(str(token)) if token else next(spare))


@torch.no_grad()
def build(model_type, folder, saving=None, **settings):
    """Saves both, and gives the model that transformers reads back, and the processor."""
    config_class, settings = CONFIG_MAPPING[model_type], _merged(SETTINGS.get(model_type, {}), settings)
    of_processor, aliases = settings.pop("processor", None) or {}, settings.pop("tokens", {})
    config = config_class(**copy.deepcopy(_merged(_small(config_class()), settings)))
    kind = (
        getattr(transformers, of_processor["processor_class"])
        if "processor_class" in of_processor
        else PROCESSOR_MAPPING[config_class]
    )
    processor = _processor(kind, config, of_processor)
    _name_tokens(config, processor, aliases)
    with torch.device("meta"):
        if (
            count := AutoModelForImageTextToText.from_config(config, **tiny.PLAIN).num_parameters()
        ) > tiny_types.MOST_PARAMETERS:
            raise ValueError(f"{count} parameters are not tiny")
    model = tiny_types.randomize(AutoModelForImageTextToText.from_config(config, dtype=torch.float32, **tiny.PLAIN))
    if (head := model.get_output_embeddings()) is not None:
        head.weight[len(tiny.tokenizer()) :] *= 0.05  # so that it writes no image token
    model.save_pretrained(folder, **saving or {})
    processor.save_pretrained(folder)
    loaded = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False, experts_implementation="eager"
    )
    return loaded.eval(), processor
