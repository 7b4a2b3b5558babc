"""`race`: advances a sweep's jobs in rounds, stops the losers, and names the best.

It stores no state but the time spent. A repeated command takes the same decisions again from the scores that the jobs
have stored, and trains only what is missing.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from runner.config.sections.train import RaceConfig
from runner.core.console import logging_to
from runner.core.errors import Refusal, RunFailed
from runner.core.signals import stop
from runner.evaluation.comparison import Comparison, compare
from runner.evaluation.measures.estimates import MEASURES
from runner.evaluation.record import create_best_link, remove_best_link
from runner.evaluation.report.tables import format_forgetting, print_table
from runner.launch.claim import locked
from runner.runs.folder import RunFolder, is_finished
from runner.runs.race_record import Lane, RaceRecord
from runner.sweep.jobs import compose_jobs
from runner.sweep.outcome import SweepOutcome
from runner.sweep.race import bracket, entrants, finals
from runner.sweep.race.bracket import CUTS, Standing
from runner.sweep.race.budget import TimeBudget, report_cost
from runner.sweep.race.entrants import RATE, Ladder
from runner.sweep.race.state import OUT_OF_TIME, RaceState, Setting, Standings, all_jobs
from runner.sweep.setup import Sweep, prepare_sweep, read_grid, resumable

log = logging.getLogger(__name__)


def race(overrides: Sequence[str]) -> int:
    """Run the race that these overrides describe, and return the exit status."""
    run_race(overrides)
    return 0


def run_race(overrides: Sequence[str]) -> SweepOutcome:
    """Run the race that these overrides describe, and return how its jobs ended."""
    with logging_to(), stop.listening():
        with resumable("race"):
            prepared = prepare_race(overrides)
        folder = prepared.sweep.folder
        with resumable("race", folder), locked(RunFolder(folder)):
            outcome = prepared.run()
        prepared.sweep.log_failures()
    return outcome


def prepare_race(overrides: Sequence[str], *, planning: bool = False) -> "Race":
    """Choose and check the first jobs of a race, and return it ready to run. `planning` is as in `prepare_sweep`."""
    time_budget = TimeBudget()
    grid, searching = read_grid(overrides)
    grid = entrants.with_every_method(grid)
    entrants.check_race_size(grid)
    given = compose_jobs(grid, searching)
    entrants.check_entrants([job.config for job in given], searching)
    composed, default_rates = entrants.with_initial_rates(given)
    if default_rates:
        grid = replace(grid, swept=grid.swept | {RATE})
    sweep = prepare_sweep(grid, composed, racing=True, planning=planning)
    if unknown := [job.label for job in sweep.jobs if job.steps is None]:
        raise Refusal(
            f"A race counts its jobs' steps, and the model or the data of {unknown[0]} is out of reach here. "
            "Check model.path and data.path, your login to the hub, and your connection."
        )
    return Race(sweep, given[0].config.race, default_rates, time_budget)


class Race:
    """Takes a sweep's jobs through the rounds, and compares them at the end."""

    def __init__(
        self, sweep: Sweep, config: RaceConfig, default_rates: dict[Ladder, float], time_budget: TimeBudget
    ) -> None:
        self.sweep = sweep
        self.config = config
        self.default_rates = default_rates  # of the ladders whose rates the race chooses
        self.time_budget = time_budget
        self.state = RaceState(sweep, config, time_budget)
        self.record = self.state.record
        self.schedule = self.state.schedule
        self.extensions: Counter[str] = Counter()  # how many further rates each method has got

    def run(self) -> SweepOutcome:
        """Run the rounds, report their cost, link to the race's choice, and return how the jobs ended."""
        state = self.state
        self.time_budget.begin(self.sweep.folder, self.record)
        try:
            self.run_rounds()
        finally:
            self.time_budget.save()

        self.record.summary = report_cost(self.record, state.grid_jobs, state.retries, state.repeats)
        self.record.summary += finals.retention_advice(state)
        comparison = self._compare_jobs()
        self.time_budget.save()
        return SweepOutcome(self.sweep, all_jobs(state.settings), comparison=comparison, notes=self.record.summary)

    def run_rounds(self) -> None:
        """Run every round, and then the replacements and further seeds. A planned race ends with `NeedsTraining`."""
        for cut in range(1, CUTS + 1):
            is_complete = self._run_round(cut)
            if not is_complete:
                self._keep_only_leaders()
                break
        finals.run_last_round(self.state)
        if not self.record.ran_out:
            finals.replace_flagged_finalists(self.state)
        if not self.record.ran_out:
            finals.repeat_with_other_seeds(self.state)

    def _run_round(self, cut: int) -> bool:
        """Run round number `cut`: train, add further rates or retries, and stop the losers.

        Return False if the time budget ran out before the round was complete.
        """
        state = self.state
        state.begin_round(cut)

        def has_time() -> bool:
            """True if the budget has more left than finishing the leader needs."""
            return self.time_budget.has_time(state.seconds_to_finish_leader)

        def is_past_cut(setting: Setting) -> bool:
            """True if one of the setting's jobs has already trained beyond this round."""
            return any(self.schedule.job_paused_at(job, cut).is_past_pause for job in setting.jobs)

        while True:
            # These are not ranked: their later weights would beat the others by having seen more data.
            past_cut = [setting for setting in state.alive if is_past_cut(setting)]
            jobs = all_jobs(setting for setting in state.alive if setting not in past_cut)
            state.train_and_stop_failed([self.schedule.job_paused_at(job, cut) for job in jobs], has_time)

            standings = self._rank_and_record(cut)
            if any(setting not in standings and setting not in past_cut for setting in state.alive):
                if cut == 1:  # later, the last complete round says more
                    state.alive = list(dict.fromkeys([*standings, *state.alive]))
                return False
            state.alive = list(dict.fromkeys([*standings, *past_cut]))

            added = []
            for method_standings in _by_method(standings).values():
                added += self._extend_ladder(method_standings)
            if not added:
                added = state.retry_with_retention(standings)
            if not added:
                break
            state.alive += added

        for setting in past_cut:
            setting.lane.set_value(cut, None)
            log.info("%s has trained past this round already, so it goes on without a score.", setting.lane.name)
        if standings:
            self._stop_losers(cut, standings)
        return True

    def _rank_and_record(self, cut: int) -> Standings:
        """Rank the settings scored in this round, record their scores and tokens, and return the standings."""
        ranked = self.state.rank(lambda job: self.schedule.job_paused_at(job, cut).stored_scores)
        if ranked is None:
            return {}
        ranking, standings = ranked
        self.record.by = ranking.by

        for setting, standing in standings.items():
            setting.standing = standing
            contestant = standing.contestant
            lane = setting.lane
            lane.set_value(cut, standing.value)
            lane.gain = None
            if contestant.start:
                lane.gain = standing.value - contestant.start.choosing[standing.by].value
            lane.forgetting = contestant.forgetting
            lane.flag = contestant.flag
            for job, entry in zip(setting.jobs, contestant.entries, strict=False):
                assert entry.scores is not None
                self.state.token_budget.add_round(self.schedule.job_paused_at(job, cut), entry.scores)
        return standings

    def _extend_ladder(self, standings: Sequence[Standing]) -> list[Setting]:
        """Add one more learning rate if a method's best is the highest or lowest tried, and return the new settings."""
        settings = self.state.settings_on_ladder(bracket.choose_favourite(standings, is_last_place=False).ladder)
        first = settings[0]
        method = first.lane.method
        default_rate = self.default_rates.get(first.ladder)
        if default_rate is None or self.extensions[method] >= self.config.extensions:
            return []

        tried = [setting.rate for setting in settings]
        side = bracket.extension_direction(standings, tried)
        if side == 0:
            return []
        rates = (bracket.rate_at_rung(default_rate, rung) for rung in itertools.count(0, side))
        rate = next(rate for rate in rates if not min(tried) <= rate <= max(tried))
        if rate >= 1:
            return []

        self.extensions[method] += 1
        direction = "higher" if side > 0 else "lower"
        log.info("%s may do better at a %s rate, so %s=%s joins.", method, direction, RATE, rate)
        return self.state.add_settings(self.state.copy_jobs(first.jobs, RATE, rate))

    def _stop_losers(self, cut: int, standings: Standings) -> None:
        """Stop the settings that do not continue to the next round, and print the round's table."""
        losers: dict[Standing, str] = {}
        for method_rank, (method, method_standings) in enumerate(_by_method(standings).items(), start=1):
            places = bracket.survivor_count(cut, self.state.first_settings_per_method[method], method_rank)
            losers |= bracket.choose_losers(method_standings, places)

        reasons = {setting: losers[standing] for setting, standing in standings.items() if standing in losers}
        if cut == CUTS:
            reasons = finals.choose_finalists(self.state, standings, reasons)
        self.state.stop(reasons)
        _print_round(self.record, [setting.lane for setting in standings])

    def _keep_only_leaders(self) -> None:
        """Stop all but each method's best setting, because the budget has ended within a round."""
        self.record.ran_out = True
        log.info("\nThe budget has no room for more rounds, so the leaders go to the end.")
        leaders: dict[str, Setting] = {}
        for setting in self.state.alive:
            leaders.setdefault(setting.lane.method, setting)
        self.state.stop({setting: OUT_OF_TIME for setting in self.state.alive if setting not in leaders.values()})

    def _compare_jobs(self) -> Comparison:
        """Write the comparison report, and link `best` to its choice. Raise `RunFailed` if no job can be scored.

        An unfinished leader takes part with its last checkpoint.
        """
        folder = self.sweep.folder
        summary = self.record.summary
        started = [job for job in all_jobs(self.state.settings) if job.folder.config_file.exists()]
        paths = {job.folder.path: job.folder.path for job in started}
        leader = self.state.alive[0].jobs[0]
        if not is_finished(leader.folder) and leader.folder.checkpoint_steps():
            step = leader.folder.checkpoint_steps()[-1]
            paths[leader.folder.path] = leader.folder.checkpoint(step)
            summary.append(f"{leader.label} is unfinished, at step {step} of {leader.steps}.")

        idle = [lane.name for lane in self.record.lanes if not any((folder / name).exists() for name in lane.jobs)]
        if idle:
            summary.append(f"Never started, and so not part of the verdict: {', '.join(idle)}.")
        if self.record.ran_out:
            summary.append(f"race.budget={self.config.budget} cut it short. Repeat it with a larger one to go on.")
        remove_best_link(folder)
        self.record.write(folder)  # the report reads it

        comparison = compare(
            list(paths.values()),
            folder,
            trust_code=True,
            by=self.config.by,
            rows=self.config.rows,
            rewards=self.config.rewards,
            allow_flagged=self.config.allow_flagged,
            retain=self.sweep.scoring.retain,
            retain_limit=self.sweep.retain_limit,
        )
        rankings = comparison.rankings
        if not rankings or rankings[0].by is None:
            raise RunFailed("No job of the race could be scored, so there is no winner.")
        log.info("\n%s", "\n".join(summary))
        log.info("%s", create_best_link(folder, rankings[0].choice))
        return comparison


def _by_method(standings: Standings) -> dict[str, list[Standing]]:
    """Return each method's standings. The methods come best first too."""
    grouped: dict[str, list[Standing]] = {}
    for setting, standing in standings.items():
        grouped.setdefault(setting.lane.method, []).append(standing)
    return grouped


def _print_round(record: RaceRecord, lanes: Sequence[Lane]) -> None:
    """Print each setting's score after a round, and whether it goes on."""
    measure = MEASURES[str(record.by)]
    table = [["method", "setting", measure.title, "gain", "forgetting", ""]]
    for lane in lanes:
        value = measure.format_value(lane.values[-1] or 0)
        gain = ""
        if lane.gain is not None:
            gain = measure.format_value(lane.gain, "+")
        outcome = "goes on"
        if lane.stopped:
            outcome = f"stops: {lane.stopped}"
        table.append([lane.method, lane.label, value, gain, format_forgetting(lane.forgetting), outcome])
    print_table(f"After round {record.round}, on a part of the held-out prompts", table, left=(0, 1, 5))
