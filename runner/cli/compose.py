"""Composes a run's config from the words of a command line."""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.cli.flags import source_overrides
from runner.config.composition.compose import GROUPS, compose, note, parse
from runner.config.composition.experiments import is_stored_config, register_file
from runner.config.composition.session import compose_presets, sources_of
from runner.config.composition.sources import DEFAULT_PRIMARY, PRIMARY_KEY, SOURCE_KEYS, VARS, read_sources
from runner.config.composition.values import is_selection, normalized, unread_hydra_keys
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.overrides import quoted

__all__ = [
    "PATH_KEYS",
    "asks_for_multirun",
    "command_overrides",
    "compose",
    "is_config_file",
    "note_unread_input",
    "note_unused_hydra_settings",
    "single_run_config",
    "with_config_file",
    "with_quoted_paths",
]

READ_BY_A_SINGLE_RUN = ("hydra.run.dir", "hydra.job.name", *SOURCE_KEYS)
READ_BY_A_SWEEP = ("hydra.launcher", "hydra/launcher", "hydra.sweep", "hydra/sweeper", "hydra.mode")  # as prefixes
# These ask for what a single run does anyway. Users of Hydra type some of them out of habit.
ALREADY_THE_CASE = (
    *("hydra.mode=run", "hydra.job.chdir=false", "hydra.output_subdir=null"),
    *("hydra/launcher=basic", "hydra/sweeper=basic", "hydra.sweep.dir=auto", "hydra.sweep.subdir=auto"),
    *(f"hydra/{logs}_logging={option}" for logs in ("job", "hydra") for option in ("none", "disabled")),
)
PATH_KEYS = ("model.path", "data.path", "data.eval_path", "init_from", "output_dir", "cache_dir", "hydra.sweep.dir")
SPLIT_KEYS = ("data.split", "data.eval_split")  # which may hold a slice, as in train[:2%]


def command_overrides(options: Namespace) -> list[str]:
    """Return the overrides that say all that a parsed command line does about its config, files and flags included."""
    return with_quoted_paths(with_config_file([*source_overrides(options), *options.overrides]))


def is_config_file(word: str) -> bool:
    """True if a word of the command line names a YAML file, and is no override whose value is one."""
    if not word.lower().endswith((".yaml", ".yml")):
        return False
    return "=" not in word or os.path.isfile(word)  # noqa: PTH113 - Path.is_file fails on a name that is too long


def with_config_file(overrides: Sequence[str]) -> list[str]:
    """Return the overrides with a YAML file among them replaced by an `experiment=` override that selects it.

    The file is registered with Hydra. A run's config.yaml is taken that way also if --config-name names it. Refuse more
    than one experiment.
    """
    source_keys = [text for text in overrides if text.lstrip("+").partition("=")[0] in SOURCE_KEYS]
    primary = read_sources(parse(source_keys)).primary
    if primary is not None and is_stored_config(primary):
        source_keys = [text for text in source_keys if not text.lstrip("+").startswith(PRIMARY_KEY)]
        overrides = [str(primary), *(text for text in overrides if not text.lstrip("+").startswith(PRIMARY_KEY))]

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
    name = register_file(Path(files[0]).expanduser(), keys & set(GROUPS), sources_of(source_keys))
    return [f"experiment={name}", *rest]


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


def asks_for_multirun(overrides: Sequence[str]) -> bool:
    """True if an override, the primary config or the experiment sets `hydra.mode` to MULTIRUN, which stands for -m."""
    for override in reversed(parse(overrides)):
        if override.key_or_group == "hydra.mode":
            return override.value() == RunMode.MULTIRUN.name
    settings = _hydra_section_of_files(overrides)
    return settings is not None and settings.mode == RunMode.MULTIRUN


def _hydra_section_of_files(overrides: Sequence[str]) -> DictConfig | None:
    """Return the `hydra` section as a primary config or an experiment leaves it, or None without such a file."""
    if not any(text.lstrip("+").startswith(("experiment=", PRIMARY_KEY)) for text in overrides):
        return None
    presets = _presets_of_first_job(overrides)
    if presets is None:
        return None
    return presets.hydra


def note_unread_input(overrides: Sequence[str]) -> None:
    """Say so if a preset folder has a config.yaml that is not read, or if nothing uses a key given under `vars`."""
    sources = sources_of(overrides)
    file = sources.find(DEFAULT_PRIMARY)
    if file is not None and sources.primary is None:
        with suppress(Refusal):  # a file that is not read need not be valid
            if not is_stored_config(file):
                note(f"{file} is not read. To make it the primary config, add --config-name {DEFAULT_PRIMARY}.")

    parsed = parse(overrides)
    given = [override.key_or_group for override in parsed if not override.is_delete()]
    own_keys = [key for key in given if key.startswith(f"{VARS}.")]
    sweeps_presets = any(override.is_sweep_override() and is_selection(override, sources) for override in parsed)
    if not own_keys or sweeps_presets or (presets := _presets_of_first_job(overrides)) is None:
        return
    references = " ".join(re.findall(r"\$\{[^}]*", f"{OmegaConf.to_container(presets)} {' '.join(overrides)}"))
    for key in own_keys:
        if not re.search(rf"[.\[]{re.escape(key.split('.')[1])}\b|\b{VARS}(?![\w.\[])", references):
            note(f"{key} has no effect, because no value refers to ${{{key}}}.")


def _presets_of_first_job(overrides: Sequence[str]) -> DictConfig | None:
    """Return the presets that the overrides choose, apart from swept ones, or None if they cannot be composed yet."""
    with suppress(Refusal):  # the verb reports it, or it concerns a plugin's method
        sources = sources_of(overrides)
        single = [override for override in normalized(overrides) if not override.is_sweep_override()]
        return compose_presets([override for override in single if is_selection(override, sources)], sources)
    return None


def single_run_config(overrides: Sequence[str]) -> RunConfig:
    """Compose and return the config of one run. Refuse Hydra keys that only a sweep reads."""
    for text in overrides:
        key = text.lstrip("+~").partition("=")[0]
        if key in READ_BY_A_SINGLE_RUN or text.lstrip("+").lower() in ALREADY_THE_CASE:
            continue
        if key.startswith(READ_BY_A_SWEEP):
            raise Refusal(f"{key} has no effect on a single run. Add -m for a sweep or for SLURM, or remove it.")
        if key.startswith(("hydra.", "hydra/")):
            raise Refusal(f"{key} has no effect, because jobs train outside Hydra. Remove it.")
    return compose(overrides)


def note_unused_hydra_settings(overrides: Sequence[str]) -> None:
    """Say which of the settings in a file's `hydra` section a single run does not follow."""
    settings = _hydra_section_of_files(overrides)
    if settings is None:
        return
    launcher = settings.runtime.choices.get("hydra/launcher")
    if launcher not in (None, "basic"):
        note(f"hydra/launcher={launcher} is used only with -m. Without -m, the run trains on this machine.")
    for key in unread_hydra_keys(settings):
        note(f"{key} has no effect, because jobs train outside Hydra.")
