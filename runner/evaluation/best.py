"""`best`: the link from a race's folder to the run that it chose."""

import os
from pathlib import Path

from runner.evaluation.verdict.contestants import Line
from runner.runs.folder import RunFolder

BEST = "best"


def remove_link(folder: Path) -> None:
    """Remove the link that an earlier attempt made. Any other, such as one to a model elsewhere, is the user's."""
    link = folder / BEST
    if not link.is_symlink():
        return
    target = link.readlink()
    is_inside = not target.is_absolute() and ".." not in target.parts
    is_job = any(RunFolder(folder / path).config_file.is_file() for path in (target, target.parent.parent))
    if is_inside and (is_job or not link.exists()):
        link.unlink()


def link_choice(folder: Path, choice: Line | None) -> str:
    """Link to the choice, and return a sentence that says so. Where the start is the choice, there is no link."""
    if choice is None or choice.entry is None:
        return f"The race chose none of its runs, so there is no {folder / BEST}."
    link, name = folder / BEST, os.path.relpath(choice.entry.path, folder)
    try:
        link.symlink_to(name, target_is_directory=True)
    except OSError as error:
        return f"The race's choice is {choice.entry.path}. {link} cannot link to it: {error.strerror}."
    return f"The race's choice: {link} -> {name}"


def stale_link(folder: Path, choice: Line | None) -> list[str]:
    """Return a note if a stored race links to another run than this ranking chooses. A comparison moves no link."""
    link = folder / BEST
    if not link.is_symlink() or (choice and choice.entry and link.resolve() == choice.entry.path):
        return []
    chosen = choice.name if choice else "the start"
    return [f"{link} links to {link.readlink()}, and this ranking chooses {chosen}. Repeat the race to move the link."]
