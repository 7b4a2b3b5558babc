"""The field of a race: the settings that have entered, those still in it, and how they are trained and ranked."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from runner.config.sections.train import RaceConfig
from runner.core.errors import Refusal, RunFailed
from runner.evaluation.answers.judging import add_verdicts
from runner.evaluation.answers.scores import RunScores
from runner.evaluation.entries import Entry
from runner.evaluation.options import Rules
from runner.evaluation.verdict.ranking import Ranking, rank
from runner.launch.claim import is_finished
from runner.runs.race_record import Lane, RaceRecord
from runner.specs.from_config import resolved_run
from runner.sweep import bracket
from runner.sweep.bracket import CUTS, SHARES, Standing
from runner.sweep.budget import Budget, seconds_to_finish
from runner.sweep.cost import Ledger
from runner.sweep.entrants import METHOD, RETAIN_WEIGHT, SEED, Ladder, ladder_of, varied, without
from runner.sweep.launcher import SweepJob
from runner.sweep.rounds import Rounds
from runner.sweep.setup import Sweep, composing
from runner.sweep.status import record_jobs

log = logging.getLogger(__name__)

# A rate that forgot too much is retried with the retain.weight that adds this much to the loss at retain.limit.
RETRY_PENALTY = 0.04


@dataclass(eq=False)
class Setting:
    jobs: list[SweepJob]  # one for each seed
    lane: Lane
    standing: Standing | None = None  # after the last round that it ran

    @property
    def is_finished(self) -> bool:
        return all(is_finished(job.folder) for job in self.jobs)

    @property
    def ladder(self) -> Ladder:
        return ladder_of(self.jobs[0].overrides)

    @property
    def rate(self) -> float:
        return self.jobs[0].config.learning_rate


Standings = dict[Setting, Standing]  # best first


class Field:
    def __init__(self, sweep: Sweep, config: RaceConfig, budget: Budget) -> None:
        self.sweep, self.budget, self._maker = sweep, budget, sweep.maker
        self.rules = Rules(by=config.by, allow_flagged=config.allow_flagged, retain_limit=sweep.retain_limit)
        self.record = RaceRecord(list(SHARES), budget_seconds=config.budget_seconds)
        self.rounds, self.ledger = Rounds(sweep.jobs, config.by), Ledger()
        self.settings: list[Setting] = []
        self.retries: list[SweepJob] = []  # with retain.weight
        self.repeats: list[SweepJob] = []  # with further seeds
        self.enter(sweep.jobs)
        self.entered = Counter(each.lane.method for each in self.settings)
        # Best first. To begin with that is the middle rate of each method, in case the budget ends in this round.
        self.alive = sorted(self.settings, key=self._distance_from_middle)

    @property
    def jobs(self) -> list[SweepJob]:
        return [job for each in self.settings for job in each.jobs]

    @property
    def grid(self) -> list[SweepJob]:
        """Return the jobs that a plain sweep of the same rates would train."""
        added = {job.folder.path for job in self.retries + self.repeats}
        return [job for job in self.jobs if job.folder.path not in added]

    def ladder(self, ladder: object) -> list[Setting]:
        return [each for each in self.settings if each.ladder == ladder]

    def _distance_from_middle(self, setting: Setting) -> float:
        rates = sorted(each.rate for each in self.ladder(setting.ladder))
        return abs(rates.index(setting.rate) - len(rates) // 2)

    def enter(self, jobs: Sequence[SweepJob]) -> list[Setting]:
        groups: dict[tuple[str, ...], list[SweepJob]] = {}
        for job in jobs:
            groups.setdefault(without(job.overrides, SEED), []).append(job)
        entered = []
        for overrides, own in groups.items():
            label = self._maker.grid.label(without(overrides, METHOD)).replace("The run", "")
            names = [self._name_of(job) for job in own]
            entered.append(Setting(own, Lane(own[0].config.rl_method.name, label, names, own[0].config.learning_rate)))
        self.settings += entered
        self.record.lanes += [each.lane for each in entered]
        return entered

    def _name_of(self, job: SweepJob) -> str:
        return os.path.relpath(job.folder.path, self.sweep.folder)

    def varied_jobs(self, jobs: Sequence[SweepJob], key: str, value: float) -> list[SweepJob]:
        """Return checked copies of these jobs with another value for `key`, which their folders' names then show."""
        grid, number = self._maker.grid, len(self.jobs)
        self._maker = replace(self._maker, grid=replace(grid, swept=grid.swept | {key}))
        with composing():
            composed = [varied(job.overrides, job.config, key, value) for job in jobs]
            made = [self._maker.make(*each, number + index) for index, each in enumerate(composed)]
        return [self.sweep.checker.check_one(job) for job in made]

    def add_seed(self, setting: Setting, seed: int) -> SweepJob:
        (job,) = self.varied_jobs(setting.jobs[:1], SEED, seed)
        setting.jobs.append(job)
        setting.lane.jobs.append(self._name_of(job))
        self.repeats.append(job)
        return job

    def retry_with_retention(self, standings: Standings) -> list[Setting]:
        """Enter with retain.weight each method's best rate that only forgetting bars, once for a method.

        Catching up costs more in each round, so after the second only a rate that could lead the race is retried.
        """
        added = []
        leader = next((each for each in standings.values() if not each.is_barred), None)
        for method in self.entered:
            own = {standing: setting for setting, standing in standings.items() if setting.lane.method == method}
            configs = [each.jobs[0].config for each in self.settings if each.lane.method == method]
            if any(config.retain.weight or config.engine.name != "packed" for config in configs):
                continue
            barred = bracket.held_back_by_forgetting(list(own))
            if barred is None or (self.record.round > 2 and leader and barred.value <= leader.value):
                continue
            name = own[barred].lane.name
            limit = min(line.retain_limit for line in barred.contestant.lines if line.retain_limit)
            weight = float(f"{RETRY_PENALTY / limit:.1g}")
            log.info("%s scores best and forgets too much, so it joins with %s=%g.", name, RETAIN_WEIGHT, weight)
            jobs = self.varied_jobs(own[barred].jobs, RETAIN_WEIGHT, weight)
            self.retries += jobs
            added += self.enter(jobs)
        return added

    def stop(self, reasons: Mapping[Setting, str]) -> None:
        for setting, reason in reasons.items():
            setting.lane.stopped = reason
            self.alive.remove(setting)

    def bring_back(self, setting: Setting) -> None:
        setting.lane.stopped = None
        self.alive.append(setting)

    def train(self, jobs: Sequence[SweepJob], go_on: Callable[[], bool]) -> None:
        launcher, to_do = self.sweep.launcher, [job for job in jobs if not job.is_done]
        self.budget.save()
        if to_do and go_on():
            record_jobs(self.sweep.folder, jobs, launcher.at_a_time(to_do), self._later_steps())
            launcher.start(to_do)
            launcher.wait(to_do, go_on)

    def advance(self, jobs: Sequence[SweepJob], go_on: Callable[[], bool]) -> None:
        """Train these jobs, and take the settings out of the race whose jobs have failed."""
        self.train(jobs, go_on)
        paths = self.sweep.launcher.failed
        self.stop({each: "it failed" for each in self.alive if any(job.folder.path in paths for job in each.jobs)})
        if not self.alive:
            raise RunFailed("Every job that was left in the race has failed, so there is no winner.")

    def _later_steps(self) -> int:
        """Return about how many steps the rounds after this one will take."""
        total = 0
        for method, entered in self.entered.items():
            own = [each for each in self.alive if each.lane.method == method]
            for later in range(self.record.round, CUTS + 1):
                jobs = (job for each in own[: bracket.places(entered, later)] for job in each.jobs)
                total += sum(self.rounds.pause(job, later + 1) - self.rounds.pause(job, later) for job in jobs)
        return total

    def seconds_to_finish(self, setting: Setting) -> float | None:
        every = [job for each in self.alive for job in each.jobs]
        return seconds_to_finish(setting.jobs, every, self.sweep.launcher.at_a_time(setting.jobs))

    def announce(self, number: int) -> None:
        self.record.round, left = number, f"{len(self.alive)} of {len(self.settings)} settings"
        log.info("\nRound %d of %d, to %.0f%% of the data: %s", number, len(SHARES), 100 * SHARES[number - 1], left)

    def rank(self, scores_of: Callable[[SweepJob], RunScores | None]) -> tuple[Ranking, Standings] | None:
        """Rank the settings still in the race whose jobs all have such scores."""
        entries, owners = [], {}
        for setting in self.alive:
            if all(scores := [scores_of(job) for job in setting.jobs]):
                for job, own in zip(setting.jobs, scores, strict=True):
                    entries.append(
                        Entry(str(job.folder.path), job.folder, resolved_run(job.config), status="finished", scores=own)
                    )
                    owners[entries[-1].name] = setting
        if not entries:
            return None
        self.sweep.launcher.warn_once(add_verdicts(entries, self.sweep.task))
        ranking, *others = rank(entries, self.rules)
        if others:
            raise Refusal(
                "The jobs have too few held-out rows in common. Give them one data.eval_path that all can read."
            )
        if ranking.by is None:
            raise Refusal("The held-out rows have no answers to score. Name a reward, as in race.rewards=[math].")
        found = {}
        for contestant in ranking.contestants:
            setting = owners[contestant.lines[0].name]
            is_barred = bool(contestant.flags) and not self.rules.allow_flagged
            found[Standing(contestant, ranking.by, setting.ladder, setting.rate, is_barred)] = setting
        return ranking, {found[standing]: standing for standing in bracket.best_first(list(found))}
