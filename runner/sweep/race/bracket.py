"""The rules of a race: its rounds, the learning rates that it tries, and what stops after each round.

A setting is one combination of overrides, with all its seeds. A ladder is the settings that differ only in their
learning rate. A cut follows each round but the last, and stops the settings that have fallen behind.

After a round, a job answers one held-out prompt for every five rows trained so far, and at least 12. Forgetting is
measured on half as many prompts, and on at least 12.

A method gets the next higher rate if its highest is at least tied with its best. It gets the next lower rate if its
lowest is its best, and has either gained or been flagged. The new job catches up within the round. After round 2, a
rate that only forgot too much is tried again with `retain.weight` only if it could lead the race.

Early scores can mislead, so there are three exceptions to the cuts:

- In a preference method, a high rate leads early even if it ends badly. So the rate below a method's best goes on
  however far behind it is.
- In SFT, a high rate trails until the schedule has decayed. So if SFT is one of the best two methods, its highest rate
  that is likely to end unflagged returns for the last round.
- Settings that are close behind the leader also join the last round.

The last two apply only while the race costs less than half of the full grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.evaluation.verdict.contestants import Contestant, is_tied, least_changed_of_the_best

# The share of the data at the end of each round. Of five settings of a method, 5, 3 and 2 run the first three.
SHARES = (0.1, 0.25, 0.5, 1.0)
CUTS = len(SHARES) - 1
METHODS_AT_FULL_WIDTH = 2  # after the second round, the methods behind these keep one setting each
# Forgetting is highest at the peak of the schedule, and a setting this far beyond its limit can still end within it.
RECEDING_FORGETTING = 1.5
LAST_CUT_TIE = 0.5  # standard errors. It is narrow because a tie is decided again at the end


@dataclass(frozen=True, eq=False)
class Standing:
    """A setting's result after a round."""

    contestant: Contestant
    by: str  # the measure that ranks it
    ladder: object  # equal for the settings that differ in their rate alone
    rate: float
    is_barred: bool  # whether a flag keeps it from winning

    @property
    def value(self) -> float:
        """Return the setting's mean score on the choosing prompts."""
        return self.contestant.choosing(self.by).value

    @property
    def has_gained(self) -> bool:
        """True if the setting is more than one standard error above its start, or has no start."""
        start = self.contestant.start
        if start is None:
            return True
        gain = self.contestant.choosing(self.by).mean - start.choosing[self.by]
        return gain.exceeds(1)

    def beats(self, other: "Standing") -> bool:
        """True if the setting is significantly ahead of `other` on the choosing prompts."""
        gap = self.contestant.choosing(self.by).minus(other.contestant.choosing(self.by))
        return gap.value > 0 and gap.differs_from_zero

    def is_tied_with(self, top: "Standing") -> bool:
        """True if the setting is at most one standard error behind `top` on the choosing prompts."""
        return is_tied(top.contestant, self.contestant, self.by)


def rate_at_rung(default: float, rung: int) -> float:
    """Return the learning rate on a rung of the ladder. Rungs -1 to 2 are 0.3, 1, 3 and 10 times the default."""
    decades, half_decade = divmod(rung, 2)
    rate = default * 10.0**decades * 3**half_decade
    return float(f"{rate:.3g}")


