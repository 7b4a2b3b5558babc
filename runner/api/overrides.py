"""Reads the overrides that a Python caller gives, with the command line's own parser."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.cli.compose import command_overrides
from runner.cli.main import read_arguments
from runner.config.composition import compose as composition
from runner.config.schema import RunConfig
from runner.core.errors import Refusal, excerpt
from runner.core.overrides import hydra_value

# The words of a command line, as a list or as one string, or a dict of keys and their values.
Overrides = str | Path | Sequence[str | Path] | Mapping[str, Any]
CONFIG_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn")


def compose(overrides: Overrides = ()) -> RunConfig:
    """Return the config that a command line with these words would train. You can change it before you run it."""
    return composition.compose(read_overrides(overrides, "train", sweeps=False))


def read_overrides(overrides: Overrides, verb: str, *, sweeps: bool) -> list[str]:
    """Return the overrides that `verb` would get from these words, with a YAML file and --config-dir worked in.

    With `sweeps`, a list in a dict holds the values to try, and the words may include -m.
    """
    words = _as_words(overrides, sweeps)
    if sweeps:
        words = [word for word in words if word not in ("-m", "--multirun")]
    _refuse_other_flags(words)
    _, options = read_arguments([verb, *words])
    return command_overrides(options)


def _as_words(overrides: Overrides, sweeps: bool) -> list[str]:
    """Return the overrides as a list of words. One string is split as a shell would split it."""
    if isinstance(overrides, Path):
        return [str(overrides)]
    if isinstance(overrides, str):
        try:
            return shlex.split(overrides)
        except ValueError as error:
            raise Refusal(f"Cannot split the overrides into words: {error}. Pass them as a list.") from error
    if isinstance(overrides, Mapping):
        return [_as_word(key, value, sweeps) for key, value in overrides.items()]
    if not isinstance(overrides, Sequence) or not all(isinstance(word, str | Path) for word in overrides):
        raise Refusal(
            f"The overrides are a command line's words, such as ['rl_method=dpo', 'train.lr=1e-4'], or a dict of keys "
            f"and values, and not {excerpt(overrides)}."
        )
    return [str(word) for word in overrides]


def _as_word(key: str, value: Any, sweeps: bool) -> str:
    """Return the override for one item of a dict. Text stays text, even with a comma or `${` in it."""
    if _holds_function(value):
        raise Refusal(f"{key} holds a function, and an override is text. Pass functions as rewards= or tools=.")
    if sweeps and isinstance(value, list | tuple | range):
        if not value:
            raise Refusal(f"{key} has no values to try. To set it to an empty list, write [[]].")
        return f"{key}={','.join(map(hydra_value, value))}"
    return f"{key}={hydra_value(value)}"


def _holds_function(value: Any) -> bool:
    """True for a function, and for a list with one in it at any depth."""
    if isinstance(value, list | tuple):
        return any(map(_holds_function, value))
    return callable(value)


def _refuse_other_flags(words: Sequence[str]) -> None:
    """Refuse a flag such as --help or --cfg, with which the command line prints something instead of training."""
    for word in words:
        flag = word.partition("=")[0]
        if word.startswith("-") and flag not in CONFIG_FLAGS:
            raise Refusal(f"{flag} cannot be used from Python. Remove it: a setting is written KEY=VALUE.")
