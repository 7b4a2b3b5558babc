"""Who goes on in a race, on scores that are made up."""

from runner.evaluation.options import RankingOptions
from runner.evaluation.verdict.ranking import rank
from runner.sweep.race import bracket
from runner.sweep.race.bracket import Standing
from tests.evaluation.made_up import LIMIT, LOOP, PROMPTS, entry

FORGOT = {"forgetting": 2}


def standings(*settings):
    """Each is a method, a rate, the share of prompts that it gets right, and optionally more for `entry`.

    The start gets 50% right, and a larger share adds to those.
    """
    order = [*range(1, PROMPTS, 2), *range(0, PROMPTS, 2)]
    entries = []
    for method, rate, share, *more in settings:
        right = set(order[: round(share * PROMPTS)])
        wins = [number in right for number in range(PROMPTS)]
        entries.append(entry(method, rate, wins, **{"forgetting": rate / 100} | dict(*more)))
    (ranking,) = rank(entries, RankingOptions())
    found = [
        Standing(c, "score", c.method, c.entries[0].run.optimizer.learning_rate, bool(c.flag))
        for c in ranking.contestants
    ]
    return bracket.sort_best_first(found)


def ladder(*shares, **more):
    return standings(*(("dpo", rate, share, more) for rate, share in enumerate(shares, 1)))


def stopped(own, room):
    return {each.rate: reason for each, reason in bracket.choose_losers(own, room).items()}


def test_five_settings_cost_two_fifths_of_their_grid_at_most():
    running = [5, *(bracket.survivor_count(cut, 5) for cut in (1, 2, 3))]
    assert running == [5, 3, 2, 1] and bracket.survivor_count(2, 5, method_rank=3) == 1
    lengths = [end - begin for begin, end in zip((0, *bracket.SHARES), bracket.SHARES, strict=False)]
    assert sum(count * length for count, length in zip(running, lengths, strict=True)) <= 0.4 * 5


def test_the_rate_below_the_best_goes_on_however_far_behind():
    own = ladder(0.5, 0.55, 0.9, 0.87, 0.6)
    clearly = "clearly behind its method's best"
    assert stopped(own, 3) == {1: clearly, 5: clearly}
    assert stopped(own, 2) == {1: clearly, 4: "behind its method's best", 5: clearly}
    assert stopped(own, 1).keys() == {1, 2, 4, 5}


def test_a_tie_favours_the_highest_rate_early_and_the_least_changed_model_at_the_last_cut():
    own = ladder(0.8, 0.8, 0.8, 0.8)
    assert stopped(own, 2).keys() == {1, 2} and stopped(own, 1).keys() == {2, 3, 4}


def test_a_high_rate_of_sft_may_come_back_unless_it_is_far_beyond_the_limit():
    def riser(method, forgetting):
        own = standings((method, 1, 0.9), (method, 2, 0.6), (method, 3, 0.6, {"forgetting": forgetting}))
        found = bracket.find_higher_sft_rate(own, own[0])
        return found and found.rate

    assert (riser("sft", 1.2 * LIMIT), riser("sft", 2 * LIMIT), riser("dpo", 0.1)) == (3, 2, None)


def test_a_flagged_setting_does_not_lead():
    own = standings(("dpo", 1, 0.6), ("dpo", 2, 1.0, FORGOT))
    assert own[0].rate == 1 and stopped(own, 2)[2].startswith("flagged")


def test_only_a_best_rate_that_nothing_but_forgetting_bars_is_retried():
    def retried(share, **damage):
        found = bracket.best_barred_for_forgetting(standings(("dpo", 1, 0.6), ("dpo", 2, share, damage)))
        return found and found.rate

    assert retried(0.7, **FORGOT) == 2
    assert retried(0.55, **FORGOT) is retried(0.7) is retried(0.7, miss=LOOP, **FORGOT) is None


def test_a_ladder_grows_on_the_side_of_its_best_and_upwards_while_nothing_moves():
    def edge(*shares, **more):
        return bracket.extension_direction(ladder(*shares, **more), [1, 2, 3])

    assert (edge(0.6, 0.7, 0.8), edge(0.6, 0.8, 0.7), edge(0.8, 0.7, 0.6)) == (1, 0, -1)
    assert (edge(0.5, 0.5, 0.5), edge(0.5, 0.4, 0.3), edge(0.6, 0.7, 0.8, **FORGOT)) == (1, 0, -1)
