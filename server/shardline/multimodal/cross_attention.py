"""Llama 3.2 Vision, whose image is one token. Its tiles become keys and values for the cross-attention layers."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shardline.multimodal.tower import Inputs


def state_values(config: PreTrainedConfig) -> int:
    """That one image's keys and values hold."""
    text = config.text_config
    width = 2 * text.num_key_value_heads * (text.hidden_size // text.num_attention_heads)
    return int(len(text.cross_attention_layers) * config.vision_config.max_num_tiles * _tile_keys(config) * width)


def real_keys(config: PreTrainedConfig, inputs: Inputs) -> int:
    """Those that are not of padding tiles."""
    return _tile_keys(config) * int(inputs["aspect_ratio_mask"].sum())


def keys_and_values(model: Any, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """For `VisionTower.run`. Each is [layers, keys, heads, size]."""
    base, text = model.base_model, model.config.text_config
    names = ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")
    tiles = base.vision_model(**{name: inputs[name] for name in names}).last_hidden_state
    states = base.multi_modal_projector(tiles).flatten(0, -2)
    layers = [base.language_model.layers[index].cross_attn for index in sorted(text.cross_attention_layers)]
    heads = (text.num_key_value_heads, -1)
    keys = [layer.k_norm(layer.k_proj(states).unflatten(1, heads)) for layer in layers]
    return torch.stack(keys), torch.stack([layer.v_proj(states).unflatten(1, heads) for layer in layers])


def _tile_keys(config: PreTrainedConfig) -> int:
    return int((config.vision_config.image_size // config.vision_config.patch_size) ** 2 + 1)
