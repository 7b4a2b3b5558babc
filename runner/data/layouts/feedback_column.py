"""Finds the column that judges a row's one answer: its label, its score or its rank."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runner.core.errors import excerpt
from runner.core.overrides import override
from runner.data.layouts.columns import FileColumns
from runner.data.layouts.feedback_names import find_feedback, find_named_label, is_complaint, is_read_by_name
from runner.data.layouts.judgement import as_boolean, is_unjudged
from runner.data.layouts.layout import FEEDBACK_ROLES
from runner.data.records import normalize_name
from runner.specs.data import SourceSpec

# The role of a column such as `thumbs_down`. Beside it, a false `thumbs_up` may only mean that no thumb was given.
DISLIKE = "dislike"
_THUMB = re.compile("thumb|like|vote")


def find_feedback_column(
    columns: FileColumns, spec: SourceSpec, used: Collection[str], *, prompts_only: bool
) -> dict[str, str]:
    """Return the column that judges the answer, by its role, or {} if there is none. Refuse if several could.

    `used` are the columns of the prompt and the answer. A method that reads only prompts is not asked to choose.
    """
    found = [(role, columns.column(role)) for role in FEEDBACK_ROLES if columns.mapped.get(role)][:1]
    by_name = []
    if not found and columns.has_role("label"):
        by_name = [("label", columns.column("label"))]
    if not spec.reads_feedback:
        return dict(found or by_name)

    samples = {name: columns.values(name) for name in columns.unassigned if name not in used}
    if not found and spec.label_values and "label" not in columns.mapped:
        found = find_named_label(samples, spec.label_values)
    # A `label` that holds other values, such as topics, yields to any real feedback. Alone, its rows are refused.
    found = found or find_feedback(samples, columns.mapped, FEEDBACK_ROLES) or by_name
    if not found or (len(found) > 1 and prompts_only):
        return {}
    role, name = found[0]
    if len(found) > 1:
        fixes = " or ".join(override(f"data.columns.{role}", name) for _, name in found)
        cause = f"is ambiguous: more than one column could be the {role}"
        raise columns.refusal(cause, f"Choose with {fixes}, or ignore them with data.columns.{role}=null.")
    if role != "label" or spec.label_values or prompts_only:
        return {role: name}

    if is_complaint(name) and any(as_boolean(cell) is not None for cell in columns.values(name)):
        raise columns.refusal(
            f"has the label {excerpt(name)}, whose name says that true is a bad answer",
            f"If so, add {override('data.label_values', ['false', 'true'])}, and otherwise the reverse.",
        )
    dislikes = [other for other in samples if is_complaint(other) and _THUMB.search(other)]
    if dislikes and _THUMB.search(name):
        return {role: name, DISLIKE: dislikes[0]}
    return {role: name}


def undecided_columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the columns such as `feedback` that these rows all leave empty, so that only later rows can tell."""
    names = {column for row in rows for column in row if is_read_by_name(normalize_name(column))}
    return [name for name in sorted(names) if all(is_unjudged(row.get(name)) for row in rows)]
