"""Finds answers that stand in numbered columns, such as response_a and response_b beside score_a and score_b."""

import re
from collections import defaultdict
from collections.abc import Mapping

from runner.data.layouts.columns import ANSWER_STEM, FileColumns
from runner.data.layouts.feedback_names import ROLES_BY_DETAIL, find_feedback, roles_by_name
from runner.data.layouts.judgement import split_side_suffix
from runner.data.layouts.layout import FEEDBACK_ROLES, AnswerList
from runner.data.records import normalize_name

_NUMBERED = re.compile(r"(?P<stem>.+?)(_?(?P<number>\d{1,2})|_?(?P<letter>[a-h]|(?<=_)[i-z]))")


def find_numbered_answers(columns: FileColumns) -> AnswerList | None:
    """Return the numbered answers with the column that judges each, or None if the file has no such columns."""
    if columns.has_role("winner"):
        return None
    for sides in numbered_columns(columns):
        judges = numbered_judges(columns, sides)
        chosen = [(role, normalize_name(name)) for role in FEEDBACK_ROLES if (name := columns.mapped.get(role))]
        if not chosen:
            samples = {judge: [cell for name in judges[judge] for cell in columns.values(name)] for judge in judges}
            chosen = find_feedback(samples, columns.mapped, ROLES_BY_DETAIL)
        if len(chosen) != 1 or chosen[0][1] not in judges:
            continue
        role, judge = chosen[0]
        used: dict[str, str] = {}
        for number, (answer, judgement) in enumerate(zip(sides, judges[judge], strict=True), start=1):
            used |= {f"answer {number}": answer, f"{role} {number}": judgement}
        return AnswerList(columns=used, role=role, item_paths={}, numbered=len(sides))
    return None


def numbered_columns(columns: FileColumns) -> list[dict[str, str]]:
    """Return each set of two or more answer columns with one stem, as the number or the letter of each by its name."""
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    if columns.mapped.get("first") and columns.mapped.get("second"):
        for name in map(columns.column, ("first", "second")):
            by_stem[""][name] = split_side_suffix(name)[1] or name
    for name in columns.unassigned:
        found = _NUMBERED.fullmatch(name)
        if found and ANSWER_STEM.fullmatch(found["stem"]):
            by_stem[found["stem"]][name] = found["number"] or found["letter"]
    # A name such as score_response_a has the stem of an answer too.
    return [sides for stem, sides in by_stem.items() if len(sides) > 1 and not roles_by_name(stem)]


def numbered_judges(columns: FileColumns, sides: Mapping[str, str]) -> dict[str, list[str]]:
    """Return each stem that has a column for every answer, such as `score` for score_a and score_b, with its columns.

    `sides` has the number or the letter of each answer's column.
    """
    judges: dict[str, dict[str, str]] = defaultdict(dict)
    for answer, side in sides.items():
        either = f"{re.escape(answer)}|{re.escape(side)}"
        pattern = re.compile(rf"(?:{either})_(.+)|(.+?)_?(?:{either})")
        for name in columns.found:
            if name not in sides and (found := pattern.fullmatch(name)):
                judges[found[1] or found[2]][answer] = name
    return {stem: list(names.values()) for stem, names in judges.items() if len(names) == len(sides)}
