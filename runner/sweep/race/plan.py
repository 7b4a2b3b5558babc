"""`plan race`: checks a race as running it would, and prints its jobs, its rounds, what it may add, and its cost."""

import logging
from collections.abc import Callable, Sequence

from runner.core.console import console, logging_to
from runner.core.errors import counted
from runner.core.machine import GIB
from runner.evaluation.report.tables import print_table
from runner.launch.plan import rough_duration, show_plan, training_seconds
from runner.runs.race_record import read_race
from runner.sweep.executor import SweepJob
from runner.sweep.plan import show_next_jobs
from runner.sweep.race.bracket import CUTS, SHARES
from runner.sweep.race.entrants import METHOD, RATE, RETAIN_WEIGHT, SEED, Ladder, ladder_key, without_keys
from runner.sweep.race.finals import MAX_FINALISTS, SEEDS
from runner.sweep.race.forecast import LAST_ROUND, Bounds, Forecast
from runner.sweep.race.run import Race, prepare_race
from runner.sweep.race.state import NeedsTraining, Setting, all_jobs

log = logging.getLogger(__name__)


def plan_race(overrides: Sequence[str], *, every_key: bool = False) -> None:
    """Print the plan of the race that these overrides describe. With `every_key`, print each job's whole plan too."""
    with logging_to():
        race = prepare_race(overrides, planning=True)
        sweep = race.sweep
        next_jobs = _replay(race)
        jobs = all_jobs(race.state.settings)
        if every_key:
            for job in jobs:
                log.info("\n%s", job.label)
                show_plan(job.config, sweep.checker.resolution(job), sweep.checker.files, brief=False, every_key=True)
        sweep.executor.show_data_notes(jobs)
        sweep.executor.warn_once(sweep.checker.warnings)

        log.info("\nThe race is valid. It has %s. Its folder is %s", counted(len(jobs), "job"), sweep.folder)
        seconds = _full_run_seconds(race, jobs)
        _show_jobs(race, seconds)
        if not next_jobs:
            log.info("\nThe race has ended. Repeating it trains nothing, and writes the comparison again.")
            return
        forecast = Forecast(race.state, next_jobs)
        _show_rounds(race, forecast)
        _show_cost(race, forecast, seconds)
        _show_additions(race)
        _show_budget(race)

        if sweep.executor.runs_here:
            log.info("")
        else:
            log.info("\nRound %d is submitted first. Later rounds ask for the same, for fewer jobs.", race.record.round)
        show_next_jobs(sweep, next_jobs)


def _replay(race: Race) -> Sequence[SweepJob]:
    """Take the race's decisions again from the scores that it has stored, and return the jobs that it trains next."""
    with console.capture():  # the tables of past rounds are no part of a plan
        try:
            race.run_rounds()
        except NeedsTraining as stop:
            return stop.jobs
    return []


def _full_run_seconds(race: Race, jobs: Sequence[SweepJob]) -> dict[Ladder, float | None]:
    """Return the estimated time of training a job to its end, by its ladder. The rate and seed do not change it."""
    by_ladder = {ladder_key(job.overrides): job for job in jobs}
    return {ladder: training_seconds(race.sweep.checker.resolution(job)) for ladder, job in by_ladder.items()}


def _show_jobs(race: Race, seconds: dict[Ladder, float | None]) -> None:
    """Show a table of the jobs. Settings that differ only in their learning rate share a line."""
    lines: dict[tuple[str, ...], list[Setting]] = {}
    for setting in race.state.settings:
        lines.setdefault(_describe_setting(race, setting, seconds[setting.ladder]), []).append(setting)

    table = [["method", "other keys", "learning rates", "state", "jobs", "steps", "peak memory", "time"]]
    for (method, other_keys, state, *sizes), settings in lines.items():
        rates = ", ".join(f"{rate:g}" for rate in sorted(setting.rate for setting in settings))
        table.append([method, other_keys, rates, state, str(len(all_jobs(settings))), *sizes])
    filled = [index for index in range(len(table[0])) if any(row[index] for row in table[1:])]
    table = [[row[index] for index in filled] for row in table]
    print_table(
        "Jobs, with the steps and the estimated time of one full run", table, left=range(table[0].index("jobs"))
    )


def _describe_setting(race: Race, setting: Setting, seconds: float | None) -> tuple[str, ...]:
    """Return a setting's method, other swept keys, state, steps, peak memory and time. What is not known is empty."""
    job = setting.jobs[0]
    other_keys = race.sweep.factory.grid.swept_text(without_keys(job.overrides, METHOD, RATE, SEED))
    if job in race.state.retries:
        other_keys = f"{other_keys} {RETAIN_WEIGHT}={job.config.retain.weight}".strip()

    state = ""
    if setting.lane.stopped:
        state = "stopped"
    elif setting.is_finished:
        state = "finished"
    elif saved_steps := job.folder.checkpoint_steps():
        state = f"at step {saved_steps[-1]:,}"

    memory = race.sweep.checker.resolution(job).memory
    peak = f"{memory.estimate.total / GIB:.1f} GiB" if memory else ""
    duration = rough_duration(seconds) if seconds else ""
    return setting.lane.method, other_keys, state, f"{job.steps:,}", peak, duration


