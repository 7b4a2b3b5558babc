"""The end of a race: who goes to the last round, what replaces a finalist that is flagged, and the further seeds."""

import logging
from collections.abc import Sequence

from runner.launch.claim import is_finished
from runner.sweep import bracket
from runner.sweep.bracket import CUTS, SHARES
from runner.sweep.field import Field, Setting, Standings

log = logging.getLogger(__name__)

MOST_FINALISTS = 4
SEEDS = 3  # of a leader that looks clearly ahead, and of its nearest rival


def choose_finalists(field: Field, standings: Standings, stopping: dict[Setting, str]) -> dict[Setting, str]:
    """Return who stops at the last cut, and why. `stopping` has all but each method's favourite.

    The best two methods go to the end. Others join them while the race costs less than half of its grid.
    """
    favourites = [each for each in standings if each not in stopping]
    leader, *rivals = favourites
    finalists = [leader, *(each for each in rivals[:1] if not standings[each].is_barred)]
    field.ledger.promise([job for each in finalists for job in each.jobs])
    owners = {each.standing: each for each in field.settings if each.standing}
    risers = [bracket.late_riser(list(owners), standings[each]) for each in finalists]
    for standing in [*filter(None, risers), *bracket.close_behind(list(standings.values()), standings[leader])]:
        setting = owners[standing]
        is_wanted = setting not in finalists and len(finalists) < MOST_FINALISTS and setting.lane.stopped != "it failed"
        if is_wanted and field.ledger.has_room_for(setting.jobs, field.grid):
            field.ledger.promise(setting.jobs)
            finalists.append(setting)
            if setting not in field.alive:
                log.info("%s comes back, as a high rate of its method may end best.", setting.lane.name)
                field.bring_back(setting)
    reasons = stopping | {each: bracket.why_it_stops(standings[each], standings[leader]) for each in favourites}
    return {each: reason for each, reason in reasons.items() if each not in finalists}


def run_last_round(field: Field) -> None:
    """Train the finalists to their end. Where the budget lets none finish, the leader may go a little over it."""
    field.announce(len(SHARES))
    field.advance([job for each in field.alive for job in each.jobs], field.budget.leaves)

    def is_worth_it() -> bool:
        has_begun = any(job.folder.has_trained for job in field.alive[0].jobs)
        return not has_begun or field.budget.forgives(field.seconds_to_finish(field.alive[0]) or 0)

    leader = None
    while not any(each.is_finished for each in field.alive) and leader is not field.alive[0]:  # the next, if one fails
        leader = field.alive[0]
        field.advance(leader.jobs, is_worth_it)
    _stop_the_unfinished(field)


def _stop_the_unfinished(field: Field) -> None:
    field.record.ran_out |= not all(each.is_finished for each in field.alive)
    ended = [each for each in field.alive if each.is_finished] or field.alive[:1]
    field.stop({each: "the budget ran out" for each in field.alive if each not in ended})


def replace_flagged_finalists(field: Field) -> None:
    """A finalist may be flagged only in its second half. Its rate is then retried, or the one below it goes on."""
    if (ranked := field.rank(lambda job: job.stored_scores)) is None:
        return
    ranking, standings = ranked
    added = []
    # A retry trains from the first step, which is twice what was left of a finalist.
    if ranking.choice is None or field.ledger.has_room_for(field.alive[0].jobs * 2, field.grid):
        added = field.retry_with_retention(standings)
    if ranking.choice is None and not added:
        for setting, standing in standings.items():
            if standing.is_barred and (slower := _rate_below(field, setting)):
                log.info("%s ended flagged, so %s comes back.", setting.lane.name, slower.lane.name)
                added.append(slower)
    for setting in added:
        field.bring_back(setting)
    field.advance([job for each in added for job in each.jobs], field.budget.leaves)
    _stop_the_unfinished(field)


def _rate_below(field: Field, setting: Setting) -> Setting | None:
    """Return the next lower rate, if it was sound and ahead of the start when the last cut stopped it."""
    below = [each for each in field.ladder(setting.ladder) if each.rate < setting.rate]
    slower = max(below, key=lambda each: each.rate, default=None)
    if slower is None or slower in field.alive or len(slower.lane.values) < CUTS or slower.standing is None:
        return None
    return slower if slower.standing.has_gained and not slower.standing.is_barred else None


def untried_retention(field: Field) -> list[str]:
    """Return a sentence on the finalists' other rates that stopped for forgetting alone, and were not retried."""
    methods = {each.lane.method for each in field.alive} - {job.config.rl_method.name for job in field.retries}
    stopped = [each for each in field.settings if each.lane.stopped and each.lane.method in methods]
    names = [each.lane.name for each in stopped if each.standing and each.standing.contestant.only_forgot]
    return [f"Stopped for forgetting, and worth a try with retain.weight: {', '.join(names)}."] if names else []


def repeat_with_other_seeds(field: Field) -> None:
    """Give a method that looks clearly ahead, and its nearest rival, the seeds that naming a winner needs."""
    if len(field.entered) == 1:  # which rate of one method is best is not worth four more jobs
        return
    while ranked := field.rank(lambda job: job.stored_scores):
        ranking, standings = ranked
        if not (ranking.verdict and ranking.verdict.looks_clear) or ranking.verdict.is_clear:
            return
        first_two = [finalist.contestant for finalist in ranking.verdict.finalists[:2]]
        lone = [each for each in standings if standings[each].contestant in first_two and len(each.jobs) == 1]
        if not lone or not _add_seeds(field, lone):
            return


def _add_seeds(field: Field, settings: Sequence[Setting]) -> bool:
    """Train these settings with further seeds, and return whether all of those finished."""
    names = " and ".join(each.lane.name for each in settings)
    log.info("\nThe leader looks clearly ahead. To rule out a lucky seed, the race repeats %s.", names)
    jobs = [
        field.add_seed(each, each.jobs[0].config.train.seed + more) for each in settings for more in range(1, SEEDS)
    ]
    field.train(jobs, field.budget.leaves)
    unfinished = [job for job in jobs if not is_finished(job.folder)]
    field.record.ran_out |= any(job.folder.path not in field.sweep.launcher.failed for job in unfinished)
    return not unfinished
