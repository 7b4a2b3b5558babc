"""Who goes on in a race, on scores that are made up."""

from runner.sweep import bracket
from runner.sweep.bracket import Standing
from runner.use.compare.ranking import rank
from tests.use.made_up import PROMPTS, entry


def standings(*settings):
    """Each is a method, a rate, the share of prompts that it gets right, and optionally more for `entry`."""
    entries = [
        entry(method, rate, [n < share * PROMPTS for n in range(PROMPTS)], **dict(*more))
        for method, rate, share, *more in settings
    ]
    (ranking,) = rank(entries, None)
    found = [Standing(c, c.method, c.entries[0].config.train.lr, bool(c.flag)) for c in ranking.contestants]
    return bracket.best_first(found)


def stopped(own, room, leader=None, is_last=False):
    found = bracket.losers(own, leader or own[0], room, "accuracy", is_last=is_last)
    return {each.rate: reason for each, reason in found.items()}


def test_five_settings_cost_two_fifths_of_their_grid_at_most():
    running = [5, *(bracket.places(5, cut) for cut in (1, 2, 3))]
    assert running == [5, 3, 2, 1]
    lengths = [end - begin for begin, end in zip((0, *bracket.SHARES), bracket.SHARES, strict=False)]
    assert sum(count * length for count, length in zip(running, lengths, strict=True)) <= 0.4 * 5


def test_the_rate_below_the_best_goes_on_however_far_behind():
    own = standings(("dpo", 1, 0.5), ("dpo", 2, 0.55), ("dpo", 3, 0.9), ("dpo", 4, 0.89), ("dpo", 5, 0.6))
    clearly = "clearly behind its method's best"
    assert stopped(own, 3) == {1: clearly, 5: clearly}
    assert stopped(own, 2) == {1: clearly, 4: "behind its method's best", 5: clearly}
    assert stopped(own, 1, is_last=True).keys() == {1, 2, 4, 5}


def test_a_method_loses_its_best_only_at_the_last_cut_and_when_clearly_beaten():
    leader, close, far = standings(("dpo", 1, 0.9), ("ipo", 2, 0.89), ("kto", 3, 0.6))
    assert stopped([far], 2, leader) == stopped([close], 1, leader, is_last=True) == {}
    assert stopped([far], 1, leader, is_last=True) == {3: "clearly behind dpo"}


def test_a_wrecked_setting_does_not_lead():
    own = standings(("dpo", 1, 0.6), ("dpo", 2, 1.0, {"fall": 2}))
    assert own[0].rate == 1 and stopped(own, 2)[2].startswith("flagged")


def test_a_ladder_grows_on_the_side_of_its_best_and_upwards_while_nothing_moves():
    def edge(*shares, **more):
        own = standings(*(("dpo", rate, share, more) for rate, share in enumerate(shares, 1)))
        return bracket.edge(own, [1, 2, 3], "accuracy")

    assert (edge(0.6, 0.7, 0.8), edge(0.6, 0.8, 0.7), edge(0.8, 0.7, 0.6)) == (1, 0, -1)
    assert edge(0.52, 0.51, 0.5, drift=0.001) == 1
    assert edge(0.6, 0.7, 0.8, fall=2) == -1
