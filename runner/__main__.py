"""The entry point of `python -m runner`."""

import os
import sys
import traceback
from types import TracebackType

from runner.cli.main import main
from runner.core.console import sanitize_for_display


def _show_crash(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Print a traceback without credentials or control characters, which a library's error may quote."""
    print(sanitize_for_display("".join(traceback.format_exception(kind, error, trace))), end="", file=sys.stderr)


# TRL would report each trainer and its hardware to the hub.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

sys.excepthook = _show_crash
sys.exit(main())