def first_rungs(count: int) -> range:
    """Return the `count` rungs that a ladder starts with, where rung 0 is the default learning rate.

    More lie above the default than below, because the default is meant for long runs.
    """
    lowest = min(1 - count // 2, 0)
    return range(lowest, lowest + count)


def survivor_count(cut: int, settings: int, method_rank: int = 1) -> int:
    """Return how many of a method's settings continue after round `cut`, given that it began with `settings`.

    `cut` and `method_rank` count from 1.
    """
    if cut == CUTS or (cut > 1 and method_rank > METHODS_AT_FULL_WIDTH):
        return 1
    return max(round(settings ** (1 - cut / CUTS)), 2)


def sort_best_first(standings: Sequence[Standing]) -> list[Standing]:
    """Return the standings by descending score. Barred ones come last, lowest rate first, as that may recover."""

    def sort_key(standing: Standing) -> tuple[int, float, float]:
        """Return a key that is lower for a better standing."""
        if standing.is_barred:
            return 1, standing.rate, 0
        return 0, -standing.value, -standing.rate

    return sorted(standings, key=sort_key)


def choose_favourite(standings: Sequence[Standing], *, is_last_place: bool) -> Standing:
    """Return the setting that always continues, given one method's standings sorted best first.

    In an early round a tie mostly means that little has been learned yet, so the highest rate gets the benefit of the
    doubt. For the last place that a method has, a tie goes to the least changed model.
    """
    top = standings[0]
    allowed = [standing for standing in standings if not standing.is_barred]
    if not allowed:
        return top
    if not is_last_place:
        tied = [standing for standing in allowed if standing.is_tied_with(top)]
        return max(tied, key=lambda standing: standing.rate)

    candidates = [standing for standing in allowed if standing.has_gained] or [top]
    chosen = least_changed_of_the_best([standing.contestant for standing in candidates], top.by, LAST_CUT_TIE)
    return next(standing for standing in candidates if standing.contestant is chosen)


def choose_losers(standings: Sequence[Standing], places: int) -> dict[Standing, str]:
    """Return the settings to stop so that at most `places` continue, each with the reason.

    `standings` are one method's, sorted best first.

    A high rate is ahead early whatever it will come to, so the rate below the favourite goes on however far behind.
    """
    top = standings[0]
    best = choose_favourite(standings, is_last_place=places == 1)
    allowed = [standing for standing in standings if standing.ladder == best.ladder and not standing.is_barred]
    below = [standing for standing in allowed if standing.rate < best.rate]
    next_lower = max(below, key=lambda standing: standing.rate, default=None)

    others = [standing for standing in standings if standing is not best]
    free_places = places - 1
    stopped = {}
    for standing in sorted(others, key=lambda other: other is not next_lower):
        if standing is next_lower and free_places > 0:
            free_places -= 1
        elif standing.is_barred:
            stopped[standing] = f"flagged: {standing.contestant.flag}"
        elif top.beats(standing):
            stopped[standing] = "clearly behind its method's best"
        elif free_places > 0:
            free_places -= 1
        elif standing.is_tied_with(top):
            stopped[standing] = "tied with its method's best"
        else:
            stopped[standing] = "behind its method's best"
    return stopped


def find_contenders(standings: Sequence[Standing], leader: Standing) -> list[Standing]:
    """Return the unbarred settings that have gained on their start and are not significantly behind `leader`."""
    gaining = [standing for standing in standings if standing.has_gained and not standing.is_barred]
    return [standing for standing in gaining if not leader.beats(standing)]


def find_higher_sft_rate(standings: Sequence[Standing], best: Standing) -> Standing | None:
    """For SFT, return the highest rate above `best` on its ladder that may end unflagged. Otherwise return None.

    The standings may be from any round.

    A high rate keeps SFT's answers noisy until the schedule has decayed, and then often ends best.
    """
    run = best.contestant.entries[0].run
    if run is None or run.method.row_kind != "completions":
        return None
    above = [standing for standing in standings if standing.ladder == best.ladder and standing.rate > best.rate]
    return max(filter(_may_end_unflagged, above), key=lambda standing: standing.rate, default=None)


def _may_end_unflagged(standing: Standing) -> bool:
    """True if the setting has no flag, or only so little forgetting that it may recede as the schedule decays."""
    contestant = standing.contestant
    line = contestant.models[0]
    may_recede = (line.forgetting or 0) <= RECEDING_FORGETTING * (line.retain_limit or 0)
    return not contestant.flags or (contestant.only_forgot and may_recede)


def elimination_reason(standing: Standing, leader: Standing) -> str:
    """Return the reason to show for stopping a method's best setting before the last round."""
    if standing.is_barred:
        return f"flagged: {standing.contestant.flag}"
    if standing.value == leader.value:
        return f"tied with {leader.contestant.method}"
    if leader.beats(standing):
        return f"clearly behind {leader.contestant.method}"
    return f"behind {leader.contestant.method}"


def extension_direction(standings: Sequence[Standing], tried: Sequence[float]) -> int:
    """Return 1 if a method should also try a rate above those `tried`, -1 for one below, and 0 for neither."""
    best = choose_favourite(standings, is_last_place=False)
    if not best.is_barred and best.rate == max(tried):
        return 1
    # Below a rate that has gained nothing, there is only the start.
    if best.rate == min(tried) and (best.is_barred or best.has_gained):
        return -1
    return 0


def best_barred_for_forgetting(standings: Sequence[Standing]) -> Standing | None:
    """Return a method's top-scoring setting if it has gained and is barred only for forgetting, and else None."""
    only_forgot = [standing for standing in standings if standing.is_barred and standing.contestant.only_forgot]
    top = max(only_forgot, key=lambda standing: (standing.value, -standing.rate), default=None)
    if top is None or not top.has_gained:
        return None
    if all(top.value > standing.value for standing in standings if not standing.is_barred):
        return top
    return None
