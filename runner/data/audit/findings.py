"""Runs the audit's steps on the evidence, and holds what they found."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import numpy as np

from runner.data.audit.duplicates import find_duplicates
from runner.data.audit.evidence import SCALE, EvidenceTable, Scale
from runner.data.audit.judgements import (
    Answers,
    LengthBias,
    contradictions,
    contrasts,
    length_bias_across_prompts,
    length_bias_in_pairs,
    reversed_pairs,
)
from runner.data.audit.phrases import Phrase, giveaway_phrases
from runner.specs.data import DedupePolicy

Finding = Literal[
    "duplicate", "near_duplicate", "contradictory_labels", "contradictory_scores", "reversed_pair", "longer_is_better"
]
FINDINGS: tuple[Finding, ...] = get_args(Finding)
CONTRADICTIONS: tuple[Finding, ...] = ("contradictory_labels", "contradictory_scores", "reversed_pair")
REMOVED_BY: dict[DedupePolicy, tuple[Finding, ...]] = {
    "none": (),
    "exact": ("duplicate",),
    "near": ("duplicate", "near_duplicate"),
}


@dataclass(frozen=True)
class Audit:
    """What the audit found in the rows of an `EvidenceTable`."""

    rows: int  # how many were audited
    # For each finding, an array of (case, row). The case of a duplicate is the row that it repeats. The rows
    # of a contradiction share a case.
    found: dict[Finding, np.ndarray]
    length_biases: list[LengthBias]  # the one that covers most prompts comes first
    phrases: list[Phrase]

    def count(self, finding: Finding) -> int:
        """Return how many contradictions there are of this kind, or how many rows have any other finding."""
        if finding in CONTRADICTIONS:
            return len(np.unique(self.found[finding][:, 0]))
        return len(self.found[finding])

    def removed_rows(self, policy: DedupePolicy, row_count: int) -> np.ndarray:
        """Return for each of the table's `row_count` rows whether `policy` removes it."""
        is_removed = np.zeros(row_count, bool)
        for finding in REMOVED_BY[policy]:
            is_removed[self.found[finding][:, 1]] = True
        return is_removed

    def to_stored(self) -> tuple[dict[str, Any], list[bytes]]:
        """Return the audit as a summary that JSON can hold, and the bytes of its arrays."""
        summary = {
            "rows": self.rows,
            "length_biases": [asdict(bias) for bias in self.length_biases],
            "phrases": [asdict(phrase) for phrase in self.phrases],
        }
        return summary, [self.found[finding].astype("<i8").tobytes() for finding in FINDINGS]

    @classmethod
    def from_stored(cls, summary: dict[str, Any], blobs: Sequence[bytes]) -> "Audit":
        """Return the audit that `to_stored` gave these for."""
        arrays = [np.frombuffer(blob, "<i8").reshape(-1, 2) for blob in blobs]
        return cls(
            summary["rows"],
            dict(zip(FINDINGS, arrays, strict=True)),
            [LengthBias(**bias) for bias in summary["length_biases"]],
            [Phrase(**phrase) for phrase in summary["phrases"]],
        )


def run_audit(evidence: EvidenceTable) -> Audit:
    """Audit the rows. Time and memory grow in proportion to their number, and no text is held in memory."""
    duplicates = find_duplicates(evidence)
    rows = np.arange(len(evidence))
    # A row that equals an earlier one is a duplicate and no more, so that the two counts add up.
    is_exact = duplicates.first_exact != rows
    is_near = (duplicates.original != rows) & ~is_exact

    answers = Answers.read(evidence, duplicates.prompts)
    found: dict[Finding, np.ndarray] = {
        "duplicate": np.column_stack([duplicates.first_exact[is_exact], rows[is_exact]]),
        "near_duplicate": np.column_stack([duplicates.original[is_near], rows[is_near]]),
        "contradictory_labels": contradictions(answers, Scale.LABEL),
        "contradictory_scores": contradictions(answers, Scale.SCORE),
        "reversed_pair": reversed_pairs(answers),
    }

    # Copies are no further evidence of anything, so the statistics leave them out.
    answers = answers.where(~(is_exact | is_near)[answers.row])
    paired, lone = contrasts(answers, duplicates.prompts)
    measured = [length_bias_in_pairs(answers, paired), length_bias_across_prompts(answers, lone)]
    measured = sorted((entry for entry in measured if entry[0].pairs), key=lambda entry: -entry[0].prompts)
    longer_rows = np.empty(0, np.int64)
    if measured:
        longer_rows = measured[0][1]
    found["longer_is_better"] = np.column_stack([longer_rows, longer_rows])

    audited = int((evidence.column(SCALE) != Scale.UNUSED).sum())
    return Audit(audited, found, [bias for bias, _ in measured], giveaway_phrases(evidence, answers, [paired, lone]))
