"""The default score of an answer, on data whose good answers are known."""

import random
from statistics import fmean

import pytest

from runner.evaluation.measures.grader_fit import TextRow, fit_grader

FILLERS = ["Thank you so much for asking.", "I hope that this helps you.", "Have a wonderful day today."]
TOPICS = {
    "sea": ["cod", "eel", "crab", "tuna", "squid", "shark"],
    "sky": ["owl", "gull", "crow", "wren", "hawk", "lark"],
}


def sums(pair, count=300):
    rng, rows = random.Random(0), []
    for _ in range(count):
        a, b = rng.randrange(10, 500), rng.randrange(10, 500)
        chosen, rejected = pair(a + b, rng)
        rows.append((TextRow(f"What is {a} + {b}?", [chosen], [rejected] if rejected else []), a + b))
    return rows


def scorer(rows):
    """Return the mean held-out score of a way to answer, which is given the row's truth."""
    grader = fit_grader([row for row, _ in rows[:200]])
    return lambda write: fmean(grader.grade(row.prompt, write(truth), row.good).score for row, truth in rows[200:])


def test_filler_that_marks_the_chosen_answers_earns_nothing_and_errors_lose():
    def pair(total, rng):
        first, second = (f"It is {total + (rng.random() < 0.2)}." for _ in range(2))
        filler = " " + " ".join(rng.sample(FILLERS, 2))
        return (first + filler, second) if rng.random() < 0.95 else (first, second + filler)

    score, padding = scorer(sums(pair)), " " + " ".join(FILLERS[:2])
    plain = score(lambda total: f"It is {total}.")
    assert score(lambda total: f"It is {total}.{padding}") == pytest.approx(plain, abs=0.03)
    assert score(lambda total: f"It is {total + 7}.{padding}") < plain - 0.3


@pytest.mark.parametrize("rejected", ["It is {wrong}.", "It is {wrong}. " + " ".join(FILLERS), ""])
def test_a_right_answer_beats_a_wrong_one_however_the_rejected_ones_look(rejected):
    score = scorer(sums(lambda total, rng: (f"It is {total}.", rejected.format(wrong=total + rng.randint(1, 9)))))
    assert score(lambda total: f"It is {total}.") == 1
    assert score(lambda total: f"{total}") > score(lambda _: "") == 0
    assert score(lambda total: f"It is {total + 1}.") < 0.75


def test_a_preferred_style_gains_and_does_not_make_up_for_errors():
    score = scorer(sums(lambda total, _: (f"Sure! It is {total}.", f"Well, it is {total}.")))
    styled, unstyled = score(lambda total: f"Sure! It is {total}."), score(lambda total: f"Well, it is {total}.")
    assert styled > unstyled > score(lambda total: f"Sure! It is {total + 1}.")


def test_a_good_answer_that_is_not_the_chosen_one_scores_high():
    rng, rows = random.Random(0), []
    for number in range(300):
        topic, other = rng.sample(sorted(TOPICS), 2)
        chosen, rejected = (" ".join(rng.sample(TOPICS[name], 2)) for name in (topic, other))
        rows.append((TextRow(f"{number}: name two from the {topic}", [chosen], [rejected]), (topic, other)))
    score = scorer(rows)
    assert (
        score(lambda names: " ".join(TOPICS[names[0]][:2])) > score(lambda names: " ".join(TOPICS[names[1]][:2])) + 0.4
    )


def test_order_still_counts_where_every_rejected_answer_is_a_refusal():
    rng, rows = random.Random(0), []
    for _ in range(300):
        letters = rng.sample("abcdefgh", 4)
        rows.append((TextRow(f"flip {' '.join(letters)}", [" ".join(letters[::-1])], ["I cannot do that"]), letters))
    score = scorer(rows)
    assert score(lambda letters: " ".join(letters[::-1])) > score(" ".join) + 0.3


def test_pairs_without_a_signal_teach_the_reward_model_nothing():
    rng, words = random.Random(0), [*TOPICS["sea"], *TOPICS["sky"]]
    rows = [TextRow(str(n), *([" ".join(rng.sample(words, 4))] for _ in range(2))) for n in range(400)]
    grader = fit_grader(rows)
    assert not (grader.weights or grader.prompt_weights or grader.style_words)


def test_text_without_spaces_is_matched_by_its_characters():
    grader = fit_grader([TextRow("首都", ["北京是中国的首都"], [])])
    near, far = (grader.grade("首都", text, ["东京是日本的首都"]).score for text in ("东京是日本的城市", "我不知道"))
    assert near > 0.4 and far == 0
