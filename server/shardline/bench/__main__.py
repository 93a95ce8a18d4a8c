"""The command line, which the launcher hands over to."""

import asyncio
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm

from shardline.bench import plot, table
from shardline.bench.stats import Level
from shardline.bench.sweep import Workload, sweep
from shardline.bench.target import Target
from shardline.errors import Problem

# Above this share of a core, the client's own delays show in the results.
_BUSY_CLIENT = 0.8

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def bench(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://localhost:3000")],
    concurrency: Annotated[str, typer.Option(metavar="LIST", help="The numbers of clients to try")] = "1,2,4,8,16,32",
    rounds: Annotated[int, typer.Option(min=1, help="Requests that each client sends, one after another")] = 4,
    prompt_words: Annotated[int, typer.Option(min=1, help="Random words in each prompt")] = 128,
    shared_words: Annotated[int, typer.Option(min=0, help="Words before those, the same in a level's prompts")] = 0,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens to ask for")] = 64,
    ignore_eos: Annotated[bool, typer.Option(help="Send ignore_eos, so that every answer has its full length")] = True,
    chat: Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions, not /v1/completions")] = False,
    model: Annotated[str | None, typer.Option(help="A model or adapter; by default the first of /v1/models")] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="Sent as a bearer token")] = None,
    timeout: Annotated[float, typer.Option(min=0.001, metavar="SECONDS", help="For the server's next byte")] = 600,
    seed: Annotated[int | None, typer.Option(help="Repeat a run's prompts, which the server may have cached")] = None,
    output: Annotated[Path, typer.Option(metavar="STEM", help="Writes STEM.json and STEM.svg")] = Path("bench"),
) -> None:
    """Measure an OpenAI-compatible server's throughput and latencies at each number of concurrent clients."""
    workload = Workload(_counts(concurrency), rounds, prompt_words, shared_words, new_tokens, ignore_eos, chat, seed)
    try:
        if not output.parent.is_dir():
            raise Problem(f"There is no folder {output.parent}", "Make it, or choose another --output")
        asyncio.run(_measure(Target(url, api_key, timeout), model, workload, output))
    except Problem as problem:
        typer.echo(f"Error: {problem}", err=True)
        raise typer.Exit(1) from None


def _counts(text: str) -> tuple[int, ...]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise typer.BadParameter("must be a comma list of positive numbers, such as 1,4,16", param_hint="--concurrency")
    return tuple(sorted(set(map(int, words))))


async def _measure(target: Target, model: str | None, workload: Workload, output: Path) -> None:
    """Saves after each level, so that a sweep that fails or is interrupted keeps what it has measured."""
    model = model or await target.first_model()
    levels: list[Level] = []
    with tqdm(total=sum(workload.concurrency) * workload.rounds, unit="request", leave=False, disable=None) as bar:
        async for level in sweep(target, model, workload, bar.update):
            if not levels:
                bar.write(table.HEADING)
            levels.append(level)
            bar.write(table.row(level))
            sys.stdout.flush()
            for warning in _warnings(level, workload):
                bar.write(f"Warning: {warning}.", file=sys.stderr)
            results = {"url": target.name, "model": model, "workload": asdict(workload)}
            _save(Path(f"{output}.json"), json.dumps(results | {"levels": list(map(asdict, levels))}, indent=2))
            _save(Path(f"{output}.svg"), plot.to_svg(plot.sweep_figure(model, levels)).rstrip())
    print(f"Wrote {output}.json and {output}.svg")


def _warnings(level: Level, workload: Workload) -> list[str]:
    mean = level.new_tokens / level.requests
    warnings = {
        "the server reports no usage, so each streamed event counts as a token": level.prompt_tokens is None,
        f"answers have {mean:.1f} tokens on average, not {workload.new_tokens}": mean != workload.new_tokens,
        f"this client took {level.client_cpu:.0%} of a core, and may be the limit": level.client_cpu > _BUSY_CLIENT,
    }
    return [warning for warning, applies in warnings.items() if applies]


def _save(path: Path, text: str) -> None:
    try:
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise Problem(f"Cannot write {path}: {error.strerror}", "Choose another --output") from error


if __name__ == "__main__":
    app(prog_name="shardline bench")
