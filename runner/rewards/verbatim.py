"""The rewards that compare with a column, as they are under `RewardSpec.verbatim`.

They take a completion's whole text for its answer, thought included, and a cell's printed form for the one right
answer. A run that started with these rewards resumes with them, so what they pay must not change.
"""

from collections.abc import Mapping
from typing import Any

from runner.config.plugins import RewardFactory
from runner.rewards.answer_column import Alternative
from runner.rewards.builtin import AnswerReward, ExactMatch, FinalNumber, Math, as_text
from runner.rewards.final_answer import final_answer


class VerbatimReward(AnswerReward):
    """Reads the completion and the cell as they stand."""

    parses_cells = False

    def answer_in(self, text: str) -> str | None:
        return text

    def targets(self, cell: Any) -> list[Any]:
        if cell is None:
            return []
        return self.read(as_text(cell))


class VerbatimExactMatch(VerbatimReward, ExactMatch):
    """Accepts the cell's text and no other spelling of it."""

    def read(self, answer: Alternative) -> list[Any]:
        text = str(answer).strip()
        if not text:
            return []
        return [text]


class VerbatimFinalNumber(VerbatimReward, FinalNumber):
    """Asks for the cell's last number, also where the cell joins several formulas."""

    def read(self, answer: Alternative) -> list[Any]:
        target = final_answer(str(answer), may_be_bare=True)
        if target is None:
            return []
        return [target]


class VerbatimMath(VerbatimReward, Math):
    """Leaves the text as it is for math-verify, and accepts its rounding."""

    def parse(self, text: str, answer: str | None) -> list[Any]:
        if answer is None:
            return self.parse_latex(text)
        return self.parse_latex(f"$\\boxed{{{answer}}}$")

    def differ_below_rounding(self, target: Any, given: Any) -> bool:
        return False


# Each takes the place of the built-in reward of its name.
VERBATIM: Mapping[str, RewardFactory] = {
    "exact_match": VerbatimExactMatch,
    "final_number": VerbatimFinalNumber,
    "math": VerbatimMath,
}
