"""The report's plot of gain against drift: what each setting has won, and how far its model has moved for that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from runner.runs.race_record import RaceRecord
from runner.use.compare.charts import ticks
from runner.use.compare.measures import MEASURES
from runner.use.compare.ranking import Ranking

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 58, 16, 16, 42
LEAST_DRIFT = 1e-3  # the axis is logarithmic


@dataclass(frozen=True)
class Mark:
    name: str
    colour: str
    x: float
    y: float
    has_finished: bool
    is_flagged: bool


@dataclass(frozen=True)
class GainChart:
    marks: list[Mark]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    zero: float


def gain_chart(ranking: Ranking, race: RaceRecord | None, colours: Mapping[str, str]) -> GainChart | None:
    """On the choosing prompts, which a race's stopped settings have too. None where the rows give no drift."""
    if (by := ranking.by) is None:
        return None
    points = [
        (f"{lane.method} {lane.label}", lane.method, lane.drift, lane.gain, False, lane.flag)
        for lane in (race.lanes if race and race.by == by else ())
        if lane.stopped and lane.drift is not None and lane.gain is not None
    ]
    for each in ranking.contestants:
        if each.start and "drift" in each.lines[0].choosing:
            gain = each.choosing(by).value - each.start.choosing[by].value
            points.append((each.name, each.method, each.choosing("drift").value, gain, True, each.flag))
    if len(points) < 2:
        return None
    logs = [math.log10(max(point[2], LEAST_DRIFT)) for point in points]
    left, right = math.floor(min(logs)), math.floor(max(logs)) + 1
    ys = ticks(min(0, *(point[3] for point in points)), max(0, *(point[3] for point in points)))

    def x(value: float) -> float:
        return round(LEFT + (value - left) / (right - left) * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - (value - ys[0]) / (ys[-1] - ys[0]) * (HEIGHT - TOP - BOTTOM), 1)

    marks = [
        Mark(name, colours.get(method, "currentColor"), x(log), y(gain), finished, bool(flag))
        for (name, method, _, gain, finished, flag), log in zip(points, logs, strict=True)
    ]
    scale = 100 if MEASURES[by].is_share else 1
    x_ticks = [(x(power), f"{10.0**power:g}") for power in range(left, right + 1)]
    return GainChart(marks, x_ticks, [(y(tick), f"{tick * scale:+.4g}" if tick else "0") for tick in ys], y(0))
