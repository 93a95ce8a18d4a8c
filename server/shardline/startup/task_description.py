"""Tells the router how an embedding model or a classifier takes its inputs, and what its vectors mean."""

import hashlib

from shardline.checkpoint.config import Config
from shardline.checkpoint.pooler import LayerNorm, Linear, Pooler
from shardline.checkpoint.task import Task
from shardline.checkpoint.tokenizer import Text
from shardline.errors import Problem
from shardline.models.spec import ModelSpec
from shardline.proto import shard_pb2 as pb

# An input without a KV cache is one step, whose buffers grow with its length. A flag can raise this.
_LONGEST_WHOLE_INPUT = 8192
_MODES = {
    "cls": "the first token",
    "lasttoken": "the last token",
    "max": "the tokens' maximum",
    "mean": "the tokens' mean",
    "mean_sqrt_len_tokens": "the tokens' sum over the root of their number",
    "weightedmean": "the tokens' mean, weighted by position",
}


def describe_task(
    config: Config, task: Task, text: Text | None, spec: ModelSpec | None, own_template: bool, model: pb.Model
) -> None:
    """`spec` is absent if transformers runs the model. `own_template` is whether the user gave a chat template."""
    settings, whole = task.settings, config.whole
    prompts = {name: prompt or "" for name, prompt in settings.prompts.items()}
    if settings.default_prompt_name is not None and settings.default_prompt_name not in prompts:
        raise Problem(
            f"config_sentence_transformers.json has no prompt {settings.default_prompt_name}, which is its default",
            "Add it to prompts, or remove default_prompt_name",
        )
    whole_inputs, problem_type = spec is None or spec.is_encoder, getattr(whole, "problem_type", None)
    pooler = spec.pooler if spec else task.pooler
    pooling = pb.Pooling(
        description=_in_words(task, pooler),
        pooler_digest=hashlib.sha256(repr(pooler).encode()).digest(),
        dimensions=task.width,
        labels=task.labels,
        multi_label=problem_type == "multi_label_classification",
        # transformers also writes "regression" into the config of any model of one label that it trains.
        regression=problem_type == "regression" and len(task.labels) > 1,
        reports_logits=bool(task.labels) and _activation(config, task).endswith(".Identity"),
        normalized=task.normalized,
        prompts=prompts,
        default_prompt=settings.default_prompt_name,
        skips_prompt=task.skips_prompt,
        token_types=text is not None and text.has_token_types,
        whole_inputs=whole_inputs,
        trailing_padding=getattr(whole, "pad_token_id", None) if task.pooler is None and not whole_inputs else None,
    )
    if (variables := task.transformer.chat_variables) or own_template:
        if text is not None and not text.chat.templates:
            raise Problem(
                f"{config.name} takes its inputs through a chat template, but has none", "Pass --chat-template"
            )
        message = task.transformer.modality_config.get("message")
        pooling.chat.variables = variables or '{"add_generation_prompt": false}'
        pooling.chat.content_parts = message is not None and message.format == "structured"
    model.pooling.CopyFrom(pooling)

    lengths = [(model.context.length, model.context.source)] * model.HasField("context")
    if stated := task.transformer.max_seq_length:
        lengths = [(stated, "max_seq_length in sentence_bert_config.json"), *lengths]
    elif text is not None:
        lengths.append((text.max_length, "model_max_length in tokenizer_config.json"))
    if whole_inputs:
        lengths.append((_LONGEST_WHOLE_INPUT, "the default for a model without a KV cache"))
    length, source = min(lengths, key=lambda pair: pair[0], default=(0, ""))
    if 0 < length < 2**31:
        model.context.CopyFrom(pb.Context(length=length, source=source, limit=model.context.limit or length))


def _activation(config: Config, task: Task) -> str:
    """What sentence-transformers applies to a reranker's logit. Three of its versions kept that in three places."""
    settings = vars(config.whole)
    newer = (settings.get("sentence_transformers") or {}).get("activation_fn")
    return str(task.settings.activation_fn or newer or settings.get("sbert_ce_default_activation_function"))


def _in_words(task: Task, pooler: Pooler | None) -> str:
    if task.pooler is None or pooler is None:
        return "the model's own classifier"
    if pooler.reads_logits:
        return "the logits of the last token"
    layers = sum(isinstance(layer, Linear | LayerNorm) for layer in pooler.head)
    parts = [" and ".join(_MODES[mode] for mode in pooler.modes)]
    parts += [f"{layers} more layer{'s' * (layers > 1)}"] * bool(layers) + ["normalized"] * task.normalized
    return f"{', '.join(parts)}; {task.width} values"
