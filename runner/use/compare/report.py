"""The comparison as one page, with no script and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from runner.core.console import printable
from runner.runs.race_record import RaceRecord
from runner.use.compare import charts, gain_chart
from runner.use.compare.benchmarks import Benchmarks
from runner.use.compare.entries import Entry, differing_settings
from runner.use.compare.measures import MEASURES, RESAMPLES
from runner.use.compare.ranking import Ranking
from runner.use.compare.tables import costs, finalists_table, finalists_title, gap_text

PROMPT_CHARACTERS = 700


def report_html(
    rankings: Sequence[Ranking],
    entries: Sequence[Entry],
    benchmarks: Benchmarks,
    race: RaceRecord | None,
    notes: Sequence[str],
) -> str:
    colours, count = charts.method_colours(entries), len(entries)
    entries = [entry for entry in entries if not (race and entry.status == "stopped")]  # the race's table has those
    styles = charts.line_styles(entries, colours)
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
        count=count,
        race=race,
        benchmarks=benchmarks,
        charts=charts.charts(entries, styles),
        line_styles=styles,
        colours=colours,
        gain_charts=[gain_chart.gain_chart(ranking, race, colours) for ranking in rankings],
        gain_frame=gain_chart,
        finalists_table=finalists_table,
        finalists_title=finalists_title,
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
