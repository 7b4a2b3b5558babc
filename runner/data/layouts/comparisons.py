"""Finds and reads what says which of two answers is the better: a winner, a signed strength, or a flag for each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from runner.core.errors import RowError, excerpt
from runner.data.layouts.cells import check_encodable, is_blank_cell
from runner.data.layouts.columns import FileColumns
from runner.data.layouts.judgement import as_boolean, as_score, parse_winner, split_side_suffix
from runner.data.layouts.layout import ColumnLayout
from runner.data.readers.nested import parsed

# HelpSteer's columns in which a number below 0 favours the first answer, each with a column that only HelpSteer has.
_SIGNED_COLUMNS = {"overall_preference": "individual_preference", "preference_strength": "preference_statement"}
_FIRST_IF_NEGATIVE = ("negative", "positive")
_WINS = "winner|wins?|won|preferred|better|chosen"
# The role of the flag that says that the second answer won. `winner` is then the flag of the first.
SECOND_WINS = "second wins"


@dataclass(frozen=True)
class Comparison:
    """A winner that is not simply a column which names the better answer."""

    columns: dict[str, str]  # role -> normalized name
    is_signed: bool = False


def find_comparison(columns: FileColumns) -> Comparison | None:
    """Return the signed strength or the one-hot winner beside a file's two answers, or None if it has neither."""
    if "winner" in columns.mapped or columns.has_role("winner") or columns.has_role("rejected"):
        return None
    if len(columns.candidates("first")) != 1 or len(columns.candidates("second")) != 1:
        return None

    flags = [_winner_flags(columns, columns.column(role)) for role in ("first", "second")]
    if len(flags[0]) == len(flags[1]) == 1:
        return Comparison({"winner": flags[0][0], SECOND_WINS: flags[1][0]})
    for name in _SIGNED_COLUMNS:
        if name in columns.found:
            return Comparison(
                {"winner": name}, is_signed=any(as_score(cell) is not None for cell in columns.values(name))
            )
    return None


def _winner_flags(columns: FileColumns, answer: str) -> list[str]:
    """Return the columns, such as winner_model_a or a_wins, whose name and values say whether this answer won."""
    side = re.escape(split_side_suffix(answer)[1] or answer)
    pattern = re.compile(rf"(is_)?({_WINS})_([a-z]+_?)??{side}|([a-z]+_?)??{side}_(is_)?({_WINS})")
    names = [name for name in columns.unassigned if pattern.fullmatch(name)]
    return [name for name in names if any(as_boolean(cell) is not None for cell in columns.values(name))]


def with_signed_winner(layout: ColumnLayout, columns: FileColumns) -> ColumnLayout:
    """Return the layout with HelpSteer's direction for its signed strength. Refuse if the numbers may have no sign."""
    first, second, winner = (layout.columns[role] for role in ("first", "second", "winner"))
    has_negative = any((as_score(cell) or 0) < 0 for cell in columns.values(winner))
    if not has_negative and _SIGNED_COLUMNS[winner] not in columns.found:
        raise columns.refusal(
            f"is ambiguous: {winner} has no number below 0 in the first rows, so a 1 could favour either answer",
            f"Set 'data.winner_values=[negative,positive]' if a number above 0 means that {second} is better. "
            f"Otherwise say what it holds when {first} is better and when {second} is, as in "
            "'data.winner_values=[1,2]'.",
        )
    remark = (
        f"As in HelpSteer, a number below 0 in {winner} means that {first} is better, and 0 is a tie. "
        "'data.winner_values=[positive,negative]' reverses that."
    )
    return replace(layout, winner_values=_FIRST_IF_NEGATIVE, remark=remark)


def read_winner(cells: Mapping[str, Any], layout: ColumnLayout) -> int | None:
    """Return the index of the better of a row's two answers, or None for a tie. Raises RowError."""
    if SECOND_WINS not in layout.columns:
        names = [layout.columns["first"], layout.columns["second"]]
        return parse_winner(cells["winner"], names, layout.winner_values)

    flags = []
    for role in ("winner", SECOND_WINS):
        cell = cells.get(role)
        if not is_blank_cell(cell) and as_boolean(cell) is None:
            raise RowError(f"{layout.columns[role]} is {excerpt(cell)}. Write 1 if that answer won, and 0 if not")
        flags.append(bool(as_boolean(cell)))
    if flags[0] == flags[1]:
        return None
    return flags.index(True)


def expand_rounds(cells: dict[str, Any]) -> dict[str, Any]:
    """Return the cells as turns, if the prompt and both answers are lists with one text for each round of a chat.

    Chatbot Arena's files are like this. The two chats differ from the first answer on, so all after it is the answer.
    """
    role = next((role for role in ("prompt", "question") if role in cells), "prompt")
    requests = _round_texts(cells.get(role))
    if not requests:
        return cells
    expanded = {role: [{"role": "user", "content": requests[0]}]}
    for side in ("first", "second"):
        replies = _round_texts(cells.get(side))
        if not replies:
            return cells
        if len(replies) != len(requests):
            raise RowError(
                "its lists of requests and answers differ in length. Give each request one answer on each side"
            )
        turns = []
        for request, reply in zip(requests, replies, strict=True):
            turns += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        expanded[side] = turns[1:]
    check_encodable(expanded)
    return cells | expanded


def _round_texts(cell: Any) -> list[str]:
    """Return the texts of a list of strings, with "" for each null, or [] for any other cell."""
    texts = parsed(cell)
    if not isinstance(texts, list) or not all(text is None or isinstance(text, str) for text in texts):
        return []
    return [text or "" for text in texts]
