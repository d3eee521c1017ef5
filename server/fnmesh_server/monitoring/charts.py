"""Turns a model's last minutes into the lines of small charts, which the status page draws as SVG."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fnmesh_graph.pictures.labels import short_duration
from fnmesh_server.monitoring.model_stats import PERIOD_SECONDS, Period

# The template's `viewBox` has the same size.
_WIDTH, _HEIGHT = 300, 60
_PERIODS_A_MINUTE = 60 // PERIOD_SECONDS


class Line(NamedTuple):
    name: str
    style: str  # a class of the style sheet
    latest: str
    path: str


class Chart(NamedTuple):
    title: str
    top: str  # the value at its upper edge
    minutes: int
    lines: Sequence[Line]


def of_model(history: Sequence[Period]) -> Iterator[Chart]:
    if not history:
        return
    rates, errors, medians, tails, rows = zip(*history)
    yield _chart("Requests a second", _number, {"all": ("first", rates), "failed": ("failed", errors)})
    yield _chart("Latency", short_duration, {"median": ("first", medians), "p99": ("second", tails)})
    if any(rows):
        yield _chart("Rows in a batch", _number, {"mean": ("first", rows)})


def _chart(
    title: str, show: Callable[[float], str], series: dict[str, tuple[str, Sequence[float | None]]]
) -> Chart:
    top = max((value for _, values in series.values() for value in values if value), default=0)
    # A chart grows by the minute, or a new model's lines would huddle at its right edge.
    minutes = math.ceil(max(len(values) for _, values in series.values()) / _PERIODS_A_MINUTE)
    lines = []
    for name, (style, values) in series.items():
        latest = "–" if values[-1] is None else show(values[-1])  # noqa: RUF001
        path = _path(values, top, minutes * _PERIODS_A_MINUTE) if any(values) else ""
        lines.append(Line(name, style, latest, path))
    return Chart(title, show(top) if top else "", minutes, lines)


def _path(values: Sequence[float | None], top: float, periods: int) -> str:
    """Returns a line that ends at the right edge, and has gaps where there is no value."""
    steps = []
    for index, (before, value) in enumerate(itertools.pairwise([None, *values]), periods - len(values)):
        if value is not None:
            point = f"{index * _WIDTH / (periods - 1):.1f} {_HEIGHT * (1 - value / top):.1f}"
            steps.append(f"M{point}h0" if before is None else f"L{point}")
    return "".join(steps)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 or not value else f"{value:.1f}"
