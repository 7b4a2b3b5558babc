"""The state of a race: where its rounds end, which settings are still in it, and how they are trained and ranked."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from runner.config.sections.train import RaceConfig
from runner.core.errors import Refusal, RunFailed
from runner.evaluation.answers.judging import add_judge_rewards
from runner.evaluation.entries import Entry
from runner.evaluation.measures.estimates import LOG_PROB_MEASURES
from runner.evaluation.measures.scores import RunScores
from runner.evaluation.options import RankingOptions
from runner.evaluation.verdict.ranking import Ranking, rank
from runner.runs.folder import is_finished
from runner.runs.race_record import Lane, RaceRecord
from runner.specs.from_config import resolved_run
from runner.sweep.executor import SweepJob
from runner.sweep.race import bracket
from runner.sweep.race.bracket import CUTS, SHARES, Standing
from runner.sweep.race.budget import TimeBudget, TokenBudget, seconds_to_finish
from runner.sweep.race.entrants import METHOD, RETAIN_WEIGHT, SEED, Ladder, ladder_key, with_value, without_keys
from runner.sweep.setup import Sweep
from runner.sweep.status import record_jobs

log = logging.getLogger(__name__)

# A round asks one held-out prompt for this many rows trained so far, so that answering costs less than training.
ROWS_PER_PROMPT = 5
FEWEST_PROMPTS = 12
# A rate that forgot too much is retried with the retain.weight that adds this much to the loss at retain.limit.
RETRY_PENALTY = 0.04
# Two of the reasons for which a setting stops.
FAILED = "it failed"
OUT_OF_TIME = "the budget ran out"


class NeedsTraining(Exception):
    """Stops a race that is only being planned, at the first jobs that it would have to train."""

    def __init__(self, jobs: Sequence[SweepJob]) -> None:
        super().__init__()
        self.jobs = jobs


class RoundSchedule:
    """Computes the step at which each job pauses in each round, so that all have seen the same amount of data.

    Shares are of the job that reads most. One that reads less ends in an earlier round, and waits there.
    """

    def __init__(self, jobs: Sequence[SweepJob], by: str | None) -> None:
        self._needs_log_probs = by in LOG_PROB_MEASURES
        self._has_epochs = all(job.epoch_steps for job in jobs)
        self._has_pairs = any(job.config.rl_method.row_kind == "pairs" for job in jobs)
        self._most_units = max((job.steps or 0) / self._steps_per_unit(job) for job in jobs)
        self._most_rows = max((job.steps or 0) * self._source_rows_per_step(job) for job in jobs)

    def last_step(self, job: SweepJob, number: int) -> int:
        """Return the step at which a job ends a round. Rounds count from 1."""
        step = round(SHARES[number - 1] * self._most_units * self._steps_per_unit(job))
        return min(max(step, 1), job.steps or 1)

    def job_paused_at(self, job: SweepJob, cut: int) -> SweepJob:
        """Return a copy of the job that pauses at the end of round `cut`, and is scored there."""
        assert job.spec.scoring is not None
        prompts = max(round(SHARES[cut - 1] * self._most_rows / ROWS_PER_PROMPT), FEWEST_PROMPTS)
        if job.config.rl_method.scalar_head:  # a forward pass is cheap beside an answer
            prompts = job.spec.scoring.rows
        scoring = replace(job.spec.scoring, round_prompts=prompts, log_probs=self._needs_log_probs)
        config = job.config.with_train(pause_at=self.last_step(job, cut))
        return replace(job, config=config, spec=replace(job.spec, scoring=scoring))

    def _source_rows_per_step(self, job: SweepJob) -> float:
        """Return how many rows of the source data one step uses up. All the answers to a prompt count as one row."""
        method = job.config.rl_method
        rows_per_source_row: float = 1
        if job.rows_per_prompt:
            rows_per_source_row = job.rows_per_prompt
        elif method.row_kind == "labels" and self._has_pairs:  # a pair gives two labelled rows
            rows_per_source_row = 2
        return job.config.train.batch_size / (method.updates_per_batch * rows_per_source_row)

    def _steps_per_unit(self, job: SweepJob) -> float:
        """Return a job's steps per epoch, or its steps per source row if any job streams its data."""
        if self._has_epochs:
            return job.epoch_steps or 1
        return 1 / self._source_rows_per_step(job)


@dataclass(eq=False)
class Setting:
    """One combination of overrides. Its jobs differ in their seed, and go on or stop together."""

    jobs: list[SweepJob]
    lane: Lane  # what race.json holds of it
    standing: Standing | None = None  # after the last round that it ran

    @property
    def is_finished(self) -> bool:
        """True if all of the setting's jobs have trained to their end."""
        return all(is_finished(job.folder) for job in self.jobs)

    @property
    def ladder(self) -> Ladder:
        """Return the key that the setting shares with those that differ only in learning rate."""
        return ladder_key(self.jobs[0].overrides)

    @property
    def rate(self) -> float:
        """Return the setting's learning rate."""
        return self.jobs[0].config.learning_rate


