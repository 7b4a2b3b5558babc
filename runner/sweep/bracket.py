"""The rules of a race: its rounds, the learning rates that it tries, and who stops after each round."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.use.compare.contestants import Contestant

# Of the data, at the end of each round. With five settings of a method, 5, 3, 2 and 1 run them: 39% of the grid.
SHARES = (0.1, 0.25, 0.5, 1.0)
CUTS = len(SHARES) - 1
UNMOVED_DRIFT = 0.02  # nats a token


def rate_at(default: float, rung: int) -> float:
    """About half a decade for each rung: 0.3, 1, 3, 10 times the default, from rung -1."""
    return float(f"{default * 10.0 ** (rung // 2) * (3 if rung % 2 else 1):.3g}")


def first_rungs(count: int) -> range:
    """More above the default than below it, as the defaults are made for long runs."""
    lowest = min(1 - count // 2, 0)
    return range(lowest, lowest + count)


def places(settings: int, cut: int) -> int:
    """How many of a method's settings may go on after a cut, counted from 1."""
    return 1 if cut == CUTS else max(round(settings ** (1 - cut / CUTS)), 2)


@dataclass(frozen=True, eq=False)
class Standing:
    """A setting after a round."""

    contestant: Contestant
    ladder: object  # equal for the settings that differ in their rate alone
    rate: float
    is_wrecked: bool


def best_first(standings: Sequence[Standing]) -> list[Standing]:
    """They come ordered by their scores. Of those that are wrecked, the lowest rate is the most likely to mend."""
    return sorted(standings, key=lambda each: each.rate if each.is_wrecked else 0)


def _beats(one: Standing, other: Standing, by: str) -> bool:
    gap = one.contestant.choosing(by).over(other.contestant.choosing(by))
    return gap.value > 0 and gap.differs_from_zero


def losers(own: Sequence[Standing], leader: Standing, room: int, by: str, *, is_last: bool) -> dict[Standing, str]:
    """Which of one method's settings stop, and why. `own` is best first, and `leader` leads the whole race.

    A high rate is ahead early whatever it will come to. So the rate below the best one goes on however far behind it
    is, and a method can lose its last setting only at the last cut.
    """
    best, *others = own
    slower = max(
        (e for e in others if e.ladder == best.ladder and e.rate < best.rate), key=lambda e: e.rate, default=None
    )
    kept, stopped = [best], {}
    for each in sorted(others, key=lambda each: each is not slower):
        if each is slower and len(kept) < room:
            kept.append(each)
        elif each.is_wrecked:
            stopped[each] = f"flagged: {each.contestant.flag}"
        elif _beats(best, each, by):
            stopped[each] = "clearly behind its method's best"
        elif len(kept) < room:
            kept.append(each)
        else:
            stopped[each] = "behind its method's best"
    if is_last and best is not leader and not leader.is_wrecked:
        if best.is_wrecked:
            stopped[best] = f"flagged: {best.contestant.flag}"
        elif _beats(leader, best, by):
            stopped[best] = f"clearly behind {leader.contestant.method}"
    return stopped


def edge(own: Sequence[Standing], tried: Sequence[float], by: str) -> int:
    """Where the best ladder of a method needs another rate: 1 above those `tried`, -1 below, or 0."""
    best = own[0]
    ladder = [each for each in own if each.ladder == best.ladder]
    top = max(ladder, key=lambda each: each.rate)
    if top.rate == max(tried) and not top.is_wrecked and (top is best or _has_not_moved(top.contestant, by)):
        return 1
    return -1 if best.rate == min(tried) and not _has_not_moved(best.contestant, by) else 0


def _has_not_moved(contestant: Contestant, by: str) -> bool:
    """Then the order of its ladder is noise."""
    if "drift" in contestant.lines[0].choosing:
        return contestant.choosing("drift").value < UNMOVED_DRIFT
    start = contestant.start
    return start is not None and not contestant.choosing(by).over(start.choosing[by]).per_prompt.any()
