"""Plain text, Parquet and Arrow."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import IO, Any

from runner.data.decoding import damage, lines
from runner.data.json_scanner import too_deep
from runner.data.records import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, ReadError, Record, RowError

_BATCH_ROWS = 256


def read_text(text: IO[str], unit: str) -> Iterator[Record]:
    held: list[str] = []
    start = size = 0

    def document() -> Iterator[Record]:
        joined = "".join(held).rstrip("\n\x1a")
        if joined.strip():
            yield start, damage(joined) or {"text": joined}
        held.clear()

    for number, line in enumerate(lines(text), start=1):
        if line.strip() or (unit == "file" and held):
            start, size = (start, size + len(line)) if held else (number, len(line))
            if size > MAX_ROW_SIZE and held:
                raise ReadError(start, f"{TOO_LARGE}, as data.text_unit=line does")
            held.append(line)
        if unit == "line" or (unit == "paragraph" and not line.strip()):
            yield from document()
    yield from document()


def read_parquet(binary: IO[bytes]) -> Iterator[Record]:
    import pyarrow.parquet

    yield from read_batches(pyarrow.parquet.ParquetFile(binary, buffer_size=2**20).iter_batches(_BATCH_ROWS))


def read_arrow(binary: IO[bytes], sample: bytes) -> Iterator[Record]:
    import pyarrow.ipc

    if sample.startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(binary)
        yield from read_batches(reader.get_batch(index) for index in range(reader.num_record_batches))
    else:
        yield from read_batches(pyarrow.ipc.open_stream(binary))


def read_batches(batches: Iterable[Any]) -> Iterator[Record]:
    numbers = count(1)
    for whole in batches:
        for offset in range(0, whole.num_rows, _BATCH_ROWS):
            batch = whole.slice(offset, _BATCH_ROWS)
            for index, row in enumerate(batch.to_pylist()):
                if batch.nbytes > MAX_ROW_SIZE and batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                    yield next(numbers), RowError(TOO_LARGE)
                else:
                    yield next(numbers), typed_row(row)


def typed_row(row: dict[str, Any]) -> dict[str, Any] | RowError:
    if too_deep(row):
        return RowError(TOO_DEEP)
    return {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct of a column the same fields, and a template would print the ones it filled in."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
