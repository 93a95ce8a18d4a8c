"""A processor's settings as far as a model's config determines them, for checkpoints that have lost their files."""

from typing import Any

from transformers import PreTrainedConfig

Settings = dict[str, Any]

_QWEN2 = ("qwen2_vl", "qwen2_5_vl")
_QWEN3 = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def of_processor(config: PreTrainedConfig) -> Settings:
    """Those with which the processor itself counts an image's tokens. Older checkpoints do not store them."""
    vision: Any = getattr(config, "vision_config", None)
    match config.model_type:
        case "blip-2" | "instructblip":
            return {"num_query_tokens": config.num_query_tokens}
        case "gemma3":
            return {"image_seq_length": config.mm_tokens_per_image}
        case "idefics2":
            return {"image_seq_len": config.perceiver_config.resampler_n_latents}
        case "idefics3" | "smolvlm":
            return {"image_seq_len": (vision.image_size // vision.patch_size) ** 2 // config.scale_factor**2}
        case "llama4":
            return {"patch_size": vision.patch_size, "pixel_shuffle_ratio": vision.pixel_shuffle_ratio}
        case "mistral3":
            return {"patch_size": vision.patch_size, "spatial_merge_size": config.spatial_merge_size}
        case "llava" | "llava_next" | "vipllava" if vision.model_type == "clip_vision_model":
            strategy = getattr(config, "vision_feature_select_strategy", "default")
            tokens = {"patch_size": vision.patch_size, "num_additional_image_tokens": 1}
            return tokens | {"vision_feature_select_strategy": strategy}
    return {}


def of_calls(config: PreTrainedConfig) -> Settings:
    """Attributes without which transformers fails. It reads them from no file."""
    timestamps: Settings = {"videos_kwargs": {"return_metadata": True}}
    match config.model_type:
        case "cosmos3_edge":
            return timestamps | {"return_mm_token_type_ids": True}
        case "muse_glimmer" | "muse_spark":
            return timestamps
    return {}


def of_parts(config: PreTrainedConfig) -> dict[str, Settings]:
    """Of the image and the video processor, where they differ from transformers' defaults. Empty if unknown."""
    vision: Any = getattr(config, "vision_config", None)
    match config.model_type:
        case "gemma3" | "llama4":
            return {"image_processor": {"size": _square(vision.image_size)}}
        case "gemma4" | "gemma4_unified":
            sizes = {"patch_size": vision.patch_size, "pooling_kernel_size": vision.pooling_kernel_size}
            return {"image_processor": sizes, "video_processor": sizes}
        case "kimi_k25":
            sizes = {"patch_size": vision.patch_size, "merge_size": vision.merge_kernel_size[0]}
            return {"image_processor": sizes, "video_processor": sizes}
        case "llava" if vision.model_type == "clip_vision_model":
            side = vision.image_size
            return {"image_processor": {"size": {"shortest_edge": side}, "crop_size": _square(side)}}
        case "mistral3":
            return {"image_processor": {"size": {"longest_edge": vision.image_size}, "patch_size": vision.patch_size}}
        case name if name in (*_QWEN2, *_QWEN3):
            sizes = {"patch_size": vision.patch_size, "temporal_patch_size": vision.temporal_patch_size}
            sizes["merge_size"] = vision.spatial_merge_size
            # Qwen3's releases share Qwen2-VL's class of image processor, but not its normalization.
            colours = dict.fromkeys(("image_mean", "image_std"), (0.5, 0.5, 0.5)) if name in _QWEN3 else {}
            images = sizes | colours | {"image_processor_type": "Qwen2VLImageProcessor"}
            return {"image_processor": images, "video_processor": sizes}
    return {}


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}
