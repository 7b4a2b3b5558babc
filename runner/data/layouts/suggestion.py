"""Guesses the `data.columns` to offer for a file whose layout is not known.

Users follow an offer as printed, so a column gets a role only where its name speaks for that, never by its position.
"""

import re
from collections.abc import Mapping, Sequence

# Stands in an offer for a column that the user has to name.
PLACEHOLDER = "COLUMN"

# For each role, the words of a column's name that suggest it.
_HINTS = {
    "prompt": "q|ask|request|user|human|ticket|source|src|in|inputs?|prompts?|questions?|task",
    "completion": "a|reply|target|tgt|assistant|gpt|bot|summary|out|outputs?|answers?|responses?",
    "chosen": "best|good|better|preferred|win|winning|pos|positive|accepted|chosen|liked",
    "rejected": "worst|bad|worse|dispreferred|lose|loser|losing|neg|negative|rejected|disliked",
    "label": "good|liked|thumbs|helpful|accepted|ok|desirable|feedback",
    "winner": "label|winner|better|best|preferred|preference|choice|vote|pick|chosen",
    "text": "text|content|body|document|article",
}
_NEGATION = re.compile(r"(^|_)(non|not|un|less|least)(_|$)")
_BOOKKEEPING = re.compile(r"(^|_)(id|uuid|url|date|time|source|category|topic|type|lang|language|model|split|meta\w*)$")
_OPPOSITES = {"prompt": "completion", "completion": "prompt", "chosen": "rejected", "rejected": "chosen"}


def hints_at(role: str, column: str) -> bool:
    """True if a word of the column's name suggests the role. `not_preferred` suggests the opposite one."""
    if role in ("chosen", "rejected") and _NEGATION.search(column):
        return hints_at(_OPPOSITES[role], _NEGATION.sub("_", column))
    # A lone letter is a hint only as the whole name: reply_a is not "the answer".
    words = [word for word in column.split("_") if len(word) > 1 or word == column]
    return any(re.fullmatch(_HINTS.get(role, ""), word) for word in words)


def is_prose(column: str, cell: object) -> bool:
    """True if the cell holds words or turns, and the column is not bookkeeping such as an id or a date."""
    is_text = isinstance(cell, list | dict) or (isinstance(cell, str) and any(map(str.isalpha, cell)))
    return is_text and not _BOOKKEEPING.search(column)


def guess_columns(known: Mapping[str, str], spare: Sequence[str], prose: Sequence[str]) -> dict[str, str]:
    """Return a column for each role, or `PLACEHOLDER` where there is no good guess.

    `known` has each needed role with its column, or with "" if none was found. `spare` are the columns without a role,
    and `prose` those of them that hold text.
    """
    columns = dict(known)
    prompt_last = sorted(known, key=lambda role: role == "prompt")
    for role in prompt_last:
        fitting = [name for name in spare if name not in columns.values() and hints_at(role, name)]
        if not columns[role] and len(fitting) == 1:
            columns[role] = fitting[0]

    # One role and one column of text that are both left over belong together.
    missing = [role for role in columns if not columns[role]]
    unused = [name for name in prose if name not in columns.values()]
    if len(missing) == len(unused) == 1 and missing != ["label"]:
        columns[missing[0]] = unused[0]
    return {role: name or PLACEHOLDER for role, name in columns.items()}
