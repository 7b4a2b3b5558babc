"""The comparison as one page, with no script and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from runner.runs.compare import charts
from runner.runs.compare.entries import Entry, differing_settings
from runner.runs.compare.measures import MEASURES, RESAMPLES
from runner.runs.compare.ranking import Ranking
from runner.runs.compare.tables import costs, gap_text
from runner.runs.console import printable

PROMPT_CHARACTERS = 700


def report_html(rankings: Sequence[Ranking], entries: Sequence[Entry], notes: Sequence[str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html.jinja").render(
        rankings=rankings,
        entries=entries,
        notes=notes,
        measures=MEASURES,
        explained=[name for name in MEASURES if any(name in ranking.measures for ranking in rankings)],
        resamples=RESAMPLES,
        settings=differing_settings(entries),
        charts=charts.charts(entries),
        pens=charts.pens(entries),
        frame=charts,
        costs=costs,
        gap_text=gap_text,
        gap_bars=_gap_bars,
        shortened=_shortened,
    )
    return printable(page)


def _gap_bars(ranking: Ranking) -> list[tuple[float, ...]]:
    """For each line: zero, the interval's ends and the gap, as percentages of one axis."""
    spans = [(0.0, *line.gap.interval, line.gap.value) if line.gap else (0.0,) * 4 for line in ranking.lines]
    low, high = min(map(min, spans)), max(map(max, spans))
    return [tuple(round(5 + 90 * (value - low) / (high - low or 1), 1) for value in span) for span in spans]


def _shortened(text: str) -> str:
    """The question of a long prompt is at one of its ends."""
    half = PROMPT_CHARACTERS // 2
    return text if len(text) <= PROMPT_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
