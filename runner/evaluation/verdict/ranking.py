"""Measures, orders and judges each group of runs that share held-out rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runner.core.errors import Refusal
from runner.core.rankings import RANKINGS
from runner.evaluation.entries import Entry, has_tuned_start, start_label
from runner.evaluation.measures.answers import AnswerMeasurer, gain_net_of_length
from runner.evaluation.measures.estimates import MEASURES, Bootstrap, Estimate, compares_across_prompts
from runner.evaluation.measures.flags import answer_flags, forgetting_flags
from runner.evaluation.measures.scores import ModelScores, Question, RunScores, is_in_choosing_half
from runner.evaluation.options import RankingOptions, Task
from runner.evaluation.verdict.contestants import (
    NET_GAIN,
    Contestant,
    RankedModel,
    choose_run,
    distance_from_start,
    group_seeds,
    order_contestants,
)
from runner.evaluation.verdict.decision import Verdict, decide
from runner.evaluation.verdict.evidence import describe_evidence
from runner.evaluation.verdict.rows import RunGroup, group_comparable_runs, notes_on_separate_tables
from runner.evaluation.verdict.shuffled_images import describe_shuffled_images


@dataclass(kw_only=True)
class Ranking:
    """The result for one group of runs that can be compared with each other."""

    title: str
    by: str | None  # the name of the ranking measure; None: the rows have nothing to measure
    models: list[RankedModel]  # the runs and their starts, in the order of all the prompts
    contestants: list[Contestant]  # in the order of the choosing prompts
    questions: dict[str, Question]  # the prompts that every model has answered
    rows: int
    choosing_prompts: int
    reporting_prompts: int
    trained_on_rows: int  # those among `rows` that a model has been trained on, where too few others were left
    verdict: Verdict | None = None
    choice: RankedModel | None = None  # the run to use. None: the start
    notes: list[str] = field(default_factory=list)

    @property
    def measures(self) -> list[str]:
        """Return the names of the measures that some model has."""
        return [name for name in MEASURES if any(name in model.measures for model in self.models)]


def rank(entries: Sequence[Entry], options: RankingOptions, task: Task | None = None) -> list[Ranking]:
    """Return one ranking for each group of runs that can be compared. `task` has the rewards that scored them.

    Refuse if `options.by` cannot be measured for any group.
    """
    groups = group_comparable_runs(entries)
    failed = [entry for entry in entries if not entry.scores and entry.status != "unfinished"]
    rankings = [_rank_group(group, options, task, failed) for group in groups]

    if options.by and rankings and all(ranking.by != options.by for ranking in rankings):
        measured = dict.fromkeys(name for ranking in rankings for name in ranking.measures)
        available = ", ".join(name for name in measured if name in RANKINGS)
        raise Refusal(f"{options.by} cannot be measured on these rows. They have: {available or 'nothing'}.")

    for ranking, notes in zip(rankings, notes_on_separate_tables(groups), strict=True):
        ranking.notes[:0] = notes
    return rankings


def _rank_group(group: RunGroup, options: RankingOptions, task: Task | None, failed: list[Entry]) -> Ranking:
    """Return one group's ranking with its verdict, which also takes the `failed` and stopped runs into account."""
    keys = group.ranked_keys
    # A stored run's scores do not say which rows are related, so another run's are taken if there is one.
    clustered = max(
        (scores.trained for scores in group.scores), key=lambda model: any(model.rows[key].cluster for key in keys)
    )
    rows = [clustered.rows[key] for key in keys]
    is_reward_model = group.scores[0].start is None
    across_prompts = compares_across_prompts(rows)

    # Measure and flag every model.
    runs, starts = _build_models(group, keys)
    models = starts + runs
    measurer = _measure_answers(models, keys, group)
    choosing_keys, reporting_keys = _split_into_halves(clustered, keys)
    _estimate_measures(
        models,
        keys,
        choosing_keys,
        reporting_keys,
        clustered,
        is_reward_model=is_reward_model,
        across_prompts=across_prompts,
    )
    for run in runs:
        _set_flags(run, options.retain_limit, len(measurer.questions))

    # Choose the measure to rank by.
    usable = [name for name in RANKINGS if all(name in run.measures for run in runs)]
    by = options.by
    if by not in usable:
        by = next(iter(usable), None)

    title = "Reward models" if is_reward_model else "Runs"
    if by:
        title += f" by {MEASURES[by].title}"
    ranking = Ranking(
        title=f"{title}, on {_count_prompts(runs[0], keys, by)} held-out prompts",
        by=by,
        models=models,
        contestants=group_seeds(runs),
        questions=measurer.questions,
        rows=len(keys),
        trained_on_rows=len(group.trained_on_keys.intersection(keys)),
        choosing_prompts=_count_prompts(runs[0], choosing_keys, by),
        reporting_prompts=_count_prompts(runs[0], reporting_keys, by),
    )
    if by is None:
        ranking.notes = [
            "These rows have no answer that is known to be good, and no pair. Name a reward with --reward."
        ]
        return ranking

    # Order and judge.
    allow_flagged = options.allow_flagged
    _sort_and_assign_ranks(ranking.models, by, allow_flagged)
    ranking.contestants = order_contestants(ranking.contestants, by, allow_flagged=allow_flagged)
    ranking.choice = choose_run(ranking.contestants[0], by, allow_flagged=allow_flagged)
    ranking.verdict = decide(ranking.contestants, by, usable, group.entries + failed, allow_flagged=allow_flagged)
    bootstrap = Bootstrap(rows)
    leader = ranking.choice or ranking.contestants[0].models[0]
    ranking.verdict.sentences += describe_shuffled_images(leader, measurer, bootstrap)
    if ranking.choice and len(runs) > 1:
        ranking.verdict.sentences.append(f"The run to use is {ranking.choice.name}.")
    ranking.verdict.evidence = describe_evidence(by, runs, measurer, task, bootstrap.length_baseline_accuracy(rows))
    ranking.notes = _comparability_notes(group, across_prompts)
    return ranking


