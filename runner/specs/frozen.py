"""Read-only forms of the free-form values that a config may hold, such as a plugin's arguments."""

from collections.abc import Iterator, Mapping
from typing import Any


class FrozenMap(Mapping[str, Any]):
    """A mapping that cannot be changed at any depth. Unlike a `MappingProxyType`, it can be hashed and pickled."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = {key: freeze(value) for key, value in (values or {}).items()}

    def __getitem__(self, key: str) -> Any:
        """Return the frozen value of a key."""
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        """Iterate over the keys."""
        return iter(self._values)

    def __len__(self) -> int:
        """Return the number of keys."""
        return len(self._values)

    def __hash__(self) -> int:
        """Return a hash of the items that does not depend on their order."""
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        """Return the class name with the items."""
        return f"FrozenMap({self._values!r})"


def freeze(value: Any) -> Any:
    """Return a copy of plain data with tuples in place of its lists, and a `FrozenMap` in place of each dict."""
    if isinstance(value, Mapping):
        return FrozenMap(value)
    if isinstance(value, list | tuple):
        return tuple(freeze(item) for item in value)
    return value


def thaw(value: Any) -> Any:
    """Return a copy of frozen data in lists and dicts, as JSON, YAML and other libraries expect it."""
    if isinstance(value, Mapping):
        return {key: thaw(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [thaw(item) for item in value]
    return value
