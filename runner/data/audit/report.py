"""Words an audit: the one line that training prints, the report of `data`, and the file that lists every finding."""

import json
import re
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, TextIO

import numpy as np

from runner.core.errors import counted, escaped
from runner.data.audit.arrays import run_starts
from runner.data.audit.evidence import JUDGED_COUNT, EvidenceTable
from runner.data.audit.findings import CONTRADICTIONS, REMOVED_BY, Audit, Finding
from runner.data.audit.judgements import LengthBias
from runner.data.sources import Source
from runner.specs.data import DedupePolicy

_SHOWN_CASES = 5
_SHOWN_ROWS = 8

_NOUNS: dict[Finding, str] = {
    "duplicate": "duplicate",
    "near_duplicate": "near-duplicate",
    "contradictory_labels": "contradictory label",
    "contradictory_scores": "contradictory score",
    "reversed_pair": "reversed pair",
}
_MEANINGS: dict[Finding, str] = {
    "duplicate": "the same prompt, answers and judgement as an earlier row",
    "near_duplicate": "the same as another row but for case, spaces, punctuation or a few words",
    "contradictory_labels": "one answer to one prompt is labelled both good and bad",
    "contradictory_scores": "one answer to one prompt has different scores",
    "reversed_pair": "two answers to one prompt are preferred in both orders",
}


def summary_line(audit: Audit, scope: str = "") -> str:
    """Return the audit in one sentence. `scope` says which rows it covers, if not all."""
    counts = {finding: audit.count(finding) for finding in _NOUNS}
    parts = [", ".join(counted(count, _NOUNS[finding]) for finding, count in counts.items() if count)]
    if not parts[0]:
        parts = ["no duplicates"]
        if audit.length_biases:
            parts = ["no duplicates or contradictions"]
    if audit.length_biases:
        bias = audit.length_biases[0]
        share = f"{bias.longer / bias.pairs:.0%}"
        if bias.is_paired:
            parts.append(f"the better answer is longer in {share} of pairs")
        else:
            parts.append(f"a good answer is longer than a bad one {share} of the time")
    if audit.phrases:
        example = escaped(audit.phrases[0].text)
        parts.append(f'{counted(len(audit.phrases), "giveaway phrase")}, such as "{example}"')
    return f"Audit of {scope or counted(audit.rows, 'row')}: {'; '.join(parts)}."


def dedupe_line(audit: Audit, policy: DedupePolicy) -> str:
    """Return a sentence on what `data.dedupe` removed, and on the contradictions that it left."""
    removed = [counted(audit.count(finding), _NOUNS[finding]) for finding in REMOVED_BY[policy]]
    line = f"data.dedupe={policy} removed {' and '.join(removed)}."
    if contradictions := sum(map(audit.count, CONTRADICTIONS)):
        line += f" It left {counted(contradictions, 'contradiction')} unresolved, with one row for each side."
    return line


