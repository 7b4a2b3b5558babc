"""Tells whether a score that is saved as text, such as 1.200 or 1,200, is a fraction or may be over a thousand.

The cell alone cannot show that, but the other scores of its file often do.
"""

import re
from collections.abc import Iterable
from typing import Any

from runner.core.errors import excerpt
from runner.data.layouts.judgement import as_score

_MAY_BE_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,])\d{3}")
_WHOLE = re.compile(r"[-+\u2212]?\d+")


def doubtful_mark(cell: Any) -> str | None:
    """Return the point or the comma of a score in which it may mark thousands, or None for any other cell."""
    if isinstance(cell, str) and (found := _MAY_BE_THOUSANDS.fullmatch(cell.strip())):
        return found[1]
    return None


def decimal_marks(cells: Iterable[Any]) -> set[str]:
    """Return which of the point and the comma are known to mark decimals among these scores.

    A score such as 4.5 or 0,125 shows that. A point is also taken for decimal if no score is a plain whole number, as
    in a column with three fixed decimals. The scores then have the same order in either reading.
    """
    marks: set[str] = set()
    has_whole_number = False
    for cell in cells:
        if doubtful_mark(cell) or as_score(cell) is None:
            continue
        text = str(cell).strip()
        has_whole_number |= bool(_WHOLE.fullmatch(text))
        marks.update(mark for mark in ".," if mark in text)
    if not has_whole_number and "," not in marks:
        marks.add(".")
    return marks


def describe_doubt(cell: str, role: str) -> str:
    """Return the cause and the fix for a score or a rank whose mark no other one explains."""
    whole = re.sub("[.,]", "", cell.strip())
    return (
        f"the mark in the {role} {excerpt(cell)} may stand for thousands or decimals, and no other {role} shows which. "
        f"Write such numbers as {whole} if it is thousands, or as {cell.strip()}0 if it is decimals"
    )
