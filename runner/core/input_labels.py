"""Names the rows and functions from Python by their content, so that runs which each hold a copy can be compared."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from runner.core.errors import Refusal
from runner.core.hashing import digest, file_digest
from runner.core.python_inputs import display_name, is_stored_code, map_references
from runner.core.user_code import code_identity

_DIGITS = 10


def with_input_labels(values: Any) -> Any:
    """Return a copy of plain data with a name and a hash, as in `train_data#3fa2...`, for each stored input's path."""
    return map_references(values, lambda reference: _label(reference[0]))


def _label(entry: str) -> str:
    """Return the label of a stored input, or its path if it cannot be read. This runs no code."""
    try:
        if is_stored_code(entry):
            content = digest(code_identity(entry))
        else:
            content = _rows_digest(Path(entry), Path(entry).stat().st_mtime_ns)
    except (Refusal, OSError):  # whoever needs its content says so
        return entry
    return f"{display_name(entry)}#{content[:_DIGITS]}"


@lru_cache(maxsize=1024)
def _rows_digest(file: Path, modified: int) -> str:
    """Return a file's hash. `modified` is part of the cache's key, so that a replaced file is read again."""
    return file_digest(file)
