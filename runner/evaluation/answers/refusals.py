"""Words the refusal of a `--data` file, whose reader offers keys that only a run could be given.

Such a refusal gives its cause and any facts first, and its offers last. So only its end is cut off.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from runner.core.errors import Refusal

FILE_FIX = (
    "`compare` takes no keys, so change the file. It may have the layout of the run's own data, or any that needs no "
    "key, such as the columns prompt, chosen and rejected."
)
_NAMES_A_KEY = re.compile(r"(?<![\w/])(data|model)\.[a-z]|\brl_method=|^Remove (it|that key)")
# The sentences after the cause that quote the file, whose text may look like a key.
_FACTS = ("Its columns are ", "In its first row, ")
# A user's text as `excerpt` gives it: in quotes, or without the closing one if it was cut short.
_QUOTED = r"""(?<!\w)(?P<quote>['"])(?:\\.|(?!(?P=quote))[^\\]){0,200}?(?:(?P=quote)|\.\.\.(?= [a-z]|[,)]))"""
_SENTENCE_END = r"(?<=[.?])(?P<gap>\s+)(?=[A-Z])"


@contextmanager
def refusing_without_offers(file_name: str) -> Iterator[None]:
    """Replace the offers of keys in a refusal of this file by a fix for the file itself."""
    try:
        yield
    except Refusal as error:
        message = without_offers(str(error), file_name)
        if message == str(error):
            raise
        raise Refusal(f"{message} {FILE_FIX}") from None


def without_offers(message: str, file_name: str) -> str:
    """Return a refusal up to the first sentence after its cause that names a key."""
    # The file's name and the quoted texts are matched only so that no sentence ends inside them.
    matches = re.finditer(f"{re.escape(file_name)}|{_QUOTED}|{_SENTENCE_END}", message)
    gaps = [match for match in matches if match["gap"]]
    ends = [gap.start() for gap in gaps[1:]] + [len(message)]
    for gap, end in zip(gaps, ends, strict=False):
        sentence = message[gap.end() : end].replace(file_name, "")
        if _NAMES_A_KEY.search(sentence) and not sentence.startswith(_FACTS):
            return message[: gap.start()]
    return message
