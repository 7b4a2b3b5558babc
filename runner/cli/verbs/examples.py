"""Copy the notebook and example scripts to ./examples."""

import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from runner.core.errors import Refusal, counted
from runner.core.installation import bundled_folder

USAGE = "examples"
EXAMPLES = ()
# The manual's commands and the presets name the scripts by this path.
DESTINATION = Path("examples")


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing, as this verb has no flags."""


def run(options: Namespace) -> None:
    """Copy the examples that are missing here. An existing file is kept, since it may hold the user's edits."""
    source = bundled_folder("examples")
    files = [file for file in sorted(source.rglob("*")) if file.is_file() and "__pycache__" not in file.parts]
    kept = 0
    for file in files:
        copy = DESTINATION / file.relative_to(source)
        if copy.exists():
            kept += 1
            continue
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        except OSError as error:
            raise Refusal(f"{copy} cannot be written: {error.strerror}. Run this in another folder.") from error
        print(copy)
    if kept:
        print(f"Kept {counted(kept, 'file')} that {DESTINATION}/ already had.", file=sys.stderr)
