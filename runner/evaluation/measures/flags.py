"""Signs that a run has damaged its model, whatever its score says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from runner.evaluation.answers.scores import Forgetting
from runner.evaluation.measures.estimates import Estimate
from runner.evaluation.measures.grader import words_of

STUTTER = 4  # times that one word stands in a row
LOOP_WORDS = 12  # a shorter answer may repeat itself with good reason
# Rises in the share of answers, each over at least `FEWEST_ANSWERS` of them.
DEGENERATE_RISE, UNFINISHED_RISE, FEWEST_ANSWERS = 0.25, 0.5, 2
TELLING_MATCH, MATCH_FALL = 0.2, 0.02


@dataclass(frozen=True)
class Flag:
    reason: str
    is_forgetting: bool = False


def repeated_share(text: str, size: int = 3) -> float:
    """Return the share of an answer's runs of words that repeat an earlier run."""
    words = words_of(text)
    runs = [tuple(words[first : first + size]) for first in range(len(words) - size + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def is_degenerate(text: str) -> bool:
    """Return whether an answer is empty, stutters on a word, or is mostly a loop."""
    words = words_of(text.lower())
    # Digits and signs stand in rows in good answers, such as a number, a sorted list or a table's rule.
    stutters = any(word.isalpha() and len(list(run)) >= STUTTER for word, run in groupby(words))
    return not words or stutters or (len(words) >= LOOP_WORDS and repeated_share(text, 4) > 0.5)


def gets_answers_right(start: Mapping[str, Estimate]) -> bool:
    """True if the start matches so many chosen answers that losing them would show in the match."""
    return "match" in start and start["match"].value >= TELLING_MATCH


def answer_flags(own: Mapping[str, Estimate], start: Mapping[str, Estimate], prompts: int) -> list[Flag]:
    """Return what is wrong with a model's answers, from its measures and its start's."""
    flags = []
    for name, limit, fault in (
        ("degenerate", DEGENERATE_RISE, "are empty or loop"),
        ("unfinished", UNFINISHED_RISE, "do not stop"),
    ):
        if name in own and own[name].value - start[name].value >= max(limit, FEWEST_ANSWERS / prompts) - 1e-9:
            now, before = own[name].value, start[name].value
            flags.append(Flag(f"{now:.0%} of its answers {fault}, against {before:.0%} at the start"))
    # The user's own reward knows better what is right, and a run that learns from it may well leave the data's wording.
    if "reward" not in own and gets_answers_right(start):
        fall = start["match"] - own["match"]
        is_hidden_by_style = own["score"].value > start["score"].value
        if fall.value >= MATCH_FALL and fall.exceeds(1 if is_hidden_by_style else 2):
            now, before = own["match"].value, start["match"].value
            flags.append(Flag(f"its answers match the chosen ones less: {now:.0%}, against {before:.0%} at the start"))
    return flags


def forgetting_flags(forgetting: Forgetting | None, limit: float | None) -> list[Flag]:
    if forgetting is None or limit is None or forgetting.kl <= limit:
        return []
    return [Flag(f"its forgetting is {forgetting.kl:.3f}, beyond retain.limit={limit:g}", is_forgetting=True)]


def reasons(flags: Sequence[Flag]) -> str | None:
    return "; ".join(flag.reason for flag in flags) or None
