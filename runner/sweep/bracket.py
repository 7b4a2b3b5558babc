"""The rules of a race: its rounds, the learning rates that it tries, and who stops after each round."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.evaluation.verdict.choice import is_tied, least_changed_of_the_best
from runner.evaluation.verdict.contestants import Contestant

# Of the data, at the end of each round. Of five settings of a method, 5, 3 and 2 run the first three.
SHARES = (0.1, 0.25, 0.5, 1.0)
CUTS = len(SHARES) - 1
METHODS_AT_FULL_WIDTH = 2  # after the second round, the methods behind these keep one setting each
# Forgetting is highest at the peak of the schedule, and a setting this far beyond its limit can still end within it.
RECEDING_FORGETTING = 1.5
LAST_CUT_TIE = 0.5  # standard errors. It is narrow because a tie is decided again at the end


def rate_at(default: float, rung: int) -> float:
    """About half a decade for each rung: 0.3, 1, 3, 10 times the default, from rung -1."""
    return float(f"{default * 10.0 ** (rung // 2) * (3 if rung % 2 else 1):.3g}")


def first_rungs(count: int) -> range:
    """More above the default than below it, as the defaults are made for long runs."""
    lowest = min(1 - count // 2, 0)
    return range(lowest, lowest + count)


def places(settings: int, cut: int, place: int = 1) -> int:
    """How many of a method's settings may go on after a cut. The cut and the method's place count from 1."""
    if cut == CUTS or (cut > 1 and place > METHODS_AT_FULL_WIDTH):
        return 1
    return max(round(settings ** (1 - cut / CUTS)), 2)


@dataclass(frozen=True, eq=False)
class Standing:
    """A setting after a round, which the measure `by` has ranked."""

    contestant: Contestant
    by: str
    ladder: object  # equal for the settings that differ in their rate alone
    rate: float
    is_barred: bool  # by a flag

    @property
    def value(self) -> float:
        return self.contestant.choosing(self.by).value

    @property
    def has_gained(self) -> bool:
        """True if it is more than a standard error above its start, or has none."""
        start = self.contestant.start
        return start is None or (self.contestant.choosing(self.by).mean - start.choosing[self.by]).exceeds(1)

    def beats(self, other: "Standing") -> bool:
        gap = self.contestant.choosing(self.by).over(other.contestant.choosing(self.by))
        return gap.value > 0 and gap.differs_from_zero

    def is_tied_with(self, top: "Standing") -> bool:
        return is_tied(top.contestant, self.contestant, self.by)


def best_first(standings: Sequence[Standing]) -> list[Standing]:
    """Order them by their scores. Of those that are barred, the lowest rate is the most likely to mend."""
    return sorted(standings, key=lambda each: (1, each.rate, 0) if each.is_barred else (0, -each.value, -each.rate))


def favourite(own: Sequence[Standing], *, is_last: bool) -> Standing:
    """Return the setting of a method that is sure to go on. `own` is best first.

    In an early round a tie mostly means that little has been learned yet, so the highest rate gets the benefit of the
    doubt. For the last place that a method has, a tie goes to the least changed model.
    """
    top, allowed = own[0], [each for each in own if not each.is_barred]
    if not allowed:
        return top
    if not is_last:
        return max((each for each in allowed if each.is_tied_with(top)), key=lambda each: each.rate)
    gaining = [each for each in allowed if each.has_gained] or [top]
    chosen = least_changed_of_the_best([each.contestant for each in gaining], top.by, LAST_CUT_TIE)
    return next(each for each in gaining if each.contestant is chosen)


def losers(own: Sequence[Standing], room: int) -> dict[Standing, str]:
    """Which of one method's settings stop, and why. `own` is best first.

    A high rate is ahead early whatever it will come to, so the rate below the favourite goes on however far behind.
    """
    best = favourite(own, is_last=room == 1)
    below = [each for each in own if each.ladder == best.ladder and each.rate < best.rate and not each.is_barred]
    slower = max(below, key=lambda each: each.rate, default=None)
    kept, stopped = [best], {}
    for each in sorted((each for each in own if each is not best), key=lambda each: each is not slower):
        if each is slower and len(kept) < room:
            kept.append(each)
        elif each.is_barred:
            stopped[each] = f"flagged: {each.contestant.flag}"
        elif own[0].beats(each):
            stopped[each] = "clearly behind its method's best"
        elif len(kept) < room:
            kept.append(each)
        elif each.is_tied_with(own[0]):
            stopped[each] = "tied with its method's best"
        else:
            stopped[each] = "behind its method's best"
    return stopped


def close_behind(standings: Sequence[Standing], leader: Standing) -> list[Standing]:
    """Return the settings at the last cut that may still overtake the leader, best first."""
    return [each for each in standings if each.has_gained and not (each.is_barred or leader.beats(each))]


def late_riser(standings: Sequence[Standing], best: Standing) -> Standing | None:
    """Return the highest sound rate above `best` on its ladder, if that is SFT's. The standings are of any round.

    A high rate keeps SFT's answers noisy until the schedule has decayed, and then often ends best.
    """
    run = best.contestant.entries[0].run
    if run is None or run.method.row_kind != "completions":
        return None

    def is_sound(each: Standing) -> bool:
        line = each.contestant.lines[0]
        may_recede = (line.forgetting or 0) <= RECEDING_FORGETTING * (line.retain_limit or 0)
        return not each.contestant.flags or (each.contestant.only_forgot and may_recede)

    above = [each for each in standings if each.ladder == best.ladder and each.rate > best.rate and is_sound(each)]
    return max(above, key=lambda each: each.rate, default=None)


def why_it_stops(standing: Standing, leader: Standing) -> str:
    """Return why a method's favourite is no finalist."""
    if standing.is_barred:
        return f"flagged: {standing.contestant.flag}"
    if standing.value == leader.value:
        return f"tied with {leader.contestant.method}"
    return f"{'clearly behind' if leader.beats(standing) else 'behind'} {leader.contestant.method}"


def edge(own: Sequence[Standing], tried: Sequence[float]) -> int:
    """Where the best ladder of a method needs another rate: 1 above those `tried`, -1 below, or 0."""
    best = favourite(own, is_last=False)
    if not best.is_barred and best.rate == max(tried):
        return 1
    # Below a rate that has gained nothing, there is only the start.
    return -1 if best.rate == min(tried) and (best.is_barred or best.has_gained) else 0


def held_back_by_forgetting(own: Sequence[Standing]) -> Standing | None:
    """Return a method's highest scoring setting, if it has gained and nothing but its forgetting bars it."""
    only_forgot = [each for each in own if each.is_barred and each.contestant.only_forgot]
    top = max(only_forgot, key=lambda each: (each.value, -each.rate), default=None)
    if top is None or not top.has_gained:
        return None
    return top if all(top.value > each.value for each in own if not each.is_barred) else None
