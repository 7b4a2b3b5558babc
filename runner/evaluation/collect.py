"""Gives each finished run its scores: from its folder if they are there, and else from its model."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.plugins import Plugins
from runner.core.console import quiet_libraries
from runner.core.errors import Refusal, RunFailed
from runner.core.redaction import redact_url
from runner.core.signals import stop
from runner.core.urls import is_url
from runner.data.readers.paths import absolute_data
from runner.evaluation.answers.judging import add_verdicts
from runner.evaluation.answers.scores import read_first_format, read_scores, write_scores
from runner.evaluation.entries import Entry
from runner.evaluation.options import Options, Task
from runner.methods.base import Method
from runner.methods.online import OnlineMethod
from runner.rewards.registry import RewardRegistry
from runner.runs.folder import RunFolder
from runner.runs.opening import UNTRUSTED_PLUGINS, check_without_plugins, open_finished
from runner.specs.from_config import config_of
from runner.specs.frozen import thaw
from runner.specs.run import ResolvedRun

if TYPE_CHECKING:
    from runner.evaluation.answers.scoring import Evaluator

log = logging.getLogger(__name__)

DEFAULT_REWARD_TOKENS = 256


def collect_scores(
    entries: Sequence[Entry], options: Options, rewards: Sequence[str] | None
) -> tuple[Task | None, list[str]]:
    """Sets each entry's `scores` or its `problem`. Returns the rewards that scored them, and notes for the reader."""
    ready, trust_code = [entry for entry in entries if not entry.problem], options.trust_code
    runs = [entry.run for entry in ready if entry.run]
    task, notes = choose_task([run.method for run in runs], rewards, trust_code=trust_code)
    owner = None
    if task and trust_code:
        owner = _run_with_the_rewards(runs, task, is_named=bool(rewards))
    data, retain = (path and absolute_data(path) for path in (options.data, options.retain))
    options, missing = replace(options, task=task, data=data, retain=retain), []
    for entry in ready:
        if entry.run and entry.run.plugins and not trust_code:
            notes.append(f"{entry.name}: {UNTRUSTED_PLUGINS}")
        try:
            saved = open_finished(entry.path, trust_code=trust_code)
            if not trust_code:
                check_without_plugins(saved)
            if not (options.data or entry.run):
                raise Refusal("It is not a run, so it has no held-out rows. Name rows to score it on with --data.")
            if not (options.data or (entry.run and entry.run.data.evaluates)):
                raise Refusal("It held out no rows (data.eval_fraction=0). Name rows to score it on with --data.")
        except Refusal as error:
            entry.problem = str(error)
            continue
        entry.scores = read_scores(entry.folder, options) if entry.status == "finished" else None
        if entry.scores is None:
            missing.append(entry)
    if missing:
        _score(missing, _evaluator(options, owner))
    if options.data:
        _refuse_unreadable_data(entries, options.data)
        notes.append(f"Scored on {options.data}. A run that was trained on those rows looks better than it is.")
        for entry in entries:  # rows that the user has named are the same for all, whatever the runs read
            entry.sources = None
    notes += dict.fromkeys(note for entry in entries if entry.scores for note in entry.scores.notes)
    return task, notes + add_verdicts(entries, task)


def _refuse_unreadable_data(entries: Sequence[Entry], path: str) -> None:
    """If the file of `--data` lets no model be scored, refuse it, and do not replace the report with an empty one."""
    name = redact_url(path) if is_url(path) else path
    problem = next((entry.problem for entry in entries if entry.problem and entry.problem.startswith(name)), None)
    if problem is None or any(entry.scores for entry in entries):
        return
    raise Refusal(problem)


def score_job(folder: RunFolder, options: Options, pause: int | None, shared: Path | None) -> None:
    """Score a job in its own process, at a race's `pause` or at its end."""
    from runner.models.trained import TrainedModel

    run = folder.read_run()
    if not run.data.evaluates or read_scores(folder, options, pause):
        return
    path = folder.checkpoint(pause) if pause and pause in folder.checkpoint_steps() else folder.path
    evaluator = _evaluator(options, run if options.task else None, shared)
    scores = evaluator.score(TrainedModel.open(path, trust_code=True))
    if pause or not scores.notes:
        write_scores(folder, options, scores, pause)


