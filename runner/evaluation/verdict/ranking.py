"""Orders the runs that share held-out rows."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runner.core.errors import Refusal
from runner.core.rankings import RANKINGS
from runner.evaluation.answers.scores import ModelScores, Question, RunScores
from runner.evaluation.entries import Entry
from runner.evaluation.measures.answers import AnswerReader, gain_net_of_length
from runner.evaluation.measures.estimates import MEASURES, Bootstrap, compares_across_prompts
from runner.evaluation.measures.flags import answer_flags, forgetting_flags
from runner.evaluation.options import Rules, Task
from runner.evaluation.verdict.choice import change, chosen_line, in_order
from runner.evaluation.verdict.contestants import NET_GAIN, Contestant, Line, contestants_of, halves, measure_all
from runner.evaluation.verdict.decision import Verdict, decide
from runner.evaluation.verdict.evidence import describe_evidence
from runner.specs.data import DataSpec, SourceSpec, TextSpec

TUNED_NAME = re.compile(r"instruct|chat|[-_](it|sft|dpo)\b|^final$", re.IGNORECASE)


@dataclass
class Ranking:
    title: str
    by: str | None  # None: the rows have nothing to measure
    lines: list[Line]
    questions: dict[str, Question]  # the prompts that every model has answered
    rows: int
    contestants: list[Contestant]  # in the order of the choosing prompts
    halves: tuple[int, int]  # how many prompts there are to choose on, and to report on
    verdict: Verdict | None
    notes: list[str]
    choice: Line | None = None  # the run to use. None: the start

    @property
    def measures(self) -> list[str]:
        return [name for name in MEASURES if any(name in line.measures for line in self.lines)]


Scored = tuple[Entry, RunScores]


def rank(entries: Sequence[Entry], rules: Rules, task: Task | None = None) -> list[Ranking]:
    """One ranking for each set of runs that can be compared. `task` has the rewards that scored them."""
    groups: list[tuple[set[str], list[Scored]]] = []
    for entry, scores in ((entry, entry.scores) for entry in entries if entry.scores):
        own = set(scores.trained.rows)
        for shared, members in groups:
            is_same_kind = _kind(members[0][1]) == _kind(scores)
            is_edited = any(_was_edited_between(entry, other) for other, _ in members)
            if is_same_kind and not is_edited and 2 * len(shared & own) >= min(len(shared), len(own)):
                shared &= own
                members.append((entry, scores))
                break
        else:
            groups.append((own, [(entry, scores)]))
    unscored = [entry for entry in entries if not entry.scores]
    rankings = [_ranking(sorted(shared), members, rules, task, unscored) for shared, members in groups]
    if (by := rules.by) and rankings and all(ranking.by != by for ranking in rankings):
        options = dict.fromkeys(name for ranking in rankings for name in ranking.measures if name in RANKINGS)
        raise Refusal(f"{by} cannot be measured on these rows. They have: {', '.join(options) or 'nothing'}.")
    kinds = [_kind(members[0][1]) for _, members in groups]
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


def _kind(scores: RunScores) -> tuple[bool, bool]:
    """Reward models are ranked apart, and so are runs whose answers could not be written."""
    return scores.start is None, bool(scores.questions)


def _was_edited_between(one: Entry, other: Entry) -> bool:
    """They name the same data, and read different data."""
    if not (one.run and other.run and one.sources and other.sources) or one.sources == other.sources:
        return False
    return _named_data(one.run.data) == _named_data(other.run.data)


def _named_data(data: DataSpec) -> list[SourceSpec]:
    """Return the run's sources without the settings that only choose which of their rows are kept."""
    return [
        replace(source, max_rows=None, skip_bad_rows=False, text=TextSpec(encoding=source.text.encoding))
        for source in data.all_sources
    ]


def _ranking(keys: list[str], members: list[Scored], rules: Rules, task: Task | None, unscored: list[Entry]) -> Ranking:
    first = members[0][1]
    rows = [first.trained.rows[key] for key in keys]
    runs, starts = _lines(members, keys)
    reader = _read_answers(runs + starts, keys, members)
    choosing, reporting = halves(runs[0], keys)
    kind = {"is_reward_model": first.start is None, "across": compares_across_prompts(rows)}
    measured = (measure_all(runs + starts, part, **kind) for part in (keys, choosing, reporting))
    for line, whole, chosen, reported in zip(runs + starts, *measured, strict=True):
        # A measure that few prompts have may lie all in one half. It then has nothing left to report on.
        line.measures, line.choosing = whole, whole | chosen
        line.reporting = {name: value for name, value in reported.items() if name in chosen}
    for line in runs:
        _flag(line, rules.retain_limit, len(reader.questions))

    usable = [name for name in RANKINGS if all(name in line.measures for line in runs)]
    by = rules.by if rules.by in usable else next(iter(usable), None)

    def prompts_of(part: Sequence[str]) -> int:
        """Count those that the ranking measure has. An answer score needs a chosen answer, for one."""
        prompts = {first.trained.rows[key].prompt for key in part}
        return len(prompts.intersection(runs[0].per_prompt.get(str(by), prompts)))

    title = "Reward models" if first.start is None else "Runs"
    title += f"{f' by {MEASURES[by].title}' if by else ''}, on {prompts_of(keys)} held-out prompts"
    sizes = prompts_of(choosing), prompts_of(reporting)
    ranking = Ranking(title, by, starts + runs, reader.questions, len(keys), contestants_of(runs), sizes, None, [])
    if by is None:
        ranking.notes = ["These rows have no answers to score. Name a reward with --reward."]
        return ranking

    allow_flagged = rules.allow_flagged
    _put_in_order(ranking.lines, by, allow_flagged)
    ranking.contestants = in_order(ranking.contestants, by, allow_flagged=allow_flagged)
    ranking.choice = chosen_line(ranking.contestants[0], by, allow_flagged=allow_flagged)
    tried = [entry for entry, _ in members] + [entry for entry in unscored if entry.status != "unfinished"]
    ranking.verdict = decide(ranking.contestants, by, usable, tried, allow_flagged=allow_flagged)
    if ranking.choice and len(runs) > 1:
        ranking.verdict.sentences.append(f"The run to use is {ranking.choice.name}.")
    longer_wins = Bootstrap(rows).longer_wins(rows)
    ranking.verdict.evidence = describe_evidence(by, runs, reader, task, longer_wins.value if longer_wins else None)
    ranking.notes = _notes(keys, members, ranking.lines)
    return ranking


