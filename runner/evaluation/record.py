"""Records a ranking where the runs are: each run's evaluation for its model card, and a race's link to its choice."""

import os
from contextlib import suppress
from pathlib import Path

from runner.evaluation.entries import Entry
from runner.evaluation.measures.estimates import HABIT_MEASURES, MEASURES
from runner.evaluation.options import RankingOptions
from runner.evaluation.verdict.contestants import NET_GAIN, RankedModel
from runner.evaluation.verdict.ranking import rank
from runner.publishing.card.readme import update_model_card
from runner.runs.evaluation import Evaluation, write_evaluation
from runner.runs.folder import RunFolder

BEST = "best"  # the name of the link in a race's folder


def rank_against_start(entry: Entry, retain_limit: float | None) -> RankedModel:
    """Rank a scored run alone, and return its `RankedModel`, with its measures and flags against its start."""
    (ranking,) = rank([entry], RankingOptions(retain_limit=retain_limit))
    return ranking.contestants[0].models[0]


def record_evaluation(entry: Entry, retain_limit: float | None) -> None:
    """Write how a run's answers compare with its start's into the run folder and the model card.

    Do nothing if the run is unfinished or has no scored answers, or if its folder cannot be written.
    """
    if not (entry.status == "finished" and entry.scores and entry.scores.questions):
        return
    (ranking,) = rank([entry], RankingOptions(retain_limit=retain_limit))
    model = ranking.contestants[0].models[0]
    measure = model.answer_measure
    gain = model.gain
    if not (model.start and measure and gain):
        return

    names = (measure, *HABIT_MEASURES)
    evaluation = Evaluation(
        measure=measure,
        prompts=len(model.per_prompt[measure]),
        before={name: model.start.measures[name].value for name in names},
        after={name: model.measures[name].value for name in names},
        titles={name: MEASURES[name].title for name in names},
        formats={name: MEASURES[name].format_spec for name in names},
        gain=[gain.value, *gain.interval],
        net_gain=model.measures[NET_GAIN].value,
        forgetting=model.forgetting,
        retain_limit=model.retain_limit,
        flag=model.flag,
        trained_on_rows=ranking.trained_on_rows,
    )
    with suppress(OSError, UnicodeError):  # a folder or a card of someone else's can still be compared
        write_evaluation(entry.folder, evaluation)
        update_model_card(entry.folder)


def create_best_link(folder: Path, choice: RankedModel | None) -> str:
    """Symlink `best` to the chosen run, if any, and return a sentence that reports the link or why there is none."""
    link = folder / BEST
    if choice is None or choice.entry is None:
        return f"The race chose none of its runs, so there is no {link}."
    target = os.path.relpath(choice.entry.path, folder)
    try:
        link.symlink_to(target, target_is_directory=True)
    except OSError as error:
        return f"The race's choice is {choice.entry.path}. {link} cannot link to it: {error.strerror}."
    return f"The race's choice: {link} -> {target}"


def remove_best_link(folder: Path) -> None:
    """Remove the `best` symlink if an earlier race made it. Keep a link that the user pointed elsewhere."""
    link = folder / BEST
    if not link.is_symlink():
        return
    target = link.readlink()
    is_inside = not target.is_absolute() and ".." not in target.parts
    # The link leads to a job, or to one of a job's checkpoints.
    is_job = any(RunFolder(folder / path).config_file.is_file() for path in (target, target.parent.parent))
    if is_inside and (is_job or not link.exists()):
        link.unlink()


def stale_link_notes(folder: Path, choice: RankedModel | None) -> list[str]:
    """Return a list with one note if the `best` symlink does not point to `choice`, and otherwise an empty list."""
    link = folder / BEST
    if not link.is_symlink():
        return []
    if choice and choice.entry and link.resolve() == choice.entry.path:
        return []
    chosen = choice.name if choice else "the start"
    return [f"{link} links to {link.readlink()}, and this ranking chooses {chosen}. Repeat the race to move the link."]