Standings = dict[Setting, Standing]  # best first


def all_jobs(settings: Iterable[Setting]) -> list[SweepJob]:
    """Return the jobs of these settings, in order."""
    return [job for setting in settings for job in setting.jobs]


class RaceState:
    """Holds the settings that have entered a race, and adds, trains, ranks and stops them."""

    def __init__(self, sweep: Sweep, config: RaceConfig, time_budget: TimeBudget) -> None:
        self.sweep = sweep
        self.time_budget = time_budget
        self.token_budget = TokenBudget()
        self.schedule = RoundSchedule(sweep.jobs, config.by)
        self.record = RaceRecord(list(SHARES), budget_seconds=config.budget_seconds)
        self.rules = RankingOptions(by=config.by, allow_flagged=config.allow_flagged, retain_limit=sweep.retain_limit)
        self._factory = sweep.factory

        self.settings: list[Setting] = []
        self.retries: list[SweepJob] = []  # with retain.weight
        self.repeats: list[SweepJob] = []  # with further seeds
        self.add_settings(sweep.jobs)
        self.first_settings_per_method = Counter(setting.lane.method for setting in self.settings)
        # Best first. To begin with that is the middle rate of each method, in case the budget ends in this round.
        self.alive = sorted(self.settings, key=self._distance_from_middle_rate)

    @property
    def grid_jobs(self) -> list[SweepJob]:
        """Return the jobs that a plain sweep of the same rates would train."""
        added = {job.folder.path for job in self.retries + self.repeats}
        return [job for job in all_jobs(self.settings) if job.folder.path not in added]

    def settings_on_ladder(self, ladder: object) -> list[Setting]:
        """Return the settings on a ladder, stopped ones included."""
        return [setting for setting in self.settings if setting.ladder == ladder]

    def add_settings(self, jobs: Sequence[SweepJob]) -> list[Setting]:
        """Group jobs into new settings, add those to `settings` and the record, and return them.

        The caller adds them to `alive`.
        """
        groups: dict[tuple[str, ...], list[SweepJob]] = {}
        for job in jobs:
            groups.setdefault(without_keys(job.overrides, SEED), []).append(job)

        entered = []
        for overrides, group in groups.items():
            config = group[0].config
            label = self._factory.grid.swept_text(without_keys(overrides, METHOD))
            folders = [self._relative_folder(job) for job in group]
            entered.append(Setting(group, Lane(config.rl_method.name, label, folders, config.learning_rate)))
        self.settings += entered
        self.record.lanes += [setting.lane for setting in entered]
        return entered

    def copy_jobs(self, jobs: Sequence[SweepJob], key: str, value: float) -> list[SweepJob]:
        """Return checked copies of these jobs with another value for `key`, which their folders' names then show."""
        grid = self._factory.grid
        self._factory = replace(self._factory, grid=replace(grid, swept=grid.swept | {key}))
        copies = []
        for number, job in enumerate(jobs, start=len(all_jobs(self.settings))):
            overrides, config = with_value(job.overrides, job.config, key, value)
            copies.append(self._factory.make(overrides, config, number))
        return [self.sweep.checker.check_one(job) for job in copies]

    def add_seed(self, setting: Setting, seed: int) -> SweepJob:
        """Give a setting a job with another seed, and return that job."""
        (job,) = self.copy_jobs(setting.jobs[:1], SEED, seed)
        setting.jobs.append(job)
        setting.lane.jobs.append(self._relative_folder(job))
        self.repeats.append(job)
        return job

    def may_retry(self, method: str) -> bool:
        """True if a method can still get a copy with `retain.weight`: it has none, and runs on the packed engine."""
        configs = [setting.jobs[0].config for setting in self.settings if setting.lane.method == method]
        return not any(config.retain.weight or config.engine.name != "packed" for config in configs)

    def retry_with_retention(self, standings: Standings) -> list[Setting]:
        """Add a copy with `retain.weight` of each method's best setting, if only forgetting bars that setting.

        Return the new settings. Each method is retried at most once.

        Catching up costs more in each round, so after the second only a rate that could lead the race is retried.
        """
        added = []
        leader = next((standing for standing in standings.values() if not standing.is_barred), None)
        for method in self.first_settings_per_method:
            if not self.may_retry(method):
                continue
            settings = {standing: setting for setting, standing in standings.items() if setting.lane.method == method}
            barred = bracket.best_barred_for_forgetting(list(settings))
            if barred is None or (self.record.round > 2 and leader and barred.value <= leader.value):
                continue

            name = settings[barred].lane.name
            limit = min(line.retain_limit for line in barred.contestant.models if line.retain_limit)
            weight = float(f"{RETRY_PENALTY / limit:.1g}")
            log.info("%s scores best and forgets too much, so it joins with %s=%g.", name, RETAIN_WEIGHT, weight)
            jobs = self.copy_jobs(settings[barred].jobs, RETAIN_WEIGHT, weight)
            self.retries += jobs
            added += self.add_settings(jobs)
        return added

    def stop(self, reasons: Mapping[Setting, str]) -> None:
        """Take these settings out of the race, and record why."""
        for setting, reason in reasons.items():
            setting.lane.stopped = reason
            self.alive.remove(setting)

    def reinstate(self, setting: Setting) -> None:
        """Put a stopped or new setting at the end of `alive`, and clear its reason for stopping."""
        setting.lane.stopped = None
        self.alive.append(setting)

    def begin_round(self, number: int) -> None:
        """Record and announce that a round begins."""
        self.record.round = number
        left = f"{len(self.alive)} of {len(self.settings)} settings"
        log.info("\nRound %d of %d, to %.0f%% of the data: %s", number, len(SHARES), 100 * SHARES[number - 1], left)

    def train(self, jobs: Sequence[SweepJob], should_continue: Callable[[], bool]) -> None:
        """Train the jobs that are not done, until they end or `should_continue` returns False."""
        executor = self.sweep.executor
        pending = [job for job in jobs if not job.is_done]
        if self.sweep.checker.planning:
            if pending:
                raise NeedsTraining(pending)
            return
        self.time_budget.save()
        if pending and should_continue():
            record_jobs(self.sweep.folder, jobs, executor.concurrent_job_count(pending), self._steps_of_later_rounds())
            executor.start(pending)
            executor.wait(pending, should_continue)

    def train_and_stop_failed(self, jobs: Sequence[SweepJob], should_continue: Callable[[], bool]) -> None:
        """Train these jobs, and stop each setting that has a failed job. Raise `RunFailed` if no setting is left."""
        self.train(jobs, should_continue)
        for setting in list(self.alive):
            if any(job.folder.path in self.sweep.executor.failed for job in setting.jobs):
                self.stop({setting: FAILED})
        if not self.alive:
            raise RunFailed("Every job that was left in the race has failed, so there is no winner.")

    def seconds_to_finish_leader(self) -> float | None:
        """Estimate the seconds needed to finish the leading setting, or return None before any step."""
        jobs = self.alive[0].jobs
        return seconds_to_finish(jobs, all_jobs(self.alive), self.sweep.executor.concurrent_job_count(jobs))

    def rank(self, read_scores: Callable[[SweepJob], RunScores | None]) -> tuple[Ranking, Standings] | None:
        """Return the ranking and standings of the active settings whose jobs all have scores, or None if none has.

        Refuse if the jobs share too few held-out rows, or the rows have nothing to score.
        """
        entries = []
        setting_by_name = {}
        for setting in self.alive:
            scores_by_job = [read_scores(job) for job in setting.jobs]
            if not all(scores_by_job):
                continue
            for job, scores in zip(setting.jobs, scores_by_job, strict=True):
                name = str(job.folder.path)
                entries.append(Entry(name, job.folder, resolved_run(job.config), status="finished", scores=scores))
                setting_by_name[name] = setting
        if not entries:
            return None

        self.sweep.executor.warn_once(add_judge_rewards(entries, self.sweep.task))
        ranking, *others = rank(entries, self.rules)
        if others:
            raise Refusal(
                "The jobs have too few held-out rows in common. Give them one data.eval_path that all can read."
            )
        if ranking.by is None:
            raise Refusal("The held-out rows have no answers to score. Name a reward, as in race.rewards=[math].")

        settings = {}
        for contestant in ranking.contestants:
            setting = setting_by_name[contestant.models[0].name]
            is_barred = bool(contestant.flags) and not self.rules.allow_flagged
            settings[Standing(contestant, ranking.by, setting.ladder, setting.rate, is_barred)] = setting
        return ranking, {settings[standing]: standing for standing in bracket.sort_best_first(list(settings))}

    def _steps_of_later_rounds(self) -> int:
        """Return about how many steps the rounds after this one will take."""
        total = 0
        for method, first_settings in self.first_settings_per_method.items():
            alive = [setting for setting in self.alive if setting.lane.method == method]
            for cut in range(self.record.round, CUTS + 1):
                for job in all_jobs(alive[: bracket.survivor_count(cut, first_settings)]):
                    total += self.schedule.last_step(job, cut + 1) - self.schedule.last_step(job, cut)
        return total

    def _distance_from_middle_rate(self, setting: Setting) -> float:
        """Return how many rungs a setting is from the middle of its ladder."""
        rates = sorted(other.rate for other in self.settings_on_ladder(setting.ladder))
        return abs(rates.index(setting.rate) - len(rates) // 2)

    def _relative_folder(self, job: SweepJob) -> str:
        """Return a job's folder, relative to the race's."""
        return os.path.relpath(job.folder.path, self.sweep.folder)
