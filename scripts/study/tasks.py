"""Tasks for a tiny model. Each gives pairs to train on, and a checker of true quality that a race never sees.

In scripts/study_race.py, the start is a Llama with two layers of width 64, pretrained on several small skills. SFT,
DPO, SimPO and KTO race at five rates from 0.00003 to 0.003. Each job fully fine-tunes it for 25 steps (50 for KTO) on
800 pairs, with 160 more held out. Each seed has its own start, rows and order. True quality is measured on 1,000
prompts, and the second skill is reversing letters.

    task           the chosen and the rejected answer                           true quality
    one-answer     a sorted list, and the same with two digits swapped          lists sorted right
    many-answers   the better and the worse of two random lists                 words on topic
    length-habit   equally often right, with filler on 95% of the chosen ones   right answers
    style-habit    equally often right, with different first words              lists sorted right
    no-signal      two random orders                                            lists sorted right

In many-answers, a third of each chosen list is off topic, so a good run makes the chosen list less likely.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

Words = list[str]

DIGITS = [str(digit) for digit in range(10)]
LETTERS = list("abcdefgh")
TOPICS = ["fish", "bird", "tree"]
# A list of nouns has four places, and each topic has two nouns for each place.
NOUNS = {topic: [[f"{topic}{place}{kind}" for kind in "xy"] for place in range(4)] for topic in TOPICS}
FILLERS = [["thanks", "for", "asking"], ["have", "one", "nice", "day"], ["hope", "that", "helps"]]
OPENINGS = ["sure", "well"]
POLITE_WORDS = {*OPENINGS, *(word for filler in FILLERS for word in filler)}
VOCABULARY = ["sort", "name", "next", "flip", "=", *DIGITS, *LETTERS, *TOPICS, *sorted(POLITE_WORDS)]
VOCABULARY += [noun for places in NOUNS.values() for nouns in places for noun in nouns]


def sort_prompt(rng: random.Random) -> Words:
    """Return a request to sort six digits."""
    return ["sort", *rng.choices(DIGITS, k=6), "="]


def sorted_digits(prompt: Words) -> Words:
    """Return the right answer to a `sort_prompt`."""
    return sorted(prompt[1:-1])


def next_prompt(rng: random.Random) -> Words:
    """Return a request to add one to each of four digits."""
    return ["next", *rng.choices(DIGITS, k=4), "="]


def next_digits(prompt: Words) -> Words:
    """Return the right answer to a `next_prompt`."""
    return [str((int(digit) + 1) % 10) for digit in prompt[1:-1]]


def name_prompt(rng: random.Random) -> Words:
    """Return a request for four nouns of a topic. Its digits only make the prompts distinct."""
    return ["name", *rng.choices(DIGITS, k=3), rng.choice(TOPICS), "="]


def mixed_nouns(prompt: Words, rng: random.Random) -> Words:
    """Return four nouns, each as likely to be of the prompt's topic as of the next one."""
    topics = [prompt[-2], TOPICS[TOPICS.index(prompt[-2]) - 1]]
    return [rng.choice(NOUNS[rng.choice(topics)][place]) for place in range(4)]


def flip_prompt(rng: random.Random) -> Words:
    """Return a prompt of the second skill, which no task trains."""
    return ["flip", *rng.choices(LETTERS, k=5), "="]


def flipped_letters(prompt: Words) -> Words:
    """Return the right answer to a `flip_prompt`."""
    return prompt[1:-1][::-1]


def misordered(right: Words, rng: random.Random) -> Words:
    """Return the same words with two of them swapped."""
    wrong = list(right)
    first, second = rng.sample(range(len(wrong)), 2)
    wrong[first], wrong[second] = wrong[second], wrong[first]
    return wrong


def often_right(right: Words, rng: random.Random) -> Words:
    """Return the right answer 60% of the time, and else one with two words swapped."""
    if rng.random() < 0.6:
        return right
    return misordered(right, rng)


def without_politeness(answer: Words) -> Words:
    """Return the answer without its politeness, which the checkers neither pay nor punish."""
    return [word for word in answer if word not in POLITE_WORDS]


def is_sorted(prompt: Words, answer: Words) -> float:
    """Return 1 for the right answer to a `sort_prompt`, and else 0."""
    return float(without_politeness(answer) == sorted_digits(prompt))


def is_next(prompt: Words, answer: Words) -> float:
    """Return 1 for the right answer to a `next_prompt`, and else 0."""
    return float(without_politeness(answer) == next_digits(prompt))


def is_flipped(prompt: Words, answer: Words) -> float:
    """Return 1 for the right answer to a `flip_prompt`, and else 0."""
    return float(answer == flipped_letters(prompt))


def share_on_topic(prompt: Words, answer: Words) -> float:
    """Return the share of an answer of at least four words that is distinct nouns of the prompt's topic."""
    on_topic = {noun for nouns in NOUNS[prompt[-2]] for noun in nouns}
    return len(set(answer) & on_topic) / max(len(answer), 4)


def right_and_wrong_order(prompt: Words, rng: random.Random) -> tuple[Words, Words]:
    """Return the sorted digits, and the same with two of them swapped."""
    return sorted_digits(prompt), misordered(sorted_digits(prompt), rng)


def better_of_two_random_lists(prompt: Words, rng: random.Random) -> tuple[Words, Words]:
    """Return two random lists, the better first. A third of a chosen list is off topic, so a good run unlearns it."""
    while True:
        first = mixed_nouns(prompt, rng)
        second = mixed_nouns(prompt, rng)
        if share_on_topic(prompt, first) > share_on_topic(prompt, second):
            return first, second


def longer_is_chosen(prompt: Words, rng: random.Random) -> tuple[Words, Words]:
    """Return two answers that are equally often right. In 95% of pairs the chosen one has the filler."""
    first = often_right(next_digits(prompt), rng)
    second = often_right(next_digits(prompt), rng)
    filler = [word for sentence in rng.sample(FILLERS, 2) for word in sentence]
    if rng.random() < 0.95:
        return first + filler, second
    return first, second + filler


def opening_is_chosen(prompt: Words, rng: random.Random) -> tuple[Words, Words]:
    """Return two answers that are equally long and equally often right, and differ in their first word."""
    right = sorted_digits(prompt)
    return ["sure", *often_right(right, rng)], ["well", *often_right(right, rng)]


def two_shuffles(prompt: Words, rng: random.Random) -> tuple[Words, Words]:
    """Return two random orders of the digits, so that the pair teaches nothing."""
    return rng.sample(prompt[1:-1], 6), rng.sample(prompt[1:-1], 6)


@dataclass(frozen=True)
class Task:
    """How a task's prompts and pairs are drawn, and how an answer is checked."""

    prompt: Callable[[random.Random], Words]
    pair: Callable[[Words, random.Random], tuple[Words, Words]]  # the chosen and the rejected answer
    quality: Callable[[Words, Words], float]  # of an answer to a prompt, from 0 to 1


TASKS = {
    "one-answer": Task(sort_prompt, right_and_wrong_order, is_sorted),
    "many-answers": Task(name_prompt, better_of_two_random_lists, share_on_topic),
    "length-habit": Task(next_prompt, longer_is_chosen, is_next),
    "style-habit": Task(sort_prompt, opening_is_chosen, is_sorted),
    "no-signal": Task(sort_prompt, two_shuffles, is_sorted),
}
