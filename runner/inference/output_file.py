"""Writes the JSON Lines of `generate` so that the file is whole or absent, and replaces no file but its own."""

import fcntl
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from runner.core.console import CONTROL_CHARACTERS, printable
from runner.core.errors import Refusal
from runner.core.files import is_foreign

ANSWERS_PATTERN = r'\{"row": \d+, "prompt": '  # how a file of answers begins


def is_file_of_answers(path: Path) -> bool:
    """True if `generate` wrote the file at `path`."""
    return path.is_file() and not is_foreign(path, ANSWERS_PATTERN)


def json_line(row: dict[str, Any]) -> str:
    """Serialize the row as a JSON line that is safe to print.

    JSON itself escapes only the first 32 control characters, so the others are escaped here.
    """
    return CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(row, ensure_ascii=False)) + "\n"


@contextmanager
def open_output(output: Path | None) -> Iterator[TextIO]:
    """Yield the stream for the answers: standard output, or NAME.partial, which is renamed once it is complete.

    What was answered before a failure stays in NAME.partial.
    """
    if output is None:
        yield sys.stdout
        return
    output = output.expanduser()
    if output.exists() and not output.is_file():
        raise Refusal(f"--output {output} is not a file. Name one, or leave the flag out for standard output.")
    partial = output.with_name(f"{output.name}.partial")
    _refuse_foreign(output)
    _refuse_foreign(partial)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("a", encoding="utf-8") as file:
            _lock(file, partial, output)
            try:
                file.truncate(0)
                yield file
                file.flush()
            except BaseException:
                if not partial.stat().st_size:
                    partial.unlink()
                else:
                    print(printable(f"The answers so far are in {partial}."), file=sys.stderr)
                raise
            _refuse_foreign(output, f" The answers are in {partial}.")
            partial.replace(output)  # still under the lock, so that no other command can write into it
    except OSError as error:
        raise Refusal(f"Cannot write to {output}: {error}. Free some space there, or name another file.") from error


def _refuse_foreign(path: Path, note: str = "") -> None:
    """Refuse to overwrite a file that `generate` did not write. `note` is added to the message."""
    if is_foreign(path, ANSWERS_PATTERN):
        raise Refusal(f"{path} exists, and `generate` did not write it. Move it away, or name another --output.{note}")


def _lock(file: TextIO, partial: Path, output: Path) -> None:
    """Lock the open `partial` file, or refuse if another command has it. Closing it or a kill frees the lock."""
    refusal = Refusal(f"Another command is writing to {output}. Wait for it, or name another --output.")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise refusal from None
    except OSError:  # some network file systems cannot lock
        pass
    # The last holder may have renamed the file between our opening and our locking it.
    if not (partial.exists() and os.path.samestat(os.fstat(file.fileno()), partial.stat())):
        raise refusal
