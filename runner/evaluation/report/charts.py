"""Lays out the report's training curves and its plot of gain against forgetting. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from runner.evaluation.entries import Entry
from runner.evaluation.measures.estimates import MEASURES
from runner.evaluation.verdict.ranking import Ranking
from runner.runs.race_record import RaceRecord

MAX_POINTS = 200  # of a curve
MIN_FORGETTING = 1e-4  # its axis is logarithmic
# Colours that people with the common colour deficiencies tell apart. Further runs repeat them, dashed.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c8c3a")
DASHES = ("none", "6 3", "2 3")
# The metrics that mean the same for every method, with the titles of their charts.
SHARED_CURVES = {
    "reward": "Training reward",
    "eval/reward": "Held-out reward",
    "preference_accuracy": "Preference accuracy in training",
    "eval/preference_accuracy": "Held-out preference accuracy",
    "grad_norm": "Gradient norm",
}

Tick = tuple[float, str]  # its position in pixels, and its label


@dataclass(frozen=True, kw_only=True)
class Frame:
    """The size of a chart and the margins around its plot, in pixels."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int

    def x_pixel(self, value: float, low: float, high: float) -> float:
        """Return the position of a value on a horizontal axis from `low` to `high`."""
        share = (value - low) / (high - low)
        return round(float(self.left + share * (self.width - self.left - self.right)), 1)

    def y_pixel(self, value: float, low: float, high: float) -> float:
        """Return the position of a value on a vertical axis from `low` to `high`. Pixels count from the top."""
        share = (value - low) / (high - low)
        return round(float(self.height - self.bottom - share * (self.height - self.top - self.bottom)), 1)


TRAINING_FRAME = Frame(width=340, height=180, left=46, right=12, top=8, bottom=22)
GAIN_FRAME = Frame(width=520, height=300, left=58, right=16, top=16, bottom=42)


@dataclass(frozen=True)
class LineStyle:
    """How a run's curves are drawn."""

    colour: str
    dashes: str


@dataclass(frozen=True)
class Curve:
    """One run's line in a training chart."""

    name: str
    style: LineStyle
    points: list[tuple[float, float]]  # in pixels


@dataclass(frozen=True)
class TrainingChart:
    """One metric by step, with a curve for each run that has it."""

    title: str
    curves: list[Curve]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


@dataclass(frozen=True)
class GainPoint:
    """What one setting has gained on the task, and what it has forgotten outside it."""

    name: str
    method: str
    forgetting: float
    gain: float
    has_finished: bool
    is_flagged: bool


@dataclass(frozen=True)
class Marker:
    """A point of the gain chart as it is drawn."""

    point: GainPoint
    colour: str
    x: float
    y: float


@dataclass(frozen=True)
class GainChart:
    """The plot of gain against forgetting, with a marker for each setting."""

    markers: list[Marker]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    zero: float  # the position of no gain on the vertical axis
    limit: float  # the position of retain.limit on the horizontal axis


def method_colours(entries: Sequence[Entry]) -> dict[str, str]:
    """Return a colour for each method, and for each model from elsewhere."""
    methods = dict.fromkeys(entry.method or entry.name for entry in entries)
    return {method: COLOURS[index % len(COLOURS)] for index, method in enumerate(methods)}


def line_styles(entries: Sequence[Entry], colours: Mapping[str, str]) -> dict[str, LineStyle]:
    """Return a style for each run. It has its method's colour where dashes can tell that method's runs apart."""
    methods = [entry.method or entry.name for entry in entries]
    most_runs_of_a_method = max(map(methods.count, methods), default=0)
    is_coloured_by_method = 1 < len(colours) <= len(COLOURS) and most_runs_of_a_method <= len(DASHES)

    styles = {}
    for index, (entry, method) in enumerate(zip(entries, methods, strict=True)):
        if is_coloured_by_method:
            styles[entry.name] = LineStyle(colours[method], DASHES[methods[:index].count(method)])
        else:
            repeat, colour_index = divmod(index, len(COLOURS))
            styles[entry.name] = LineStyle(COLOURS[colour_index], DASHES[repeat % len(DASHES)])
    return styles


def training_charts(entries: Sequence[Entry], styles: dict[str, LineStyle]) -> list[TrainingChart]:
    """Return a chart for each metric that a run has. Each method's loss gets its own, as their scales differ."""
    wanted = [(title, metric, list(entries)) for metric, title in SHARED_CURVES.items()]
    for method in dict.fromkeys(entry.method for entry in entries if entry.method):
        wanted.append((f"Loss: {method}", "loss", [entry for entry in entries if entry.method == method]))

    charts = []
    for title, metric, runs in wanted:
        series = {}
        for entry in runs:
            points = _read_series(entry, metric)
            if len(points):
                series[entry.name] = points
        if series:
            charts.append(_training_chart(title, series, styles))
    return charts


def _read_series(entry: Entry, metric: str) -> np.ndarray:
    """Return a metric's finite values as rows of (step, value). A long run's are the means of neighbouring steps."""
    pairs = []
    for line in entry.metrics:
        if not isinstance(line, dict):
            continue
        pair = (line.get("step"), line.get(metric))
        if all(isinstance(number, int | float) and math.isfinite(number) for number in pair):
            pairs.append(pair)

    points = np.array(pairs, float)
    if len(points) <= MAX_POINTS:
        return points
    return np.array([part.mean(0) for part in np.array_split(points, MAX_POINTS)])


