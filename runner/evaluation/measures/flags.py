"""Finds the signs that a run has damaged its model, whatever its score says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from runner.evaluation.measures.estimates import Estimate
from runner.evaluation.measures.grader import split_words
from runner.evaluation.measures.scores import Forgetting

STUTTER_LENGTH = 4  # times that one word stands in a row
MIN_LOOP_WORDS = 12  # a shorter answer may repeat itself with good reason

# For each fault of an answer: the rise in its share over the start's that flags a run, and the flag's wording.
FAULT_LIMITS = {"degenerate": (0.25, "are empty or loop"), "unfinished": (0.5, "do not stop")}
MIN_FAULTY_ANSWERS = 2  # the rise must also amount to this many answers

MIN_START_MATCH = 0.2  # a start that matches the chosen answers this well has right answers to lose
MIN_MATCH_FALL = 0.02


@dataclass(frozen=True)
class Flag:
    """A sign that training has damaged a model, with the reason that is shown to the user."""

    reason: str
    is_forgetting: bool = False


def repeated_share(text: str, size: int = 3) -> float:
    """Return the share of the text's n-grams of `size` words that repeat an earlier one."""
    words = split_words(text)
    ngrams = [tuple(words[first : first + size]) for first in range(len(words) - size + 1)]
    if not ngrams:
        return 0.0
    return 1 - len(set(ngrams)) / len(ngrams)


def is_degenerate(text: str) -> bool:
    """True if an answer is empty, repeats one word several times in a row, or consists mostly of repeated n-grams."""
    words = split_words(text.lower())
    if not words:
        return True
    # Digits and signs stand in rows in good answers, such as a number, a sorted list or a table's rule.
    if any(word.isalpha() and len(list(repeats)) >= STUTTER_LENGTH for word, repeats in groupby(words)):
        return True
    return len(words) >= MIN_LOOP_WORDS and repeated_share(text, 4) > 0.5


def has_substantial_match(start: Mapping[str, Estimate]) -> bool:
    """True if the start's match with the chosen answers is at least `MIN_START_MATCH`, so that a drop would show."""
    return "match" in start and start["match"].value >= MIN_START_MATCH


def answer_flags(trained: Mapping[str, Estimate], start: Mapping[str, Estimate], prompts: int) -> list[Flag]:
    """Return a flag for each way in which a model's answers are worse than its start's. `prompts` is their count."""
    flags = []
    for name, (limit, fault) in FAULT_LIMITS.items():
        if name not in trained:
            continue
        now = trained[name].value
        before = start[name].value
        if now - before >= max(limit, MIN_FAULTY_ANSWERS / prompts) - 1e-9:
            flags.append(Flag(f"{now:.0%} of its answers {fault}, against {before:.0%} at the start"))

    if _lost_right_answers(trained, start):
        now = trained["match"].value  # corrected for chance, and so it can be just below zero
        before = start["match"].value
        flags.append(Flag(f"its answers match the chosen ones less: {now:z.0%}, against {before:.0%} at the start"))
    return flags


def _lost_right_answers(trained: Mapping[str, Estimate], start: Mapping[str, Estimate]) -> bool:
    """True if the model's answers match the chosen ones clearly less than its start's did."""
    # The user's own reward knows better what is right, and a run that learns from it may well leave the data's wording.
    if "reward" in trained or not has_substantial_match(start):
        return False
    fall = start["match"] - trained["match"]
    if fall.value < MIN_MATCH_FALL:
        return False
    if trained["score"].value > start["score"].value:  # a gain in style hides the loss
        return fall.exceeds(standard_errors=1)
    return fall.exceeds(standard_errors=2)


def forgetting_flags(forgetting: Forgetting | None, limit: float | None) -> list[Flag]:
    """Return a list with one flag if the forgetting exceeds `limit`, and otherwise an empty list."""
    if forgetting is None or limit is None or forgetting.kl <= limit:
        return []
    return [Flag(f"its forgetting is {forgetting.kl:.3f}, beyond retain.limit={limit:g}", is_forgetting=True)]


def join_reasons(flags: Sequence[Flag]) -> str | None:
    """Return the flags' reasons as one text, or None if there are no flags."""
    if not flags:
        return None
    return "; ".join(flag.reason for flag in flags)
