"""A GGUF file's rotary embedding, as transformers' `rope_parameters`."""

from shardline.checkpoint.gguf.model import Config, GgufModel, Unsupported

_YARN = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


def plain(theta: float) -> Config:
    return {"rope_type": "default", "rope_theta": theta}


def parameters(model: GgufModel, partial: bool = False) -> Config:
    """`partial`: the family can rotate less than a whole head."""
    rope, scaling = model.metadata, model.metadata.within(f"{model.metadata.prefix}rope.scaling")
    found = plain(rope.get("rope.freq_base", float, 10000.0))
    if partial:
        # transformers multiplies again, and rounds down.
        rotated = rope.size("rope.dimension_count", model.head_size)
        found["partial_rotary_factor"] = min(1.0, (rotated + 1e-6) / model.head_size)
    context = rope.get("context_length", int)
    original = {"original_max_position_embeddings": scaling.get("original_context_length", int, context)}
    kind, factor = (
        scaling.get("type", str, "linear"),
        scaling.get("factor", float, rope.get("rope.scale_linear", float, 0.0)),
    )
    if long := factors(model, "rope_factors_long"):
        lists = {"long_factor": long, "short_factor": factors(model, "rope_factors_short")}
        scale = {"attention_factor": scaling.get("attn_factor", float, 1.0)}
        return found | original | lists | scale | {"rope_type": "longrope", "factor": context / min(original.values())}
    if both := factors(model, "rope_freqs"):
        # Llama 3's scaling comes as a factor for each frequency. That is LongRoPE without its switch.
        lists = {"long_factor": both, "short_factor": both}
        scale = {"attention_factor": 1.0, "factor": 1.0}
        return found | lists | scale | {"rope_type": "longrope", "original_max_position_embeddings": context}
    if kind == "none" or factor in (0, 1):
        return found
    if kind == "linear":
        return found | {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        raise Unsupported(f"{kind} rope scaling")
    given = {ours: scaling.get(key, float) for key, ours in _YARN.items() if key in scaling}
    return found | original | given | {"rope_type": "yarn", "factor": factor}


def factors(model: GgufModel, name: str) -> list[float]:
    """By which the frequencies are divided. They are part of the config, and so no longer of the tensors."""
    tensor = model.tensors.pop(f"{name}.weight", None)
    return [] if tensor is None else list(model.read_now(tensor).flatten().tolist())
