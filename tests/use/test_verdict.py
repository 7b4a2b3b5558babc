"""What the verdict claims, on scores whose truth is known."""

import numpy as np
import pytest

from runner.use.compare.flags import is_degenerate
from runner.use.compare.ranking import rank
from runner.use.compare.scores import is_choosing
from runner.use.compare.tables import finalists_table
from tests.use.made_up import PROMPTS, entry

CHOOSING = np.array([is_choosing(str(n)) for n in range(PROMPTS)])
METHODS = ("dpo", "ipo", "orpo", "simpo", "kto")


def wins(share):
    return np.arange(PROMPTS) < share * PROMPTS


def verdict_on(*entries, **options):
    (ranking,) = rank(entries, None, **options)
    return ranking.verdict, " ".join(ranking.verdict.sentences + ranking.verdict.caveats)


def winners_named(trials, methods, rates, seeds, luck, lead=0.0, prompts=100):
    """The share of trials. Every setting is right on 75% of prompts, some of which are harder for all."""
    rng, named = np.random.default_rng(0), 0
    for _ in range(trials):
        ease = rng.normal(0, 0.1, prompts)

        def run(method, rate, seed, ease=ease):
            chance = 0.75 + ease + rng.normal(0, luck) + lead * (method == "dpo")
            return entry(method, rate, rng.random(prompts) < chance, seed=seed)

        entries = [run(m, rate + 1, seed) for m in METHODS[:methods] for rate in range(rates) for seed in range(seeds)]
        named += verdict_on(*entries)[0].is_clear
    return named / trials


@pytest.mark.parametrize(
    ("methods", "rates", "seeds", "luck"),
    [(2, 1, 1, 0), (5, 3, 1, 0), (1, 5, 1, 0), (2, 1, 3, 0.08)],
)
@pytest.mark.full
def test_equal_settings_seldom_get_a_winner(methods, rates, seeds, luck):
    assert winners_named(100, methods, rates, seeds, luck) <= 0.1


@pytest.mark.full
def test_with_one_seed_its_luck_can_win_and_the_verdict_warns_of_that():
    assert winners_named(100, 2, 1, 1, 0.08) > 0.1
    assert "Each setting has one seed" in verdict_on(entry("dpo", 1, wins(0.9)), entry("ipo", 1, wins(0.6)))[1]


def test_a_real_lead_gets_one():
    assert winners_named(20, 2, 1, 1, 0, lead=0.25, prompts=200) >= 0.9


def test_luck_on_the_choosing_prompts_is_not_reported():
    lucky, steady = entry("dpo", 1, CHOOSING | wins(0.5)), entry("ipo", 1, wins(0.7))
    (ranking,) = rank([steady, lucky], None)
    assert [each.contestant.method for each in ranking.verdict.finalists] == ["dpo", "ipo"]
    assert finalists_table(ranking)[1][2] == f"{wins(0.5)[~CHOOSING].mean():.1%}"
    assert not ranking.verdict.is_clear and "is behind ipo" in " ".join(ranking.verdict.sentences)


def test_seeds_are_one_contestant_and_their_spread_counts():
    def against_ipo(*shares):
        seeds = [entry("dpo", 1, wins(share), seed=seed) for seed, share in enumerate(shares)]
        return rank([*seeds, *(entry("ipo", 1, wins(0.7), seed=seed) for seed in range(3))], None)[0]

    scattered, steady = against_ipo(1.0, 0.6, 0.95), against_ipo(0.85, 0.84, 0.86)
    assert [each.name for each in scattered.contestants] == ["dpo-1 (3 seeds)", "ipo-1 (3 seeds)"]
    assert finalists_table(scattered)[1][3] == f"3: {wins(0.6)[~CHOOSING].mean():.1%} to 100.0%"
    assert steady.verdict.is_clear and not scattered.verdict.is_clear


def test_methods_meet_at_their_best_rates():
    shares = {("dpo", 1): 0.55, ("dpo", 2): 0.95, ("dpo", 3): 0.6, ("kto", 1): 0.7}
    verdict, text = verdict_on(
        *(entry(*key, wins(share), steps=10 + 10 * ("kto" in key)) for key, share in shares.items())
    )
    assert verdict.is_clear and "dpo (train.lr=2) is ahead of every other method" in text
    assert "kto: tried at one untuned learning rate" in text and "dpo: the best rate" not in text
    assert "The steps are unequal" in text and "two rows of each pair" in text


@pytest.mark.parametrize("damage", [{"fall": 1.5}, {"degenerate": 0.75}])
def test_a_wrecked_model_does_not_win_by_default(damage):
    runs = entry("dpo", 1, wins(1.0), **damage), entry("ipo", 1, wins(0.8), fall=0.5, degenerate=0.25)
    verdict, text = verdict_on(*runs)
    assert verdict.finalists[0].contestant.method == "ipo" and "dpo-1+train.seed-0 is flagged" in text
    assert verdict_on(*runs, allow_flagged=True)[0].finalists[0].contestant.method == "dpo"
    assert not verdict_on(runs[0])[0].is_clear


def test_loops_and_empty_answers_are_degenerate():
    sure, unsure = [-0.1], [-3.0]
    assert is_degenerate([2], " ", sure) and is_degenerate([1, 2, 3] * 10, "text", sure)
    assert not is_degenerate([*range(20), *range(10)], "text", sure) and not is_degenerate([7] * 6, "000000", sure)
    assert not is_degenerate([1, 2, 3] * 10, "text", unsure)


def test_nothing_beat_a_start_that_is_not_called_untrained():
    same = np.arange(PROMPTS) % 2 == 1
    (ranking,) = rank([entry("dpo", 1, same, init_from="sft"), entry("ipo", 1, wins(0.1), init_from="sft")], None)
    text = " ".join([*ranking.verdict.sentences, *(line.name for line in ranking.lines)])
    assert not ranking.verdict.is_clear and text.startswith("Nothing beat the start.") and "untrained" not in text


def test_a_gap_on_few_prompts_says_why_it_does_not_count():
    missed = np.concatenate([np.flatnonzero(CHOOSING)[:5], np.flatnonzero(~CHOOSING)[:5]])
    verdict, text = verdict_on(entry("dpo", 1, wins(1)), entry("ipo", 1, ~np.isin(np.arange(PROMPTS), missed)))
    assert verdict.finalists[1].gap.interval[1] < 0 and not verdict.is_clear
    assert "on the strength of 5 prompts, and a clear gap needs 6" in text
