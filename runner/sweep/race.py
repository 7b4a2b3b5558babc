"""`race`: advances a sweep's jobs in rounds, stops the losers, and names the best.

It keeps no state but the time spent. A repeated command takes the same decisions again from the scores that the jobs
have stored, and trains only what is missing.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count

from runner.config.race import RaceConfig
from runner.config.schema import RunConfig
from runner.config.storage import changed_keys
from runner.core.console import logging_to
from runner.core.errors import Refusal, RunFailed
from runner.core.signals import stop
from runner.launch.claim import is_finished, locked
from runner.runs.folder import RunFolder
from runner.runs.race_record import Lane, RaceRecord
from runner.sweep import bracket
from runner.sweep.bracket import CUTS, SHARES, Standing
from runner.sweep.budget import Budget, seconds_to_finish
from runner.sweep.finish import conclude, show_round
from runner.sweep.grid import Grid
from runner.sweep.launcher import SweepJob
from runner.sweep.rounds import Rounds
from runner.sweep.setup import Composed, Sweep, composing, read_grid, resumable, set_up, valid_configs
from runner.sweep.status import record_jobs
from runner.use.compare.entries import Entry
from runner.use.compare.ranking import rank

log = logging.getLogger(__name__)

RATE, SEED = "train.lr", "train.seed"


def race(overrides: Sequence[str]) -> int:
    """Returns the exit status."""
    with logging_to(), stop.listening():
        with resumable("race"):
            contest = prepare_race(overrides)
        with resumable("race", contest.sweep.folder), locked(RunFolder(contest.sweep.folder)):
            contest.run()
        contest.sweep.list_failures()
    return 0


def prepare_race(overrides: Sequence[str]) -> "Race":
    budget = Budget()
    with composing():
        grid, searching = read_grid(overrides)
        given = valid_configs(grid, searching)
        _check(grid, [config for _, config in given], searching)
        settings, tuned = given[0][1].race, [each for each in given if each[1].train.lr is None]
        if tuned:
            grid = replace(grid, swept=grid.swept | {RATE})
        composed = [each for each in given if each not in tuned]
        for own, config in tuned:
            rates = (bracket.rate_at(config.learning_rate, rung) for rung in bracket.first_rungs(settings.rates))
            composed += [_at_rate(own, config, rate) for rate in rates if rate < 1]
        sweep = set_up(grid, composed, racing=True)
    if unknown := [job.label for job in sweep.jobs if job.steps is None]:
        raise Refusal(f"A race counts its jobs' steps, and the model or the data of {unknown[0]} is out of reach here.")
    defaults = {_without(own, RATE, SEED): config.learning_rate for own, config in tuned}
    return Race(sweep, settings, defaults, budget)


def _check(grid: Grid, configs: Sequence[RunConfig], searching: bool) -> None:
    first = configs[0]
    if searching or any(config.sweep_metric for config in configs):
        raise Refusal("A race does its own search. Remove hydra/sweeper and sweep_metric; race.by names its measure.")
    if any(config.train.pause_at for config in configs):
        raise Refusal("A race sets train.pause_at itself. Remove it.")
    if len({config.rl_method.scalar_head for config in configs}) > 1:
        raise Refusal("Reward models and language models cannot be ranked together. Race rl_method=reward on its own.")
    if len({repr(config.data.eval_source or config.data.sources) for config in configs}) > 1:
        raise Refusal("The jobs would be scored on different rows. Give them all one data.eval_path.")
    is_tuned = any(config.train.lr is None for config in configs)
    for key in changed_keys(first.race, "rates", "extensions") if not is_tuned else ():
        raise Refusal(f"race.{key} has no effect, because train.lr is set. Remove one of them.")


def _without(overrides: Sequence[str], *keys: str) -> tuple[str, ...]:
    return tuple(text for text in overrides if text.lstrip("+").partition("=")[0] not in keys)


def _at_rate(overrides: Sequence[str], config: RunConfig, rate: float) -> Composed:
    return [*_without(overrides, RATE), f"{RATE}={rate}"], replace(config, train=replace(config.train, lr=rate))


@dataclass(eq=False)
class Setting:
    jobs: list[SweepJob]  # one for each seed
    lane: Lane

    @property
    def ladder(self) -> tuple[str, ...]:
        return _without(self.jobs[0].overrides, RATE, SEED)

    @property
    def rate(self) -> float:
        return self.jobs[0].config.learning_rate


class Race:
    def __init__(
        self, sweep: Sweep, config: RaceConfig, defaults: dict[tuple[str, ...], float], budget: Budget
    ) -> None:
        """`defaults` has the default rate of each ladder whose rates the race chooses."""
        self.sweep, self.config, self.defaults, self.budget = sweep, config, defaults, budget
        self.record = RaceRecord(list(SHARES), budget_seconds=config.budget_seconds)
        self.settings: list[Setting] = []
        self._enter(sweep.jobs)
        self.entered = Counter(each.lane.method for each in self.settings)
        self.extended: Counter[str] = Counter()
        self.rounds = Rounds(sweep.jobs)
        # Best first. To begin with that is the middle rate of each method, in case the budget ends in this round.
        self.alive = sorted(self.settings, key=self._distance_from_middle)

    def run(self) -> None:
        self.budget.begin(self.sweep.folder, self.record)
        try:
            is_whole = all(self._round(cut) for cut in range(1, CUTS + 1))
            if not is_whole:
                self.record.ran_out = True
                log.info("\nThe budget has no room for more rounds, so the leaders go to the end.")
                leaders = {each.lane.method: each for each in reversed(self.alive)}.values()
                self._stop({each: "the budget ran out" for each in self.alive if each not in leaders})
            self._finish()
        finally:
            self.budget.save()
        jobs = [job for each in self.settings for job in each.jobs]
        conclude(self.sweep.folder, self.config, self.record, jobs, self.alive[0].jobs)
        self.budget.save()

    def _enter(self, jobs: Sequence[SweepJob]) -> list[Setting]:
        groups: dict[tuple[str, ...], list[SweepJob]] = {}
        for job in jobs:
            groups.setdefault(_without(job.overrides, SEED), []).append(job)
        entered = []
        for overrides, own in groups.items():
            label = self.sweep.maker.grid.label(_without(overrides, "rl_method")).replace("The run", "")
            names = [os.path.relpath(job.folder.path, self.sweep.folder) for job in own]
            entered.append(Setting(own, Lane(own[0].config.rl_method.name, label, names, own[0].config.learning_rate)))
        self.settings += entered
        self.record.lanes += [each.lane for each in entered]
        return entered

    def _distance_from_middle(self, setting: Setting) -> float:
        rates = sorted(each.rate for each in self.settings if each.ladder == setting.ladder)
        return abs(rates.index(setting.rate) - len(rates) // 2)

    def _advance(self, jobs: Sequence[SweepJob], go_on: Callable[[], bool], cut: int) -> None:
        launcher, to_do = self.sweep.launcher, [job for job in jobs if not job.is_done]
        self.budget.save()
        if to_do and go_on():
            record_jobs(self.sweep.folder, jobs, launcher.at_a_time(to_do), self._later_steps(cut))
            launcher.start(to_do)
            launcher.wait(to_do, go_on)
        failed = [each for each in self.alive if any(job.folder.path in launcher.failed for job in each.jobs)]
        self._stop(dict.fromkeys(failed, "it failed"))
        if not self.alive:
            raise RunFailed("Every job that was left in the race has failed, so there is no winner.")

    def _later_steps(self, cut: int) -> int:
        """At most, unless more rates are added."""
        total = 0
        for method, entered in self.entered.items():
            own = [each for each in self.alive if each.lane.method == method]
            for later in range(cut, CUTS + 1):
                jobs = (job for each in own[: bracket.places(entered, later)] for job in each.jobs)
                total += sum(self.rounds.pause(job, later + 1) - self.rounds.pause(job, later) for job in jobs)
        return total

    def _announce(self, number: int) -> None:
        self.record.round, left = number, f"{len(self.alive)} of {len(self.settings)} settings"
        log.info("\nRound %d of %d, to %.0f%% of the data: %s", number, len(SHARES), 100 * SHARES[number - 1], left)

    def _round(self, cut: int) -> bool:
        """False if the budget ended it."""
        self._announce(cut)

        def has_time() -> bool:
            return self.budget.leaves(lambda: self._seconds_to_finish(self.alive[0]))

        def is_ahead(setting: Setting) -> bool:
            return any(self.rounds.until(job, cut).is_past_pause for job in setting.jobs)

        while True:
            # Their later weights would beat the others by having seen more data.
            ahead = list(filter(is_ahead, self.alive))
            jobs = [self.rounds.until(job, cut) for each in self.alive if each not in ahead for job in each.jobs]
            self._advance(jobs, has_time, cut)
            standings = self._standings(cut)
            if any(each not in standings and each not in ahead for each in self.alive):
                if cut == 1:  # later, the last whole round says more
                    self.alive = list(dict.fromkeys([*standings, *self.alive]))
                return False
            self.alive = list(dict.fromkeys([*standings, *ahead]))
            by_method = {
                m: own for m in self.entered if (own := [s for e, s in standings.items() if e.lane.method == m])
            }
            if not (added := [new for own in by_method.values() for new in self._extend(own)]):
                break
            self.alive += added
        for each in ahead:
            each.lane.set_value(cut, None)
            log.info("%s has trained past this round already, so it goes on without a score.", each.lane.name)
        if not standings:
            return True
        leader, by, stopped = next(iter(standings.values())), str(self.record.by), dict[Standing, str]()
        for method, own in by_method.items():
            stopped |= bracket.losers(own, leader, bracket.places(self.entered[method], cut), by, is_last=cut == CUTS)
        self._stop({each: stopped[standing] for each, standing in standings.items() if standing in stopped})
        show_round(self.record, [each.lane for each in standings])
        return True

    def _standings(self, cut: int) -> dict[Setting, Standing]:
        """Of the settings that have ended this round, best first."""
        entries, owners = [], {}
        for setting in self.alive:
            scores = [self.rounds.until(job, cut).scores_at_pause for job in setting.jobs]
            for job, own in zip(setting.jobs, scores, strict=True) if all(scores) else ():
                entries.append(Entry(str(job.folder.path), job.folder, job.config, status="finished", scores=own))
                owners[entries[-1].name] = setting
        if not entries:
            return {}
        ranking, *others = rank(entries, self.config.by, allow_flagged=self.config.allow_flagged)
        if others:
            raise Refusal(
                "The jobs have too few held-out rows in common. Give them one data.eval_path that all can read."
            )
        if (by := ranking.by) is None:
            raise Refusal("The held-out rows have no answers to score. Name a reward, as in race.rewards=[math].")
        self.record.by, found = by, {}
        for contestant in ranking.contestants:
            setting = owners[contestant.lines[0].name]
            lane, start, value = setting.lane, contestant.start, contestant.choosing(by).value
            lane.set_value(cut, value)
            lane.gain, lane.flag = value - start.choosing[by].value if start else None, contestant.flag
            lane.drift = contestant.choosing("drift").value if "drift" in contestant.lines[0].choosing else None
            is_wrecked = bool(contestant.flag) and not self.config.allow_flagged
            found[Standing(contestant, setting.ladder, setting.rate, is_wrecked)] = setting
        return {found[standing]: standing for standing in bracket.best_first(list(found))}

    def _extend(self, own: Sequence[Standing]) -> list[Setting]:
        """One more rate for a method whose best lies at an edge. Its jobs catch up within the round."""
        ladder = [each for each in self.settings if each.ladder == own[0].ladder]
        method, default, tried = ladder[0].lane.method, self.defaults.get(ladder[0].ladder), [e.rate for e in ladder]
        if default is None or self.extended[method] >= self.config.extensions:
            return []
        if not (side := bracket.edge(own, tried, str(self.record.by))):
            return []
        rates = (bracket.rate_at(default, rung) for rung in count(0, side))
        if (rate := next(rate for rate in rates if not min(tried) <= rate <= max(tried))) >= 1:
            return []
        self.extended[method] += 1
        log.info(
            "%s may do better at a %s rate, so %s=%s joins.", method, "higher" if side > 0 else "lower", RATE, rate
        )
        with composing():
            composed = [_at_rate(job.overrides, job.config, rate) for job in ladder[0].jobs]
            number = sum(len(each.jobs) for each in self.settings)
            jobs = [self.sweep.maker.make(*each, number + index) for index, each in enumerate(composed)]
        return self._enter([self.sweep.checker.check_one(job) for job in jobs])

    def _stop(self, reasons: dict[Setting, str]) -> None:
        for setting, reason in reasons.items():
            setting.lane.stopped = reason
            self.alive.remove(setting)

    def _seconds_to_finish(self, setting: Setting) -> float | None:
        every = [job for each in self.alive for job in each.jobs]
        return seconds_to_finish(setting.jobs, every, self.sweep.launcher.at_a_time(setting.jobs))

    def _finish(self) -> None:
        self._announce(len(SHARES))
        self._advance([job for each in self.alive for job in each.jobs], self.budget.leaves, len(SHARES))

        def is_over(setting: Setting) -> bool:
            return all(is_finished(job.folder) for job in setting.jobs)

        def is_worth_it() -> bool:
            has_begun = any(job.folder.has_trained for job in self.alive[0].jobs)
            return not has_begun or self.budget.forgives(self._seconds_to_finish(self.alive[0]) or 0)

        leader = None
        while not any(map(is_over, self.alive)) and leader is not self.alive[0]:  # the next, if one fails
            leader = self.alive[0]
            self._advance(leader.jobs, is_worth_it, len(SHARES))
        self.record.ran_out |= not all(map(is_over, self.alive))
        ended = [each for each in self.alive if is_over(each)] or self.alive[:1]
        self._stop({each: "the budget ran out" for each in self.alive if each not in ended})
