"""The one native decoder. What differs between families is data in its spec."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Generic

import torch
from msgspec import structs
from torch import Tensor

from shardline.backends.batch import Batch, Limits
from shardline.backends.interface import Backend, Forward, Ops, Value, Weight
from shardline.checkpoint.names import TensorNames
from shardline.checkpoint.progress import loading_weights
from shardline.checkpoint.slicing import TensorSlice
from shardline.checkpoint.weights import EMBED, HEAD, Weights
from shardline.layers.decoder_layer import DecoderLayer
from shardline.layers.kind import ForwardContext
from shardline.layers.parameters import Parameters
from shardline.layers.per_layer_embedding import PerLayerEmbedding
from shardline.lora.module import ModuleAdapter
from shardline.lora.saved import Targets
from shardline.lora.vocabulary import Vocabulary
from shardline.models.interface import CacheNeeds
from shardline.models.spec import ModelSpec


def targets(spec: ModelSpec, names: TensorNames) -> Targets:
    modules, tensors = spec.modules(), spec.tensor_shapes()
    fixed = {name for name in tensors if not modules[name.rpartition(".")[0]].adaptable}
    shapes = {name: shape for name, shape in tensors.items() if name not in fixed}
    tied = ("text.embed.weight", "text.head.weight") * spec.tied_head
    vocabulary = Vocabulary("text.embed", "text.head", spec.vocab_size, spec.head_bias)
    return Targets(
        names.canonical,
        shapes,
        names.is_transposed,
        tied,
        names.interleaved_experts,
        fixed=fixed,
        unused=spec.unused_modules,
        fused=spec.fused_modules,
        vocabulary=None if spec.extra_embeddings or spec.per_layer_embedding else vocabulary,
    )


def with_spare_tokens(spec: ModelSpec, weights: Weights, spare: int) -> tuple[ModelSpec, Weights]:
    """Room for the tokens that adapters add. The spare rows repeat the first ones, which works in every format."""
    size = spec.vocab_size
    rows = TensorSlice(0, [range(size)] * (1 + spare // size) + [range(spare % size)])
    padded = weights.sliced(dict.fromkeys((EMBED, HEAD, "text.head.bias"), rows))
    return structs.replace(spec, vocab_size=size + spare), padded


def cache_needs(spec: ModelSpec, backend: Backend[Weight]) -> CacheNeeds:
    groups = spec.cache_groups
    return CacheNeeds(backend.page_bytes(groups.shape), groups.windows, backend.state_bytes(groups.shape.state))


class Decoder(Generic[Weight]):
    limitations: tuple[str, ...] = ()
    # Around a prediction head, [tokens, hidden]: what the next pass reads, and what the last one gave.
    hidden_in: Tensor
    hidden_out: Tensor

    def __init__(
        self, spec: ModelSpec, weights: Weights, backend: Backend[Weight], tied_to: "Decoder[Weight] | None" = None
    ) -> None:
        """It uses the embedding and the output head of the model that it is `tied_to`."""
        parameters = Parameters(weights if tied_to else weights.without_duplicate_head(), backend)
        self.cache = cache_needs(spec, backend)
        self._spec = spec
        self._ropes = spec.ropes
        self._last_full_layer = spec.last_full_layer
        self._backend = backend
        self._parameters = parameters
        with loading_weights(len(spec.layers), "layers") as progress:
            self._embed: Weight = tied_to._embed if tied_to else parameters.embedding("embed")
            self._head: Weight | None = tied_to._head if tied_to else parameters.head() if spec.has_head else None
            if spec.is_prediction_head and spec.final_norm:
                self._mtp_norms = [parameters.norm(f"mtp.{name}_norm", spec.final_norm) for name in ("embed", "hidden")]
                self._mtp_project = parameters.linear("mtp.project")
            self._positions = parameters.embedding("positions") if spec.learned_positions else None
            if spec.typed_positions:
                self._positions = spec.typed_positions.table(parameters)
            self._embed_norm = parameters.norm("embed_norm", spec.embed_norm) if spec.embed_norm else None
            self._project_in = parameters.linear("project_in") if spec.embed_size else None
            embedding, count = spec.per_layer_embedding, len(spec.layers)
            self._per_layer = PerLayerEmbedding(embedding, parameters, count) if embedding else None
            self._scales = [
                float(parameters.constant(f"layers.{index}.scale")) for index in range(count * spec.layer_scales)
            ]
            self._layers = []
            for index, (layer, slot) in enumerate(zip(spec.layers, spec.cache_groups.slots, strict=True)):
                own, is_last = parameters.within(f"layers.{index}"), index == self._last_full_layer
                self._layers.append(DecoderLayer(layer, spec.hidden_size, own, slot, is_last))
                progress.update()
            self._norm = parameters.norm("norm", spec.final_norm) if spec.final_norm else None
            self._project_out = parameters.linear("project_out") if spec.embed_size else None

    def adapter(self, modules: Mapping[str, ModuleAdapter]) -> Any:
        return self._backend.adapter(self._parameters.adapter_weights(modules))

    def compile(self, pages: int, limits: Limits) -> Forward:
        if limits.length > (self._spec.max_positions or limits.length):
            raise ValueError(f"{limits} is beyond the {self._spec.max_positions} learned positions")
        if self._spec.feeds_prediction_head or self._spec.is_prediction_head:
            size = 2, limits.tokens, self._spec.hidden_size
            self.hidden_in, self.hidden_out = torch.zeros(size, device=self._backend.device)
        forward, read_as = self._compile(pages, limits), dict(self._spec.read_as)

        def step(batch: Batch) -> Tensor:
            if (given := batch.device_tokens) is not None:
                for token, other in read_as.items():
                    given = given.masked_fill(given == token, other)
            tokens = [read_as.get(token, token) for token in batch.tokens]
            return forward(replace(batch, tokens=tokens, device_tokens=given))

        if positions := self._spec.typed_positions:
            return lambda batch: forward(positions.table_rows(batch))
        return step if read_as else forward

    def _compile(self, pages: int, limits: Limits) -> Forward:
        return self._backend.compile(self._forward, self._spec.cache_groups.shape, pages, limits)

    def _forward(self, ops: Ops[Value, Weight]) -> Value:
        spec = self._spec
        cos_sin = {rope: ops.cos_sin(rope.frequencies, rope.scale) for rope in self._ropes}
        context = ForwardContext(ops, cos_sin, partial(self._all_reduce, ops), partial(self._all_gather, ops))
        x = self._embed_tokens(ops, self._embed, spec.embed_scale, spec.embed_size or spec.hidden_size)
        if spec.embeds_images:
            x = ops.embed_images(x)
        if spec.is_prediction_head:
            hidden = ops.collective(x, spec.hidden_size, self._read_hidden)
            both = (ops.norm(own, norm) for own, norm in zip((x, hidden), self._mtp_norms, strict=True))
            x = ops.linear(ops.columns([(own, range(spec.hidden_size)) for own in both]), self._mtp_project)
        if self._project_in is not None:
            x = ops.linear(x, self._project_in)
        if self._positions is not None:
            x = ops.add(x, ops.embed_positions(self._positions, spec.position_offset))
        if self._embed_norm is not None:
            x = ops.norm(x, self._embed_norm)
        if per_layer := self._per_layer:
            inputs = per_layer.inputs(
                ops, self._embed_tokens(ops, per_layer.table, per_layer.scale, per_layer.width), x
            )
        for index, layer in enumerate(self._layers):
            x = layer(context, x)
            if per_layer:
                inputs = ops.logit_tokens(inputs) if index == self._last_full_layer else inputs
                x = per_layer.add(ops, index, inputs, x)
            if self._scales:
                x = ops.scale(x, self._scales[index])
            if index < spec.image_feature_layers:
                x = ops.embed_images(x, index + 1)
        if self._norm is not None:
            x = ops.norm(x, self._norm)
        if spec.feeds_prediction_head or spec.is_prediction_head:
            x = ops.collective(x, spec.hidden_size, self._keep_hidden)
            x = ops.logit_tokens(x) if spec.feeds_prediction_head else x
        if self._project_out is not None:
            x = ops.linear(x, self._project_out)
        if self._head is None:
            return x
        logits = ops.linear(x, self._head)
        if spec.logit_scale != 1:
            logits = ops.scale(logits, spec.logit_scale)
        return ops.soft_cap(logits, spec.logit_cap) if spec.logit_cap else logits

    def _read_hidden(self, _: Tensor, result: Tensor) -> None:
        result.copy_(self.hidden_in[: len(result)])

    def _keep_hidden(self, x: Tensor, result: Tensor) -> None:
        self.hidden_out[: len(x)] = result.copy_(x)

    def _embed_tokens(self, ops: Ops[Value, Weight], table: Weight, scale: float, width: int) -> Value:
        return ops.embed_tokens(table, scale)

    def _all_reduce(self, ops: Ops[Value, Weight], x: Value, width: int) -> Value:
        """A single rank has the whole sum."""
        return x

    def _all_gather(self, ops: Ops[Value, Weight], x: Value, width: int) -> Value:
        return x
