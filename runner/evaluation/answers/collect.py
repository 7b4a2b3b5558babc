"""Gives each finished run its scores: from its folder if they are there, and else from its model.

torch is imported only when a model has to be loaded.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.plugins import Plugins
from runner.core.console import quiet_libraries
from runner.core.errors import Refusal, RunFailed
from runner.core.input_labels import with_input_labels
from runner.core.python_inputs import display_name
from runner.core.signals import stop
from runner.data.readers.paths import absolute_data_path
from runner.evaluation.answers.judging import add_judge_rewards
from runner.evaluation.entries import Entry
from runner.evaluation.measures.scores import read_format_1_scores, read_scores, write_scores
from runner.evaluation.options import ScoringOptions, Task, shared_threshold
from runner.methods.base import Method
from runner.methods.online import OnlineMethod
from runner.rewards.registry import RewardRegistry
from runner.runs.folder import RunFolder
from runner.runs.opening import UNTRUSTED_PLUGINS, check_loads_without_plugins, open_trusted_model
from runner.specs.from_config import config_from_run
from runner.specs.frozen import thaw
from runner.specs.run import ResolvedRun

if TYPE_CHECKING:
    from runner.evaluation.answers.scoring import Evaluator

log = logging.getLogger(__name__)

DEFAULT_REWARD_TOKENS = 256  # the limit on an answer for a task reward, where no online run gives one


def collect_scores(
    entries: Sequence[Entry], options: ScoringOptions, rewards: Sequence[str] | None
) -> tuple[Task | None, list[str]]:
    """Set each entry's `scores` or its `problem`. Return the rewards that scored them, and notes for the reader."""
    candidates = [entry for entry in entries if not entry.problem]
    runs = [entry.run for entry in candidates if entry.run]
    task, notes = choose_task([run.method for run in runs], rewards, trust_code=options.trust_code)
    options = replace(options, task=task)
    if options.threshold is None:
        options = replace(options, threshold=shared_threshold([entry.run.data for entry in entries if entry.run]))
    if options.data:
        options = replace(options, data=absolute_data_path(options.data))
    if options.retain:
        options = replace(options, retain=absolute_data_path(options.retain))

    unscored = []
    for entry in candidates:
        if entry.run and entry.run.plugins and not options.trust_code:
            notes.append(f"{entry.name}: {UNTRUSTED_PLUGINS}")
        try:
            _check_can_be_scored(entry, options)
        except Refusal as error:
            entry.problem = str(error)
            continue
        if entry.status == "finished":
            entry.scores = read_scores(entry.folder, options)
        if entry.scores is None:
            unscored.append(entry)

    if unscored:
        plugin_run = None
        if task and options.trust_code:
            plugin_run = _find_reward_plugin_run(runs, task, is_named=bool(rewards))
        _score_entries(unscored, _make_evaluator(options, plugin_run))

    if options.data:
        _refuse_unreadable_data(entries, options.data_name)
        notes.append(f"Scored on {options.data}.")
        if any(entry.scores and not entry.run for entry in entries):
            notes.append("A model without its run looks better than it is if it was trained on those rows.")
        for entry in entries:  # rows that the user has named are the same for all, whatever the runs read
            entry.sources = None
    else:
        _refuse_untrusted_transforms(candidates, options)
        _mark_leaks_of_stored_splits(entries, options)

    scoring_notes = []
    for entry in entries:
        if entry.scores:
            scoring_notes += entry.scores.row_notes + entry.scores.notes
    notes += dict.fromkeys(scoring_notes)
    notes += add_judge_rewards(entries, task)
    return task, notes


def score_job(folder: RunFolder, options: ScoringOptions, pause: int | None, shared: Path | None) -> None:
    """Score a sweep job at step `pause`, or at its end if that is None, and store the scores in its folder.

    Do nothing if the job has no held-out rows or is already scored.

    The jobs of a sweep keep the work that they have in common in the folder `shared`.
    """
    from runner.models.trained import TrainedModel

    run = folder.read_run()
    if not run.data.evaluates or read_scores(folder, options, pause):
        return

    path = folder.path
    if pause and pause in folder.checkpoint_steps():
        path = folder.checkpoint(pause)
    plugin_run = run if options.task else None
    evaluator = _make_evaluator(options, plugin_run, shared)
    scores = evaluator.score(TrainedModel.open(path, trust_code=True))
    if pause or not scores.notes:
        write_scores(folder, options, scores, pause)


def choose_task(
    methods: Sequence[Method], named: Sequence[str] | None, *, trust_code: bool
) -> tuple[Task | None, list[str]]:
    """Return the task to score all runs by, or None, and notes for the user.

    The task has the rewards in `named`, or else those that most of the methods trained on.
    """
    online = [method for method in methods if isinstance(method, OnlineMethod)]
    max_new_tokens = max((method.max_completion_length for method in online), default=DEFAULT_REWARD_TOKENS)
    if named:
        rewards = [RewardRegistry().absolute_entry(reward) for reward in named]
        return Task(rewards, [1.0] * len(rewards), max_new_tokens), []

    tasks = [_training_task(method, max_new_tokens) for method in online if method.rewards or method.environment]
    if not tasks:
        return None, []
    counts = Counter(map(_task_identity, tasks))
    task = max(tasks, key=lambda candidate: counts[_task_identity(candidate)])

    code = [reward for reward in task.rewards if RewardRegistry().is_code(reward)]
    if code and not trust_code:
        return None, [f"No task reward: {display_name(code[0])} is code that a run names. Add --trust-code to run it."]
    if len(counts) == 1:
        return task, []
    names = map(display_name, task.rewards)
    terms = " + ".join(f"{weight:g} x {name}" for weight, name in zip(task.weights, names, strict=True))
    return task, [f"The runs trained on different rewards. All are judged by {terms}; --reward names others."]