def _show_rounds(race: Race, forecast: Forecast) -> None:
    """Show a table of the rounds that are left: their jobs, the step at which those pause, and how they are scored."""
    jobs = all_jobs(race.state.alive)
    table = [["round", "data", "jobs", "held-out prompts", "trains to step"]]
    for number in forecast.rounds:
        prompts = f"all, up to {race.sweep.scoring.rows:,}"
        if number != LAST_ROUND:
            scoring = race.schedule.job_paused_at(jobs[0], number).spec.scoring
            assert scoring is not None and scoring.round_prompts is not None
            prompts = f"up to {min(scoring.round_prompts, scoring.rows):,}"
        share = f"{SHARES[number - 1]:.0%}"
        job_count = _describe_bounds(forecast.job_count(number), "{:,.0f}".format)
        table.append([str(number), share, job_count, prompts, _describe_last_steps(race, jobs, number)])
    title = "Rounds"
    if forecast.rounds[0] > 1:
        title = "Rounds that are left"
    print_table(title, table, left=(4,))


def _describe_last_steps(race: Race, jobs: Sequence[SweepJob], number: int) -> str:
    """Return the step at which the jobs end a round, with their methods if the jobs differ in it."""
    methods_by_step: dict[int, dict[str, None]] = {}
    for job in jobs:
        methods_by_step.setdefault(race.schedule.last_step(job, number), {})[job.config.rl_method.name] = None
    if len(methods_by_step) == 1:
        return f"{min(methods_by_step):,}"
    return "; ".join(f"{step:,} ({', '.join(sorted(methods))})" for step, methods in sorted(methods_by_step.items()))


def _show_cost(race: Race, forecast: Forecast, seconds: dict[Ladder, float | None]) -> None:
    """Show the cost of the rounds that are left in steps, full runs, time and GPU hours, beside that of the grid."""

    def seconds_of_step(job: SweepJob) -> float:
        """Return the estimated time of one of the job's steps."""
        return (seconds[ladder_key(job.overrides)] or 0) / (job.steps or 1)

    def gpu_hours_of_step(job: SweepJob) -> float:
        """Return the estimated GPU hours of one of the job's steps."""
        return seconds_of_step(job) * job.resources.gpus * job.config.hardware.nodes / 3600

    grid = race.state.grid_jobs
    units: dict[str, tuple[Callable[[SweepJob], float], Callable[[float], str]]] = {
        "steps": (lambda job: 1, "{:,.0f}".format),
        "full runs": (lambda job: 1 / (job.steps or 1), "{:,.1f}".format),
    }
    has_time = all(seconds.values())
    on_gpus = any(job.resources.gpus for job in grid)
    if has_time:
        units["time, summed over jobs"] = (seconds_of_step, rough_duration)
    if has_time and on_gpus:
        units["GPU hours"] = (gpu_hours_of_step, "{:,.2f}".format)

    table = [["", "these rounds", "every job to its end"]]
    for name, (cost_of_step, format_value) in units.items():
        of_grid = sum(cost_of_step(job) * (job.steps or 0) for job in grid)
        table.append([name, _describe_bounds(forecast.cost(cost_of_step), format_value), format_value(of_grid)])
    print_table("Cost of training", table, left=(0,))
    if not has_time:
        log.info("The time is not estimated, because the GPU's speed or the size of the model or data is not known.")
    elif on_gpus:
        log.info("The figures for GPUs are unmeasured: these estimates have never been compared with a GPU.")
    log.info("Evaluation comes on top: in every round, each job loads its model and answers held-out prompts.")
    log.info("On little data, that can cost more than the training. Any sampling during training is also left out.")


def _describe_bounds(bounds: Bounds, format_value: Callable[[float], str]) -> str:
    """Return "A to B", or a single value if both bounds read the same."""
    return " to ".join(dict.fromkeys(map(format_value, bounds)))


def _show_additions(race: Race) -> None:
    """Show the jobs that the race may still add, depending on its scores."""
    state = race.state
    additions = []
    if race.record.round <= CUTS:
        tuned = {setting.lane.method for setting in state.alive if setting.ladder in race.default_rates}
        if rates := sum(race.config.extensions - race.extensions[method] for method in tuned):
            additions.append(
                f"up to {counted(rates, 'more learning rate')} (race.extensions={race.config.extensions} for each "
                "method), if a method's best rate is its highest or lowest"
            )
        if len(state.settings) > 1:
            additions.append(
                f"more finalists, up to {MAX_FINALISTS} in all, if the race then costs under half the grid"
            )
    if retries := sum(map(state.may_retry, state.first_settings_per_method)):
        additions.append(
            f"up to {counted(retries, 'job')} with {RETAIN_WEIGHT} (one for each method), "
            "if a method's best rate forgets too much"
        )
    if len(state.settings) > len(state.first_settings_per_method):
        additions.append("the next lower rate of each finalist, if all the finalists end flagged")
    has_single_seeds = any(len(setting.jobs) == 1 for setting in state.alive)
    if len(state.first_settings_per_method) > 1 and has_single_seeds:
        additions.append(f"{SEEDS - 1} more seeds each of the leader and its rival, if the leader looks clearly ahead")
    if additions:
        log.info("\nDepending on the scores, the race may add jobs, each of which costs one full run at most:")
        log.info("  * %s", "\n  * ".join(additions))


def _show_budget(race: Race) -> None:
    """Show `race.budget`, and how much of it earlier attempts have spent."""
    budget = race.config.budget_seconds
    if not budget:
        return
    earlier = read_race(race.sweep.folder)
    log.info("\nrace.budget=%s can end the rounds early. Only the leaders then go to the end.", race.config.budget)
    if earlier and earlier.seconds >= budget:
        log.warning("Earlier attempts have spent the whole budget. Raise race.budget to run these rounds.")
    elif earlier:
        log.info("Earlier attempts have spent %s of it.", rough_duration(earlier.seconds))