def _training_chart(title: str, series: dict[str, np.ndarray], styles: dict[str, LineStyle]) -> TrainingChart:
    """Lay out the series of several runs on common axes."""
    steps, values = np.concatenate(list(series.values())).T
    last_step = max(steps.max(), 1)
    step_ticks = [tick for tick in _axis_ticks(0, last_step, min_spacing=1) if tick <= last_step]
    value_ticks = _axis_ticks(values.min(), values.max())
    x_range = (0, last_step)
    y_range = (value_ticks[0], value_ticks[-1])

    curves = []
    for name, points in series.items():
        pixels = [
            (TRAINING_FRAME.x_pixel(step, *x_range), TRAINING_FRAME.y_pixel(value, *y_range)) for step, value in points
        ]
        curves.append(Curve(name, styles[name], pixels))
    x_ticks = [(TRAINING_FRAME.x_pixel(tick, *x_range), f"{tick:g}") for tick in step_ticks]
    y_ticks = [(TRAINING_FRAME.y_pixel(tick, *y_range), f"{tick:.5g}") for tick in value_ticks]
    return TrainingChart(title, curves, x_ticks, y_ticks)


def gain_chart(ranking: Ranking, race: RaceRecord | None, colours: Mapping[str, str]) -> GainChart | None:
    """Return the plot of gain against forgetting, or None where forgetting was not measured."""
    limits = [model.retain_limit for model in ranking.models if model.retain_limit]
    if ranking.by is None or not limits:
        return None
    points = _gain_points(ranking, ranking.by, race)
    if not points:
        return None

    # The horizontal axis spans whole powers of ten.
    log_kls = [math.log10(max(point.forgetting, MIN_FORGETTING)) for point in points]
    log_limit = math.log10(max(min(limits), MIN_FORGETTING))
    first_power = math.floor(min(*log_kls, log_limit))
    last_power = math.floor(max(*log_kls, log_limit)) + 1
    x_range = (first_power, last_power)
    x_ticks = [
        (GAIN_FRAME.x_pixel(power, *x_range), f"{10.0**power:g}") for power in range(first_power, last_power + 1)
    ]

    # The vertical axis includes zero.
    gains = [point.gain for point in points]
    lowest = min(0, *gains)
    highest = max(0, *gains)
    if lowest >= -highest / 100:
        lowest = 0  # a trifling loss gets no band of its own
    gain_ticks = _axis_ticks(lowest, highest)
    y_range = (gain_ticks[0], gain_ticks[-1])
    y_ticks = [(GAIN_FRAME.y_pixel(tick, *y_range), _gain_label(tick, ranking.by)) for tick in gain_ticks]

    markers = []
    for point, log_kl in zip(points, log_kls, strict=True):
        colour = colours.get(point.method, "currentColor")
        markers.append(
            Marker(point, colour, GAIN_FRAME.x_pixel(log_kl, *x_range), GAIN_FRAME.y_pixel(point.gain, *y_range))
        )
    return GainChart(
        markers, x_ticks, y_ticks, zero=GAIN_FRAME.y_pixel(0, *y_range), limit=GAIN_FRAME.x_pixel(log_limit, *x_range)
    )


def _gain_points(ranking: Ranking, by: str, race: RaceRecord | None) -> list[GainPoint]:
    """Return a point for each setting. Gains are on the choosing prompts, which a race's stopped settings have too."""
    points = []
    if race and race.by == by:
        for lane in race.lanes:
            if lane.stopped and lane.forgetting is not None and lane.gain is not None:
                point = GainPoint(
                    lane.name, lane.method, lane.forgetting, lane.gain, has_finished=False, is_flagged=bool(lane.flag)
                )
                points.append(point)

    for contestant in ranking.contestants:
        if contestant.start and contestant.forgetting is not None:
            point = GainPoint(
                name=contestant.name,
                method=contestant.method,
                forgetting=contestant.forgetting,
                gain=contestant.choosing(by).value - contestant.start.choosing[by].value,
                has_finished=True,
                is_flagged=bool(contestant.flags),
            )
            points.append(point)
    return points


def _gain_label(gain: float, measure: str) -> str:
    """Return the label of a tick on the axis of gains. A gain in a share is given in points."""
    if not gain:
        return "0"
    if MEASURES[measure].is_share:
        gain *= 100
    return f"{gain:+.4g}"


def _axis_ticks(low: float, high: float, min_spacing: float = 0.0) -> list[float]:
    """Return about five evenly spaced axis ticks at round numbers, which cover the range from `low` to `high`."""
    if high - low < 1e-6 * max(abs(high), 1e-6):  # a constant series
        margin = abs(high) * 0.05 or 1.0
        low -= margin
        high += margin

    quarter = (high - low) / 4
    unit = 10 ** math.floor(math.log10(quarter))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= quarter)
    spacing = max(spacing, min_spacing)
    first = math.floor(low / spacing + 1e-9)
    last = math.ceil(high / spacing - 1e-9)
    return [index * spacing for index in range(first, last + 1)]
