"""Finds out from a checkpoint's files whether it embeds or classifies text, rather than generates it."""

from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from shardline.checkpoint.pooler import Pooler
from shardline.checkpoint.sentence_transformers import ModelSettings, TransformerSettings, read_modules
from shardline.errors import Problem

# Their heads give a result for each token, or take several inputs at once.
_OTHER_HEADS = ("ForTokenClassification", "QuestionAnswering", "ForMultipleChoice")


@dataclass(frozen=True)
class Task:
    pooler: Pooler | None  # absent if the architecture's own classifier gives the result
    width: int
    labels: tuple[str, ...] = ()  # none for an embedding model
    normalized: bool = False
    skips_prompt: bool = False
    transformer: TransformerSettings = field(default_factory=TransformerSettings)
    settings: ModelSettings = field(default_factory=ModelSettings)


def find_task(whole: PreTrainedConfig, folder: Path, name: str) -> Task | None:
    """`None` for a model that generates. `folder` holds the staged config files."""
    text, architecture = whole.get_text_config(), str((whole.architectures or [""])[0])
    hidden_size = getattr(text, "word_embed_proj_dim", None) or getattr(text, "hidden_size", 0)
    if modules := read_modules(folder, name, hidden_size):
        labels = _labels(whole) if modules.pooler is None else tuple(map("LABEL_{}".format, range(modules.width)))
        labels *= modules.gives_scores
        width, settings = len(labels) or modules.width, (modules.transformer, modules.settings)
        return Task(modules.pooler, width, labels, modules.normalized, modules.skips_prompt, *settings)
    if architecture.endswith("ForSequenceClassification"):
        return Task(None, len(labels := _labels(whole)), labels)
    if architecture.endswith(_OTHER_HEADS):
        raise Problem(
            f"{name} is a {architecture}, whose task is not supported",
            "Serve a language model, an embedding model, a reranker or a sequence classifier",
        )
    if whole.is_encoder_decoder or not is_encoder(whole) or architecture.endswith("ForCausalLM"):
        return None
    if architecture.endswith("ForConditionalGeneration"):  # PaliGemma, which is no embedding model
        raise Problem(
            f"{name} is a prefix language model, whose prompt's tokens attend to later ones",
            "Serve a causal language model",
        )
    logger.info(f"{name} is an encoder without a modules.json, so a text's embedding is the mean of its tokens'")
    return Task(Pooler(("mean",)), hidden_size)


def is_encoder(whole: PreTrainedConfig) -> bool:
    """Whether its tokens attend to later ones. BERT and its kin are decoders if their config says so."""
    settings = vars(whole.get_text_config())
    is_decoder = settings.get("is_decoder") or settings.get("causal")  # XLM has a word of its own
    return (
        (whole.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder)
        or settings.get("use_bidirectional_attention") in (True, "all")
        or not (getattr(whole, "is_causal", True) and settings.get("is_causal", True))
    )


def label_count(config: PreTrainedConfig) -> int:
    return config.num_labels or 0


def _labels(config: PreTrainedConfig) -> tuple[str, ...]:
    names, labels = config.id2label or {}, range(label_count(config))
    if missing := [label for label in labels if label not in names]:
        raise Problem(f"id2label in config.json has no name for the label {missing[0]}", "Number its labels from 0")
    return tuple(str(names[label]) for label in labels)  # type: ignore[index]
