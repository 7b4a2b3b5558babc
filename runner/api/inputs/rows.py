"""Reads rows from what a Python caller passes as `train_data` or `eval_data`, or refuses it with the fix."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.api.inputs.pickling import is_instance
from runner.core.errors import Refusal, RowError
from runner.data.readers.class_labels import ClassNames, class_names_in

PATH_KEYS = {"train_data": "data.path", "eval_data": "data.eval_path"}


def rows_of(data: Any, argument: str) -> Iterable[Any]:
    """Return the rows of a `datasets.Dataset`, a DataFrame or a list, without copying them all."""
    if is_instance(data, "datasets", "Dataset"):
        return _dataset_rows(data, argument)
    if is_instance(data, "pandas", "DataFrame"):
        return _frame_rows(data, argument)
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return data
    raise Refusal(f"{argument} is of type {type(data).__name__}. {_fix(data, argument)}")


def class_names_of(data: Any, argument: str) -> ClassNames:
    """Return the names of a Dataset's `ClassLabel` columns, except those that its `with_transform` changes."""
    if not is_instance(data, "datasets", "Dataset"):
        return {}
    names = class_names_in(data.features.to_dict())
    if not names or data.format["type"] != "custom":
        return names

    # The features describe the stored rows. Their names still hold for a column that the transform passes through.
    stored = data.with_format(None).select_columns(list(names))
    for before, after in zip(stored, _dataset_rows(data, argument), strict=False):
        names = {column: value for column, value in names.items() if _is_same(before[column], after.get(column))}
        if not names:
            break
    return names


def _is_same(before: Any, after: Any) -> bool:
    """True if a transform has left a cell as it was. A class number that became true or false has changed."""
    return type(before) is type(after) and before == after


def _fix(data: Any, argument: str) -> str:
    """Return what to pass in place of data that is not accepted."""
    if isinstance(data, str | Path):
        return f"Give a file or a hub data set in the config, as {PATH_KEYS[argument]}."
    if is_instance(data, "datasets", "DatasetDict") and data:
        return f'Pass one of its splits ({", ".join(map(str, data))}), as in {argument}=data["{next(iter(data))}"].'
    if is_instance(data, "datasets", "IterableDataset") or is_instance(data, "datasets", "IterableDatasetDict"):
        return (
            "A run stores its rows, and a stream may never end. Pass list(stream.take(10_000)), or name the data set "
            f"as {PATH_KEYS[argument]} with data.streaming=true."
        )
    if isinstance(data, Mapping):
        return f"For a dict of columns, pass {argument}=datasets.Dataset.from_dict(data). Put a single row in a list."
    if isinstance(data, Iterator):
        return (
            f"It can be read only once, and may never end. Pass {argument}=list(rows), or for many rows "
            "datasets.Dataset.from_generator(function)."
        )
    return "Pass a datasets.Dataset, a pandas.DataFrame or a list of dicts."


def _dataset_rows(dataset: Any, argument: str) -> Iterator[dict[str, Any]]:
    """Yield a Dataset's rows as a Parquet file would give them, after any `with_transform`."""
    from runner.data.readers.arrow import clean_arrow_row
    from runner.data.readers.hub import undecoded_rows

    form = dataset.format
    if form["type"] == "custom":
        rows = iter(dataset)
    else:
        # A format such as torch's changes only the types of the values, but it may also choose columns.
        plain = dataset.with_format(None)
        if not form["output_all_columns"]:
            plain = plain.select_columns(form["columns"])
        rows = undecoded_rows(plain)

    number = 1
    try:
        for row in rows:
            cleaned = clean_arrow_row(row)
            if isinstance(cleaned, RowError):
                raise cleaned
            yield cleaned
            number += 1
    except Exception as error:  # from the caller's transform, or from a column that cannot be decoded
        raise Refusal(f"{argument} cannot be read at row {number}: {type(error).__name__}: {error}") from error


def _frame_rows(frame: Any, argument: str) -> Iterator[dict[str, Any]]:
    """Yield a DataFrame's rows without its index, and with None for each missing value."""
    names = [str(name) for name in frame.columns]
    for name in names:
        if names.count(name) > 1:
            raise Refusal(f"{argument} has two columns called {name}. Remove or rename one.")
    for cells in frame.itertuples(index=False, name=None):
        values = [None if isinstance(cell, float) and math.isnan(cell) else cell for cell in cells]
        yield dict(zip(names, values, strict=True))
