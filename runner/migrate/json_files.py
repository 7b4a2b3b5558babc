"""Reads the JSON files that a peer's config names, such as DeepSpeed's or a `dataset_info.json`."""

import json
from pathlib import Path
from typing import Any

from runner.core.decoding import read_small_text
from runner.core.errors import ReadError, Refusal


def read_json_file(file: Path) -> Any:
    """Return what a small JSON file holds, or refuse a file that is unreadable or invalid."""
    try:
        return json.loads(read_small_text(file))
    except (OSError, ValueError, RecursionError, ReadError) as error:
        raise Refusal(f"Cannot read {file}: {error}") from error


def find_json(name: str, folder: Path) -> Any:
    """Return what a JSON file in the working folder or in `folder` holds, or None if it is in neither."""
    file = next((file for file in (Path(name), folder / name) if file.is_file()), None)
    if file is None:
        return None
    return read_json_file(file)
