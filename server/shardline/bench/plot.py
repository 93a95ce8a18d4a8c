"""The figures as an SVG picture: throughput and two latencies, each over the number of clients."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from shardline.bench.figures import Latency, Level

_PANEL, _HEIGHT = 330, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 310, 70, 270  # of a panel's axes
_COLOURS = ("#1f6fb2", "#d9730d")

Lines = dict[str, list[float | None]]


def svg(title: str, levels: Sequence[Level]) -> str:
    panels: dict[str, Lines] = {
        "New tokens a second": {"": [level.tokens_per_second for level in levels]},
        "First token, ms": _percentiles([level.first_token_ms for level in levels]),
        "Token gap, ms": _percentiles([level.token_gap_ms for level in levels]),
    }
    width, clients = _PANEL * len(panels), [level.concurrency for level in levels]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}" viewBox="0 0 {width} {_HEIGHT}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="{width}" height="{_HEIGHT}" fill="white"/>',
        _text(width / 2, 24, title, 'text-anchor="middle" font-size="15"'),
    ]
    for index, (name, lines) in enumerate(panels.items()):
        parts += [f'<g transform="translate({index * _PANEL})">', *_panel(name, clients, lines), "</g>"]
    return "\n".join([*parts, "</svg>"])


def _percentiles(latencies: Sequence[Latency | None]) -> Lines:
    return {
        "p50": [latency.p50 if latency else None for latency in latencies],
        "p99": [latency.p99 if latency else None for latency in latencies],
    }


def _panel(name: str, clients: Sequence[int], lines: Lines) -> Iterator[str]:
    ticks = _ticks(max((value for values in lines.values() for value in values if value), default=1))
    xs = [_LEFT + (_RIGHT - _LEFT) * (index + 0.5) / len(clients) for index in range(len(clients))]

    def height(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * value / ticks[-1]

    yield _text(_LEFT, _TOP - 14, name, 'font-weight="bold"')
    for tick in ticks:
        yield f'<path d="M{_LEFT} {height(tick):.1f}H{_RIGHT}" stroke="#ddd"/>'
        yield _text(_LEFT - 6, height(tick) + 4, f"{tick:,g}", 'text-anchor="end"')
    for x, count in zip(xs, clients, strict=True):
        yield _text(x, _BOTTOM + 18, str(count), 'text-anchor="middle"')
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, "clients", 'text-anchor="middle"')
    for index, ((label, values), colour) in enumerate(zip(lines.items(), _COLOURS, strict=False)):
        points = [(x, height(value)) for x, value in zip(xs, values, strict=True) if value is not None]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points)
        yield _text(_RIGHT - 58 + 34 * index, _TOP - 14, label, f'fill="{colour}"')


def _ticks(highest: float) -> list[float]:
    """Up to six round numbers, from zero to `highest` or just above."""
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _text(x: float, y: float, text: str, attributes: str) -> str:
    printable = "".join(filter(str.isprintable, text))  # XML has no way to write control characters
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(printable)}</text>'
