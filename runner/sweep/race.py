"""`race`: advances a sweep's jobs in rounds, stops the losers, and names the best.

It keeps no state but the time spent. A repeated command takes the same decisions again from the scores that the jobs
have stored, and trains only what is missing.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from runner.config.sections.train import RaceConfig
from runner.core.console import logging_to
from runner.core.errors import Refusal
from runner.core.signals import stop
from runner.launch.claim import locked
from runner.runs.folder import RunFolder
from runner.sweep import bracket, finals
from runner.sweep.bracket import CUTS, Standing
from runner.sweep.budget import Budget
from runner.sweep.cost import report_cost
from runner.sweep.entrants import RATE, Ladder, check_entrants, check_race_size, with_every_method, with_first_rates
from runner.sweep.field import Field, Setting, Standings
from runner.sweep.finish import conclude, show_round
from runner.sweep.setup import Sweep, composing, read_grid, resumable, set_up, valid_configs

log = logging.getLogger(__name__)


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
        check_race_size(grid)
        given = valid_configs(grid, searching)
        check_entrants([config for _, config in given], searching)
        composed, defaults = with_first_rates(given)
        if defaults:
            grid = replace(grid, swept=grid.swept | {RATE})
        sweep = set_up(grid, composed, racing=True)
    if unknown := [job.label for job in sweep.jobs if job.steps is None]:
        raise Refusal(f"A race counts its jobs' steps, and the model or the data of {unknown[0]} is out of reach here.")
    return Race(sweep, given[0][1].race, defaults, budget)


class Race:
    def __init__(self, sweep: Sweep, config: RaceConfig, defaults: dict[Ladder, float], budget: Budget) -> None:
        """`defaults` has the default rate of each ladder whose rates the race chooses."""
        self.sweep, self.config, self.defaults, self.budget = sweep, config, defaults, budget
        self.field = Field(sweep, config, budget)
        self.record, self.rounds = self.field.record, self.field.rounds
        self.extended: Counter[str] = Counter()

    def run(self) -> None:
        field, record = self.field, self.record
        self.budget.begin(self.sweep.folder, record)
        try:
            if not all(self._round(cut) for cut in range(1, CUTS + 1)):
                record.ran_out = True
                log.info("\nThe budget has no room for more rounds, so the leaders go to the end.")
                leaders = {each.lane.method: each for each in reversed(field.alive)}.values()
                field.stop({each: "the budget ran out" for each in field.alive if each not in leaders})
            finals.run_last_round(field)
            for step in (finals.replace_flagged_finalists, finals.repeat_with_other_seeds):
                if not record.ran_out:
                    step(field)
        finally:
            self.budget.save()
        record.summary = report_cost(record, field.grid, field.retries, field.repeats)
        record.summary += finals.untried_retention(field)
        conclude(self.sweep, self.config, record, field.jobs, field.alive[0].jobs[0])
        self.budget.save()

    def _round(self, cut: int) -> bool:
        """Train up to a cut, with the settings that join on the way, and stop the losers. False if the budget ends."""
        field = self.field
        field.announce(cut)

        def has_time() -> bool:
            return self.budget.leaves(lambda: field.seconds_to_finish(field.alive[0]))

        def is_ahead(setting: Setting) -> bool:
            return any(self.rounds.until(job, cut).is_past_pause for job in setting.jobs)

        while True:
            # Their later weights would beat the others by having seen more data.
            ahead = list(filter(is_ahead, field.alive))
            jobs = [self.rounds.until(job, cut) for each in field.alive if each not in ahead for job in each.jobs]
            field.advance(jobs, has_time)
            standings = self._standings(cut)
            if any(each not in standings and each not in ahead for each in field.alive):
                if cut == 1:  # later, the last whole round says more
                    field.alive = list(dict.fromkeys([*standings, *field.alive]))
                return False
            field.alive = list(dict.fromkeys([*standings, *ahead]))
            added = [new for own in _by_method(standings).values() for new in self._extend(own)]
            if not (added := added or field.retry_with_retention(standings)):
                break
            field.alive += added
        for each in ahead:
            each.lane.set_value(cut, None)
            log.info("%s has trained past this round already, so it goes on without a score.", each.lane.name)
        if standings:
            self._cut(cut, standings)
        return True

    def _cut(self, cut: int, standings: Standings) -> None:
        stopped: dict[Standing, str] = {}
        for place, (method, own) in enumerate(_by_method(standings).items(), 1):
            stopped |= bracket.losers(own, bracket.places(self.field.entered[method], cut, place))
        reasons = {each: stopped[standing] for each, standing in standings.items() if standing in stopped}
        self.field.stop(finals.choose_finalists(self.field, standings, reasons) if cut == CUTS else reasons)
        show_round(self.record, [each.lane for each in standings])

    def _standings(self, cut: int) -> Standings:
        """Rank the settings that have ended this round, and put their scores on record."""
        if (ranked := self.field.rank(lambda job: self.rounds.until(job, cut).stored_scores)) is None:
            return {}
        ranking, standings = ranked
        self.record.by = ranking.by
        for setting, standing in standings.items():
            setting.standing, lane, contestant = standing, setting.lane, standing.contestant
            lane.set_value(cut, standing.value)
            lane.gain = standing.value - contestant.start.choosing[standing.by].value if contestant.start else None
            lane.forgetting, lane.flag = contestant.forgetting, contestant.flag
            for job, entry in zip(setting.jobs, contestant.entries, strict=False):
                assert entry.scores is not None
                self.field.ledger.add_round(self.rounds.until(job, cut), entry.scores)
        return standings

    def _extend(self, own: Sequence[Standing]) -> list[Setting]:
        """One more rate for a method whose best lies at an edge. Its jobs catch up within the round."""
        ladder = self.field.ladder(bracket.favourite(own, is_last=False).ladder)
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
        return self.field.enter(self.field.varied_jobs(ladder[0].jobs, RATE, rate))


def _by_method(standings: Standings) -> dict[str, list[Standing]]:
    """Return each method's standings. The methods come best first too."""
    grouped: dict[str, list[Standing]] = {}
    for setting, standing in standings.items():
        grouped.setdefault(setting.lane.method, []).append(standing)
    return grouped
