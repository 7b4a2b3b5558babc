"""A data path as it reads the same from any working folder."""

import glob
import os
from pathlib import Path


def absolute_data(path: str) -> str:
    if os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111 - these take any text, however long
        return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 - a link's own name gives the format
    is_relative_glob = any(mark in path for mark in "*?[") and ":" not in path and not path.startswith(("/", "~"))
    return f"{glob.escape(str(Path.cwd()))}/{path}" if is_relative_glob else path
