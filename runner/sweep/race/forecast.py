"""Works out which rounds a race has left, how many jobs each can have, and the least and the most that they cost.

Who survives a round depends on scores that do not exist yet, so only the next round is exact. The later ones are
bounded by the places that `bracket` gives. Further rates, retries, finalists and seeds are not counted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runner.runs.folder import is_finished
from runner.sweep.executor import SweepJob
from runner.sweep.race import bracket
from runner.sweep.race.bracket import CUTS, METHODS_AT_FULL_WIDTH, SHARES
from runner.sweep.race.state import RaceState, Setting

LAST_ROUND = len(SHARES)


class Bounds(NamedTuple):
    """The least and the most that a quantity can come to."""

    least: float
    most: float


@dataclass(frozen=True)
class Forecast:
    """Bounds the work of a race that has been replayed up to the jobs that it trains next."""

    state: RaceState
    next_jobs: Sequence[SweepJob]

    @property
    def rounds(self) -> range:
        """Return the numbers of the rounds that are left, the current one included."""
        return range(self.state.record.round, LAST_ROUND + 1)

    def job_count(self, number: int) -> Bounds:
        """Return how many jobs take part in a round."""
        return self._sum_over_round(number, lambda job: 1)

    def cost(self, cost_of_step: Callable[[SweepJob], float]) -> Bounds:
        """Return the cost of all the rounds that are left, given that of one step of each job."""
        costs = [self._round_cost(number, cost_of_step) for number in self.rounds]
        return Bounds(sum(cost.least for cost in costs), sum(cost.most for cost in costs))

    def _round_cost(self, number: int, cost_of_step: Callable[[SweepJob], float]) -> Bounds:
        """Return the cost of one round."""
        return self._sum_over_round(number, lambda job: self._steps_in_round(job, number) * cost_of_step(job))

    def _steps_in_round(self, job: SweepJob, number: int) -> int:
        """Return how many steps a job takes in a round, if it gets there."""
        if is_finished(job.folder):
            return 0
        schedule = self.state.schedule
        first = max(job.folder.checkpoint_steps(), default=0)
        if number > self.rounds[0]:
            first = max(first, schedule.last_step(job, number - 1))
        return max(schedule.last_step(job, number) - first, 0)

    def _sum_over_round(self, number: int, value: Callable[[SweepJob], float]) -> Bounds:
        """Return the bounds of the sum of `value` over the jobs of a round."""
        if number == self.rounds[0]:
            total = sum(map(value, self.next_jobs))
            return Bounds(total, total)

        cut = number - 1
        certain = 0.0
        by_method: dict[str, list[float]] = {}
        for setting in self.state.alive:
            of_setting = sum(map(value, setting.jobs))
            if self._is_past_cut(setting, cut):
                certain += of_setting
            else:
                by_method.setdefault(setting.lane.method, []).append(of_setting)
        survivors = self._sum_over_survivors(cut, by_method)
        return Bounds(certain + survivors.least, certain + survivors.most)

    def _is_past_cut(self, setting: Setting, cut: int) -> bool:
        """True if the setting has already trained beyond a cut, and so passes it without taking a place."""
        return any(self.state.schedule.job_paused_at(job, cut).is_past_pause for job in setting.jobs)

    def _sum_over_survivors(self, cut: int, by_method: dict[str, list[float]]) -> Bounds:
        """Return the bounds of a sum over the settings that pass a cut, given each method's values for its settings."""
        if not by_method:
            return Bounds(0, 0)
        cheapest = [min(values) for values in by_method.values()]
        if cut == CUTS:  # the leader goes to the end, and so does the second method's best unless that is flagged
            dearest = sorted((max(values) for values in by_method.values()), reverse=True)
            return Bounds(min(cheapest), sum(dearest[:2]))

        behind = []  # each method's most if it is not among the best methods
        gains = []  # and what it adds to that if it is
        for method, values in by_method.items():
            first_count = self.state.first_settings_per_method[method]
            dearest = sorted(values, reverse=True)
            behind.append(sum(dearest[: bracket.survivor_count(cut, first_count, METHODS_AT_FULL_WIDTH + 1)]))
            gains.append(sum(dearest[: bracket.survivor_count(cut, first_count)]) - behind[-1])
        return Bounds(sum(cheapest), sum(behind) + sum(sorted(gains, reverse=True)[:METHODS_AT_FULL_WIDTH]))
