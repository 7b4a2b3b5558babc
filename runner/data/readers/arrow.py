"""Reads Parquet and Arrow files, whose columns have types.

A small file can unpack to gigabytes, so sizes are checked before each step that would make the data larger.
"""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import IO, Any

from runner.core.errors import ReadError, RowError, excerpt
from runner.core.json_values import MAX_DEPTH, TOO_DEEP, is_too_deep
from runner.data.readers.class_labels import ClassNames, class_names_in_schema
from runner.data.records import (
    MAX_ROW_BYTES,
    MAX_ROW_SIZE,
    MAX_VALUES,
    TOO_LARGE,
    TOO_MANY_BYTES,
    TOO_MANY_VALUES,
    Record,
)

_ARROW_FILE_MARK = b"ARROW1"  # a stream has none
_BATCH_ROWS = 256
# A value that repeats is stored once, and unpacked for each row of a batch. So Parquet is read in small batches.
_PARQUET_BATCH_ROWS = 32
# A column of a row group is refused if it is over both. Text packs to about a fifth.
MAX_DENSE_COLUMN_BYTES = 128 * 2**20
MAX_PACKING_RATIO = 500


def read_parquet(binary: IO[bytes]) -> Iterator[Record]:
    """Yield (row number, row or RowError) for each row of a Parquet file."""
    import pyarrow.parquet

    # `pre_buffer` would read a whole row group at once, and pyarrow by default writes a million rows into one.
    file = pyarrow.parquet.ParquetFile(binary, buffer_size=2**20, pre_buffer=False)
    yield from _read_batches(_parquet_batches(file))


def _parquet_batches(file: Any) -> Iterator[Any]:
    """Yield the file's record batches, checking each row group before it is unpacked."""
    first_row = 1
    binary = {column.path for column in map(file.schema.column, range(len(file.schema))) if _is_binary(column)}
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if not group.num_rows:
            continue
        columns = [group.column(column) for column in range(group.num_columns)]
        _check_row_group(columns, binary, group.num_rows, first_row)

        batch_rows = _PARQUET_BATCH_ROWS
        if any(_unpacks_beyond(column, MAX_ROW_SIZE, ratio=15) for column in columns):
            batch_rows = 1  # The column may hold one huge value that many rows repeat.
        elif group.total_byte_size > MAX_ROW_SIZE * group.num_rows // _PARQUET_BATCH_ROWS:
            batch_rows = 1  # Its rows are large, as those with photos are.
        yield from file.iter_batches(batch_rows, [index], use_threads=False)
        first_row += group.num_rows


