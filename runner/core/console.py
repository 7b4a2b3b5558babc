"""What reaches the terminal, and what goes to train.log only."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from runner.core.redaction import without_credentials

# Markup is off: paths, data and model output are printed as they are.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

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
    """Return the text with its control characters spelled out, so that it cannot drive a terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)


def shown(text: str) -> str:
    """Return the text as a terminal, a log or a record of an error may have it."""
    return printable(without_credentials(text))


class TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = shown(record.getMessage())
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {text}", style="yellow")
        else:
            console.print(text)


class LogFile(logging.FileHandler):
    """On a full disk, its own errors must not bury the message that says so."""

    def format(self, record: logging.LogRecord) -> str:
        return shown(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def _routed(routes: dict[str, list[logging.Handler]]) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in routes]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger, handlers in zip(loggers, routes.values(), strict=True):
        logger.handlers, logger.propagate = handlers, False
    try:
        yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate


@contextmanager
def logging_to(log_file: Path | None = None, rank: int = 0) -> Iterator[None]:
    """Our messages go to the terminal from the first process. All messages go to `log_file`, libraries' too."""
    file: logging.Handler = LogFile(log_file, encoding="utf-8") if log_file else logging.NullHandler()
    file.setFormatter(logging.Formatter(f"%(asctime)s rank {rank} %(levelname)s %(name)s: %(message)s"))
    logging.getLogger("runner").setLevel(logging.DEBUG)
    logging.captureWarnings(True)
    ours = [file, TerminalHandler(logging.INFO)] if rank == 0 else [file]
    try:
        with _routed({"runner": ours, **{name: [file] for name in (*LIBRARY_LOGGERS, "py.warnings")}}):
            yield
    finally:
        logging.captureWarnings(False)
        file.close()


def quiet_libraries() -> None:
    """Call once transformers is needed: importing it installs a handler of its own."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_default_handler()
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # it has its own handler, and warns of torchao
    logging.getLogger("DeepSpeed").addFilter(_is_not_about_the_accelerator)
    if not sys.stderr.isatty():  # on a terminal, a download of many gigabytes should show its progress
        transformers_logging.disable_progress_bar()


def _is_not_about_the_accelerator(record: logging.LogRecord) -> bool:
    """Saving a model imports DeepSpeed wherever it is installed, and it then reports on standard output."""
    return record.module != "real_accelerator"