@dataclass(frozen=True)
class _KnownStart:
    """A start that has a row in the ranking, with the first run that began from it."""

    model: RankedModel
    run_name: str
    run_scores: RunScores


def _build_models(group: RunGroup, keys: list[str]) -> tuple[list[RankedModel], list[RankedModel]]:
    """Return a `RankedModel` for each run, and a second list with one for each distinct start."""
    runs = []
    starts: list[_KnownStart] = []
    for entry, scores in zip(group.entries, group.scores, strict=True):
        run = RankedModel(entry.name, entry, scores.trained)
        runs.append(run)
        if scores.start is None or not scores.start_name:
            continue
        for known in starts:
            # One model is two starts if a chat template or a plugin makes it read the rows differently.
            if scores.has_same_start(known.run_scores) and _have_same_outputs(known.model.scores, scores.start, keys):
                run.start = known.model
                break
        else:
            is_tuned = has_tuned_start(entry, scores.start_name)
            run.start = RankedModel(start_label(is_tuned), None, scores.start, is_tuned=is_tuned)
            starts.append(_KnownStart(run.start, entry.name, scores))

    if len(starts) > 1:
        names = [Path(start.run_scores.start_name).name for start in starts]
        for start, name in zip(starts, names, strict=True):
            if names.count(name) == 1:
                start.model.name += f" ({name})"
            else:
                start.model.name += f" (start of {start.run_name})"
    return runs, [start.model for start in starts]


def _have_same_outputs(one: ModelScores, other: ModelScores, keys: list[str]) -> bool:
    """True if two models give these rows the same total log-prob, or the same answers where they have no log-probs."""
    total = sum(side.logp for key in keys for side in one.rows[key].sides)
    other_total = sum(side.logp for key in keys for side in other.rows[key].sides)
    if total or other_total:
        return math.isclose(total, other_total, rel_tol=1e-4)
    return one.answers == other.answers


def _measure_answers(models: Sequence[RankedModel], keys: Sequence[str], group: RunGroup) -> AnswerMeasurer:
    """Set each model's `per_prompt` values on the prompts that all have answered, and return the measurer used."""
    first = group.scores[0]
    prompts = {first.trained.rows[key].prompt for key in keys}
    for model in models:
        prompts.intersection_update(model.scores.answers)
    questions = {prompt: question for prompt, question in first.questions.items() if prompt in prompts}
    grader = next((scores.grader for scores in group.scores if scores.grader), None)
    measurer = AnswerMeasurer(questions, grader)

    # A reward need not apply to every answer.
    rewarded_keys = [key for key in keys if all(model.scores.rows[key].reward is not None for model in models)]
    for model in models:
        model.per_prompt = measurer.measure(model.scores.answers)
        if rewarded_keys:
            rows = [model.scores.rows[key] for key in rewarded_keys]
            model.per_prompt["reward"] = {row.prompt: row.reward or 0.0 for row in rows}

    for model in models:
        name = model.answer_measure
        if model.start and name and prompts >= model.per_prompt[name].keys():
            before = model.start.per_prompt[name]
            gains = {prompt: value - before[prompt] for prompt, value in model.per_prompt[name].items()}
            growth = measurer.length_growth(model.scores.answers, model.start.scores.answers)
            model.per_prompt[NET_GAIN] = gain_net_of_length(gains, growth)
    return measurer


