"""The rules of a race: its rounds, the learning rates that it tries, and what stops after each round.

A setting is one combination of overrides, with all its seeds. A ladder is the settings that differ only in their
learning rate. A cut follows each round but the last, and stops the settings that have fallen behind.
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
        """Return its score on the choosing prompts."""
        return self.contestant.choosing(self.by).value

    @property
    def has_gained(self) -> bool:
        """True if it is more than a standard error above its starting model, or if that has no score."""
        start = self.contestant.start
        if start is None:
            return True
        gain = self.contestant.choosing(self.by).mean - start.choosing[self.by]
        return gain.exceeds(1)

    def beats(self, other: "Standing") -> bool:
        """True if it is ahead of `other` by more than noise."""
        gap = self.contestant.choosing(self.by).minus(other.contestant.choosing(self.by))
        return gap.value > 0 and gap.differs_from_zero

    def is_tied_with(self, top: "Standing") -> bool:
        """True if it counts as level with `top`, which scores at least as high."""
        return is_tied(top.contestant, self.contestant, self.by)


def rate_at(default: float, rung: int) -> float:
    """Return the learning rate on a rung of the ladder. Rungs -1 to 2 are 0.3, 1, 3 and 10 times the default."""
    decades, half_decade = divmod(rung, 2)
    rate = default * 10.0**decades * 3**half_decade
    return float(f"{rate:.3g}")


def first_rungs(count: int) -> range:
    """Return the rungs that a ladder starts with. More lie above the default, which is made for long runs."""
    lowest = min(1 - count // 2, 0)
    return range(lowest, lowest + count)


def places_after(cut: int, settings: int, method_rank: int = 1) -> int:
    """Return how many of a method's first `settings` may go on after a cut. The cut and the rank count from 1."""
    if cut == CUTS or (cut > 1 and method_rank > METHODS_AT_FULL_WIDTH):
        return 1
    return max(round(settings ** (1 - cut / CUTS)), 2)


def best_first(standings: Sequence[Standing]) -> list[Standing]:
    """Sort standings by score. Barred ones come last, from the lowest rate, which is the likeliest to recover."""

    def sort_key(standing: Standing) -> tuple[int, float, float]:
        """Return a key that is lower for a better standing."""
        if standing.is_barred:
            return 1, standing.rate, 0
        return 0, -standing.value, -standing.rate

    return sorted(standings, key=sort_key)


def favourite(standings: Sequence[Standing], *, is_last_place: bool) -> Standing:
    """Return the setting that is sure to go on, given one method's standings, best first.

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


def losers(standings: Sequence[Standing], places: int) -> dict[Standing, str]:
    """Return the settings that stop, each with its reason, given one method's standings, best first.

    A high rate is ahead early whatever it will come to, so the rate below the favourite goes on however far behind.
    """
    top = standings[0]
    best = favourite(standings, is_last_place=places == 1)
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


def close_behind(standings: Sequence[Standing], leader: Standing) -> list[Standing]:
    """Return the settings at the last cut that may still overtake the leader, best first."""
    gaining = [standing for standing in standings if standing.has_gained and not standing.is_barred]
    return [standing for standing in gaining if not leader.beats(standing)]


def late_riser(standings: Sequence[Standing], best: Standing) -> Standing | None:
    """Return the highest sound rate above `best` on its ladder, if that is SFT's. The standings are of any round.

    A high rate keeps SFT's answers noisy until the schedule has decayed, and then often ends best.
    """
    run = best.contestant.entries[0].run
    if run is None or run.method.row_kind != "completions":
        return None
    above = [standing for standing in standings if standing.ladder == best.ladder and standing.rate > best.rate]
    return max(filter(_may_end_unflagged, above), key=lambda standing: standing.rate, default=None)


def _may_end_unflagged(standing: Standing) -> bool:
    """True if it has no flag, or only so little forgetting that it may recede as the schedule decays."""
    contestant = standing.contestant
    line = contestant.models[0]
    may_recede = (line.forgetting or 0) <= RECEDING_FORGETTING * (line.retain_limit or 0)
    return not contestant.flags or (contestant.only_forgot and may_recede)


def why_no_finalist(standing: Standing, leader: Standing) -> str:
    """Return why a method's favourite does not go to the last round."""
    if standing.is_barred:
        return f"flagged: {standing.contestant.flag}"
    if standing.value == leader.value:
        return f"tied with {leader.contestant.method}"
    if leader.beats(standing):
        return f"clearly behind {leader.contestant.method}"
    return f"behind {leader.contestant.method}"


def extension_side(standings: Sequence[Standing], tried: Sequence[float]) -> int:
    """Return where a method's best ladder needs another rate: 1 above those `tried`, -1 below, or 0 nowhere."""
    best = favourite(standings, is_last_place=False)
    if not best.is_barred and best.rate == max(tried):
        return 1
    # Below a rate that has gained nothing, there is only the start.
    if best.rate == min(tried) and (best.is_barred or best.has_gained):
        return -1
    return 0


def held_back_by_forgetting(standings: Sequence[Standing]) -> Standing | None:
    """Return a method's highest scoring setting, if it has gained and nothing but its forgetting bars it."""
    only_forgot = [standing for standing in standings if standing.is_barred and standing.contestant.only_forgot]
    top = max(only_forgot, key=lambda standing: (standing.value, -standing.rate), default=None)
    if top is None or not top.has_gained:
        return None
    if all(top.value > standing.value for standing in standings if not standing.is_barred):
        return top
    return None
