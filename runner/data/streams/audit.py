"""Audits the first rows of a stream, which is as much as can be known of it before training."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from runner.core.errors import Refusal, counted
from runner.data.audit.evidence import EvidenceTable, RowsInMemory
from runner.data.audit.findings import run_audit
from runner.data.audit.report import AuditReport
from runner.data.layouts.examples import Example
from runner.data.pipeline import Pipeline
from runner.data.records import Place, Tally
from runner.data.sources import Source

_HEAD_ROWS = 2000


def audit_first_rows(pipeline: Pipeline) -> AuditReport:
    """Return the audit of the first rows of each training source."""
    heads = [RowsInMemory(_first_examples(pipeline, source)) for source in pipeline.train_sources]
    evidence = EvidenceTable(heads, [head.places for head in heads])
    scope = f"the stream's first {counted(len(evidence), 'row')}"
    if len(heads) > 1:
        scope = f"the first rows of each stream, {len(evidence):,} in all"
    return AuditReport(run_audit(evidence), evidence, pipeline.train_sources, scope)


def _first_examples(pipeline: Pipeline, source: Source) -> Iterator[tuple[Place, Example]]:
    """Yield a source's first examples. A fault in them ends the audit, and is refused when training reaches it."""
    with suppress(Refusal):
        yield from islice(pipeline.examples(source, Tally()), _HEAD_ROWS)
