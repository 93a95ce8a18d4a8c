"""One decoder layer: attention, a feed-forward network, and the norms around them."""

from typing import Generic

from shardline.backends.interface import AttentionSettings, Ops, Value, Weight
from shardline.layers.parameters import Parameters
from shardline.models.spec import ModelSpec


class Attention(Generic[Weight]):
    def __init__(self, spec: ModelSpec, index: int, place: tuple[int, int], parameters: Parameters[Weight]) -> None:
        name, layer = f"text.layers.{index}.attn", spec.layers[index]
        self._qkv = parameters.linear(*(f"{name}.{part}" for part in spec.qkv_modules))
        self._out = parameters.linear(f"{name}.o")
        self._settings = AttentionSettings(
            heads=spec.heads,
            scale=layer.attention_scale,
            window=layer.window,
            soft_cap=spec.attention_cap,
            query_norm=parameters.optional_norm(f"{name}.q_norm"),
            key_norm=parameters.optional_norm(f"{name}.k_norm"),
            group=place[0],
            slot=place[1],
            logits_only=index == len(spec.layers) - 1,
        )

    def __call__(self, ops: Ops[Value, Weight], x: Value, cos_sin: Value | None) -> Value:
        attended = ops.attention(ops.linear(x, self._qkv), cos_sin, self._settings)
        return ops.linear(self.kept(ops, attended), self._out)

    def kept(self, ops: Ops[Value, Weight], x: Value) -> Value:
        """The tokens that go on. Of most, the last layer needs only the keys and values."""
        return ops.logit_tokens(x) if self._settings.logits_only else x


class Mlp(Generic[Weight]):
    def __init__(self, spec: ModelSpec, index: int, parameters: Parameters[Weight]) -> None:
        name = f"text.layers.{index}.mlp"
        self._spec = spec
        self._up = parameters.linear(*(f"{name}.{part}" for part in spec.up_modules))
        self._down = parameters.linear(f"{name}.down")

    def __call__(self, ops: Ops[Value, Weight], x: Value) -> Value:
        return ops.linear(ops.activate(ops.linear(x, self._up), self._spec.activation, self._spec.gated), self._down)


class Block(Generic[Weight]):
    def __init__(self, spec: ModelSpec, index: int, place: tuple[int, int], parameters: Parameters[Weight]) -> None:
        self._order = spec.order
        self._attention = Attention(spec, index, place, parameters)
        self._mlp = Mlp(spec, index, parameters)
        self._norms = {name: parameters.norm(f"text.layers.{index}.{name}") for name in spec.block_norms}

    def __call__(self, ops: Ops[Value, Weight], x: Value, cos_sin: Value | None) -> Value:
        def norm(name: str, value: Value) -> Value:
            return ops.norm(value, self._norms[name])

        seen = x if self._order == "post" else norm("attn_norm", x)
        attended, x = self._attention(ops, seen, cos_sin), self._attention.kept(ops, x)
        match self._order:
            case "pre":
                x = ops.add(x, attended)
                return ops.add(x, self._mlp(ops, norm("mlp_norm", x)))
            case "post":
                x = norm("attn_norm", ops.add(x, attended))
                return norm("mlp_norm", ops.add(x, self._mlp(ops, x)))
            case "sandwich":
                x = ops.add(x, norm("attn_out_norm", attended))
                return ops.add(x, norm("mlp_out_norm", self._mlp(ops, norm("mlp_norm", x))))
            case "parallel":
                return ops.add(x, ops.add(attended, self._mlp(ops, self._attention.kept(ops, seen))))