def _split_into_halves(scores: ModelScores, keys: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split row keys into the choosing half and the reporting half. If either is empty, all are for choosing."""
    choosing = [key for key in keys if is_in_choosing_half(scores.rows[key].sampling_unit)]
    reporting = sorted(set(keys) - set(choosing))
    if not choosing:
        return reporting, []
    return choosing, reporting


def _estimate_measures(
    models: Sequence[RankedModel],
    keys: Sequence[str],
    choosing_keys: Sequence[str],
    reporting_keys: Sequence[str],
    clustered: ModelScores,
    *,
    is_reward_model: bool,
    across_prompts: bool,
) -> None:
    """Set each model's measures on all the rows and on each half of them. `clustered` says which are related."""

    def estimate_all(part: Sequence[str]) -> list[dict[str, Estimate]]:
        """Return each model's measures on these rows, under the same resamplings."""
        if not part:
            return [{} for _ in models]
        bootstrap = Bootstrap([clustered.rows[key] for key in part], across_prompts=across_prompts)
        return [_estimate_model(model, part, bootstrap, is_reward_model=is_reward_model) for model in models]

    estimates = zip(models, estimate_all(keys), estimate_all(choosing_keys), estimate_all(reporting_keys), strict=True)
    for model, overall, choosing, reporting in estimates:
        model.measures = overall
        # A measure that few prompts have may lie all in one half. It then has nothing left to report on.
        model.choosing = overall | choosing
        model.reporting = {name: estimate for name, estimate in reporting.items() if name in choosing}


def _estimate_model(
    model: RankedModel, keys: Sequence[str], bootstrap: Bootstrap, *, is_reward_model: bool
) -> dict[str, Estimate]:
    """Return all the measures that a model has on these rows, in the order of `MEASURES`."""
    measures = bootstrap.measure([model.scores.rows[key] for key in keys], is_reward_model=is_reward_model)
    for name, values in model.per_prompt.items():
        if mean := bootstrap.mean(values):
            measures[name] = mean
    if model.entry and not model.start:  # these two are changes since a start
        measures.pop("ratio_accuracy", None)
        measures.pop("drift", None)
    return {name: measures[name] for name in (*MEASURES, NET_GAIN) if name in measures}


def _set_flags(model: RankedModel, retain_limit: float | None, prompts: int) -> None:
    """Set a run's limit on forgetting and its flags. `retain_limit` is the comparison's, and overrides the run's."""
    forgetting = model.scores.forgetting
    if forgetting:
        if not retain_limit and model.entry and model.entry.run:
            retain_limit = model.entry.run.retain.limit
        model.retain_limit = retain_limit or forgetting.default_limit
    model.flags = forgetting_flags(forgetting, model.retain_limit)
    if model.start:
        model.flags += answer_flags(model.measures, model.start.measures, prompts)


def _count_prompts(model: RankedModel, keys: Sequence[str], by: str | None) -> int:
    """Count the prompts of these rows that have a value for the measure `by`."""
    prompts = {model.scores.rows[key].prompt for key in keys}
    if by and by in model.per_prompt:
        prompts.intersection_update(model.per_prompt[by])
    return len(prompts)


def _sort_and_assign_ranks(models: list[RankedModel], by: str, allow_flagged: bool) -> None:
    """Sort `models` in place by the measure `by`, and set each run's `rank` and each model's `gap` to the first run."""

    def sort_key(model: RankedModel) -> tuple[object, ...]:
        """Return a key that sorts by score, with barred models last and ties going to the least changed."""
        is_barred = bool(model.flags) and not allow_flagged
        return is_barred, -round(model.measures[by].value, 9), distance_from_start(model)

    models.sort(key=sort_key)
    runs = [model for model in models if model.entry]
    for place, run in enumerate(runs, 1):
        run.rank = place
    for model in models:
        if model is not runs[0]:
            model.gap = model.measures[by] - runs[0].measures[by]


def _comparability_notes(group: RunGroup, across_prompts: bool) -> list[str]:
    """Return notes on the rows that were used, and on how the runs differ in ways that bear on their measures."""
    notes = group.describe_trained_on_rows()
    shared_rows = len(group.row_keys)
    scored_rows = [len(scores.trained.rows) for scores in group.scores]
    held_out_rows = max(scores.held_out_rows for scores in group.scores)
    if any(count != shared_rows for count in scored_rows):
        notes.append(f"The runs had different evaluation data. Only the {shared_rows} rows held out by all are used.")
    if held_out_rows > max(scored_rows):
        notes.append(
            f"Only part of the {held_out_rows} held-out rows is scored. "
            f"With compare, --rows {held_out_rows} scores all."
        )
    if len({repr(scores.grader) for scores in group.scores if scores.grader}) > 1:
        first = group.entries[0].name
        notes.append(f"The runs had different training rows. The answer score is fitted to those of {first}.")
    if len({scores.vocabulary for scores in group.scores}) > 1:
        notes.append("The models have different tokenizers: log-likelihood and drift per token are not comparable.")
    if across_prompts:
        notes.append(
            "Few prompts have both a good and a bad answer, so accuracy compares each good answer with the bad "
            "answers to all prompts (an AUC)."
        )
    return notes
