"""Charts one model's comparisons: a panel for each weight format, with bars as shares of the roofline."""

from itertools import groupby
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from checkpoints import TITLES
from results import WEIGHTS, Comparison, three_digits
from shardline.bench.plot import to_svg

_BAR = 0.38


def svg(comparisons: list[Comparison]) -> str:
    panels = [list(rows) for _, rows in groupby(comparisons, lambda row: row.weights)]
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    figure.suptitle(f"Generated tokens per second: {TITLES[comparisons[0].model]} on {comparisons[0].machine}")
    for axes, rows in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        _panel(axes, rows)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return to_svg(figure)


def _panel(axes: Axes, rows: list[Comparison]) -> None:
    sides = (
        ("Shardline", "#1f6fb2", -_BAR / 2, [row.ours for row in rows]),
        ("The faster of llama.cpp and OpenVINO GenAI", "#a0a6ad", _BAR / 2, [row.faster_peer for row in rows]),
    )
    for name, colour, offset, rounds in sides:
        shares = [row.share(speeds) for row, speeds in zip(rows, rounds, strict=True)]
        bars = axes.barh([index + offset for index in range(len(rows))], shares, _BAR, color=colour, label=name)
        axes.bar_label(bars, [three_digits(median(speeds)) for speeds in rounds], padding=3)
    axes.axvline(1, color="#888", linestyle=":")
    axes.set_title(WEIGHTS[rows[0].weights])
    axes.set_yticks(range(len(rows)), [f"{row.workload}\n{row.ratio:.2f}x" for row in rows])
    axes.set_xticks([0, 0.5, 1], ["0", "50%", "roofline"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
