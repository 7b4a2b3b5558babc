"""Orders the runs that share held-out rows."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.core.errors import Refusal
from runner.methods.online import OnlineMethod
from runner.use.compare.contestants import Contestant, Line, contestants_of, halves, measure_all
from runner.use.compare.entries import Entry
from runner.use.compare.flags import damage
from runner.use.compare.measures import MEASURES, compares_across_prompts, shortfall
from runner.use.compare.options import RANKINGS
from runner.use.compare.scores import ModelScores, RunScores
from runner.use.compare.verdict import Verdict, decide

TUNED_NAME = re.compile(r"instruct|chat|[-_](it|sft|dpo)\b|^final$", re.IGNORECASE)


@dataclass
class Ranking:
    title: str
    by: str | None  # None: the rows have nothing to measure
    lines: list[Line]
    prompts: dict[str, str]
    rows: int
    contestants: list[Contestant]  # in the order of the choosing prompts
    halves: tuple[int, int]  # how many prompts there are to choose on, and to report on
    verdict: Verdict | None
    notes: list[str]

    @property
    def measures(self) -> list[str]:
        return [name for name in MEASURES if any(name in line.measures for line in self.lines)]


Scored = tuple[Entry, RunScores]


def rank(entries: Sequence[Entry], by: str | None, *, allow_flagged: bool = False) -> list[Ranking]:
    """One ranking for each set of runs that can be compared."""
    groups: list[tuple[set[str], list[Scored]]] = []
    for entry, scores in ((entry, entry.scores) for entry in entries if entry.scores):
        own = set(scores.trained.rows)
        for shared, members in groups:
            is_same_kind = (members[0][1].start is None) == (scores.start is None)
            is_edited = any(_was_edited_between(entry, other) for other, _ in members)
            if is_same_kind and not is_edited and 2 * len(shared & own) >= min(len(shared), len(own)):
                shared &= own
                members.append((entry, scores))
                break
        else:
            groups.append((own, [(entry, scores)]))
    unscored = [entry for entry in entries if not entry.scores]
    rankings = [_ranking(sorted(shared), members, by, unscored, allow_flagged) for shared, members in groups]
    if by and rankings and all(ranking.by != by for ranking in rankings):
        options = dict.fromkeys(name for ranking in rankings for name in ranking.measures if name in RANKINGS)
        raise Refusal(f"{by} cannot be measured on these rows. They have: {', '.join(options) or 'nothing'}.")
    kinds = [members[0][1].start is None for _, members in groups]
    was_edited = any(_was_edited_between(a[0][0], b[0][0]) for _, a in groups for _, b in groups)
    cause = "The data was edited between these runs" if was_edited else "The runs had different evaluation data"
    for ranking, kind in zip(rankings, kinds, strict=True):
        if kinds.count(kind) > 1:
            ranking.notes.insert(
                0,
                f"{cause}, so they are ranked apart, and numbers cannot be compared between the tables. "
                "--data FILE scores all on the same rows.",
            )
    return rankings


def _was_edited_between(one: Entry, other: Entry) -> bool:
    """They name the same data, and read different data."""
    if not (one.config and other.config and one.sources and other.sources) or one.sources == other.sources:
        return False
    first, second = ((data.sources, data.eval_source, data.streaming) for data in (one.config.data, other.config.data))
    return first == second


def _ranking(
    keys: list[str], members: list[Scored], wanted: str | None, unscored: list[Entry], allow_flagged: bool
) -> Ranking:
    first = members[0][1]
    rows = [first.trained.rows[key] for key in keys]
    runs, starts = _lines(members, keys)
    choosing, reporting = halves(runs[0], keys)
    kind = {"is_reward_model": first.start is None, "across": compares_across_prompts(rows)}
    measured = (measure_all(runs + starts, part, **kind) for part in (keys, choosing, reporting))
    for line, whole, chosen, reported in zip(runs + starts, *measured, strict=True):
        # A measure that few prompts have may lie all in one half. It then has nothing left to report on.
        line.measures, line.choosing = whole, whole | chosen
        line.reporting = {name: value for name, value in reported.items() if name in chosen}
        line.shortfall = shortfall([line.scores.rows[key] for key in choosing])
        if line.entry and line.start:
            imitates = not (line.entry.config and isinstance(line.entry.config.rl_method, OnlineMethod))
            line.flag = damage(line.scores, line.start.scores, choosing, imitates=imitates)

    usable = [name for name in RANKINGS if all(name in line.measures for line in runs)]
    order = sorted(usable, key=lambda name: name != wanted)
    by, contestants, verdict = order[0] if order else None, contestants_of(runs), None
    lines = sorted(
        starts + runs,
        key=lambda line: [bool(line.flag) and not allow_flagged, *(-line.measures[name].value for name in order)],
    )
    if by:
        runs = [line for line in lines if line.entry]
        for place, line in enumerate(runs, 1):
            line.rank = place
        for line in lines:
            line.gap = None if line is runs[0] else line.measures[by] - runs[0].measures[by]
        contestants.sort(key=lambda each: each.standing(order, allow_flagged=allow_flagged))
        tried = [entry for entry, _ in members] + [entry for entry in unscored if entry.status != "unfinished"]
        verdict = decide(contestants, order, tried, allow_flagged=allow_flagged)

    def prompts_of(part: Sequence[str]) -> int:
        return len({first.trained.rows[key].prompt for key in part})

    title = "Reward models" if first.start is None else "Runs"
    title += f"{f' by {MEASURES[by].title}' if by else ''}, on {len(keys)} held-out rows of {prompts_of(keys)} prompts"
    prompts = {key: text for key, text in first.prompts.items() if all(key in line.scores.answers for line in lines)}
    notes = (
        _notes(keys, members, lines) if by else ["These rows have no answers to score. Name a reward with --reward."]
    )
    sizes = prompts_of(choosing), prompts_of(reporting)
    return Ranking(title, by, lines, prompts, len(keys), contestants, sizes, verdict, notes)


def _notes(keys: list[str], members: list[Scored], lines: list[Line]) -> list[str]:
    notes = []
    if any(len(scores.trained.rows) != len(keys) for _, scores in members):
        notes.append(f"The runs had different evaluation data. Only the {len(keys)} rows held out by all are used.")
    if (most := max(scores.held_out_rows for _, scores in members)) > max(len(s.trained.rows) for _, s in members):
        notes.append(f"Only part of the {most} held-out rows is scored. --rows {most} scores all.")
    if (
        0
        < (rewarded := sum(all(line.scores.rows[key].reward is not None for line in lines) for key in keys))
        < len(keys)
    ):
        notes.append(f"The task reward is of {rewarded} prompts.")
    if len({scores.vocabulary for _, scores in members}) > 1:
        notes.append("The models have different tokenizers: log-likelihood and drift per token are not comparable.")
    if compares_across_prompts([members[0][1].trained.rows[key] for key in keys]):
        notes.append("Few prompts have both labels, so each desirable answer meets every undesirable one (an AUC).")
    return notes


def _lines(members: list[Scored], keys: list[str]) -> tuple[list[Line], list[Line]]:
    """The runs', and those of their distinct starting models."""

    def total(scores: ModelScores) -> float:
        return sum(side.logp for key in keys for side in scores.rows[key].sides)

    runs: list[Line] = []
    starts: list[tuple[str, str, Line]] = []
    for entry, scores in members:
        runs.append(Line(entry.name, entry, scores.trained))
        if scores.start is None or not scores.start_name:
            continue
        # One model is two starts if a chat template or a plugin makes it read the rows differently.
        alike = [line for name, _, line in starts if name == scores.start_name]
        same = (line for line in alike if math.isclose(total(line.scores), total(scores.start), rel_tol=1e-4))
        tuned = is_tuned(entry, scores.start_name)
        start = next(same, None) or Line("start" if tuned else "untrained", None, scores.start, is_tuned=tuned)
        runs[-1].start = start
        if not any(start is line for line in alike):
            starts.append((scores.start_name, entry.name, start))
    short = [Path(name).name for name, _, _ in starts]
    for name, (_, run, line) in zip(short, starts, strict=True):
        if len(starts) > 1:
            line.name += f" ({name if short.count(name) == 1 else f'start of {run}'})"
    return runs, [line for _, _, line in starts]


def is_tuned(entry: Entry, start_name: str) -> bool:
    """Of a model from elsewhere, only its name says so."""
    return bool((entry.config and entry.config.init_from) or TUNED_NAME.search(Path(start_name).name))
