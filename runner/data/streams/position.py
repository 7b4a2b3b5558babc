"""A stream's state as a file in a checkpoint. It only saves time: without it, the stream is read again."""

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
    """`key` holds all that decides the stream's order."""
    text = json.dumps(state, default=lambda blob: {"bytes": base64.b64encode(blob).decode()})
    try:
        (folder / _NAME).write_text(json.dumps([digest([_VERSION, key, text]), text]))
    except OSError as error:
        logger.warning("The stream's position was not saved (%s), so a resume will read it from the start.", error)


def read_position(folder: Path, key: object) -> dict[str, Any] | None:
    """None if the file is absent, damaged or of another stream."""
    try:
        checksum, text = json.loads((folder / _NAME).read_text())
    except (OSError, ValueError, TypeError):
        return None
    if checksum != digest([_VERSION, key, text]):
        return None
    return dict(json.loads(text, object_hook=lambda keys: base64.b64decode(keys["bytes"]) if "bytes" in keys else keys))