def _is_binary(column: Any) -> bool:
    """True for a column of a Parquet schema that holds bytes which are no text, such as those of images."""
    return bool(column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE")


def _check_row_group(columns: list[Any], binary: set[str], rows: int, first_row: int) -> None:
    """Raise ReadError if a row group's metadata is far over the size limits, before pyarrow decompresses it.

    A row that is just over a limit is left to be found singly, so that it can be skipped. `binary` names the columns
    that hold bytes.
    """
    embedded = sum(column.total_uncompressed_size for column in columns if column.path_in_schema in binary)
    if embedded > 2 * MAX_ROW_BYTES * rows:
        raise ReadError(first_row, f"here or just below, {TOO_MANY_BYTES}")
    if sum(column.total_uncompressed_size for column in columns) - embedded > 4 * MAX_ROW_SIZE * rows:
        raise ReadError(first_row, f"here or just below, {TOO_LARGE}")
    if sum(column.num_values for column in columns) > 4 * MAX_VALUES * rows:
        raise ReadError(first_row, f"here or just below, {TOO_MANY_VALUES}")
    for column in columns:
        if _unpacks_beyond(column, MAX_DENSE_COLUMN_BYTES, ratio=MAX_PACKING_RATIO):
            raise ReadError(
                first_row,
                f"from here on, the column {excerpt(column.path_in_schema)} unpacks to more than "
                f"{MAX_DENSE_COLUMN_BYTES // 2**20} MiB and {MAX_PACKING_RATIO} times its size. "
                "Remove its largest values, or save the file with smaller row groups",
            )


def _unpacks_beyond(column: Any, size: int, *, ratio: int) -> bool:
    """True if a column of a row group unpacks to more than `size` bytes and more than `ratio` times its stored size."""
    return bool(column.total_uncompressed_size > max(size, ratio * column.total_compressed_size))


def read_arrow(binary: IO[bytes], sample: bytes) -> Iterator[Record]:
    """Yield (row number, row or RowError) for an Arrow file or stream. `sample`, its first bytes, tells which."""
    import pyarrow.ipc

    if sample.startswith(_ARROW_FILE_MARK):
        reader = pyarrow.ipc.open_file(binary)
        yield from _read_batches(reader.get_batch(index) for index in range(reader.num_record_batches))
    else:
        yield from _read_batches(pyarrow.ipc.open_stream(binary))


def read_class_names(binary: IO[bytes], file_format: str) -> ClassNames:
    """Return the names of the `datasets.ClassLabel` columns of a file, whose format is "parquet" or "arrow"."""
    import pyarrow.ipc
    import pyarrow.parquet

    if file_format == "parquet":
        return class_names_in_schema(pyarrow.parquet.read_schema(binary))
    is_file = binary.read(len(_ARROW_FILE_MARK)) == _ARROW_FILE_MARK
    binary.seek(0)
    if is_file:
        return class_names_in_schema(pyarrow.ipc.open_file(binary).schema)
    return class_names_in_schema(pyarrow.ipc.open_stream(binary).schema)


def _read_batches(batches: Iterable[Any]) -> Iterator[Record]:
    """Yield (row number, row or RowError) for each row of these record batches, counting from 1."""
    numbers = count(1)
    for batch in batches:
        for offset in range(0, batch.num_rows, _BATCH_ROWS):
            for row in _batch_rows(batch.slice(offset, _BATCH_ROWS)):
                yield next(numbers), row


def _batch_rows(batch: Any) -> Iterator[dict[str, Any] | RowError]:
    """Yield each row of a batch as a dict, or a RowError for one that is too large or is not UTF-8.

    Python's objects are far larger than Arrow's, so the limits are checked before converting.
    """
    try:
        _check_size(batch)
        rows = batch.to_pylist()
    except (RowError, UnicodeDecodeError) as error:
        # Halve the batch until each faulty row stands alone, so that the others are still read.
        if batch.num_rows > 1:
            half = batch.num_rows // 2
            yield from _batch_rows(batch.slice(0, half))
            yield from _batch_rows(batch.slice(half))
        elif isinstance(error, RowError):
            yield error
        else:
            yield RowError("its text is not valid UTF-8, as this format requires. Correct it")
    else:
        yield from map(clean_arrow_row, rows)


def _check_size(batch: Any) -> None:
    """Raise RowError if the batch as a whole is over the limits of one row."""
    import pyarrow as pa

    size = 0
    embedded = 0
    values = 0
    pending = [(column, 1) for column in batch.columns]
    while pending:
        array, depth = pending.pop()
        values += len(array)
        if depth > MAX_DEPTH:
            raise RowError(TOO_DEEP)
        if values > MAX_VALUES:
            raise RowError(TOO_MANY_VALUES)

        if pa.types.is_struct(array.type):
            pending += [(field, depth + 1) for field in array.flatten()]
        elif pa.types.is_nested(array.type) and hasattr(array, "flatten") and not pa.types.is_map(array.type):
            pending.append((array.flatten(), depth + 1))
        elif pa.types.is_dictionary(array.type):  # as pandas saves a category
            size += sum(array.dictionary.slice(index, 1).nbytes for index in array.indices.drop_null().to_pylist())
        elif pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type):
            embedded += array.nbytes
        else:
            size += array.nbytes
        if size > MAX_ROW_SIZE:
            raise RowError(TOO_LARGE)
        # Many rows together may not hold as much, since Python's copy of them all is made at once.
        if embedded > MAX_ROW_BYTES or (embedded > MAX_ROW_SIZE and batch.num_rows > 1):
            raise RowError(TOO_MANY_BYTES)


def clean_arrow_row(row: dict[str, Any]) -> dict[str, Any] | RowError:
    """Return a row without the nulls that Arrow added to its structs, or the error of one that is nested too deeply."""
    if is_too_deep(row):
        return RowError(TOO_DEEP)
    return {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Return a value without the null fields of its structs.

    Arrow gives every struct of a column the same fields, and a template would print the ones that it filled in.
    """
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
