"""Plots a sweep: throughput and two latencies, each against the number of clients."""

import io
import math
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shardline.bench.stats import Latency, Level


def sweep_figure(title: str, levels: Sequence[Level]) -> Figure:
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    # The title is the server's text. XML cannot hold control characters, and a `$` must not start a formula.
    figure.suptitle("".join(filter(str.isprintable, title)), parse_math=False)
    throughput, first_token, token_gap = figure.subplots(1, 3)
    throughput.plot([level.tokens_per_second for level in levels], marker="o")
    throughput.set_title("Generated tokens per second")
    _plot_latency(first_token, "Time to first token, ms", [level.first_token_ms for level in levels])
    _plot_latency(token_gap, "Inter-token latency, ms", [level.token_gap_ms for level in levels])
    for axes in figure.axes:
        axes.set_xticks(range(len(levels)), [str(level.concurrency) for level in levels])
        axes.update_datalim([(0, 0)])
        axes.autoscale_view()
        axes.set(xlabel="clients", xlim=(-0.5, len(levels) - 0.5), ylim=(0, None))
        axes.grid(axis="y", alpha=0.4)
    return figure


def _plot_latency(axes: Axes, title: str, latencies: Sequence[Latency | None]) -> None:
    axes.plot([latency.p50 if latency else math.nan for latency in latencies], marker="o", label="p50")
    axes.plot([latency.p99 if latency else math.nan for latency in latencies], marker="o", label="p99")
    axes.set_title(title)
    axes.legend()


def to_svg(figure: Figure) -> str:
    """Text stays text, drawn in the viewer's fonts. The same figure gives the same bytes."""
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardline"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
