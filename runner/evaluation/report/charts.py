"""The geometry of the report's charts, which the template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from runner.evaluation.entries import Entry

WIDTH, HEIGHT = 340, 180
LEFT, RIGHT, TOP, BOTTOM = 46, 12, 8, 22
MAX_POINTS = 200
# Colours that people with the common colour deficiencies tell apart. Further runs repeat them, dashed.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c8c3a")
DASHES = ("none", "6 3", "2 3")
# Those that mean the same for every method.
SHARED_CURVES = {
    "reward": "Training reward",
    "eval/reward": "Held-out reward",
    "preference_accuracy": "Preference accuracy in training",
    "eval/preference_accuracy": "Held-out preference accuracy",
    "grad_norm": "Gradient norm",
}


@dataclass(frozen=True)
class LineStyle:
    colour: str
    dashes: str


@dataclass(frozen=True)
class Curve:
    name: str
    style: LineStyle
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _method(entry: Entry) -> str:
    return entry.run.method.name if entry.run else entry.name


def method_colours(entries: Sequence[Entry]) -> dict[str, str]:
    return {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(dict.fromkeys(map(_method, entries)))}


def line_styles(entries: Sequence[Entry], colours: Mapping[str, str]) -> dict[str, LineStyle]:
    """A run has its method's colour, where dashes are enough to tell that method's runs apart."""
    methods, count = list(map(_method, entries)), len(COLOURS)
    if 1 < len(colours) <= count and max(map(methods.count, methods), default=0) <= len(DASHES):
        return {
            entry.name: LineStyle(colours[method], DASHES[methods[:i].count(method)])
            for i, (entry, method) in enumerate(zip(entries, methods, strict=True))
        }
    return {
        entry.name: LineStyle(COLOURS[i % count], DASHES[i // count % len(DASHES)]) for i, entry in enumerate(entries)
    }


def charts(entries: Sequence[Entry], styles: dict[str, LineStyle]) -> list[Chart]:
    """The report's training curves. Losses get a chart for each method, because they are on different scales."""
    methods = dict.fromkeys(entry.run.method.name for entry in entries if entry.run)
    wanted = [(title, key, list(entries)) for key, title in SHARED_CURVES.items()]
    for method in methods:
        own = [entry for entry in entries if entry.run and entry.run.method.name == method]
        wanted.append((f"Loss: {method}", "loss", own))
    drawn = []
    for title, key, members in wanted:
        series = {entry.name: points for entry in members if len(points := _series(entry, key))}
        if series:
            drawn.append(_chart(title, series, styles))
    return drawn


def _series(entry: Entry, key: str) -> np.ndarray:
    """(step, value) rows; a long run's are the means of neighbouring steps."""
    pairs = [(line.get("step"), line.get(key)) for line in entry.metrics if isinstance(line, dict)]
    points = np.array([p for p in pairs if all(isinstance(v, int | float) and math.isfinite(v) for v in p)], float)
    if len(points) <= MAX_POINTS:
        return points
    return np.array([part.mean(0) for part in np.array_split(points, MAX_POINTS)])


def ticks(low: float, high: float, smallest_step: float = 0.0) -> list[float]:
    """Round numbers, from one at or below `low` to one at or above `high`."""
    if high - low < 1e-6 * max(abs(high), 1e-6):
        margin = abs(high) * 0.05 or 1.0
        low, high = low - margin, high + margin
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = max(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= (high - low) / 4), smallest_step)
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _chart(title: str, series: dict[str, np.ndarray], styles: dict[str, LineStyle]) -> Chart:
    every = np.concatenate(list(series.values()))
    last = max(every[:, 0].max(), 1)
    xs, ys = [tick for tick in ticks(0, last, 1) if tick <= last], ticks(every[:, 1].min(), every[:, 1].max())

    def x(value: float) -> float:
        return round(float(LEFT + value / last * (WIDTH - LEFT - RIGHT)), 1)

    def y(value: float) -> float:
        return round(float(HEIGHT - BOTTOM - (value - ys[0]) / (ys[-1] - ys[0]) * (HEIGHT - TOP - BOTTOM)), 1)

    curves = [Curve(name, styles[name], [(x(a), y(b)) for a, b in points]) for name, points in series.items()]
    return Chart(title, curves, [(x(tick), f"{tick:g}") for tick in xs], [(y(tick), f"{tick:.5g}") for tick in ys])