class AuditReport:
    """An audit with the files that it is of, so that it can name lines."""

    def __init__(self, findings: Audit, evidence: EvidenceTable, sources: Sequence[Source], scope: str = "") -> None:
        """`scope` says which rows the audit covers, if not all."""
        self.findings = findings
        self.scope = scope or counted(findings.rows, "row")
        self._evidence = evidence
        self._sources = sources
        self._names_files = sum(len(source.parts) for source in sources) > 1

    @property
    def names_rows(self) -> bool:
        """True if any finding has a row."""
        return bool(self.findings.phrases) or any(len(rows) for rows in self.findings.found.values())

    def lines(self) -> Iterator[str]:
        """Yield the report: each finding with its count, and under it the first of its lines."""
        audit = self.findings
        for finding in ("duplicate", "near_duplicate"):
            yield from self._duplicate_lines(finding)
        for finding in CONTRADICTIONS:
            yield from self._contradiction_lines(finding)
        if audit.length_biases and not any(map(audit.count, CONTRADICTIONS)):
            yield "No contradictions."

        for index, bias in enumerate(audit.length_biases):
            yield _length_line(bias)
            if index == 0 and bias.longer:
                yield f"  Longer: {self._listed(audit.found['longer_is_better'][:, 1])}"

        if audit.phrases:
            yield f"{counted(len(audit.phrases), 'giveaway phrase')}: far more common on one side than on the other."
        elif audit.length_biases:
            yield "No phrase gives the label away."
        for phrase, rows in zip(audit.phrases, self._phrase_rows, strict=True):
            side = "good" if phrase.is_good else "bad"
            shares = f"in {phrase.good_share:.0%} of good answers and {phrase.bad_share:.0%} of bad ones"
            yield f'  "{escaped(phrase.text)}" marks a {side} answer: {shares}.'
            yield f"    {counted(len(rows), 'row')}: {self._listed(rows)}"

    def write_findings(self, file: TextIO) -> None:
        """Write a line of JSON for each finding of each row."""
        for finding, found in self.findings.found.items():
            if finding in CONTRADICTIONS:
                for number, rows in enumerate(_cases(found), start=1):
                    self._write_rows(file, {"finding": finding, "case": number}, rows)
            elif finding == "longer_is_better":
                self._write_rows(file, {"finding": finding}, found[:, 1])
            else:
                for original, row in found:
                    record = {"finding": finding, **self._origin(row), "of": self._origin(original)}
                    print(json.dumps(record), file=file)
        for phrase, rows in zip(self.findings.phrases, self._phrase_rows, strict=True):
            self._write_rows(file, {"finding": "phrase", "phrase": phrase.text}, rows)

    def _duplicate_lines(self, finding: Finding) -> Iterator[str]:
        """Yield the count of one kind of duplicate, and the first few with the rows that they repeat."""
        found = self.findings.found[finding]
        if not len(found):
            yield f"No {_NOUNS[finding]}s."
            return
        yield f"{counted(len(found), _NOUNS[finding])}: {_MEANINGS[finding]}."
        cases = [f"{self._where(row)} repeats {self._where(original)}" for original, row in found[:_SHOWN_CASES]]
        yield f"  {_with_rest(cases, len(found), '; ')}"

    def _contradiction_lines(self, finding: Finding) -> Iterator[str]:
        """Yield the count of one kind of contradiction, and the rows of the first few. Yield nothing without any."""
        found = self.findings.found[finding]
        count = self.findings.count(finding)
        if not count:
            return
        row_count = counted(len(np.unique(found[:, 1])), "row")
        yield f"{counted(count, _NOUNS[finding])}, in {row_count}: {_MEANINGS[finding]}."
        cases = [self._listed(rows) for rows in islice(_cases(found), _SHOWN_CASES)]
        yield f"  {_with_rest(cases, count, '; ')}"

    @cached_property
    def _phrase_rows(self) -> list[np.ndarray]:
        """Return the rows that hold each phrase. This reads every answer, so training does not ask for it."""
        patterns = [re.compile(phrase.pattern) for phrase in self.findings.phrases]
        if not patterns:
            return []
        holders = [array("q") for _ in patterns]
        for row in np.flatnonzero(self._evidence.column(JUDGED_COUNT)).tolist():
            answers = "\0".join(self._evidence.written(row).answers).lower()
            for pattern, rows in zip(patterns, holders, strict=True):
                if pattern.search(answers):
                    rows.append(row)
        return list(map(np.asarray, holders))

    def _listed(self, rows: np.ndarray) -> str:
        """Return the places of the first few rows, and how many more there are."""
        shown = rows[:_SHOWN_ROWS]
        if self._names_files or len(rows) == 1:
            return _with_rest([self._where(row) for row in shown], len(rows), ", ")
        lines = [str(self._origin(row)["line"]) for row in shown]
        return f"{self._sources[0].parts[0].position_word}s {_with_rest(lines, len(rows), ', ')}"

    def _where(self, row: int) -> str:
        """Return a row's place, as in "line 3", or "pairs.jsonl line 3" if there are several files."""
        source, (part_index, line) = self._evidence.place(row)
        part = self._sources[source].parts[part_index]
        if self._names_files:
            return f"{escaped(part.name)} {part.position_word} {line}"
        return f"{part.position_word} {line}"

    def _origin(self, row: int) -> dict[str, Any]:
        """Return a row's file and line, for JSON."""
        source, (part_index, line) = self._evidence.place(row)
        return {"file": self._sources[source].parts[part_index].name, "line": line}

    def _write_rows(self, file: TextIO, fields: dict[str, Any], rows: np.ndarray) -> None:
        """Write a line of JSON for each row, with these fields and its origin."""
        for row in rows.tolist():
            print(json.dumps(fields | self._origin(row)), file=file)


def _cases(found: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of each case in an array of (case, row) that is sorted by case."""
    for start, end in pairwise([*run_starts(found[:, 0]).tolist(), len(found)]):
        yield found[start:end, 1]


def _length_line(bias: LengthBias) -> str:
    """Return a sentence on how often the better answer is the longer one."""
    longer = f"{bias.longer / bias.pairs:.0%}"
    shorter = f"{bias.shorter / bias.pairs:.0%}"
    if bias.is_paired:
        pairs = counted(bias.pairs, "distinct pair")
        return f"The better answer is longer in {bias.longer:,} of {pairs} ({longer}), and shorter in {shorter}."
    return (
        f"Across {counted(bias.prompts, 'prompt')} without a pair, a good answer is longer than a bad one "
        f"{longer} of the time, and shorter {shorter}."
    )


def _with_rest(shown: list[str], total: int, separator: str) -> str:
    """Join the items that are shown, and add how many of `total` are not."""
    if total > len(shown):
        shown = [*shown, f"and {total - len(shown):,} more"]
    return separator.join(shown)
