"""Digests of values and files. They are stored in caches and run folders, so they must never change."""

import hashlib
import json
from pathlib import Path

import xxhash


def digest(value: object) -> str:
    """Return the hexadecimal digest of a value that JSON can hold. The order of a dict's keys does not matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    """Return the hexadecimal digest of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
