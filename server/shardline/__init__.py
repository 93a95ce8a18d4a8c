"""Shardline's Python interface: the names in `__all__`. Every submodule is private and may change in any release."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardline.api.llm import LLM
    from shardline.api.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from shardline.api.params import LoRARequest, PoolingParams, SamplingParams, StructuredOutputsParams
else:
    # On first use: a shard imports this package too, before it can report an import that fails.
    def __getattr__(name: str) -> type:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from shardline.api import llm, outputs, params

        return (vars(llm) | vars(outputs) | vars(params))[name]

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "LLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
]
