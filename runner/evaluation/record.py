"""Keeps with each finished run how its answers compare with its start's, for its model card."""

from contextlib import suppress

from runner.evaluation.entries import Entry
from runner.evaluation.measures.estimates import HABITS, MEASURES
from runner.evaluation.options import Rules
from runner.evaluation.verdict.contestants import NET_GAIN, Line
from runner.evaluation.verdict.ranking import rank
from runner.publishing.card.readme import update_model_card
from runner.runs.evaluation import Evaluation, write_evaluation


def line_alone(entry: Entry, retain_limit: float | None) -> Line:
    """Return a scored run as it stands against its start alone, whatever it was compared with."""
    (ranking,) = rank([entry], Rules(retain_limit=retain_limit))
    return ranking.contestants[0].lines[0]


def record_evaluation(entry: Entry, retain_limit: float | None) -> None:
    if not (entry.status == "finished" and entry.scores and entry.scores.questions):
        return
    line = line_alone(entry, retain_limit)
    if not (line.start and (name := line.answer_measure) and (gain := line.gain)):
        return
    start = line.start.measures
    evaluation = Evaluation(
        measure=name,
        prompts=len(line.per_prompt[name]),
        before={key: start[key].value for key in (name, *HABITS)},
        after={key: line.measures[key].value for key in (name, *HABITS)},
        titles={key: MEASURES[key].title for key in (name, *HABITS)},
        formats={key: MEASURES[key].format_spec for key in (name, *HABITS)},
        gain=[gain.value, *gain.interval],
        net_gain=line.measures[NET_GAIN].value,
        forgetting=line.forgetting,
        retain_limit=line.retain_limit,
        flag=line.flag,
    )
    with suppress(OSError, UnicodeError):  # a folder or a card of someone else's can still be compared
        write_evaluation(entry.folder, evaluation)
        update_model_card(entry.folder)
