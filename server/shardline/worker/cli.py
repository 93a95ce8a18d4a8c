"""The shard's command line. Only the launcher uses it, and `shardline --help` documents the flags."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from loguru import logger

from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.worker.report import Reporter
from shardline.worker.service import serve

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def shard(
    context: typer.Context,
    socket: Annotated[Path, typer.Option()],
    model_id: Annotated[str, typer.Option()],
    revision: str | None = None,
    base_model: str | None = None,
    huggingface_hub_cache: Path | None = None,
    tokenizer: str | None = None,
    tokenizer_config_path: Path | None = None,
    processor: str | None = None,
    chat_template: str | None = None,
    trust_remote_code: bool = False,
    hf_overrides: str | None = None,
    rope_scaling: str | None = None,
    rope_factor: float | None = None,
    device: str | None = None,
    dtype: str | None = None,
    disable_custom_kernels: bool = False,
    cpu_level: str | None = None,
    cpu_threads: int | None = None,
    quantize: str | None = None,
    quantize_vision: Literal["int8", "int4"] | None = None,
    draft_model: str | None = None,
    drafts: bool = True,
    kv_cache_dtype: str | None = None,
    cuda_memory_fraction: float | None = None,
    cuda_graphs: str | None = None,
    deterministic: bool = False,
) -> None:
    reporter: Reporter = context.obj
    logger.remove()
    logger.add(lambda line: reporter.log(line.record["level"].name, line.record["message"]))
    checkpoint = CheckpointOptions(
        model_id=model_id,
        revision=revision,
        base_model=base_model,
        hub_cache=huggingface_hub_cache,
        tokenizer=tokenizer,
        tokenizer_config=tokenizer_config_path,
        processor=processor,
        chat_template=chat_template,
        trust_remote_code=trust_remote_code,
        overrides=hf_overrides,
        rope_scaling=rope_scaling,
        rope_factor=rope_factor,
        quantize=quantize,
        quantize_vision=quantize_vision,
        draft_model=draft_model,
        drafts=drafts,
    )
    placement = DeviceOptions(
        device=device,
        dtype=dtype,
        disable_custom_kernels=disable_custom_kernels,
        cpu_level=cpu_level,
        cpu_threads=cpu_threads,
        kv_cache_dtype=kv_cache_dtype,
        cuda_memory_fraction=cuda_memory_fraction,
        cuda_graphs=None if cuda_graphs is None else tuple(filter(None, map(int, cuda_graphs.split(",")))),
        deterministic=deterministic,
    )
    serve(socket, checkpoint, placement, reporter)
