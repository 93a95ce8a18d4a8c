"""vLLM's offline interface, as a client of a launcher of its own. Import the names from `shardline` itself."""

from shardline.api.llm import LLM
from shardline.api.outputs import CompletionOutput, Logprob, RequestOutput
from shardline.api.params import LoRARequest, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
