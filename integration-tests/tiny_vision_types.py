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
import tiny_vision
from shardline.multimodal import processor_defaults
from tiny_types import FULL, LINEAR, ROPE, SLIDING

VOCABULARY, POSITIONS = 448, 8192
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    POSITIONS: "max_position_embeddings",
    64: """embed_dim out_hidden_size projection_hidden_size projector_hidden_size projector_input_dim
        projector_output_dim vision_output_dim projection_intermediate_size text_hidden_size mm_embed_dim
        output_proj_dims projection_dim adapter_in_dim adapter_out_dim
        alignment_intermediate_size projector_intermediate_size""",
    2: "num_hidden_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


def _mrope(*sections, **more):
    return {"text_config": {"rope_parameters": ROPE | {"mrope_section": list(sections)} | more}}


def _both(**settings):
    return {"image_processor": settings, "video_processor": settings}


# M-RoPE tells two images apart by the text between them.
APART = {"markup": "<s>{}</s>"}
QWEN2, GLM = _mrope(2, 3, 3) | APART, _mrope(2, 1, 1, partial_rotary_factor=0.5)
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
SQUARE = {"height": 56, "width": 56}
# LLaVA-NeXT and its kin cut an image into tiles, on one of several grids.
_GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
_CROP = {"size": {"shortest_edge": 56}, "crop_size": SQUARE}
_COUNT = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
LLAVA_NEXT = _GRIDS | {
    "vision_config": {"image_size": 56, "patch_size": 14},
    "processor": _COUNT | {"image_processor": _CROP | _GRIDS, "video_processor": _CROP},
}
ONEVISION = LLAVA_NEXT | {
    "processor": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"}
    | {"image_processor": {"size": SQUARE} | _GRIDS, "video_processor": {"size": SQUARE}}
}
_TILES = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
IDEFICS = {
    "vision_config": {"image_size": 64, "patch_size": 8},
    "processor": {"image_processor": _TILES, "video_processor": _TILES, "image_seq_len": 16},
}
INTERNVL = {
    "vision_config": {"image_size": [56, 56]},
    "processor": {"image_seq_length": 4} | _both(size=SQUARE),
}
DEEPSEEK = {
    "vision_config": {"image_size": 64, "patch_size": 16},
    "processor": {"num_image_tokens": 16, "image_processor": {"size": {"height": 64, "width": 64}}},
}
OCR_TEXT = {"num_key_value_heads": 4, "mlp_layer_types": ["dense", "sparse"] * 2, "num_hidden_layers": 4}
SAM = {"global_attn_indexes": [1], "downsample_channels": [32, 64]}
# Their first layers have no attention.
DEEPER = {"text_config": {"num_hidden_layers": 4}}
MINICPM = DEEPER | {"insert_layer_id": 0, "vision_config": {"insert_layer_id": 0, "patch_size": 14}}
MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}
MUSE = {"out_hidden_size": 256}
QWEN4 = {"text_config": QWEN35["text_config"] | {"layer_types": [LINEAR, "indexed_attention"]}}
OMNI = {"vision_start_token_id": 0, "tokens": {"vision_start_token": "<|vision_bos_token|>"}}
# What the sizes alone do not settle: of the config; under "processor", of that and its parts; under "like", the type
# whose processor it shares; under "tokens", the config's tokens that the processor has another name for; and under
# "markup", what its chat template must write around an image's placeholder.
SETTINGS = {
    **dict.fromkeys(("qwen2_vl", "paddleocr_vl"), QWEN2),
    "qwen2_5_vl": QWEN2 | {"vision_config": {"fullatt_block_indexes": [1]}},
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), QWEN3),
    "cosmos3_omni": QWEN3 | {"like": "qwen3_vl"},
    "cosmos3_edge": _mrope(4, 2, 2) | APART,
    "lfm3_vl": DEEPER,
    "ovis2_5": {"processor": _both(size={"shortest_edge": 4096, "longest_edge": 65536})},
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), QWEN35),
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), QWEN4),
    "qwen2_5_omni_thinker": QWEN2 | OMNI | {"like": "qwen2_5_omni", "vision_config": {"fullatt_block_indexes": [1]}},
    "qwen3_omni_moe_thinker": QWEN3 | OMNI | {"like": "qwen3_omni_moe"},
    **dict.fromkeys(("glm4v", "glm46v"), GLM),
    **dict.fromkeys(("glm4v_moe", "glm_ocr", "glmga"), GLM | {"like": "glm46v"}),
    "glm5_next": {
        "text_config": {"qk_rope_head_dim": 0, "index_kpool": 4} | DEEPER["text_config"],
        "tokens": GLM["tokens"],
    },
    # Its processor's `image_token_id` is that of the token before an image.
    "gemma3": GEMMA
    | {"vision_config": {"image_size": 64, "patch_size": 8}, "mm_tokens_per_image": 16}
    | {"tokens": {"image_token": "<|image_token|>"}},
    "gemma4": GEMMA4,
    "gemma4_unified": GEMMA4 | {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64}},
    "llama4": {"vision_config": LLAMA4_TOWER, "tokens": {"image_token": "<|patch|>"}},
    "llava": {"vision_config": {"image_size": 56}},
    **dict.fromkeys(("llava_next", "llava_next_video"), LLAVA_NEXT),
    "llava_onevision": ONEVISION,
    **dict.fromkeys(("video_llava", "vipllava"), LLAVA_NEXT | {"vision_feature_layers": [-1, -2]}),
    "llava_onevision1_5": {
        "processor": _both(temporal_patch_size=1, size={"shortest_edge": 3136, "longest_edge": 65536})
    },
    "idefics2": {
        "vision_config": {"image_size": 64, "patch_size": 8},
        "perceiver_config": {"resampler_n_latents": 6, "resampler_n_heads": 4, "resampler_head_dim": 16},
        "processor": {
            "image_processor": {"size": {"shortest_edge": 32, "longest_edge": 64}, "do_image_splitting": True}
        },
    },
    "got_ocr2": {
        "vision_config": {"global_attn_indexes": [1], "output_channels": 16, "num_attention_heads": 1},
        "processor": {"image_processor": {"size": {"height": 1024, "width": 1024}}},
    },
    **dict.fromkeys(("idefics3", "smolvlm"), IDEFICS),
    "granite_docling": {"processor": {"image_seq_len": 16, "image_processor": {"size": {"height": 64, "width": 64}}}}
    | {"vision_config": {"image_size": 64, "patch_size": 8, "scale_factor": 2, "deepstack_visual_indexes": [0]}},
    **dict.fromkeys(("internvl", "qianfan_ocr"), INTERNVL),
    "deepseek_vl": DEEPSEEK,
    "deepseek_vl_hybrid": {
        "vision_config": {"image_size": 384},
        "high_res_vision_config": {"global_attn_indexes": [1]},
    },
    "janus": DEEPSEEK | {"vq_config": {"base_channels": 32, "num_embeddings": 64, "image_token_embed_dim": 64}},
    "deepseek_ocr2": {"text_config": OCR_TEXT, "vision_config": {"sam_config": SAM}},
    "unlimited_ocr": {"text_config": OCR_TEXT, "vision_config": {"sam_config": SAM}},
    **dict.fromkeys(("minicpm_ocr", "minicpmv4_6", "minicpmv4_7"), MINICPM),
    "molmo2": MOLMO | {"tokens": {"image_patch": "<im_patch>"}},
    "molmo3": MOLMO | {"tokens": {"image_patch": "<|image_patch_token|>"}},
    "muse_glimmer": MUSE,
    "muse_spark": MUSE | {"audio_config": {"num_hidden_layers": 4, "hidden_sizes": [16] * 4}},
    "aria": {
        "vision_config": {"image_size": 490, "patch_size": 14},
        "processor": {"image_processor": {"max_image_size": 490}},
    },
    "aya_vision": {
        "vision_config": {"image_size": 56},
        "processor": {"img_size": 56, "image_processor": {"size": SQUARE}},
    },
    "cohere_compass": QWEN3 | {"text_config": tiny_types.SETTINGS["cohere_compass_text"]},
    "ernie4_5_vl_moe": {"text_config": {"moe_intermediate_size": [32, 32]} | _mrope(3, 3, 2)["text_config"]}
    | {"processor": {"video_processor": {"draw_on_frames": False}}},
    "exaone4_5": {"vision_config": {"fullatt_block_indexes": [1]}},
    "granite4_vision": LLAVA_NEXT
    | {"deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1], "downsample_rate": "2/4"}
    | {"processor": LLAVA_NEXT["processor"] | {"downsample_rate": "2/4"}},
    "hunyuan_vl": _mrope(2, 2, 2, 2) | {"markup": "<|image_start_token|>{}<|image_end_token|>"},
    "hy_v4_vl": _mrope(2, 1, 1) | APART,
    "mistral_large4": {"processor": {"patch_size": 14, "spatial_merge_size": 2}},
    "mllama": {
        "text_config": {"cross_attention_layers": [1]},
        "vision_config": {"image_size": 56, "num_global_layers": 1, "intermediate_layers_indices": [0]}
        | {"vision_output_dim": 128},
        "processor": {"image_processor": {"size": SQUARE}},
    },
    "ovis2": {
        "tokens": {"image_token": "<IMG_ATOM>"}
        | {"indicators": [f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")]},
        "vision_config": {"image_size": 56},
        "processor": {"image_seq_length": 16, "image_processor": {"size": SQUARE}},
    },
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
            kept = ("model_type", "image_size", "patch_size", "window_size", "vision_use_head")
            own[name] = _small(inner) | {
                key: value for key in kept if (value := getattr(inner, key, None)) not in (None, "")
            }
    return own


def _tokenizer(kind):
    """With each token that the processor's source spells out, or asks a tokenizer for by name."""
    source = "".join(
        inspect.getsource(sys.modules[base.__module__]) for base in kind.__mro__ if ".models." in base.__module__
    )
    spelled = re.findall(r"""(?<=["'>}])(<[^\s"'{}<>]+>|\[[A-Z_]+\]|\]<\][a-z ]+\[>\[|\|[A-Z]+\|)(?=["'<{])""", source)
    asked = {*re.findall(r"""tokenizer(?:\.|, ["'])(?!add_)(\w+_token)(?:_id)?\b""", source)}
    fixed = dict(re.findall(r'self\.(\w+_token) = "([^"]+)"', source))
    if "self.image_token.content" in source:  # BLIP-2 fails with a tokenizer that names the token
        asked.remove("image_token")
    usual = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    named = {name: fixed.get(name, f"<|{name}|>") for name in sorted(asked - {*usual, "unk_token"})}
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(sorted(set(spelled)))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **usual)


def _part(name, like, vision, settings):
    """An image or video processor cuts the patches that the tower expects."""
    modality = next(key for key in MODALITY_TO_AUTOPROCESSOR_MAPPING.keys() if key in name)  # noqa: SIM118
    with tempfile.TemporaryDirectory() as folder:
        like.save_pretrained(folder)
        Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
        part = MODALITY_TO_AUTOPROCESSOR_MAPPING[modality].from_pretrained(folder)
    if getattr(part, "patch_size", None) in (14, 16) and isinstance(getattr(vision, "patch_size", None), int):
        part.patch_size = vision.patch_size
    return part


def _processor(config, like, settings):
    kind, known = PROCESSOR_MAPPING[type(like)], processor_defaults.of_parts(config)
    tokenizer, vision = _tokenizer(kind), getattr(config, "vision_config", None)
    parts = {
        name: tokenizer
        if "tokenizer" in name
        else _part(name, like, vision, known.get(name, {}) | settings.get(name, {}))
        for name in kind.get_attributes()
    }
    own = {name: value for name, value in settings.items() if not name.endswith("_processor")}
    return kind.from_dict(processor_defaults.of_processor(config) | own | parts)


def _name_tokens(config, processor, aliases):
    """Points each of the config's `*_token_id` at the processor's token of that name."""
    tokenizer, spare = processor.tokenizer, iter(range(VOCABULARY - 1, 0, -1))
    for field in sorted(name for name in vars(config) if re.fullmatch(r"\w+_token_(id|index)|image_patch_id", name)):
        name = field.rpartition("_")[0]
        if name not in ("bos_token", "eos_token", "pad_token", "decoder_start_token"):
            token = aliases.get(name) or tokenizer.special_tokens_map.get(name) or getattr(processor, name, None)
            id_ = None if name in aliases else getattr(processor, f"{name}_id", None)
            setattr(config, field, id_ or (token and tokenizer.convert_tokens_to_ids(str(token))) or next(spare))
    if indicators := aliases.get("indicators"):
        config.visual_indicator_token_ids = tokenizer.convert_tokens_to_ids(indicators)


@torch.no_grad()
def build(model_type, folder, saving=None, **settings):
    """Saves both, and gives the model that transformers reads back, and the processor."""
    config_class, settings = CONFIG_MAPPING[model_type], _merged(SETTINGS.get(model_type, {}), settings)
    of_processor, aliases = settings.pop("processor", None) or {}, settings.pop("tokens", {})
    like, markup = settings.pop("like", None), settings.pop("markup", None)
    config = config_class(**copy.deepcopy(_merged(_small(config_class()), settings)))
    processor = _processor(config, CONFIG_MAPPING[like]() if like else config, of_processor)
    _name_tokens(config, processor, aliases)
    vars(processor).update(processor_defaults.of_calls(config))
    if markup:
        processor.chat_template = tiny_vision.template({"image": markup.format(processor.image_token)})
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
