"""Writes and reads the rows that a Python caller passed to a run. See `runner.core.python_inputs`.

They are JSON Lines, and are parsed as any other such file is. Bytes, such as an image's, are in files of their own, and
the row holds {"$bytes": HASH}. They are read back as bytes, as from a Parquet file.
"""

import datetime
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

import xxhash
from fsspec.implementations.local import LocalFileSystem

from runner.core.errors import Refusal, RowError, excerpt
from runner.core.hashing import digest
from runner.core.image_values import bytes_or_address, is_pil_image
from runner.core.python_inputs import BYTES_FOLDER, WORKING_FOLDER_FILE, class_names_file, display_name
from runner.data.readers.class_labels import ClassNames
from runner.data.readers.files import File
from runner.data.records import Record, Tally
from runner.specs.data import TextSpec

_BYTES_KEY = "$bytes"


def write_rows(rows: Iterable[Any], class_names: ClassNames, file: Path) -> None:
    """Write rows to `file` one at a time. Refuse one that is no dict or cannot be stored, and refuse having none."""
    (file.parent / WORKING_FOLDER_FILE).write_bytes(os.fsencode(Path.cwd()))
    class_names_file(file).write_text(json.dumps(class_names))
    encoder = json.JSONEncoder(ensure_ascii=False, default=partial(_as_json, folder=file.parent / BYTES_FOLDER))
    number = 0
    # Half of a surrogate pair becomes its JSON escape, and the reader decides what to do with it.
    with file.open("w", encoding="utf-8", errors="backslashreplace") as output:
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, Mapping):
                raise Refusal(
                    f'{file.stem}, row {number} is {excerpt(row)}. Make each row a dict, such as {{"prompt": ...}}, '
                    '{"messages": ...} or {"text": ...}.'
                )
            try:
                output.write(encoder.encode(row) + "\n")
            except RowError as error:
                raise Refusal(f"{file.stem}, row {number}: {error}.") from None
            except (TypeError, ValueError, RecursionError) as error:
                raise Refusal(f"{file.stem}, row {number} cannot be stored as JSON: {error}. Correct it.") from None
    if not number:
        raise Refusal(f"{file.stem} has no rows. Pass at least one.")


def _as_json(value: Any, folder: Path) -> Any:
    """Return what stands for a value that JSON lacks, and put any bytes into `folder`. Raises RowError."""
    if is_pil_image(value):
        image = bytes_or_address(value)
        if isinstance(image, str):
            image = Path(image).read_bytes()
        return {"bytes": image}  # as `datasets` stores one
    if isinstance(value, bytes | bytearray | memoryview):
        name = xxhash.xxh3_128_hexdigest(value)
        folder.mkdir(exist_ok=True)
        (folder / name).write_bytes(value)
        return {_BYTES_KEY: name}
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, UUID | datetime.timedelta):
        return str(value)
    if isinstance(value, Decimal):
        return float(value)
    if hasattr(value, "tolist"):  # an array, a tensor or one of numpy's scalars
        return value.tolist()
    raise RowError(
        f"it holds the {type(value).__name__} {excerpt(value)}. Remove that column, or convert it to text, a number, "
        "a list, a dict or an image"
    )


class StoredRows(File):
    """The file of a caller's `train_data` or `eval_data`. Messages call it by that name."""

    @classmethod
    def at(cls, path: str) -> "StoredRows":
        """Return the rows at this path, or refuse if they are not there."""
        name = display_name(path)
        if not Path(path).is_file():
            raise Refusal(
                f"{name} was passed from Python, and its stored copy {path} does not exist. Pass it again, or copy "
                "the whole run folder."
            )
        return cls(LocalFileSystem(), path, name, "json")

    @property
    def position_word(self) -> str:
        """Return "row", since the caller has seen no lines."""
        return "row"

    def image_folder(self) -> Path:
        """Return the caller's working folder, where relative image paths start."""
        file = Path(self.path).with_name(WORKING_FOLDER_FILE)
        if not file.is_file():
            return file.parent
        return Path(os.fsdecode(file.read_bytes()))

    def class_names(self) -> ClassNames:
        """Return the names of the `ClassLabel` columns of the caller's `Dataset`."""
        file = class_names_file(Path(self.path))
        try:
            return dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise Refusal(f"{self.name} needs {file}: {error}. Copy the whole run folder.") from None

    def identity(self, *, quick: bool) -> str:
        """Return a hash of the rows and of their class names."""
        return digest([super().identity(quick=quick), self.class_names()])

    def records(self, spec: TextSpec, known: Collection[str], tally: Tally, skipped_rows: int = 0) -> Iterator[Record]:
        """Yield (row number, row or RowError) for each row, with its bytes in their places."""
        has_bytes = Path(self.path).with_name(BYTES_FOLDER).is_dir()
        for number, row in super().records(spec, known, tally, skipped_rows):
            if has_bytes:
                row = self._with_bytes(row)
            yield number, row

    def _with_bytes(self, value: Any) -> Any:
        """Return a value with each reference to bytes replaced by those bytes."""
        if isinstance(value, list):
            return [self._with_bytes(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.keys() != {_BYTES_KEY} or not re.fullmatch("[0-9a-f]{32}", str(value[_BYTES_KEY])):
            return {key: self._with_bytes(item) for key, item in value.items()}
        file = Path(self.path).with_name(BYTES_FOLDER) / value[_BYTES_KEY]
        try:
            return file.read_bytes()
        except OSError as error:
            raise Refusal(f"{self.name} needs {file}: {error.strerror}. Copy the whole run folder.") from None
