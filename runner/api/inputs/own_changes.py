"""Remembers what a caller's functions were before they changed their own variables, as a counter or a cache does.

Such a change must not count as an edit when the same process passes the function again, to resume its run.
"""

from types import FunctionType, MethodType
from typing import Any

from runner.api.inputs.fingerprints import CODE, variables

_REMEMBERED_PICKLES = 8

# The digest that a part had before a call, by its name, its digest afterwards and its `_identity`.
_digests_before: dict[tuple[str, str, int], str] = {}
# The pickles from before the last few calls that changed a variable. A function may since have put something into
# a variable that cannot be pickled or that holds a secret, such as a client.
_pickles_before: dict[str, bytes] = {}


def without_own_changes(value: Any, parts: dict[str, str]) -> dict[str, str]:
    """Return the digests of an object's parts as they were before it changed them in earlier calls."""
    earlier = {name: _digests_before.get(key, parts[name]) for name, key in _keys(value, parts).items()}
    return {name: found for name, found in earlier.items() if found}


def remember_own_changes(value: Any, before: dict[str, str], after: dict[str, str]) -> None:
    """Record the digests that an object's parts had before a call. A variable that it has created had none."""
    for name, key in _keys(value, after).items():
        if before.get(name) != after[name]:
            _digests_before[key] = before.get(name, "")


def earlier_pickle(key: str) -> bytes | None:
    """Return the pickle that was remembered under this digest of all the objects, or None."""
    return _pickles_before.get(key)


def remember_pickle(key: str, content: bytes) -> None:
    """Keep the pickle of objects that have changed since it was made, and forget the oldest beyond the limit."""
    _pickles_before[key] = content
    if len(_pickles_before) > _REMEMBERED_PICKLES:
        del _pickles_before[next(iter(_pickles_before))]


def _keys(value: Any, parts: dict[str, str]) -> dict[str, tuple[str, str, int]]:
    """Return each part's key in `_digests_before`."""
    holders = variables(value) | {CODE: value}
    return {name: (name, found, _identity(holders.get(name))) for name, found in parts.items()}


def _identity(value: Any) -> int:
    """Return what tells a changed object from a new one that the caller has made equal to it on purpose.

    A function has none, since running its cell again makes a new one that still uses the same variables.
    """
    if isinstance(value, FunctionType):
        return 0
    if isinstance(value, MethodType):  # each access makes a new one
        return id(value.__self__)
    return id(value)
