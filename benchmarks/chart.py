"""One model's comparisons as an SVG picture: a panel for each kind of weights, in shares of the physical limit."""

from collections.abc import Iterator
from html import escape
from itertools import groupby
from statistics import median

from checkpoints import TITLES
from results import WEIGHTS, Comparison, figure

_PANEL, _LABELS, _LIMIT = 310, 62, 170  # widths: of a panel, its workloads' names, and a bar at the limit
_TOP, _ROW, _BAR = 84, 44, 15
_OURS, _PEER = "#1f6fb2", "#a0a6ad"


def svg(comparisons: list[Comparison]) -> str:
    panels = [list(rows) for _, rows in groupby(comparisons, lambda row: row.weights)]
    width, height = _PANEL * max(len(panels), 3), _TOP + _ROW * max(map(len, panels)) + 16
    title = f"New tokens a second: {TITLES[comparisons[0].model]} on {comparisons[0].machine}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="12" y="24" font-size="15">{escape(title)}</text>',
        f'<text x="12" y="44"><tspan fill="{_OURS}">■</tspan> Shardline <tspan dx="8" fill="{_PEER}">■</tspan> '
        'llama.cpp <tspan dx="8">┊</tspan> the physical limit</text>',
    ]
    for index, rows in enumerate(panels):
        parts += [f'<g transform="translate({index * _PANEL + 12})">', *_panel(rows), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(rows: list[Comparison]) -> Iterator[str]:
    name = f"{WEIGHTS[rows[0].weights]} beside {rows[0].peer_format}"
    yield f'<text x="{_LABELS}" y="{_TOP - 12}" font-weight="bold">{escape(name)}</text>'
    yield f'<path d="M{_LABELS + _LIMIT} {_TOP - 4}v{_ROW * len(rows)}" stroke="#888" stroke-dasharray="2 3"/>'
    for index, row in enumerate(rows):
        top = _TOP + index * _ROW
        yield f'<text y="{top + 12}">{escape(row.workload)}</text>'
        yield f'<text y="{top + 28}" font-weight="bold" fill="{_OURS}">{row.ratio:.2f}x</text>'
        for y, rounds, colour in ((top, row.ours, _OURS), (top + _BAR + 1, row.peer, _PEER)):
            length = _LIMIT * row.share(rounds)
            yield f'<rect x="{_LABELS}" y="{y}" width="{length:.1f}" height="{_BAR}" fill="{colour}"/>'
            yield f'<text x="{_LABELS + length + 4:.1f}" y="{y + 12}">{figure(median(rounds))}</text>'
