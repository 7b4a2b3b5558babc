"""Counts what `generate` wrote, and says it in one line."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.core.errors import counted
from runner.inference.prompting import Decoding

log = logging.getLogger(__name__)


@dataclass
class Summary:
    """The counts of one call of `generate`."""

    prompts: int = 0
    answers: int = 0
    cut_off: int = 0  # answers that reached the token limit
    scored: int = 0  # answers with a score
    total_score: float = 0.0
    prompts_with_pair: int = 0  # those with two answers that differ in text and in score

    @property
    def mean_score(self) -> float | None:
        """Return the mean score of the answers that have one, or None if none has."""
        if not self.scored:
            return None
        return self.total_score / self.scored

    def add(self, answers: Sequence[Mapping[str, Any]]) -> None:
        """Count one prompt's answers, as they are written."""
        scored = [answer for answer in answers if answer.get("score") is not None]
        self.prompts += 1
        self.answers += len(answers)
        self.cut_off += sum(answer["cut_off"] for answer in answers)
        self.scored += len(scored)
        self.total_score += sum(answer["score"] for answer in scored)

        # Training leaves out an empty answer.
        usable = [answer for answer in scored if str(answer["completion"]).strip()]
        scores = {answer["score"] for answer in usable}
        texts = {str(answer["completion"]) for answer in usable}
        if len(scores) > 1 and len(texts) > 1:
            self.prompts_with_pair += 1

    def report(self, decoding: Decoding, destination: str) -> None:
        """Log the summary, after a warning if answers were cut off. `destination` is " to FILE", or empty."""
        if self.cut_off:
            log.warning("%s cut off. --max-new-tokens is %d.", counted(self.cut_off, "answer"), decoding.max_new_tokens)
        line = f"Wrote {counted(self.answers, 'answer')}"
        if decoding.samples > 1:
            line += f" for {counted(self.prompts, 'prompt')}"
        line += destination
        if decoding.temperature:
            line += f" (--seed {decoding.seed})"
        if self.mean_score is not None:
            line += f": mean score {self.mean_score:.3f}"
            if decoding.samples > 1:
                line += f", {counted(self.prompts_with_pair, 'prompt')} with a usable pair"
            if self.scored < self.answers:
                line += f", {counted(self.answers - self.scored, 'answer')} without a score"
        log.info("%s.", line)
