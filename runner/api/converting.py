"""Converts another tool's config from Python."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runner.migrate.convert import Converted


def convert(file: str | Path, *, gpus: int | None = None, method: str | None = None) -> "Converted":
    """Return the experiment file for a config of Axolotl, TRL or LLaMA-Factory, as `text`, with what was `lost`."""
    from runner.migrate import convert as converter

    return converter.convert(Path(file), gpus=gpus, method=method)