def _read_answers(lines: Sequence[Line], keys: Sequence[str], members: Sequence[Scored]) -> AnswerReader:
    """Give each line the values of its answers, on the prompts that all have answered."""
    first = members[0][1]
    prompts = {first.trained.rows[key].prompt for key in keys}.intersection(*(line.scores.answers for line in lines))
    grader = next((scores.grader for _, scores in members if scores.grader), None)
    reader = AnswerReader({key: question for key, question in first.questions.items() if key in prompts}, grader)
    # A reward need not apply to every answer.
    rewarded = [key for key in keys if all(line.scores.rows[key].reward is not None for line in lines)]
    for line in lines:
        line.per_prompt = reader.read(line.scores.answers)
        if rewarded:
            rows = [line.scores.rows[key] for key in rewarded]
            line.per_prompt["reward"] = {row.prompt: row.reward or 0.0 for row in rows}
    for line in lines:
        if line.start and (name := line.answer_measure) and prompts >= line.per_prompt[name].keys():
            before = line.start.per_prompt[name]
            gains = {prompt: value - before[prompt] for prompt, value in line.per_prompt[name].items()}
            growth = reader.growth(line.scores.answers, line.start.scores.answers)
            line.per_prompt[NET_GAIN] = gain_net_of_length(gains, growth)
    return reader


def _flag(line: Line, limit: float | None, prompts: int) -> None:
    if forgetting := line.scores.forgetting:
        run = line.entry and line.entry.run
        line.retain_limit = limit or (run and run.retain.limit) or forgetting.default_limit
    line.flags = forgetting_flags(forgetting, line.retain_limit)
    if line.start:
        line.flags += answer_flags(line.measures, line.start.measures, prompts)


def _put_in_order(lines: list[Line], by: str, allow_flagged: bool) -> None:
    """Sort the table of all runs and starts by their value on all prompts, and number the runs."""

    def standing(line: Line) -> tuple[object, ...]:
        return bool(line.flags) and not allow_flagged, -round(line.measures[by].value, 9), change(line)

    lines.sort(key=standing)
    runs = [line for line in lines if line.entry]
    for place, line in enumerate(runs, 1):
        line.rank = place
    for line in lines:
        line.gap = None if line is runs[0] else line.measures[by] - runs[0].measures[by]


def _notes(keys: list[str], members: list[Scored], lines: list[Line]) -> list[str]:
    notes = []
    if any(len(scores.trained.rows) != len(keys) for _, scores in members):
        notes.append(f"The runs had different evaluation data. Only the {len(keys)} rows held out by all are used.")
    if (most := max(scores.held_out_rows for _, scores in members)) > max(len(s.trained.rows) for _, s in members):
        notes.append(f"Only part of the {most} held-out rows is scored. --rows {most} scores all.")
    if len({repr(scores.grader) for _, scores in members if scores.grader}) > 1:
        notes.append(
            f"The runs had different training rows. The answer score is fitted to those of {members[0][0].name}."
        )
    if len({scores.vocabulary for _, scores in members}) > 1:
        notes.append("The models have different tokenizers: log-likelihood and drift per token are not comparable.")
    if compares_across_prompts([members[0][1].trained.rows[key] for key in keys]):
        notes.append("Few prompts have both labels, so each desirable answer meets every undesirable one (an AUC).")
    return notes


def _lines(members: list[Scored], keys: list[str]) -> tuple[list[Line], list[Line]]:
    """The runs', and those of their distinct starting models."""

    def is_same(one: ModelScores, other: ModelScores) -> bool:
        totals = [sum(side.logp for key in keys for side in scores.rows[key].sides) for scores in (one, other)]
        return math.isclose(*totals, rel_tol=1e-4) if any(totals) else one.answers == other.answers

    runs: list[Line] = []
    starts: list[tuple[RunScores, str, Line]] = []
    for entry, scores in members:
        runs.append(Line(entry.name, entry, scores.trained))
        if scores.start is None or not scores.start_name:
            continue
        # One model is two starts if a chat template or a plugin makes it read the rows differently.
        alike = [line for other, _, line in starts if scores.has_same_start(other)]
        same = (line for line in alike if is_same(line.scores, scores.start))
        tuned = is_tuned(entry, scores.start_name)
        start = next(same, None) or Line("start" if tuned else "untrained", None, scores.start, is_tuned=tuned)
        runs[-1].start = start
        if not any(start is line for line in alike):
            starts.append((scores, entry.name, start))
    short = [Path(scores.start_name).name for scores, _, _ in starts]
    for name, (_, run, line) in zip(short, starts, strict=True):
        if len(starts) > 1:
            line.name += f" ({name if short.count(name) == 1 else f'start of {run}'})"
    return runs, [line for _, _, line in starts]


def is_tuned(entry: Entry, start_name: str) -> bool:
    """Of a model from elsewhere, only its name says so."""
    return bool((entry.run and entry.run.policy.source.init_from) or TUNED_NAME.search(Path(start_name).name))
