"""The columns that judge answers: a label, a margin, or the winner of two."""

import math
import re
from collections.abc import Sequence
from typing import Any

from runner.data.records import Misread, RowError, excerpt, plain_name

_LABELS = {
    **dict.fromkeys(("true", "t", "1", "1.0", "1,0", "+1", "yes", "y", "good", "desirable", "chosen"), True),
    **dict.fromkeys(("false", "f", "0", "0.0", "0,0", "-1", "no", "n", "bad", "undesirable", "rejected"), False),
}
_TIE = re.compile(r"(tie|both|neither|draw|equal|same)(_.*|bad|good)?")
# How a column's name ends, or a winner is named: output_1, responseB, "Model A".
_SIDE = re.compile(r"(?:(?P<stem>.*?)_?)(?P<side>[012]|(?<![a-z])[ab]|(?<=response)[ab]|(?<=answer)[ab])")


def label_of(value: Any) -> bool:
    if (label := _LABELS.get(str(value).strip().casefold())) is None:
        raise RowError(
            f"the label {excerpt(value)} is neither true nor false. Write true/false, 1/0, yes/no or good/bad; "
            "if the column is no such label, set data.columns.label=null"
        )
    return label


def margin_of(value: Any) -> float | None:
    if value is None or not str(value).strip():
        return None
    try:
        if math.isfinite(margin := float(str(value))):
            return margin
    except ValueError:
        pass
    raise RowError(f"the margin {excerpt(value)} is not a number. Write it as in 1.5, or set data.columns.margin=null")


def stem_and_side(name: str) -> tuple[str, str]:
    """("output", "1") for output_1. The side is empty if the name has none."""
    found = _SIDE.fullmatch(name)
    return (found["stem"], found["side"]) if found else (name, "")


def winner_of(value: Any, columns: Sequence[str], values: Sequence[str]) -> int | None:
    """The index of the better of two columns, or None for a tie.

    `values` says what the cell holds for each. Without them, it must name a column or the end of its name, as a
    bare 0 or 1 could mean either side.
    """
    if not (said := _spelled(value)):
        raise RowError("its winner is empty. Fill it in")
    named = [_spelled(each) for each in values] or list(columns)
    sides = [] if values else [stem_and_side(column)[1] for column in columns]
    if said in named:
        return named.index(said)
    if _TIE.fullmatch(said):
        return None
    if values:
        raise RowError(f"the winner {excerpt(value)} is neither of data.winner_values, nor a tie. Correct it")
    if (side := stem_and_side(said)[1]) and sides.count(side) == 1 and not said.lstrip("_")[:-1].isdigit():
        return sides.index(side)
    # Another number suggests another way of counting, under which the rows that were understood are reversed.
    raise (Misread if said.lstrip("-").isdecimal() else RowError)(
        f"the winner {excerpt(value)} names neither {columns[0]} nor {columns[1]}. Say what the column holds when "
        f"{columns[0]} is better and when {columns[1]} is, in that order, with 'data.winner_values=[FIRST,SECOND]'"
    )


def _spelled(value: Any) -> str:
    text = re.sub(r"(?<=\d)[.,]0+$", "", str(value).strip())
    return text if re.fullmatch(r"-\d+", text) else plain_name(text)
