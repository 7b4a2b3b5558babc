"""The files that a sweep or a race writes beside its jobs' folders."""

from pathlib import Path

import yaml

from runner.config.credentials import without_secrets
from runner.core.bounded_yaml import read_yaml
from runner.core.errors import Refusal
from runner.core.files import atomic_write, is_foreign
from runner.evaluation.comparison import OUTPUTS
from runner.runs import race_record
from runner.sweep import status

SEARCH_RESULTS = "optimization_results.yaml"  # a sweeper plugin writes it


def check_sweep_folder(folder: Path, *, searching: bool, racing: bool) -> None:
    """Refuse, before any job starts, a folder in which the sweep would overwrite someone else's file."""
    openings = {**OUTPUTS, status.FILE_NAME: status.OPENING}
    if racing:
        openings[race_record.FILE_NAME] = race_record.OPENING
    if searching:
        openings[SEARCH_RESULTS] = r"name: (optuna|nevergrad)\n|optimizer: ax\n"
    if foreign := [name for name, opening in openings.items() if is_foreign(folder / name, opening)]:
        raise Refusal(
            f"Espalier did not write the {' and the '.join(foreign)} in {folder}, and would have to overwrite that. "
            "Move it away, or set another hydra.sweep.dir."
        )


def hide_secrets_in_search_results(folder: Path) -> None:
    """A sweeper writes the best value of each key as it was given, and that may be a URL."""
    if (file := folder / SEARCH_RESULTS).is_file():
        results = read_yaml(file)
        if (public := without_secrets(results)) != results:
            atomic_write(file, yaml.safe_dump(public, sort_keys=False))
