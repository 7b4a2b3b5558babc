"""Sets up the terminal and the log: what users see, and what goes to train.log only."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from runner.core.redaction import without_credentials

IN_NOTEBOOK = Console().is_jupyter
# Markup is off: paths, data and model output are printed as they are.
console = Console(
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
    # A notebook gets the plain text of a log. rich would make a block of HTML of each line, which tears tables apart.
    force_jupyter=False,
    force_terminal=False if IN_NOTEBOOK else None,  # a kernel sets FORCE_COLOR, but cannot redraw lines
)

LIBRARY_LOGGERS = (
    "transformers",
    "datasets",
    "huggingface_hub",
    "peft",
    "trl",
    "accelerate",
    "bitsandbytes",
    "torchao",
    "kernels",
)
# All but the tab and the line feed, with the marks that reorder a line and the bytes of a name that is not Unicode.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that it cannot drive a terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)


def sanitize_for_display(text: str) -> str:
    """Return the text with credentials hidden and control characters escaped, for a terminal or a log."""
    return printable(without_credentials(text))


class TerminalHandler(logging.Handler):
    """Prints log records to the terminal, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the record's message, without credentials or control characters."""
        text = sanitize_for_display(record.getMessage())
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {text}", style="yellow")
        else:
            console.print(text)


class LogFile(logging.FileHandler):
    """Writes log records to a file. It is silent about a full disk, so as not to bury the run's message about that."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the formatted record, without credentials or control characters."""
        return sanitize_for_display(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """Report a logging error as usual, but ignore an OSError such as a full disk."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        """Close the file, and ignore an OSError from flushing it."""
        with suppress(OSError):
            super().close()


@contextmanager
def _with_handlers(routes: dict[str, list[logging.Handler]]) -> Iterator[None]:
    """Send each named logger's records to its handlers alone, for the length of the block."""
    loggers = [logging.getLogger(name) for name in routes]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger, handlers in zip(loggers, routes.values(), strict=True):
        logger.handlers = handlers
        logger.propagate = False
    try:
        yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers = handlers
            logger.propagate = propagate


@contextmanager
def logging_to(log_file: Path | None = None, rank: int = 0) -> Iterator[None]:
    """Log every message to `log_file`, libraries' too, and on rank 0 also show ours in the terminal."""
    file: logging.Handler = logging.NullHandler()
    if log_file:
        file = LogFile(log_file, encoding="utf-8")
    file.setFormatter(logging.Formatter(f"%(asctime)s rank {rank} %(levelname)s %(name)s: %(message)s"))
    logging.getLogger("runner").setLevel(logging.DEBUG)
    logging.captureWarnings(True)

    routes = {name: [file] for name in ("runner", *LIBRARY_LOGGERS, "py.warnings")}
    if rank == 0:
        routes["runner"].append(TerminalHandler(logging.INFO))
    try:
        with _with_handlers(routes):
            yield
    finally:
        logging.captureWarnings(False)
        file.close()


def quiet_libraries() -> None:
    """Keep libraries' logs off the terminal. This imports transformers, so call it only once that is needed."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_default_handler()
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # it has its own handler, and warns of torchao
    logging.getLogger("DeepSpeed").addFilter(_is_not_about_the_accelerator)
    if not sys.stderr.isatty():  # on a terminal, a download of many gigabytes should show its progress
        transformers_logging.disable_progress_bar()


def _is_not_about_the_accelerator(record: logging.LogRecord) -> bool:
    """False for DeepSpeed's report of its device, which it prints when saving a model happens to import it."""
    return record.module != "real_accelerator"
