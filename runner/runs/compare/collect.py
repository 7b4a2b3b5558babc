"""Gives each finished run its scores: from its folder if they are there, and else from its model."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from runner.config.schema import RunConfig
from runner.config.storage import without_secrets
from runner.errors import Refusal, RunFailed
from runner.methods.online import OnlineMethod
from runner.plugins import activated
from runner.runs.compare.entries import Entry
from runner.runs.compare.options import Options, Task
from runner.runs.compare.scores import cache_key, read_scores, write_scores
from runner.runs.console import quiet_libraries
from runner.runs.opening import UNTRUSTED_PLUGINS, open_finished
from runner.runs.paths import absolute_data, absolute_reward, is_code

log = logging.getLogger(__name__)

DEFAULT_REWARD_TOKENS = 256


def collect_scores(
    entries: Sequence[Entry],
    rows: int,
    answers: int,
    data: str | None,
    rewards: Sequence[str] | None,
    *,
    trust_code: bool,
) -> list[str]:
    """Sets each entry's `scores` or its `problem`. Returns notes for the reader."""
    finished = [(entry, entry.config) for entry in entries if entry.config and not entry.problem]
    task, owner, notes = _choose_task([config for _, config in finished], rewards, trust_code=trust_code)
    data = data and absolute_data(data)
    options, missing = Options(rows, answers, data, task, trust_code), []
    for entry, config in finished:
        if config.plugins and not trust_code:
            notes.append(f"{entry.name}: {UNTRUSTED_PLUGINS}")
        try:
            open_finished(entry.folder.path, trust_code=trust_code)
            if not (data or config.data.evaluates):
                raise Refusal("It held out no rows (data.eval_fraction=0). Name rows to score it on with --data.")
        except Refusal as error:
            entry.problem = str(error)
            continue
        entry.scores = read_scores(entry.folder, cache_key(entry.folder, options))
        if entry.scores is None:
            missing.append((entry, config))
    if missing:
        lending: AbstractContextManager[Any] = activated(owner) if owner and trust_code else nullcontext()
        with lending:
            _score(missing, options)
    if data:
        notes.append(
            f"Scored on {without_secrets(data)}. A run that was trained on those rows looks better than it is."
        )
    return notes + list(dict.fromkeys(note for entry in entries if entry.scores for note in entry.scores.notes))


def _score(missing: Sequence[tuple[Entry, RunConfig]], options: Options) -> None:
    quiet_libraries()
    from runner.runs.compare.scoring import Examiner
    from runner.runs.trained import TrainedRun

    examiner = Examiner(options)
    for number, (entry, config) in enumerate(missing, 1):
        log.info("Scoring %s on held-out rows (%d of %d)", entry.name, number, len(missing))
        try:
            entry.scores = examiner.score(TrainedRun(entry.folder, config, options.trust_code))
        except (Refusal, RunFailed) as error:
            entry.problem = str(error)
        except Exception as error:  # such as a model too large for this machine; the others are still worth ranking
            entry.problem = f"Scoring it failed: {type(error).__name__}: {error}"
        else:
            if not entry.scores.notes:  # what they complain of may be mended by next time
                write_scores(entry.folder, cache_key(entry.folder, options), entry.scores)


def _choose_task(
    configs: Sequence[RunConfig], named: Sequence[str] | None, *, trust_code: bool
) -> tuple[Task | None, RunConfig | None, list[str]]:
    """The rewards named, or else those that most runs trained on; the run that they come from; and notes."""
    online = [(config, config.rl_method) for config in configs if isinstance(config.rl_method, OnlineMethod)]
    tokens = max((method.max_completion_length for _, method in online), default=DEFAULT_REWARD_TOKENS)
    if named:
        rewards = [absolute_reward(entry) for entry in named]
        return Task(rewards, [1.0] * len(rewards), tokens), next((c for c in configs if c.plugins), None), []
    if not online:
        return None, None, []
    tasks = [Task(method.rewards, method.reward_weights or [1.0] * len(method.rewards), tokens) for _, method in online]
    counts = Counter(map(repr, tasks))
    index = max(range(len(tasks)), key=lambda index: counts[repr(tasks[index])])
    task = tasks[index]
    code = [entry for entry in task.rewards if is_code(entry)]
    if code and not trust_code:
        return None, None, [f"No task reward: {code[0]} is code that a run names. Add --trust-code to run it."]
    terms = " + ".join(f"{weight:g} x {entry}" for weight, entry in zip(task.weights, task.rewards, strict=True))
    notes = [f"The runs trained on different rewards. All are judged by {terms}; --reward names others."]
    return task, online[index][0], notes if len(counts) > 1 else []