def describe_failure(error: Exception) -> str:
    """Return the message for an error in scoring a model. Raise KeyboardInterrupt if a stop signal caused it."""
    if stop.received:
        raise KeyboardInterrupt from error
    if isinstance(error, Refusal | RunFailed):
        return str(error)
    return f"Scoring it failed: {type(error).__name__}: {error}"


def _task_identity(task: Task) -> str:
    """Return a text that is the same for equal tasks, although each run has its own copy of a reward from Python."""
    return repr([with_input_labels(task.rewards), task.weights])


def _training_task(method: OnlineMethod, max_new_tokens: int) -> Task:
    """Return a `Task` with the rewards and weights that an online method trains on."""
    weights = method.reward_weights or [1.0] * len(method.rewards)
    return Task(method.rewards, weights, max_new_tokens)


def _find_reward_plugin_run(runs: Sequence[ResolvedRun], task: Task, *, is_named: bool) -> ResolvedRun | None:
    """Return the run whose plugins may define the task's rewards, or None.

    If the user named the rewards, it is the first run with plugins. Otherwise it is the first that trained on them.
    """
    for run in runs:
        if is_named:
            if run.plugins:
                return run
        elif isinstance(run.method, OnlineMethod) and _training_task(run.method, task.max_new_tokens) == task:
            return run
    return None


def _check_can_be_scored(entry: Entry, options: ScoringOptions) -> None:
    """Refuse an entry whose model cannot be opened, or that has no rows to be scored on."""
    saved = open_trusted_model(entry.path, trust_code=options.trust_code)
    if not options.trust_code:
        check_loads_without_plugins(saved)
    if options.data:
        return
    if not entry.run:
        raise Refusal("It is not a run, so it has no held-out rows. Name rows to score it on with --data.")
    if not entry.run.data.evaluates:
        raise Refusal("It held out no rows (data.eval_fraction=0). Name rows to score it on with --data.")


def _make_evaluator(options: ScoringOptions, plugin_run: ResolvedRun | None, shared: Path | None = None) -> "Evaluator":
    """Return an evaluator whose rewards include those of the plugins of `plugin_run`."""
    quiet_libraries()
    from runner.evaluation.answers.scoring import Evaluator

    if plugin_run:
        plugins = Plugins(thaw(plugin_run.plugins))
        plugins.setup(config_from_run(plugin_run))
    else:
        plugins = Plugins(())
    return Evaluator(options, RewardRegistry(plugins), shared)


def _score_entries(entries: Sequence[Entry], evaluator: "Evaluator") -> None:
    """Load and score each entry's model, and store the scores of finished runs. A failure becomes its `problem`."""
    from runner.models.trained import TrainedModel

    options = evaluator.options
    for number, entry in enumerate(entries, 1):
        log.info("Scoring %s on held-out rows (%d of %d)", entry.name, number, len(entries))
        try:
            entry.scores = evaluator.score(TrainedModel.open(entry.path, trust_code=options.trust_code))
        except Exception as error:  # such as a model too large for this machine; the others are still worth ranking
            entry.problem = describe_failure(error)
            if entry.status == "finished" and not options.data:
                _fall_back_on_stored_log_probs(entry)
        else:
            if entry.status == "finished" and not entry.scores.notes:  # what they complain of may be mended later
                write_scores(entry.folder, options, entry.scores)


def _fall_back_on_stored_log_probs(entry: Entry) -> None:
    """Set a failed entry's `scores` from a scores.json of format 1, if it has one, and clear its `problem`.

    They hold no answers, and are all that is left of a run whose data has since changed.
    """
    if scores := read_format_1_scores(entry.folder):
        scores.notes.append(f"{entry.name} is ranked by its stored scores, which hold no answers. {entry.problem}")
        entry.scores = scores
        entry.problem = None


def _mark_leaks_of_stored_splits(entries: Sequence[Entry], options: ScoringOptions) -> None:
    """Where runs of both splits meet, add to each older one's scores which of its rows are related to training rows.

    An earlier release kept only identical prompts on one side, which would give its runs an unfair lead.
    """
    scored = [(entry, entry.scores, entry.run) for entry in entries if entry.scores and entry.run]
    if all(run.data.split.by_exact_prompt for _, _, run in scored):
        return
    for entry, scores, run in scored:
        if not run.data.split.by_exact_prompt:
            continue
        from runner.evaluation.answers.held_rows import ScoringData
        from runner.evaluation.answers.lineage import unchecked_note
        from runner.models.trained import TrainedModel

        try:
            data = ScoringData(TrainedModel.open(entry.path, trust_code=options.trust_code), options)
            rows = data.held_out_rows(as_stored=False)
        except Refusal as error:
            scores.row_notes.append(unchecked_note(entry.name, error))
        else:
            scores.trained_on = [row.key for row in rows if row.is_trained_on]
            scores.row_notes += data.notes


def _refuse_untrusted_transforms(entries: Sequence[Entry], options: ScoringOptions) -> None:
    """Refuse if no run has scores and all read their rows through `data.transform`, which lacks `--trust-code`."""
    if options.trust_code or not entries:
        return
    for entry in entries:
        if entry.scores or not (entry.run and entry.run.data.has_transform and entry.run.data.evaluates):
            return
    raise Refusal(f"{entries[0].name} cannot be scored. {entries[0].problem}")


def _refuse_unreadable_data(entries: Sequence[Entry], name: str) -> None:
    """Refuse if an error in the `--data` file left every model unscored, so that an earlier report is kept."""
    if any(entry.scores for entry in entries):
        return
    for entry in entries:
        if entry.problem and entry.problem.startswith(name):
            raise Refusal(entry.problem)
