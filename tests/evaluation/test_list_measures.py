"""The measures of lists, thumbs and related rows, against values that are known."""

from dataclasses import replace

import numpy as np
import pytest

from runner.core.group import Completion, Group
from runner.core.prompt import Prompt
from runner.evaluation.answers.references import reference_flags, to_grader_row, to_text_row, without_bad_reference
from runner.evaluation.measures.estimates import Bootstrap
from runner.evaluation.measures.scores import ScoredRow, Side
from runner.evaluation.options import RankingOptions
from runner.evaluation.verdict.ranking import rank
from tests.evaluation.made_up import entry
from tests.support.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
STOP = [TOKENIZER.eos_token_id]


def listed(prompt, scores, logps, labels=None, cluster=""):
    """Return the scores of a list whose answers have one token each."""
    labels = labels or [None] * len(scores)
    sides = [
        Side(score == max(scores) and label is not False, 1, logp, 0, abs(logp), score, label)
        for score, logp, label in zip(scores, logps, labels, strict=True)
    ]
    return ScoredRow(prompt, sides, cluster=cluster)


def measure(rows):
    return Bootstrap(rows).measure(rows, is_reward_model=False)


def group(texts, scores, labels=None, **extras):
    labels = labels or [None] * len(scores)
    completions = [
        Completion(TOKENIZER.encode(text) + STOP, label, score=score)
        for text, score, label in zip(texts, scores, labels, strict=True)
    ]
    return Group(Prompt([5]), completions, {"prompt": "q", **extras}, pairs=())


def test_a_list_weighs_as_one_prompt_and_ties_are_no_pairs():
    rows = [
        listed("a", [3, 3, 2, 1], [-1, -3, -2, -4]),  # four of its five pairs are in order
        listed("b", [1, 0], [-5, -1]),
        listed("c", [2, 2], [-6, -8]),
    ]
    found = measure(rows)
    assert found["accuracy"].value == pytest.approx((4 / 5 + 0) / 2)
    assert found["logp"].value == pytest.approx((-2 - 5 - 7) / 3)
    assert found["drift"].value == pytest.approx((2.5 + 3 + 7) / 3)


def test_neither_more_pairs_nor_related_prompts_narrow_an_interval():
    signs = np.where(np.arange(100) < 70, 1, -1)
    two = [listed(str(n), [1, 0], [sign, 0]) for n, sign in enumerate(signs)]
    six = [listed(str(n), list(range(6)), list(sign * np.arange(6))) for n, sign in enumerate(signs)]
    turns = [replace(row, prompt=f"{row.prompt}/{turn}", cluster=row.prompt) for row in two for turn in range(4)]
    expected = measure(two)["accuracy"].interval
    assert expected == pytest.approx((0.61, 0.79), abs=0.011)
    assert measure(six)["accuracy"].interval == pytest.approx(expected)
    assert measure(turns)["accuracy"].interval == pytest.approx(expected)


def test_thumbs_that_seldom_share_a_prompt_meet_across_prompts():
    rows = [
        ScoredRow("a", [Side(True, 1, 5, 0, 0)]),
        ScoredRow("b", [Side(False, 1, 2, 0, 0)]),
        listed("c", [1, 1, 1], [1, 1, 3], [True] * 3),
        listed("unknown", [4], [9]),
    ]
    assert measure(rows)["accuracy"].value == pytest.approx((1 + 1 / 3) / 2)


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [
        ([4, 4, 1], None, [True, True, False]),
        ([1, 4], None, [False, True]),
        ([4, 3], [True, True], [True, False]),
        ([2, 2], None, [False, False]),
        ([2, 1], [False, False], [False, False]),
        ([1, 1], [True, True], [True, True]),
        ([4], None, [False]),
        ([4], [True], [True]),
    ],
)
def test_only_a_best_answer_that_is_not_bad_is_a_reference(scores, labels, expected):
    assert reference_flags(group(["waa"] * len(scores), scores, labels)) == expected


def test_the_grader_gets_one_pair_of_a_list_and_nothing_of_a_tie():
    row = to_grader_row(group(["waa", "wab", "wac", "wad"], [3, 3, 2, 1]), TOKENIZER, STOP)
    assert (row.good, row.bad) == (["waa"], ["wad"])
    tie = to_grader_row(group(["waa", "wab"], [2, 2]), TOKENIZER, STOP)
    assert (tie.good, tie.bad) == ([], [])


def test_a_first_turn_that_a_good_and_a_bad_trace_share_is_not_bad():
    traces = group(["waa <eos> wab", "waa <eos> wac", "wad <eos> wac"], [1, 0, 0], [True, False, False])
    row = to_text_row([traces], TOKENIZER, STOP)
    assert (row.good, row.bad) == (["waa"], ["wad"])


def test_a_reward_is_not_given_a_bad_answer_as_the_right_one():
    rated = group(["waa"], [0], [False], answer="waa")
    assert without_bad_reference(rated, TOKENIZER, STOP).extras["answer"] is None
    sampled = group(["waa"], [0], [False], answer="wab")
    assert without_bad_reference(sampled, TOKENIZER, STOP).extras["answer"] == "wab"


def test_related_prompts_stay_in_one_half():
    run = entry("dpo", 0.1, [1] * 40)
    for model in (run.scores.trained, run.scores.start):
        model.rows = {key: replace(row, cluster="one chat") for key, row in model.rows.items()}
    (ranking,) = rank([run], RankingOptions())
    assert (ranking.choosing_prompts, ranking.reporting_prompts) == (40, 0)


def test_rows_that_one_model_was_trained_on_count_for_none():
    honest = entry("dpo", 0.1, [n % 2 for n in range(40)])
    leaky = entry("sft", 0.1, [n < 20 or n % 2 for n in range(40)])
    leaky.scores.trained_on = [str(n) for n in range(20)]
    (ranking,) = rank([honest, leaky], RankingOptions())
    assert ranking.rows == 20 and {model.measures["accuracy"].value for model in ranking.models} == {0.5}
    assert "20 of the 40 rows" in ranking.notes[0] and leaky.name in ranking.notes[0]

    leaky.scores.trained_on = [str(n) for n in range(38)]
    (ranking,) = rank([honest, leaky], RankingOptions())
    assert (ranking.rows, ranking.trained_on_rows) == (40, 38) and "look better than they are" in ranking.notes[0]
