"""The comparison as one page, with no script and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from runner.core.console import printable
from runner.evaluation.answers.benchmarks import Benchmarks
from runner.evaluation.entries import Entry, differing_settings
from runner.evaluation.measures.estimates import HABITS, MEASURES, OF_ANSWERS, OF_LOG_PROBS, RESAMPLES
from runner.evaluation.report import charts, gain_chart
from runner.evaluation.report.data_notes import merge_data_notes
from runner.evaluation.report.tables import finalists_table, finalists_title, run_tables
from runner.evaluation.verdict.ranking import Ranking
from runner.runs.race_record import RaceRecord

PROMPT_CHARACTERS = 700
SHOWN = (*OF_ANSWERS, *HABITS, *OF_LOG_PROBS)


def report_html(
    rankings: Sequence[Ranking],
    entries: Sequence[Entry],
    benchmarks: Benchmarks,
    race: RaceRecord | None,
    notes: Sequence[str],
    answers: int,
) -> str:
    """`answers` is the number of held-out prompts whose answers the page shows."""
    data_notes = merge_data_notes({entry.name: entry.data_notes for entry in entries})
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
        data_notes=list(data_notes.values()),
        measures=MEASURES,
        explained=[name for name in SHOWN if any(name in ranking.measures for ranking in rankings)],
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
        run_tables=run_tables,
        shown_prompts=[_most_changed_prompts(ranking, answers) for ranking in rankings],
        shows_answers=answers > 0,
        shortened=_shortened,
    )
    return printable(page)


def _most_changed_prompts(ranking: Ranking, count: int) -> list[str]:
    """Return the prompts on which the first contestant gained most and lost most, in turn."""
    line, prompts = ranking.contestants[0].lines[0], list(ranking.questions)
    if not (line.start and (name := line.answer_measure)):
        return prompts[:count]
    own, start = line.per_prompt[name], line.start.per_prompt[name]
    by_gain = sorted((prompt for prompt in prompts if prompt in own), key=lambda prompt: start[prompt] - own[prompt])
    from_both_ends = [prompt for pair in zip(by_gain, reversed(by_gain), strict=True) for prompt in pair]
    return list(dict.fromkeys(from_both_ends))[:count]


def _shortened(text: str) -> str:
    """The question of a long prompt is at one of its ends."""
    half = PROMPT_CHARACTERS // 2
    return text if len(text) <= PROMPT_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
