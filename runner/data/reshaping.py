"""Brings a row into the shape that layouts read: dotted paths become columns, and a provider's row an ordinary one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.core.errors import did_you_mean, excerpt
from runner.data.layouts.checks import may_come_later
from runner.data.layouts.columns import ROLE_NAMES, UnfitColumns
from runner.data.providers.llamafactory import DatasetInfo
from runner.data.providers.rows import ordinary_rows
from runner.data.readers.nested import follow_keys, lookup, parsed, split_path
from runner.data.records import normalize_name
from runner.specs.data import SourceSpec
from runner.specs.frozen import FrozenMap

Row = dict[str, Any]

# Beside a list of answers, these roles are read inside each of its items.
_ITEM_ROLES = ("completion", "score", "rank", "label")


class Reshaper:
    """Reshapes the rows of one source."""

    def __init__(self, spec: SourceSpec) -> None:
        self._spec = spec
        self._mapped = dict(spec.columns)
        self._paths = {role: name for role, name in self._mapped.items() if name and "." in name}
        self._dataset_info = None
        if spec.dataset_info:
            self._dataset_info = DatasetInfo.from_keys(spec.dataset_info)

    @property
    def outer_columns(self) -> set[str]:
        """Return the normalized names of the columns that the dotted paths start from, or that `dataset_info` needs."""
        names = [path.partition(".")[0] for path in self._paths.values()]
        if self._dataset_info:
            names += self._dataset_info.main_columns
        return set(map(normalize_name, names))

    def reshape(self, row: Row) -> list[Row]:
        """Return the ordinary rows that a row stands for, without changing it. Raises RowError.

        That is one row, unless it logs a provider's response with several answers or with no finished one.
        """
        if self._dataset_info:
            return [self._dataset_info.ordinary_row(row)]
        if self._paths:
            row = row | self._path_columns(row)
        if not self._spec.reads_providers:
            return [row]
        return ordinary_rows(row, self._mapped)

    def _path_columns(self, row: Row) -> Row:
        """Return a column for each dotted path that leads into one of the row's cells, under the path as its name."""
        columns = {}
        for path in self._paths.values():
            column, keys = split_path(path, row)
            if column is None or not keys:
                continue
            value = follow_keys(row[column], keys)
            if value is not None or row[column] is None:
                columns[path] = value
        return columns

    def check_paths(self, file: str, rows: Sequence[Row]) -> None:
        """Refuse a dotted path that starts at a column of a file's first rows, but leads to nothing in any of them."""
        for role, path in self._paths.items():
            with_column = [row for row in rows if split_path(path, row)[0] is not None]
            if not with_column or any(_has_path(row, path) for row in with_column):
                continue
            if role in _ITEM_ROLES and any(_has_path_in_items(row, path) for row in rows):
                continue
            if may_come_later(role, path, len(rows)):
                continue
            raise UnfitColumns(
                f"{file} has nothing at {excerpt(path, 200)}, which data.columns.{role} names. "
                f"{_last_step(with_column[0], path)}"
            )

    def for_detection(self, rows: Sequence[Row]) -> tuple[list[Row], SourceSpec]:
        """Return reshaped rows and the spec without the objects that paths lead into, which have no role of their own.

        With `question: input.text`, the object `input` is not also the question's input.
        """
        hidden = set()
        for row in rows:
            for path in self._paths.values():
                column, keys = split_path(path, {name: None for name in row if name != path})
                if path in row and column is not None and keys and _is_container(row[column]):
                    hidden.add(normalize_name(column))
        hidden -= {normalize_name(name) for name in self._mapped.values() if name}
        if not hidden:
            return list(rows), self._spec

        # A role that has no column in the first rows is otherwise kept open under its own name.
        columns = dict.fromkeys(hidden & ROLE_NAMES.keys()) | self._mapped
        visible = [{name: cell for name, cell in row.items() if normalize_name(name) not in hidden} for row in rows]
        return visible, replace(self._spec, columns=FrozenMap(columns))


def _has_path(row: Row, path: str) -> bool:
    """True if the path leads to a value in the row, or to a null that another row may fill."""
    parent_path, _, key = path.rpartition(".")
    column, keys = split_path(path, row)
    if column is None or not keys or row[column] is None or _is_filled(follow_keys(row[column], keys)):
        return column is not None
    parent = parsed(lookup(row, parent_path))
    return isinstance(parent, Mapping) and key in parent


def _has_path_in_items(row: Row, path: str) -> bool:
    """True if the path leads to a value inside the items of one of the row's lists."""
    cells = map(parsed, row.values())
    return any(isinstance(cell, list) and _is_filled(lookup(cell, path)) for cell in cells)


def _is_filled(value: Any) -> bool:
    """True unless a path has led to nothing, or to nothing in each item of a list."""
    if isinstance(value, list) and value:
        return any(item is not None for item in value)
    return value is not None


def _last_step(row: Row, path: str) -> str:
    """Return sentences that say what a row holds where a path stops leading anywhere, and what to do."""
    keys = path.split(".")
    count = len(keys) - 1
    while count > 1 and not _is_filled(lookup(row, ".".join(keys[:count]))):
        count -= 1
    reached = ".".join(keys[:count])
    value = parsed(lookup(row, reached))
    if isinstance(value, list) and value and not keys[count].lstrip("-").isdecimal():
        value = value[0]
    if not isinstance(value, Mapping) or not value:
        return f"In its first row, {excerpt(reached, 200)} is {excerpt(value)}. Correct the path."
    names = [str(name) for name in value]
    hint = did_you_mean(keys[count], names).strip() or "Name one of them."
    return f"In its first row, {excerpt(reached, 200)} has the keys {', '.join(map(excerpt, names[:20]))}. {hint}"


def _is_container(cell: Any) -> bool:
    """True for an object that only holds other values. A turn is an answer or a prompt itself."""
    value = parsed(cell)
    return isinstance(value, Mapping) and value.keys().isdisjoint({"role", "from"})
