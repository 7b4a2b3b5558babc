"""Orders the runs that share held-out rows, and says what the order is worth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runner.errors import Refusal
from runner.runs.compare.entries import Entry
from runner.runs.compare.measures import MEASURES, Bootstrap, Estimate, compares_across_prompts
from runner.runs.compare.options import RANKINGS
from runner.runs.compare.scores import ModelScores, RunScores


@dataclass
class Line:
    """A run, or an untrained model."""

    name: str
    entry: Entry | None
    scores: ModelScores
    measures: dict[str, Estimate] = field(default_factory=dict)
    start: "Line | None" = None
    rank: int | None = None
    gap: Estimate | None = None  # to the leader


@dataclass
class Ranking:
    title: str
    by: str | None  # None: the rows have nothing to measure
    lines: list[Line]
    prompts: dict[str, str]
    rows: int
    verdict: list[str]
    notes: list[str]

    @property
    def measures(self) -> list[str]:
        return [name for name in MEASURES if any(name in line.measures for line in self.lines)]


Scored = tuple[Entry, RunScores]


def rank(entries: Sequence[Entry], by: str | None) -> list[Ranking]:
    """One ranking for each set of runs that can be compared."""
    groups: list[tuple[set[str], list[Scored]]] = []
    for entry, scores in ((entry, entry.scores) for entry in entries if entry.scores):
        own = set(scores.trained.rows)
        for shared, members in groups:
            is_same_kind = (members[0][1].start is None) == (scores.start is None)
            if is_same_kind and 2 * len(shared & own) >= min(len(shared), len(own)):
                shared &= own
                members.append((entry, scores))
                break
        else:
            groups.append((own, [(entry, scores)]))
    rankings = [_ranking(sorted(shared), members, by) for shared, members in groups]
    if by and rankings and all(ranking.by != by for ranking in rankings):
        options = dict.fromkeys(name for ranking in rankings for name in ranking.measures if name in RANKINGS)
        raise Refusal(f"--by {by} cannot be measured on these rows. They have: {', '.join(options) or 'nothing'}.")
    kinds = [members[0][1].start is None for _, members in groups]
    for ranking, kind in zip(rankings, kinds, strict=True):
        if kinds.count(kind) > 1:
            ranking.notes.insert(
                0,
                "The runs had different evaluation data, so they are ranked apart, and numbers cannot be compared "
                "between the tables. --data FILE scores all on the same rows.",
            )
    return rankings


def _ranking(keys: list[str], members: list[Scored], wanted: str | None) -> Ranking:
    first = members[0][1]
    rows = [first.trained.rows[key] for key in keys]
    runs, starts = _lines(members, keys)
    bootstrap = Bootstrap(rows)
    # Models may have answered different prompts, and a reward need not apply to every answer.
    rewarded = [key for key in keys if all(line.scores.rows[key].reward is not None for line in runs + starts)]
    for line in runs + starts:
        line.measures = bootstrap.measure([line.scores.rows[key] for key in keys], is_reward_model=first.start is None)
        line.measures.pop("reward", None)
        if rewarded:
            answered = [line.scores.rows[key] for key in rewarded]
            line.measures = {"reward": bootstrap.measure(answered, is_reward_model=False)["reward"], **line.measures}

    usable = [name for name in RANKINGS if all(name in line.measures for line in runs)]
    order = sorted(usable, key=lambda name: name != wanted)
    by = order[0] if order else None
    lines = sorted(starts + runs, key=lambda line: [-line.measures[name].value for name in order])
    runs = [line for line in lines if line.entry]
    if by:
        for place, line in enumerate(runs, 1):
            line.rank = place
        for line in lines:
            line.gap = None if line is runs[0] else line.measures[by] - runs[0].measures[by]

    notes = []
    if any(len(scores.trained.rows) != len(keys) for _, scores in members):
        notes.append(f"The runs had different evaluation data. Only the {len(keys)} rows held out by all are used.")
    if (most := max(scores.held_out_rows for _, scores in members)) > max(len(s.trained.rows) for _, s in members):
        notes.append(f"Only part of the {most} held-out rows is scored. --rows {most} scores all.")
    if rewarded and len(rewarded) < len(keys):
        notes.append(f"The task reward is of {len(rewarded)} prompts.")
    if len({scores.vocabulary for _, scores in members}) > 1:
        notes.append("The models have different tokenizers: log-likelihood and drift per token are not comparable.")
    if compares_across_prompts(rows):
        notes.append("Few prompts have both labels, so each desirable answer meets every undesirable one (an AUC).")
    kind = "Reward models" if first.start is None else "Runs"
    ordering = f" by {MEASURES[by].title}" if by else ""
    title = f"{kind}{ordering}, on {len(keys)} held-out rows of {len(bootstrap.index)} prompts"
    prompts = {key: text for key, text in first.prompts.items() if all(key in line.scores.answers for line in lines)}
    verdict = _verdict(runs, order) if by else ["These rows have no answers to score. Name a reward with --reward."]
    return Ranking(title, by, lines, prompts, len(keys), verdict, notes)


def _lines(members: list[Scored], keys: list[str]) -> tuple[list[Line], list[Line]]:
    """The runs', and those of their distinct starting models."""

    def total(scores: ModelScores) -> float:
        return sum(side.logp for key in keys for side in scores.rows[key].sides)

    runs: list[Line] = []
    starts: list[tuple[str, str, Line]] = []
    for entry, scores in members:
        runs.append(Line(entry.name, entry, scores.trained))
        if scores.start is None:
            continue
        # One model is two starts if a chat template or a plugin makes it read the rows differently.
        alike = [line for name, _, line in starts if name == scores.start_name]
        same = (line for line in alike if math.isclose(total(line.scores), total(scores.start), rel_tol=1e-4))
        runs[-1].start = start = next(same, None) or Line("untrained", None, scores.start)
        if not any(start is line for line in alike):
            starts.append((scores.start_name, entry.name, start))
    short = [Path(name).name for name, _, _ in starts]
    for name, (_, run, line) in zip(short, starts, strict=True):
        if len(starts) > 1:
            line.name = f"untrained ({name if short.count(name) == 1 else f'start of {run}'})"
    return runs, [line for _, _, line in starts]


def _verdict(runs: list[Line], order: list[str]) -> list[str]:
    leader, by, title = runs[0], order[0], MEASURES[order[0]].title
    close = [line.name for line in runs[1:] if line.gap and not line.gap.differs_from_zero]
    sentences = []
    if close:
        sentences.append(f"By {title}, {leader.name} cannot be told apart from {', '.join(close)} on these rows.")
    elif len(runs) > 1:
        sentences.append(f"By {title}, {leader.name} is ahead of every other run.")
    if leader.start:
        gain = leader.measures[by] - leader.start.measures[by]
        relation = "cannot be told apart from"
        if gain.differs_from_zero:
            relation = "is better than" if gain.value > 0 else "is worse than"
        sentences.append(f"{'It' if sentences else f'By {title}, {leader.name}'} {relation} the untrained model.")
    for name in order[1:]:
        best = max(runs, key=lambda line: line.measures[name].value)
        if (best.measures[name] - leader.measures[name]).differs_from_zero:
            sentences.append(f"By {MEASURES[name].title}, {best.name} is ahead of it.")
    return sentences