def _evaluator(options: Options, owner: ResolvedRun | None, shared: Path | None = None) -> "Evaluator":
    """The plugins of `owner` may supply the task's rewards."""
    quiet_libraries()
    from runner.evaluation.answers.scoring import Evaluator

    plugins = Plugins(thaw(owner.plugins) if owner else ())
    if owner:
        plugins.setup(config_of(owner))
    return Evaluator(options, RewardRegistry(plugins), shared)


def _score(missing: Sequence[Entry], evaluator: "Evaluator") -> None:
    from runner.models.trained import TrainedModel

    for number, entry in enumerate(missing, 1):
        log.info("Scoring %s on held-out rows (%d of %d)", entry.name, number, len(missing))
        try:
            entry.scores = evaluator.score(TrainedModel.open(entry.path, trust_code=evaluator.options.trust_code))
        except Exception as error:  # such as a model too large for this machine; the others are still worth ranking
            entry.problem = problem_of(error)
            if entry.status == "finished" and not evaluator.options.data:
                _fall_back_on_stored_log_probs(entry)
        else:
            if entry.status == "finished" and not entry.scores.notes:  # what they complain of may be mended later
                write_scores(entry.folder, evaluator.options, entry.scores)


def _fall_back_on_stored_log_probs(entry: Entry) -> None:
    """Scores of the first format hold no answers, and are all that is left of a run whose data has since changed."""
    if scores := read_first_format(entry.folder):
        scores.notes.append(f"{entry.name} is ranked by its stored scores, which hold no answers. {entry.problem}")
        entry.scores, entry.problem = scores, None


def problem_of(error: Exception) -> str:
    """Why a model could not be scored. An interrupt that a library has made into an error ends the comparison."""
    if stop.received:
        raise KeyboardInterrupt from error
    return (
        str(error) if isinstance(error, Refusal | RunFailed) else f"Scoring it failed: {type(error).__name__}: {error}"
    )


def choose_task(
    methods: Sequence[Method], named: Sequence[str] | None, *, trust_code: bool
) -> tuple[Task | None, list[str]]:
    """Return the rewards that are `named`, or else those that most of the methods trained on, and notes on that."""
    online = [method for method in methods if isinstance(method, OnlineMethod)]
    tokens = max((method.max_completion_length for method in online), default=DEFAULT_REWARD_TOKENS)
    if named:
        rewards = [RewardRegistry().absolute(entry) for entry in named]
        return Task(rewards, [1.0] * len(rewards), tokens), []

    tasks = [_task_of(method, tokens) for method in online if method.rewards or method.environment]
    if not tasks:
        return None, []
    counts = Counter(map(repr, tasks))
    task = max(tasks, key=lambda each: counts[repr(each)])
    code = [entry for entry in task.rewards if RewardRegistry().is_code(entry)]
    if code and not trust_code:
        return None, [f"No task reward: {code[0]} is code that a run names. Add --trust-code to run it."]
    if len(counts) == 1:
        return task, []
    terms = " + ".join(f"{weight:g} x {entry}" for weight, entry in zip(task.weights, task.rewards, strict=True))
    return task, [f"The runs trained on different rewards. All are judged by {terms}; --reward names others."]


def _task_of(method: OnlineMethod, max_new_tokens: int) -> Task:
    """Return the rewards that a method trains on."""
    weights = method.reward_weights or [1.0] * len(method.rewards)
    return Task(method.rewards, weights, max_new_tokens)


def _run_with_the_rewards(runs: Sequence[ResolvedRun], task: Task, *, is_named: bool) -> ResolvedRun | None:
    """Return the run whose plugins may supply the task's rewards. For named ones, that is the first with plugins."""
    for run in runs:
        if is_named:
            if run.plugins:
                return run
        elif isinstance(run.method, OnlineMethod) and _task_of(run.method, task.max_new_tokens) == task:
            return run
    return None
