"""Carries a worker's error to the launcher, which reports the first one only."""

import json
import shutil
import time
import traceback
from pathlib import Path

from runner.errors import Refusal, RunFailed, RunInterrupted
from runner.runs.folder import RunFolder, write_whole

KINDS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (Refusal, RunInterrupted, RunFailed)}


def readable(error: BaseException, folder: RunFolder) -> Exception:
    """The error as the user should see it."""
    if isinstance(error, Refusal | RunFailed):
        return error
    if isinstance(error, KeyboardInterrupt):
        return RunInterrupted("The run was interrupted.")
    where = traceback.extract_tb(error.__traceback__)[-1]
    return RunFailed(
        f"{type(error).__name__}: {error}\n  at {where.filename}:{where.lineno}\nThe traceback is in {folder.log_file}"
    )


def _reports(folder: RunFolder) -> Path:
    return folder.path / ".failures"


def report_failure(folder: RunFolder, rank: int, error: Exception) -> None:
    kind = next(name for name, kind in KINDS.items() if isinstance(error, kind))
    _reports(folder).mkdir(exist_ok=True)
    write_whole(_reports(folder) / f"{rank}.json", json.dumps([time.time(), kind, str(error)]))


def take_first_failure(folder: RunFolder) -> Exception | None:
    """The earliest is the cause: the other processes fail because that one left."""
    reports = sorted(json.loads(path.read_text(encoding="utf-8")) for path in _reports(folder).glob("*.json"))
    shutil.rmtree(_reports(folder), ignore_errors=True)
    return KINDS[reports[0][1]](reports[0][2]) if reports else None
