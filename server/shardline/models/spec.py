"""All that the native decoder needs to know about a model, and the tensors that follow from it."""

from dataclasses import dataclass
from typing import Literal

from shardline.backends.interface import Activation
from shardline.layers.rotary import Rope
from shardline.quantization.stored import Shape


@dataclass(frozen=True)
class LayerSpec:
    attention_scale: float
    rope: Rope | None = None
    window: int | None = None
    cross: bool = False  # attends to images instead of earlier tokens


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerSpec, ...]
    tied_head: bool

    # Where a block's norms stand: before each half, after each half's sum, on both sides of each half,
    # or one before both halves, which then run side by side.
    order: Literal["pre", "post", "sandwich", "parallel"] = "pre"
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float
    norm_offset: float = 0  # added to the stored weights
    qk_norm: bool = False
    final_norm: bool = True

    activation: Activation
    gated: bool = True
    biased: tuple[str, ...] = ()  # the products with a bias; "attn" stands for all of "attn.*"
    fused: bool = False  # queries, keys and values are stored as one tensor, and so are gate and up

    embed_size: int | None = None  # if set, projections lead to the hidden size and back
    embed_scale: float = 1
    extra_embeddings: int = 0  # tokens that can be read but not written
    embeds_images: bool = False
    learned_positions: int | None = None
    position_offset: int = 0
    attention_cap: float | None = None
    logit_cap: float | None = None

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(layer.rope for layer in self.layers if layer.rope))

    @property
    def qkv_modules(self) -> tuple[str, ...]:
        return ("qkv",) if self.fused else ("q", "k", "v")

    @property
    def up_modules(self) -> tuple[str, ...]:
        return ("up",) if not self.gated else ("gate_up",) if self.fused else ("gate", "up")

    @property
    def block_norms(self) -> tuple[str, ...]:
        if self.order == "sandwich":
            return ("attn_norm", "attn_out_norm", "mlp_norm", "mlp_out_norm")
        return ("attn_norm",) if self.order == "parallel" else ("attn_norm", "mlp_norm")

    def tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor, by canonical name. Matrices are [outputs, inputs]."""
        hidden, embed, mlp = self.hidden_size, self.embed_size or self.hidden_size, self.mlp_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        outputs = {"q": queries, "k": keys, "v": keys, "qkv": queries + 2 * keys}
        outputs |= {"gate": mlp, "up": mlp, "gate_up": 2 * mlp}

        block: dict[str, Shape] = {f"attn.{name}": (outputs[name], hidden) for name in self.qkv_modules}
        block |= {f"mlp.{name}": (outputs[name], hidden) for name in self.up_modules}
        block |= {"attn.o": (hidden, queries), "mlp.down": (hidden, mlp)}
        block |= dict.fromkeys(self.block_norms, (hidden,))
        if self.qk_norm:
            block |= dict.fromkeys(("attn.q_norm", "attn.k_norm"), (self.head_size,))

        outer: dict[str, Shape] = {"head": (self.vocab_size, embed)}
        outer["embed"] = (self.vocab_size + self.extra_embeddings, embed)
        if self.embed_size:
            outer |= {"project_in": (hidden, embed), "project_out": (embed, hidden)}
        if self.learned_positions:
            outer["positions"] = (self.learned_positions + self.position_offset, hidden)
        if self.final_norm:
            outer["norm"] = (hidden,)

        # Keys and values of images are the vision tower's to make.
        cross = {name: shape for name, shape in block.items() if not name.startswith("attn.")}
        cross |= {"cross.q": (queries, hidden), "cross.o": (hidden, queries), "cross.q_norm": (self.head_size,)}
        cross |= {"attn_gate": (1,), "mlp_gate": (1,)}

        shapes = {}
        blocks = [(f"text.layers.{i}", cross if layer.cross else block) for i, layer in enumerate(self.layers)]
        for prefix, modules in [("text", outer), *blocks]:
            for name, shape in modules.items():
                shapes[f"{prefix}.{name}.weight"] = shape
                biased = name in self.biased or name.partition(".")[0] in self.biased
                if biased if len(shape) == 2 else self.norm == "layer":
                    shapes[f"{prefix}.{name}.bias"] = shape[:1]
        return shapes
