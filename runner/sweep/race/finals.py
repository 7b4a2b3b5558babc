"""The end of a race: what goes to the last round, what replaces a finalist that is flagged, and the further seeds."""

import logging
from collections.abc import Sequence

from runner.runs.folder import is_finished
from runner.sweep.race import bracket
from runner.sweep.race.bracket import CUTS, SHARES
from runner.sweep.race.state import FAILED, OUT_OF_TIME, RaceState, Setting, Standings, all_jobs

log = logging.getLogger(__name__)

MAX_FINALISTS = 4
SEEDS = 3  # of a leader that looks clearly ahead, and of its nearest rival


def choose_finalists(state: RaceState, standings: Standings, losers: dict[Setting, str]) -> dict[Setting, str]:
    """Choose the settings for the last round, and return the reason for stopping each of the others.

    `losers` has all but each method's favourite. The finalists' tokens are reserved in `state`, and a setting that
    stopped earlier may be reinstated.

    The best two methods go to the end. Others join them while the race costs less than half of its grid.
    """
    favourites = [setting for setting in standings if setting not in losers]
    leader, *rivals = favourites
    finalists = [leader]
    if rivals and not standings[rivals[0]].is_barred:
        finalists.append(rivals[0])
    state.token_budget.reserve(all_jobs(finalists))

    settings = {setting.standing: setting for setting in state.settings if setting.standing}
    risers = [bracket.find_higher_sft_rate(list(settings), standings[finalist]) for finalist in finalists]
    close = bracket.find_contenders(list(standings.values()), standings[leader])
    for standing in [*filter(None, risers), *close]:
        setting = settings[standing]
        if setting in finalists or len(finalists) >= MAX_FINALISTS or setting.lane.stopped == FAILED:
            continue
        if not state.token_budget.has_room_for(setting.jobs, state.grid_jobs):
            continue
        state.token_budget.reserve(setting.jobs)
        finalists.append(setting)
        if setting not in state.alive:
            log.info("%s comes back, as a high rate of its method may end best.", setting.lane.name)
            state.reinstate(setting)

    reasons = dict(losers)
    for setting in favourites:
        reasons[setting] = bracket.elimination_reason(standings[setting], standings[leader])
    return {setting: reason for setting, reason in reasons.items() if setting not in finalists}


def run_last_round(state: RaceState) -> None:
    """Train the finalists to their end, and stop those that run out of time.

    If the budget lets none finish, the leader may exceed it a little.
    """
    state.begin_round(len(SHARES))
    state.train_and_stop_failed(all_jobs(state.alive), state.time_budget.has_time)

    def leader_may_overrun() -> bool:
        """True if the leader has not trained yet, or can finish within the budget's grace."""
        has_begun = any(job.folder.has_trained for job in state.alive[0].jobs)
        return not has_begun or state.time_budget.allows_overrun(state.seconds_to_finish_leader() or 0)

    # If the leader fails, the next setting leads and is tried in turn.
    tried = None
    while not any(setting.is_finished for setting in state.alive) and tried is not state.alive[0]:
        tried = state.alive[0]
        state.train_and_stop_failed(tried.jobs, leader_may_overrun)
    _stop_unfinished(state)


def replace_flagged_finalists(state: RaceState) -> None:
    """Train a replacement for a finalist that ended flagged: a retry with `retain.weight`, or the next lower rate."""
    ranked = state.rank(lambda job: job.stored_scores)
    if ranked is None:
        return
    ranking, standings = ranked

    added = []
    # A retry trains from the first step, which is twice what was left of a finalist.
    if ranking.choice is None or state.token_budget.has_room_for(state.alive[0].jobs * 2, state.grid_jobs):
        added = state.retry_with_retention(standings)
    if ranking.choice is None and not added:
        for setting, standing in standings.items():
            if not standing.is_barred:
                continue
            if lower := _find_lower_rate_fallback(state, setting):
                log.info("%s ended flagged, so %s comes back.", setting.lane.name, lower.lane.name)
                added.append(lower)

    for setting in added:
        state.reinstate(setting)
    state.train_and_stop_failed(all_jobs(added), state.time_budget.has_time)
    _stop_unfinished(state)


def repeat_with_other_seeds(state: RaceState) -> None:
    """Train more seeds of a leader that looks clearly ahead and of its nearest rival, to rule out a lucky seed."""
    if len(state.first_settings_per_method) == 1:  # which rate of one method is best is not worth four more jobs
        return
    while ranked := state.rank(lambda job: job.stored_scores):
        ranking, standings = ranked
        verdict = ranking.verdict
        if not verdict or not verdict.looks_clear or verdict.is_clear:
            return
        first_two = [finalist.contestant for finalist in verdict.finalists[:2]]
        leading = [setting for setting, standing in standings.items() if standing.contestant in first_two]
        with_one_seed = [setting for setting in leading if len(setting.jobs) == 1]
        if not with_one_seed:
            return
        all_finished = _train_further_seeds(state, with_one_seed)
        if not all_finished:
            return


def retention_advice(state: RaceState) -> list[str]:
    """Return a sentence that suggests `retain.weight` for the settings stopped only for forgetting, if any.

    It covers the finalists' methods that were not already retried.
    """
    retried = {job.config.rl_method.name for job in state.retries}
    methods = {setting.lane.method for setting in state.alive} - retried
    stopped = [setting for setting in state.settings if setting.lane.stopped and setting.lane.method in methods]
    names = [setting.lane.name for setting in stopped if setting.standing and setting.standing.contestant.only_forgot]
    if not names:
        return []
    return [f"Stopped for forgetting, and worth a try with retain.weight: {', '.join(names)}."]


def _stop_unfinished(state: RaceState) -> None:
    """Stop the settings that the budget did not let finish. If none has finished, the leader stays."""
    state.record.ran_out |= not all(setting.is_finished for setting in state.alive)
    kept = [setting for setting in state.alive if setting.is_finished] or state.alive[:1]
    state.stop({setting: OUT_OF_TIME for setting in state.alive if setting not in kept})


def _find_lower_rate_fallback(state: RaceState, setting: Setting) -> Setting | None:
    """Return the setting with the next lower rate if the last cut stopped it unbarred and ahead of its start.

    Otherwise return None.
    """
    below = [other for other in state.settings_on_ladder(setting.ladder) if other.rate < setting.rate]
    lower = max(below, key=lambda other: other.rate, default=None)
    if lower is None or lower in state.alive or len(lower.lane.values) < CUTS or lower.standing is None:
        return None
    if lower.standing.has_gained and not lower.standing.is_barred:
        return lower
    return None


def _train_further_seeds(state: RaceState, settings: Sequence[Setting]) -> bool:
    """Train these settings with further seeds, and return whether all of those finished."""
    names = " and ".join(setting.lane.name for setting in settings)
    log.info("\nThe leader looks clearly ahead. To rule out a lucky seed, the race repeats %s.", names)
    jobs = []
    for setting in settings:
        first_seed = setting.jobs[0].config.train.seed
        for offset in range(1, SEEDS):
            jobs.append(state.add_seed(setting, first_seed + offset))

    state.train(jobs, state.time_budget.has_time)
    unfinished = [job for job in jobs if not is_finished(job.folder)]
    state.record.ran_out |= any(job.folder.path not in state.sweep.executor.failed for job in unfinished)
    return not unfinished
