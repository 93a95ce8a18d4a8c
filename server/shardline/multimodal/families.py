"""What differs between vision families: how an image is spelled in a prompt, and how the tower is called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

# What a processor gives for one image.
Pixels = Mapping[str, Any]


@dataclass(frozen=True)
class ImageLayout:
    """An image in a prompt."""

    expansion: str  # of the placeholder
    tokens: int  # that it fills
    state_values: int  # that its encoding holds
    grid: tuple[int, int] | None = None  # M-RoPE: its tokens' rows and columns
    real_keys: int = 0  # cross-attention: those that are not of padding tiles


class VisionFamily:
    """Its tower's output takes the place of the image's tokens."""

    bidirectional_tokens = 0
    uses_cross_attention = False
    processor_class: str
    processor_arguments: Mapping[str, Any] = {}

    def __init__(self, config: PreTrainedConfig, token_text: Callable[[int], str]) -> None:
        self.config = config
        self.token_id: int = config.image_token_id
        self.token = self.placeholder = self.markup = token_text(self.token_id)

    def default_processor(self) -> dict[str, Any] | None:
        """The processor's settings, if the model's config determines them."""
        return None

    def layout(self, pixels: Pixels) -> ImageLayout:
        raise NotImplementedError

    def encode(self, model: Any, pixels: Pixels) -> tuple[Tensor, ...]:
        """[tokens, hidden] embeddings; or, if it `uses_cross_attention`, keys and values."""
        names = ("pixel_values", "image_grid_thw", "pixel_attention_mask")
        features = model.get_image_features(
            **{name: pixels[name] for name in names if name in pixels}, return_dict=True
        )
        return (torch.cat(list(features.pooler_output)).flatten(0, -2),)

    def _embedded(self, expansion: str, grid: tuple[int, int] | None = None) -> ImageLayout:
        tokens = expansion.count(self.token)
        return ImageLayout(expansion, tokens, tokens * self.config.text_config.hidden_size, grid)


class QwenVl(VisionFamily):
    processor_class = "Qwen2VLImageProcessor"

    def __init__(self, config: PreTrainedConfig, token_text: Callable[[int], str]) -> None:
        super().__init__(config, token_text)
        self.markup = token_text(config.vision_start_token_id) + self.token + token_text(config.vision_end_token_id)

    def default_processor(self) -> dict[str, Any]:
        vision = self.config.vision_config
        sizes = {"patch_size": vision.patch_size, "temporal_patch_size": vision.temporal_patch_size}
        return sizes | {"merge_size": vision.spatial_merge_size}

    def layout(self, pixels: Pixels) -> ImageLayout:
        rows, columns = (pixels["image_grid_thw"][0, 1:] // self.config.vision_config.spatial_merge_size).tolist()
        return self._embedded(self.token * (rows * columns), (rows, columns))


class Gemma3(VisionFamily):
    processor_class = "Gemma3ImageProcessor"
    processor_arguments = {"do_pan_and_scan": False}  # noqa: RUF012

    def __init__(self, config: PreTrainedConfig, token_text: Callable[[int], str]) -> None:
        super().__init__(config, token_text)
        self.placeholder = self.markup = token_text(config.boi_token_index)
        self.bidirectional_tokens = config.mm_tokens_per_image
        self._expansion = (
            f"\n\n{self.markup}{self.token * self.bidirectional_tokens}{token_text(config.eoi_token_index)}\n\n"
        )

    def default_processor(self) -> dict[str, Any]:
        return {"size": dict.fromkeys(("height", "width"), self.config.vision_config.image_size)}

    def layout(self, pixels: Pixels) -> ImageLayout:
        return self._embedded(self._expansion)


class Idefics3(VisionFamily):
    """And SmolVLM. Tiles, row by row, and then the whole image as one more."""

    processor_class = "Idefics3ImageProcessor"
    processor_arguments = {"return_row_col_info": True}  # noqa: RUF012

    def layout(self, pixels: Pixels) -> ImageLayout:
        vision, edge = self.config.vision_config, "<fake_token_around_image>"
        tile = self.token * ((vision.image_size // vision.patch_size) ** 2 // self.config.scale_factor**2)
        rows, columns = int(pixels["rows"][0][0]), int(pixels["cols"][0][0])
        lines = ["".join(f"{edge}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) + "\n" for r in range(rows)]
        return self._embedded("".join(lines) + "\n" * bool(rows) + f"{edge}<global-img>{tile}{edge}")


class Mllama(VisionFamily):
    """An image is one token. Its tiles become keys and values for the decoder's cross-attention layers."""

    uses_cross_attention = True
    processor_class = "MllamaImageProcessor"

    def layout(self, pixels: Pixels) -> ImageLayout:
        vision, text = self.config.vision_config, self.config.text_config
        tile_keys = (vision.image_size // vision.patch_size) ** 2 + 1
        width = 2 * text.num_key_value_heads * (text.hidden_size // text.num_attention_heads)
        values = len(text.cross_attention_layers) * vision.max_num_tiles * tile_keys * width
        return ImageLayout(self.token, 1, values, real_keys=tile_keys * int(pixels["aspect_ratio_mask"].sum()))

    def encode(self, model: Any, pixels: Pixels) -> tuple[Tensor, ...]:
        names = ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")
        tiles = model.vision_model(**{name: pixels[name] for name in names}).last_hidden_state
        states = model.multi_modal_projector(tiles).flatten(0, -2)
        text = self.config.text_config
        layers = [model.language_model.layers[index].cross_attn for index in sorted(text.cross_attention_layers)]
        heads = (text.num_key_value_heads, -1)
        keys = [layer.k_norm(layer.k_proj(states).unflatten(1, heads)) for layer in layers]
        return torch.stack(keys), torch.stack([layer.v_proj(states).unflatten(1, heads) for layer in layers])


FAMILIES: Mapping[str, type[VisionFamily]] = {
    "gemma3": Gemma3,
    "idefics3": Idefics3,
    "mllama": Mllama,
    "qwen2_5_vl": QwenVl,
    "qwen2_vl": QwenVl,
    "smolvlm": Idefics3,
}
