"""Has transformers read a checkpoint's config files. Importing it is slow, and a second start may do without."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shardline.checkpoint import config_files
from shardline.checkpoint.config import Config, read_config
from shardline.checkpoint.context_length import Context
from shardline.checkpoint.generation_config import read_sampling_defaults
from shardline.checkpoint.names import TensorNames
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.source import Source
from shardline.checkpoint.tokenizer import Text, read_text
from shardline.errors import Problem
from shardline.models.families import native_spec
from shardline.models.spec import ModelSpec
from shardline.proto import shard_pb2 as pb
from shardline.startup.cache import CachedStartup
from shardline.startup.task_description import describe_task


@dataclass(frozen=True)
class Resolved:
    config: Config
    text: Text | None  # absent if the tokenizer has a problem
    native: tuple[ModelSpec, TensorNames] | None

    @property
    def tokens(self) -> int:
        """That the tokenizer has; 0 if it has a problem."""
        return self.text.vocab_size if self.text else 0

    def cacheable(self, found: pb.Description) -> CachedStartup | None:
        """`None` if the model needs transformers for more than reading these files."""
        if not (self.native and self.text) or self.config.has_vision:
            return None
        return CachedStartup(*self.native, self.tokens, found.SerializeToString())


def resolve(
    source: Source, files: Mapping[str, Path], options: CheckpointOptions, scratch: Path, found: pb.Description
) -> Resolved:
    """Adds to `found` what the source's config `files` say, and no more."""
    config, text = read_config(source, options, config_files.stage(files, scratch / "model")), None
    found.model.family = config.model_type
    if switch := config.rope_switch:
        found.model.rope_switch.CopyFrom(pb.RopeSwitch(length=switch.length, is_dynamic=switch.follows_length))
    _describe_context(config.context, found.model)
    try:
        text = read_text(config, options, scratch / "tokenizer")
        found.text.CopyFrom(_describe_text(text))
        found.text.sampling_defaults.CopyFrom(pb.SamplingDefaults(**read_sampling_defaults(config.folder)))
    except Problem as problem:
        found.problems.add(cause=problem.cause, remedy=problem.remedy)
    if (native := native_spec(config)) and (positions := native[0].max_positions):
        _describe_context(Context.within(config.context, positions), found.model)
    if config.task:
        describe_task(config, config.task, text, native and native[0], options.chat_template is not None, found.model)
    return Resolved(config, text, native)


def _describe_context(context: Context | None, model: pb.Model) -> None:
    if context:
        model.context.CopyFrom(pb.Context(length=context.length, source=context.source, limit=context.limit))


def _describe_text(text: Text) -> pb.TokenizerConfig:
    return pb.TokenizerConfig(
        tokenizer=text.tokenizer,
        chat_templates=text.chat.templates,
        chat_template_source=text.chat.source,
        special_tokens=text.special_tokens,
        eos_ids=text.eos_ids,
        end_of_turn_id=text.chat.end_of_turn_id,
        response_template=text.response_template,
    )
