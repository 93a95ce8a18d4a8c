"""What the user can say about a checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class CheckpointOptions:
    model_id: str
    revision: str | None = None
    base_model: str | None = None
    hub_cache: Path | None = None
    tokenizer: str | None = None
    tokenizer_config: Path | None = None
    processor: str | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False
    overrides: str | None = None  # of config.json, as a JSON object
    rope_scaling: str | None = None
    rope_factor: float | None = None
    quantize: str | None = None
    quantize_vision: Literal["int8", "int4"] | None = None
    draft_model: str | None = None
    drafts: bool = True  # whether the router will ask for any
