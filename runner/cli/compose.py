"""Composes a run's config from the words of a command line."""

import os
from collections.abc import Sequence
from pathlib import Path

from runner.config.composition.compose import GROUPS, compose, parse
from runner.config.composition.experiments import register_file
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.overrides import quoted

__all__ = ["compose", "single_run_config", "with_config_file", "with_quoted_paths"]

READ_BY_A_SINGLE_RUN = ("hydra.run.dir", "hydra.searchpath")
PATH_KEYS = ("model.path", "data.path", "data.eval_path", "init_from", "output_dir", "cache_dir", "hydra.sweep.dir")
SPLIT_KEYS = ("data.split", "data.eval_split")  # which may hold a slice, as in train[:2%]


def is_config_file(word: str) -> bool:
    """True if a word of the command line names a YAML file, and is no override whose value is one."""
    if not word.lower().endswith((".yaml", ".yml")):
        return False
    return "=" not in word or os.path.isfile(word)  # noqa: PTH113 - Path.is_file fails on a name that is too long


def with_config_file(overrides: Sequence[str]) -> list[str]:
    """Return the overrides with a YAML file among them replaced by an `experiment=` override that selects it.

    The file is registered with Hydra. Refuse more than one experiment.
    """
    files = []
    rest = []
    for text in overrides:
        word = text.removeprefix("experiment=")
        # After experiment=, a name that is no file is a preset's.
        if is_config_file(word) and (word == text or Path(word).expanduser().is_file()):
            files.append(word)
        else:
            rest.append(text)
    if not files:
        return rest

    keys = {text.lstrip("+").partition("=")[0] for text in rest}
    if len(files) > 1 or "experiment" in keys:
        raise Refusal(f"{files[0]} is this run's experiment, and a run has one. Remove the other.")
    return [f"experiment={register_file(Path(files[0]).expanduser(), keys & set(GROUPS))}", *rest]


def with_quoted_paths(overrides: Sequence[str]) -> list[str]:
    """Return the overrides, with quotes around the paths that Hydra would misread.

    Its grammar has no `~`, accents, apostrophes or brackets outside quotes, and it reads 2024 as a number.
    """
    words = []
    for text in overrides:
        key, equals, value = text.partition("=")
        if equals and key in (*PATH_KEYS, *SPLIT_KEYS) and "," not in value and _is_misread(text):
            text = f"{key}={quoted(value)}"
        words.append(text)
    return words


def _is_misread(text: str) -> bool:
    """True if Hydra cannot parse an override, or reads its value as a number, a list or a mapping."""
    try:
        (override,) = parse([text])
        return isinstance(override.value(), int | float | list | dict)
    except Refusal:
        return True


def single_run_config(overrides: Sequence[str]) -> RunConfig:
    """Compose and return the config of one run. Refuse Hydra keys that only a sweep reads."""
    for text in overrides:
        key = text.lstrip("+~").partition("=")[0]
        if key.startswith(("hydra.", "hydra/")) and key not in READ_BY_A_SINGLE_RUN:
            raise Refusal(f"{key} has no effect on a single run. Add -m for a sweep or for SLURM, or remove it.")
    return compose(overrides)
