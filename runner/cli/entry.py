"""Starts the program, for the `espalier` command and for `python -m runner`."""

import os
import sys
import traceback
from pathlib import Path
from types import TracebackType

from runner.cli.main import main
from runner.core.console import sanitize_for_display


def start() -> int:
    """Set this process up for a command line, run that, and return its exit status."""
    # TRL would report each trainer and its hardware to the hub.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    sys.excepthook = _show_crash
    return main()


def start_as_script() -> int:
    """Start the `espalier` command. Like `python -m`, it finds plugins and rewards in the working directory."""
    if not sys.flags.safe_path:
        sys.path.insert(0, str(Path.cwd()))
    return start()


def _show_crash(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Print a traceback without credentials or control characters, which a library's error may quote."""
    print(sanitize_for_display("".join(traceback.format_exception(kind, error, trace))), end="", file=sys.stderr)
