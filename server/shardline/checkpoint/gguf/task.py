"""What a GGUF file says of embedding or ranking text, as sentence-transformers' files."""

from typing import Any

from gguf import PoolingType

from shardline.checkpoint.gguf.model import Config, GgufModel, Unsupported

_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}


def task_files(model: GgufModel, config: Config) -> dict[str, Any]:
    """By name; none for a model that generates. A classifier's settings are added to `config`."""
    pooling = PoolingType(model.metadata.get("pooling_type", int, PoolingType.NONE))
    if not model.metadata.get("attention.causal", bool, True):
        config["is_causal"] = False
    if "cls.output.weight" in model.tensors:
        return _classifier(model, config)
    if pooling == PoolingType.RANK:
        raise Unsupported("a reranker without its last layer")
    if pooling == PoolingType.NONE:
        return {}
    modules: list[tuple[str, Config]] = [("Pooling", {"pooling_mode": _MODES[pooling]})]
    for name in ("dense_2", "dense_3"):
        if weight := model.tensors.get(f"{name}.weight"):
            model.names[name] = f"{len(modules) + 1}_Dense.linear"
            sizes = {"out_features": weight.shape[0], "in_features": weight.shape[1]}
            plain = {"bias": f"{name}.bias" in model.tensors, "activation_function": "torch.nn.Identity"}
            modules.append(("Dense", sizes | plain))
    # The file does not say whether to normalize. llama.cpp's server always does.
    return _module_files([*modules, ("Normalize", {})])


def _classifier(model: GgufModel, config: Config) -> dict[str, Any]:
    head = model.tensors["cls.output.weight"]
    labels = model.metadata.get("classifier.output_labels", list, [])
    model.names.setdefault("cls.output", "score")
    if scores_words := labels == ["yes", "no"] and model.metadata.prefix == "qwen3.":
        # The sigmoid of the difference is the softmax that the model was trained with.
        model.tensors[head.name] = head = head.computed(lambda rows: rows[0] - rows[1], (1, head.shape[1]))
        model.tensors.pop("output.weight", None)
    elif head.shape[1:] == ():
        model.tensors[head.name] = head = head.reshaped(1, -1)
    names = labels if len(labels) == head.shape[0] else [f"LABEL_{label}" for label in range(head.shape[0])]
    config |= {"architectures": ["AutoModelForSequenceClassification"], "id2label": dict(enumerate(names))}
    if not scores_words:
        return {}
    settings = {"transformer_task": "sequence-classification", "modality_config": {"message": {}}}
    return _module_files([]) | {"sentence_bert_config.json": settings}


def _module_files(after: list[tuple[str, Config]]) -> dict[str, Any]:
    paths = {"": "Transformer"} | {f"{number}_{kind}": kind for number, (kind, _) in enumerate(after, 1)}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in paths.items()]
    configs = {f"{number}_{kind}/config.json": settings for number, (kind, settings) in enumerate(after, 1)}
    return {"modules.json": listed, **configs}
