"""Saves a stream's state as a file in a checkpoint. That only saves time: without it, the stream is read again."""

import base64
import json
import logging
from pathlib import Path
from typing import Any

from runner.core.hashing import digest

_NAME = "stream.json"
# Raise it whenever a state would be read otherwise.
_VERSION = 1

logger = logging.getLogger(__name__)


def write_position(folder: Path, key: object, state: dict[str, Any]) -> None:
    """Write a stream's state into a checkpoint's folder. `key` holds all that decides the stream's order."""
    text = json.dumps(state, default=_encode_bytes)
    try:
        (folder / _NAME).write_text(json.dumps([digest([_VERSION, key, text]), text]))
    except OSError as error:
        logger.warning("The stream's position was not saved (%s), so a resume will read it from the start.", error)


def read_position(folder: Path, key: object) -> dict[str, Any] | None:
    """Return the state that was saved under this key, or None if the file is absent, damaged or of another stream."""
    try:
        checksum, text = json.loads((folder / _NAME).read_text())
    except (OSError, ValueError, TypeError):
        return None
    if checksum != digest([_VERSION, key, text]):
        return None
    return dict(json.loads(text, object_hook=_decode_bytes))


def _encode_bytes(blob: bytes) -> dict[str, str]:
    """Return bytes as an object that JSON can hold."""
    return {"bytes": base64.b64encode(blob).decode()}


def _decode_bytes(value: dict[str, Any]) -> Any:
    """Return the bytes of an object that `_encode_bytes` made, and any other object as it is."""
    if "bytes" in value:
        return base64.b64decode(value["bytes"])
    return value
