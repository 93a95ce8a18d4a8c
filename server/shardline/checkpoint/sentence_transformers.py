"""Reads the files in which sentence-transformers says what comes before and after a transformer."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from shardline.checkpoint import config_files
from shardline.checkpoint.pooler import HeadLayer, LayerNorm, Linear, LogitScore, Mode, Normalize, Pooler, Truncate
from shardline.errors import Problem

_Settings = TypeVar("_Settings")

# Older files have a switch for each mode. Their results lie in this order.
_SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("identity", "tanh", "relu", "gelu", "sigmoid", "silu")
_ONE_VECTOR = "Serve a model that gives one dense vector for each input"


class _Module(Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """The package moves its classes between versions. Another package's class is none that we know."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Modality(Struct):
    method: str = "forward"
    method_output_name: str | None = None
    format: str = "flat"


class TransformerSettings(Struct):
    """Of `sentence_bert_config.json`."""

    transformer_task: str = "feature-extraction"
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}
    query_length: int | None = None
    document_length: int | None = None

    @property
    def chat_variables(self) -> str | None:
        """As JSON, if inputs go through the chat template."""
        given = {"add_generation_prompt": False} | self.processing_kwargs.get("chat_template", {})
        return json.dumps(given) if "message" in self.modality_config else None


class ModelSettings(Struct):
    """Of `config_sentence_transformers.json`."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None


class _OnEmbedding(Struct, kw_only=True):
    module_input_name: str = "sentence_embedding"
    module_output_name: str | None = None


class _Pooling(Struct):
    pooling_mode: Mode | list[Mode] | None = None
    include_prompt: bool = True


class _Dense(_OnEmbedding):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _LayerNorm(Struct):
    dimension: int


class _LogitScore(Struct):
    true_token_id: int
    false_token_id: int | None = None


class SentenceModules(Struct):
    transformer: TransformerSettings
    settings: ModelSettings
    pooler: Pooler | None  # absent if the transformer's own classifier gives the result
    width: int  # of the pooler's result
    normalized: bool = False  # after the pooler
    skips_prompt: bool = False
    gives_scores: bool = False


def read_modules(folder: Path, name: str, hidden_size: int) -> SentenceModules | None:
    """`folder` holds the staged config files. `None` if sentence-transformers did not save them."""
    if not (folder / "modules.json").exists():
        return None
    modules = _decode(folder, "modules.json", list[_Module], name)
    if not modules or modules[0].kind != "Transformer":
        first = modules[0].kind if modules else "nothing"
        raise Problem(f"The modules.json of {name} starts with {first}, not with a Transformer", _ONE_VECTOR)
    named = sorted(path.name for path in folder.glob("sentence_*_config.json"))
    transformer = _decode(folder, named[0] if named else "sentence_bert_config.json", TransformerSettings, name)
    _check_transformer(transformer, name)
    settings = _decode(folder, "config_sentence_transformers.json", ModelSettings, name)
    found = SentenceModules(transformer, settings, None, hidden_size)
    rest = [module for module in modules[1:] if module.kind != "Dropout"]
    kinds = [module.kind for module in rest]
    if transformer.transformer_task == "sequence-classification" and not rest:
        found.gives_scores = True
    elif transformer.transformer_task == "text-generation" and kinds == ["LogitScore"]:
        score = _decode(folder, f"{rest[0].path}/config.json", _LogitScore, name)
        found.pooler = Pooler(("lasttoken",), (LogitScore(score.true_token_id, score.false_token_id),))
        found.width, found.gives_scores = 1, True
    elif transformer.transformer_task == "feature-extraction" and kinds[:1] == ["Pooling"]:
        _read_pooler(folder, name, rest, found)
    else:
        listed = ", ".join(kinds) or "nothing"
        raise Problem(
            f"{name} is a {transformer.transformer_task} model followed by {listed}, which is not supported",
            _ONE_VECTOR,
        )
    return found


def _read_pooler(folder: Path, name: str, modules: list[_Module], found: SentenceModules) -> None:
    file = f"{modules[0].path}/config.json"
    if not (folder / file).exists():
        raise Problem(f"{name} lacks {file}, which says how its tokens are pooled", "Copy that file there")
    pooling, raw = _decode(folder, file, _Pooling, name), config_files.parse_json(folder / file)
    given = pooling.pooling_mode or [mode for switch, mode in _SWITCHES.items() if raw.get(switch)] or "mean"
    modes: tuple[Mode, ...] = (given,) if isinstance(given, str) else tuple(given)
    found.skips_prompt, found.width = not pooling.include_prompt, len(modes) * found.width
    head: list[HeadLayer] = []
    folders = []
    for module in modules[1:]:
        layer, width = _read_layer(folder, name, module, found)
        if isinstance(layer, Linear | LayerNorm):
            folders.append(module.path)
        head.append(layer)
        found.width = width
    if (size := found.settings.truncate_dim) and 0 < size < found.width:
        head.append(Truncate(size))
        found.width = size
    if head[-1:] == [Normalize()]:
        found.normalized = bool(head.pop())
    found.pooler = Pooler(modes, tuple(head), tuple(folders))


def _read_layer(folder: Path, name: str, module: _Module, found: SentenceModules) -> tuple[HeadLayer, int]:
    """With the width of its result."""
    file = f"{module.path}/config.json"
    names = _decode(folder, file, _OnEmbedding, name)
    if names.module_input_name != "sentence_embedding" or found.gives_scores:
        raise Problem(f"{file} of {name} applies to {names.module_input_name}, which is not supported", _ONE_VECTOR)
    found.gives_scores = names.module_output_name == "scores"
    layer: HeadLayer
    if module.kind == "Normalize":
        return Normalize(), found.width
    if module.kind == "LayerNorm":
        inputs = outputs = _decode(folder, file, _LayerNorm, name).dimension
        layer = LayerNorm(f"{module.path}.norm", inputs, 1e-5)
    elif module.kind == "Dense":
        dense = _decode(folder, file, _Dense, name)
        inputs, outputs, function = dense.in_features, dense.out_features, dense.activation_function
        if (activation := function.rpartition(".")[2].lower()) not in _ACTIVATIONS or not function.startswith("torch."):
            raise Problem(f"{file} of {name} has the activation {function}", f"Use one of {', '.join(_ACTIVATIONS)}")
        if dense.use_residual and inputs != outputs:
            raise Problem(f"{file} of {name} has a residual of another width", "Serve a model without one")
        layer = Linear(f"{module.path}.linear", inputs, outputs, dense.bias, activation, dense.use_residual)
    else:
        raise Problem(f"{name} has a {module.kind} module, which is not supported", _ONE_VECTOR)
    if inputs != found.width:
        raise Problem(f"{file} of {name} takes {inputs} values, but {found.width} come before it", "Correct it")
    return layer, outputs


def _check_transformer(settings: TransformerSettings, name: str) -> None:
    """Refuses the settings that would change a vector, and that nothing here reads."""
    others = [f"processing_kwargs.{key}" for key in ("text", "common") if settings.processing_kwargs.get(key)]
    others += ["query_length"] * bool(settings.query_length) + ["document_length"] * bool(settings.document_length)
    text = settings.modality_config.get("message") or settings.modality_config.get("text") or _Modality()
    if text.method != "forward" or text.method_output_name not in (None, "last_hidden_state", "logits"):
        others.append(f"the output {text.method_output_name} of {text.method}")
    if others:
        raise Problem(f"The sentence_bert_config.json of {name} sets {others[0]}, which is not supported", "Remove it")


def _decode(folder: Path, file: str, kind: type[_Settings], name: str) -> _Settings:
    """A missing file is an empty one."""
    try:
        return msgspec.convert(json.loads(path.read_text()) if (path := folder / file).exists() else {}, kind)
    except msgspec.ValidationError as error:
        raise Problem(f"{file} of {name} is missing or wrong: {error}", "Copy the file again") from error
