"""The report's plot of gain against forgetting: what each setting has won, and what that has cost elsewhere."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from runner.evaluation.measures.estimates import MEASURES
from runner.evaluation.report.charts import ticks
from runner.evaluation.verdict.ranking import Ranking
from runner.runs.race_record import RaceRecord

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 58, 16, 16, 42
LEAST_FORGETTING = 1e-4  # the axis is logarithmic


class Point(NamedTuple):
    name: str
    method: str
    forgetting: float
    gain: float
    has_finished: bool
    is_flagged: bool


@dataclass(frozen=True)
class Mark:
    point: Point
    colour: str
    x: float
    y: float


@dataclass(frozen=True)
class GainChart:
    marks: list[Mark]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    zero: float
    limit: float  # the place of retain.limit on the horizontal axis


def _points(ranking: Ranking, by: str, race: RaceRecord | None) -> list[Point]:
    points = []
    if race and race.by == by:
        for lane in race.lanes:
            if lane.stopped and lane.forgetting is not None and lane.gain is not None:
                points.append(Point(lane.name, lane.method, lane.forgetting, lane.gain, False, bool(lane.flag)))
    for each in ranking.contestants:
        if each.start and each.forgetting is not None:
            gain = each.choosing(by).value - each.start.choosing[by].value
            points.append(Point(each.name, each.method, each.forgetting, gain, True, bool(each.flags)))
    return points


def gain_chart(ranking: Ranking, race: RaceRecord | None, colours: Mapping[str, str]) -> GainChart | None:
    """On the choosing prompts, which a race's stopped settings have too. None where forgetting was not measured."""
    limits = [line.retain_limit for line in ranking.lines if line.retain_limit]
    if (by := ranking.by) is None or not limits or not (points := _points(ranking, by, race)):
        return None
    *logs, limit = (math.log10(max(kl, LEAST_FORGETTING)) for kl in [*(p.forgetting for p in points), min(limits)])
    left, right = math.floor(min(*logs, limit)), math.floor(max(*logs, limit)) + 1
    lowest, highest = min(0, *(point.gain for point in points)), max(0, *(point.gain for point in points))
    ys = ticks(lowest if lowest < -highest / 100 else 0, highest)  # a trifling loss gets no band of its own

    def x(value: float) -> float:
        return round(LEFT + (value - left) / (right - left) * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - (value - ys[0]) / (ys[-1] - ys[0]) * (HEIGHT - TOP - BOTTOM), 1)

    marks = [
        Mark(point, colours.get(point.method, "currentColor"), x(log), y(point.gain))
        for point, log in zip(points, logs, strict=True)
    ]
    scale = 100 if MEASURES[by].is_share else 1
    x_ticks = [(x(power), f"{10.0**power:g}") for power in range(left, right + 1)]
    y_ticks = [(y(tick), f"{tick * scale:+.4g}" if tick else "0") for tick in ys]
    return GainChart(marks, x_ticks, y_ticks, y(0), x(limit))
