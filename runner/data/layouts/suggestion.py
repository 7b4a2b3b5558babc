"""The `data.columns` to offer for a file whose layout is not known.

An offer is followed as printed, so a column gets a role only where its name speaks for that. Its place says nothing.
"""

import re
from collections.abc import Mapping, Sequence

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
    if role in ("chosen", "rejected") and _NEGATION.search(column):
        return hints_at(_OPPOSITES[role], _NEGATION.sub("_", column))
    # A lone letter is a hint only as the whole name: reply_a is not "the answer".
    words = [word for word in column.split("_") if len(word) > 1 or word == column]
    return any(re.fullmatch(_HINTS.get(role, ""), word) for word in words)


def is_prose(column: str, cell: object) -> bool:
    is_text = isinstance(cell, list | dict) or (isinstance(cell, str) and any(map(str.isalpha, cell)))
    return is_text and not _BOOKKEEPING.search(column)


def guess(known: Mapping[str, str], spare: Sequence[str], prose: Sequence[str]) -> dict[str, str]:
    """`known` has each needed role with its column, or with "". Those left empty get a word for the user to replace.

    The last role gets the last of the `spare` columns that hold `prose`.
    """
    columns = dict(known)
    for role in sorted(known, key=lambda role: role == "prompt"):
        fitting = [name for name in spare if name not in columns.values() and hints_at(role, name)]
        if not columns[role] and len(fitting) == 1:
            columns[role] = fitting[0]
    missing, left = [role for role in columns if not columns[role]], [n for n in prose if n not in columns.values()]
    if len(missing) == len(left) == 1 and missing != ["label"]:
        columns[missing[0]] = left[0]
    return {role: name or "COLUMN" for role, name in columns.items()}
