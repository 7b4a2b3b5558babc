"""`race`: advances a sweep's jobs in rounds, stops the losers, and names the best.

It keeps no state but the time spent. A repeated command takes the same decisions again from the scores that the jobs
have stored, and trains only what is missing.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from runner.config.race import RaceConfig
from runner.core.console import logging_to
from runner.core.errors import Refusal, RunFailed
from runner.core.signals import stop
from runner.launch.claim import is_finished, locked
from runner.runs.folder import RunFolder
from runner.runs.race_record import Lane, RaceRecord
from runner.sweep import bracket
from runner.sweep.bracket import CUTS, SHARES, Standing
from runner.sweep.budget import Budget, seconds_to_finish
from runner.sweep.entrants import (
    METHOD,
    RATE,
    RETAIN_WEIGHT,
    SEED,
    Ladder,
    check_entrants,
    ladder_of,
    varied,
    with_every_method,
    with_first_rates,
    without,
)
from runner.sweep.finish import conclude, show_round
from runner.sweep.launcher import SweepJob
from runner.sweep.rounds import Rounds
from runner.sweep.setup import Sweep, composing, read_grid, resumable, set_up, valid_configs
from runner.sweep.status import record_jobs
from runner.use.compare.best import remove_link
from runner.use.compare.entries import Entry
from runner.use.compare.judging import add_verdicts
from runner.use.compare.options import Rules
from runner.use.compare.ranking import Ranking, rank
from runner.use.compare.scores import RunScores

log = logging.getLogger(__name__)

RETRY_WEIGHT = 1.0  # the retain.weight with which a rate that forgot too much is tried again
SEEDS = 3  # of a leader that looks clearly ahead, and of its nearest rival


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
        grid = with_every_method(grid)
        given = valid_configs(grid, searching)
        check_entrants([config for _, config in given], searching)
        composed, defaults = with_first_rates(given)
        if defaults:
            grid = replace(grid, swept=grid.swept | {RATE})
        sweep = set_up(grid, composed, racing=True)
    if unknown := [job.label for job in sweep.jobs if job.steps is None]:
        raise Refusal(f"A race counts its jobs' steps, and the model or the data of {unknown[0]} is out of reach here.")
    return Race(sweep, given[0][1].race, defaults, budget)


@dataclass(eq=False)
class Setting:
    jobs: list[SweepJob]  # one for each seed
    lane: Lane

    @property
    def is_finished(self) -> bool:
        return all(is_finished(job.folder) for job in self.jobs)

    @property
    def ladder(self) -> Ladder:
        return ladder_of(self.jobs[0].overrides)

    @property
    def rate(self) -> float:
        return self.jobs[0].config.learning_rate


class Race:
    def __init__(self, sweep: Sweep, config: RaceConfig, defaults: dict[Ladder, float], budget: Budget) -> None:
        """`defaults` has the default rate of each ladder whose rates the race chooses."""
        self.sweep, self.config, self.defaults, self.budget = sweep, config, defaults, budget
        self.record = RaceRecord(list(SHARES), budget_seconds=config.budget_seconds)
        self.rules = Rules(by=config.by, allow_flagged=config.allow_flagged, retain_limit=sweep.retain_limit)
        self.maker = sweep.maker
        self.settings: list[Setting] = []
        self.repeats: list[SweepJob] = []  # with further seeds
        self._enter(sweep.jobs)
        self.entered = Counter(each.lane.method for each in self.settings)
        self.extended: Counter[str] = Counter()
        self.rounds = Rounds(sweep.jobs, config.by)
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
            if not self.record.ran_out:
                self._replace_flagged_finalists()
                self._repeat_with_other_seeds()
        finally:
            self.budget.save()
        jobs = [job for each in self.settings for job in each.jobs]
        remove_link(self.sweep.folder)
        conclude(self.sweep, self.config, self.record, jobs, self.repeats, self.alive[0].jobs)
        self.budget.save()

    def _enter(self, jobs: Sequence[SweepJob]) -> list[Setting]:
        groups: dict[tuple[str, ...], list[SweepJob]] = {}
        for job in jobs:
            groups.setdefault(without(job.overrides, SEED), []).append(job)
        entered = []
        for overrides, own in groups.items():
            label = self.maker.grid.label(without(overrides, METHOD)).replace("The run", "")
            names = [self._name_of(job) for job in own]
            entered.append(Setting(own, Lane(own[0].config.rl_method.name, label, names, own[0].config.learning_rate)))
        self.settings += entered
        self.record.lanes += [each.lane for each in entered]
        return entered

    def _name_of(self, job: SweepJob) -> str:
        return os.path.relpath(job.folder.path, self.sweep.folder)

    def _varied_jobs(self, jobs: Sequence[SweepJob], key: str, value: float) -> list[SweepJob]:
        """Return checked copies of these jobs with another value for `key`, which their folders' names then show."""
        grid, number = self.maker.grid, sum(len(each.jobs) for each in self.settings)
        self.maker = replace(self.maker, grid=replace(grid, swept=grid.swept | {key}))
        with composing():
            composed = [varied(job.overrides, job.config, key, value) for job in jobs]
            made = [self.maker.make(*each, number + index) for index, each in enumerate(composed)]
        return [self.sweep.checker.check_one(job) for job in made]

    def _distance_from_middle(self, setting: Setting) -> float:
        rates = sorted(each.rate for each in self.settings if each.ladder == setting.ladder)
        return abs(rates.index(setting.rate) - len(rates) // 2)

    def _train(self, jobs: Sequence[SweepJob], go_on: Callable[[], bool], cut: int) -> None:
        launcher, to_do = self.sweep.launcher, [job for job in jobs if not job.is_done]
        self.budget.save()
        if to_do and go_on():
            record_jobs(self.sweep.folder, jobs, launcher.at_a_time(to_do), self._later_steps(cut))
            launcher.start(to_do)
            launcher.wait(to_do, go_on)

    def _advance(self, jobs: Sequence[SweepJob], go_on: Callable[[], bool], cut: int) -> None:
        """Train these jobs, and take the settings out of the race whose jobs have failed."""
        self._train(jobs, go_on, cut)
        launcher = self.sweep.launcher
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
            added = [new for own in by_method.values() for new in self._extend(own)]
            if not (added := added or self._retries(standings)):
                break
            self.alive += added
        for each in ahead:
            each.lane.set_value(cut, None)
            log.info("%s has trained past this round already, so it goes on without a score.", each.lane.name)
        if not standings:
            return True
        stopped: dict[Standing, str] = {}
        for method, own in by_method.items():
            stopped |= bracket.losers(own, bracket.places(self.entered[method], cut), is_last=cut == CUTS)
        if cut == CUTS:
            favourites = [each for each in standings.values() if each not in stopped]
            room = bracket.room_at_the_end([len(each.lane.values) for each in self.settings])
            going_on = bracket.finalists(list(standings.values()), favourites, room)
            stopped |= {each: bracket.why_it_stops(each, going_on[0]) for each in favourites}
            stopped = {each: reason for each, reason in stopped.items() if each not in going_on}
        self._stop({each: stopped[standing] for each, standing in standings.items() if standing in stopped})
        show_round(self.record, [each.lane for each in standings])
        return True

    def _rank(
        self, scores_of: Callable[[SweepJob], RunScores | None]
    ) -> tuple[Ranking, dict[Setting, Standing]] | None:
        """Rank the settings still in the race whose jobs all have such scores. Their standings come best first."""
        entries, owners = [], {}
        for setting in self.alive:
            if all(scores := [scores_of(job) for job in setting.jobs]):
                for job, own in zip(setting.jobs, scores, strict=True):
                    entries.append(Entry(str(job.folder.path), job.folder, job.config, status="finished", scores=own))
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
            is_barred = bool(contestant.flags) and not self.config.allow_flagged
            found[Standing(contestant, ranking.by, setting.ladder, setting.rate, is_barred)] = setting
        return ranking, {found[standing]: standing for standing in bracket.best_first(list(found))}

    def _standings(self, cut: int) -> dict[Setting, Standing]:
        """Of the settings that have ended this round, best first."""
        if (ranked := self._rank(lambda job: self.rounds.until(job, cut).stored_scores)) is None:
            return {}
        ranking, standings = ranked
        self.record.by = ranking.by
        for setting, standing in standings.items():
            lane, contestant = setting.lane, standing.contestant
            lane.set_value(cut, standing.value)
            lane.gain = standing.value - contestant.start.choosing[standing.by].value if contestant.start else None
            lane.forgetting, lane.flag = contestant.forgetting, contestant.flag
        return standings

    def _extend(self, own: Sequence[Standing]) -> list[Setting]:
        """One more rate for a method whose best lies at an edge. Its jobs catch up within the round."""
        ladder = [each for each in self.settings if each.ladder == bracket.favourite(own, is_last=False).ladder]
        method, default, tried = ladder[0].lane.method, self.defaults.get(ladder[0].ladder), [e.rate for e in ladder]
        if default is None or self.extended[method] >= self.config.extensions:
            return []
        if not (side := bracket.edge(own, tried)):
            return []
        rates = (bracket.rate_at(default, rung) for rung in count(0, side))
        if (rate := next(rate for rate in rates if not min(tried) <= rate <= max(tried))) >= 1:
            return []
        self.extended[method] += 1
        log.info(
            "%s may do better at a %s rate, so %s=%s joins.", method, "higher" if side > 0 else "lower", RATE, rate
        )
        return self._enter(self._varied_jobs(ladder[0].jobs, RATE, rate))

    def _retries(self, standings: Mapping[Setting, Standing]) -> list[Setting]:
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
            log.info("%s scores best and forgets too much, so it joins with %s=%g.", name, RETAIN_WEIGHT, RETRY_WEIGHT)
            added += self._enter(self._varied_jobs(own[barred].jobs, RETAIN_WEIGHT, RETRY_WEIGHT))
        return added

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

        def is_worth_it() -> bool:
            has_begun = any(job.folder.has_trained for job in self.alive[0].jobs)
            return not has_begun or self.budget.forgives(self._seconds_to_finish(self.alive[0]) or 0)

        leader = None
        while (
            not any(each.is_finished for each in self.alive) and leader is not self.alive[0]
        ):  # the next, if one fails
            leader = self.alive[0]
            self._advance(leader.jobs, is_worth_it, len(SHARES))
        self.record.ran_out |= not all(each.is_finished for each in self.alive)
        ended = [each for each in self.alive if each.is_finished] or self.alive[:1]
        self._stop({each: "the budget ran out" for each in self.alive if each not in ended})

    def _replace_flagged_finalists(self) -> None:
        """A finalist may be flagged only in its second half. Its rate is retried, or the one below it goes on."""
        if (ranked := self._rank(lambda job: job.stored_scores)) is None:
            return
        ranking, standings = ranked
        if not (added := self._retries(standings)) and ranking.choice is None:
            for setting in (each for each, standing in standings.items() if standing.is_barred):
                below = [each for each in self.settings if each.ladder == setting.ladder and each.rate < setting.rate]
                slower = max(below, key=lambda each: each.rate, default=None)
                if slower and len(slower.lane.values) == CUTS and not slower.lane.flag and (slower.lane.gain or 0) > 0:
                    log.info("%s ended flagged, so %s goes on.", setting.lane.name, slower.lane.name)
                    added.append(slower)
        for setting in added:
            setting.lane.stopped = None
        self.alive += added
        self._advance([job for each in added for job in each.jobs], self.budget.leaves, len(SHARES))
        unfinished = [each for each in added if each in self.alive and not each.is_finished]
        self.record.ran_out |= bool(unfinished)
        self._stop(dict.fromkeys(unfinished, "the budget ran out"))

    def _repeat_with_other_seeds(self) -> None:
        """Give a method that looks clearly ahead, and its nearest rival, the seeds that naming a winner needs."""
        while ranked := self._rank(lambda job: job.stored_scores):
            ranking, standings = ranked
            if not (ranking.verdict and ranking.verdict.looks_clear) or ranking.verdict.is_clear:
                return
            first_two = [finalist.contestant for finalist in ranking.verdict.finalists[:2]]
            lone = [e for e, standing in standings.items() if standing.contestant in first_two and len(e.jobs) == 1]
            if not lone or not self._add_seeds(lone):
                return

    def _add_seeds(self, settings: Sequence[Setting]) -> bool:
        """Train these settings with further seeds, and return whether all of those finished."""
        names = " and ".join(each.lane.name for each in settings)
        log.info("\nOne method looks clearly ahead. To rule out a lucky seed, the race repeats %s.", names)
        new: list[SweepJob] = []
        for setting in settings:
            (job,) = setting.jobs
            for seed in range(job.config.train.seed + 1, job.config.train.seed + SEEDS):
                (repeat,) = self._varied_jobs([job], SEED, seed)
                setting.jobs.append(repeat)
                setting.lane.jobs.append(self._name_of(repeat))
                new.append(repeat)
        self.repeats += new
        self._train(new, self.budget.leaves, len(SHARES))
        unfinished = [job for job in new if not is_finished(job.folder)]
        self.record.ran_out |= any(job.folder.path not in self.sweep.launcher.failed for job in unfinished)
        return not unfinished
