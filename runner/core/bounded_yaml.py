"""Reads YAML within stated limits, so that a small file cannot take minutes or gigabytes.

A YAML loader shares what an alias names, so it returns at once. The cost comes later, when something walks or
copies the result. The limits are therefore measured on the parser's events, before any value is built.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from runner.core.errors import Refusal

# Each of these holds for the document as it would be with every alias and merge key written out.
MAX_BYTES = 4 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 32
# Of MAX_VALUES, how many may come from aliases.
MAX_ALIASED_VALUES = 50_000
# Converting a number such as 1:2:3, which is in base 60, takes time quadratic in its length.
MAX_NUMBER_LENGTH = 1_000

_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_yaml(path: Path) -> Any:
    """Return the plain data in a YAML file. Refuse a file that is unreadable, invalid or past a limit."""
    return _load(read_checked_yaml(path), str(path))


def read_checked_yaml(path: Path) -> bytes:
    """Return a YAML file's bytes for another library's loader, or refuse a file that is invalid or past a limit."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise _unreadable(str(path), error) from error
    _check_limits(content, str(path))
    return content


def parse_yaml(content: str | bytes, name: str) -> Any:
    """Parse YAML text into plain data, or refuse text that is invalid or past a limit. `name` is for the refusal."""
    _check_limits(content, name)
    return _load(content, name)


def _load(content: str | bytes, name: str) -> Any:
    """Return the plain data in YAML text that is known to be within the limits."""
    try:
        return yaml.load(content, _Loader)
    # PyYAML's constructors fail with the built-in errors on a value that does not fit its tag, as in `!!bool 3`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise _unreadable(name, error) from error


@dataclass
class _Extent:
    """The size of a value with its aliases written out. A list or a mapping counts as a value too."""

    values: int = 1
    characters: int = 0
    depth: int = 0

    def add(self, item: "_Extent") -> None:
        """Add a child's size to the size of this list or mapping."""
        self.values += item.values
        self.characters += item.characters
        self.depth = max(self.depth, item.depth + 1)


class _Meter:
    """Adds up a document's size from its events, and raises ValueError at the first one past a limit."""

    def __init__(self) -> None:
        self._total = _Extent(values=0)
        self._aliased_values = 0
        self._anchors: dict[str | None, _Extent] = {}
        self._open: list[tuple[str | None, _Extent]] = []  # the enclosing lists and mappings, with their anchors

    def count(self, event: yaml.Event) -> None:
        """Add one of the parser's events to the totals."""
        if isinstance(event, yaml.CollectionStartEvent):
            self._grow(_Extent(depth=1))
            self._open.append((event.anchor, _Extent(depth=1)))
        elif isinstance(event, yaml.CollectionEndEvent):
            self._close(*self._open.pop())
        elif isinstance(event, yaml.ScalarEvent):
            if len(event.value) > MAX_NUMBER_LENGTH and _is_number(event):
                raise ValueError(f"a number has more than {MAX_NUMBER_LENGTH:,} digits. Quote it if it is text.")
            extent = _Extent(characters=len(event.value))
            self._grow(extent)
            self._close(event.anchor, extent)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ValueError(f"the alias *{event.anchor} has no anchor, or stands inside it. Write the value out.")
            extent = self._anchors[event.anchor]
            self._aliased_values += extent.values
            self._grow(extent)
            self._close(None, extent)

    def _grow(self, extent: _Extent) -> None:
        """Add a value to the document's size, and raise ValueError if that passes a limit."""
        self._total.add(extent)
        if len(self._open) + extent.depth > MAX_DEPTH:
            raise ValueError(f"lists and mappings are nested more than {MAX_DEPTH} deep. Flatten them.")
        if self._aliased_values > MAX_ALIASED_VALUES:
            raise ValueError(f"its aliases stand for more than {MAX_ALIASED_VALUES:,} values. Use fewer aliases.")
        if self._total.values > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values. Keep data in files of its own.")
        if self._total.characters > MAX_BYTES:
            raise ValueError(f"its aliases stand for more than {MAX_BYTES >> 20} MiB of text. Use fewer aliases.")

    def _close(self, anchor: str | None, extent: _Extent) -> None:
        """Add a finished value to the collection around it, and remember its size under its anchor."""
        if anchor is not None:
            self._anchors[anchor] = extent
        if self._open:
            self._open[-1][1].add(extent)


def _check_limits(content: str | bytes, name: str) -> None:
    """Refuse YAML text that is invalid or past a limit, without building its values."""
    if len(content) > MAX_BYTES:
        raise Refusal(
            f"Cannot read {name}: a YAML file may have {MAX_BYTES >> 20} MiB at most. Keep data in files of its own."
        )
    meter = _Meter()
    try:
        for event in yaml.parse(content, _Loader):
            try:
                meter.count(event)
            except ValueError as error:
                line = 1
                if event.start_mark:
                    line += event.start_mark.line
                raise Refusal(f"Cannot read {name}, line {line}: {error}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise _unreadable(name, error) from error


def _is_number(event: yaml.ScalarEvent) -> bool:
    """True if the loader would convert this scalar to an int or a float."""
    if event.tag not in (None, "!"):
        return event.tag in _NUMBER_TAGS
    return yaml.resolver.Resolver().resolve(yaml.ScalarNode, event.value, event.implicit) in _NUMBER_TAGS


def _unreadable(name: str, error: Exception) -> Refusal:
    """Return the refusal for an error of the file system or of PyYAML, on one line."""
    text = " ".join(str(error).split())
    for placeholder in ('in "<byte string>", ', 'in "<unicode string>", '):
        text = text.replace(placeholder, "at ")
    return Refusal(f"Cannot read {name}: {text}")
