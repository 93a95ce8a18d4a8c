"""The results as a text table."""

from shardline.bench.stats import Latency, Level

HEADING = (
    f"{'':29}{'first token, ms':>20}{'token gap, ms':>20}{'request, ms':>20}\n"
    f"{'clients':>7}{'tokens/s':>10}{'requests/s':>12}" + f"{'p50':>11}{'p99':>9}" * 3
)


def row(level: Level) -> str:
    rates = f"{level.concurrency:7}{level.tokens_per_second:10.1f}{level.requests_per_second:12.2f}"
    return rates + "".join(map(_cells, (level.first_token_ms, level.token_gap_ms, level.request_ms)))


def _cells(latency: Latency | None) -> str:
    return f"{'-':>11}{'-':>9}" if latency is None else f"{latency.p50:11.1f}{latency.p99:9.1f}"
