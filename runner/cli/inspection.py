"""Hydra's flags that show something and train nothing: `--cfg`, `--info` and `--hydra-help`.

`hydra.main` itself prints `--info` and `--hydra-help`. A config is printed here, because Hydra's copy would hold
credentials, and would lack what `compose` does after Hydra.
"""

import io
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import hydra
import yaml

from runner.config.composition.compose import CONF, compose_unresolved, note_replaced_presets
from runner.config.composition.display import hydra_section, job_section
from runner.config.composition.session import VERSION_BASE, using_sources
from runner.config.composition.sources import Sources
from runner.core.console import printable, sanitize_for_display
from runner.core.errors import Refusal, did_you_mean, program

CONFIG_HEADING = "\nConfig\n******\n"  # of the last part of `--info all` and `--info config`
DIFFERENCES = """\
In Espalier, a relative --config-path starts at the working directory, and --config-dir may be repeated.
There is no --experimental-rerun: to repeat a run, give its config.yaml as an argument."""


def show_config(overrides: Sequence[str], part: str, package: str | None, *, resolve: bool) -> None:
    """Print the `job` or `hydra` part of the config, or `all` of it. With `package`, print only what is at that key."""
    composition = compose_unresolved(overrides, with_hydra=part != "job")
    note_replaced_presets(composition)
    shown: Any = job_section(composition, resolve=resolve)
    if part == "all":
        shown = {"hydra": hydra_section(composition, resolve=resolve), **shown}
    elif part == "hydra":
        section = hydra_section(composition, resolve=resolve)
        shown = {"hydra": {key: value for key, value in section.items() if key not in ("help", "hydra_help")}}

    if package in (None, "_global_"):
        print(_as_yaml(shown), end="")
        return
    selected = _select(shown, str(package), part)
    if isinstance(selected, dict | list):
        print(printable(f"# @package {package}"))
        print(_as_yaml(selected), end="")
    else:
        print(printable(str(selected)))


def show_info(overrides: Sequence[str], topic: str) -> None:
    """Print what Hydra's `--info` says on a topic, such as where each preset was found."""
    composition = compose_unresolved(overrides)
    note_replaced_presets(composition)
    job = job_section(composition, resolve=False)
    report = _run_hydra(["--info", topic, *composition.selections], composition.sources)
    details, heading, _ = report.partition(CONFIG_HEADING)
    print(sanitize_for_display(details), end="")
    if heading:
        print(heading + _as_yaml(job), end="")


def show_hydra_help() -> None:
    """Print Hydra's help on its flags and groups, and then how Espalier differs from it."""
    print(_run_hydra(["--hydra-help", "hydra/hydra_logging=none"], Sources()).rstrip(), end="\n\n")
    print(DIFFERENCES)


def _run_hydra(arguments: list[str], sources: Sources) -> str:
    """Return what Hydra's own entry point prints for a command line that starts no job."""

    @hydra.main(config_path=str(CONF), config_name=sources.primary_name, version_base=VERSION_BASE)
    def espalier(config: Any) -> None:
        """Do nothing. Hydra wants a task, and does not call it for these flags."""

    # Hydra reads sys.argv, and prints through a handler that it adds to the root logger.
    root = logging.getLogger()
    argv, handlers, level = sys.argv, root.handlers, root.level
    sys.argv, root.handlers = [program(), *arguments], []
    printed = io.StringIO()
    try:
        with using_sources(sources), redirect_stdout(printed):
            espalier()
    except SystemExit as stop:  # as after the help
        if stop.code:
            raise
    finally:
        sys.argv, root.handlers = argv, handlers
        root.setLevel(level)
    return printed.getvalue()


def _select(shown: dict[str, Any], package: str, part: str) -> Any:
    """Return the value at a dotted key, or refuse a key that this part of the config does not have."""
    value: Any = shown
    walked = ""
    for name in package.replace("[", ".").replace("]", "").split("."):
        entries = {}
        if isinstance(value, dict):
            entries = {str(key): item for key, item in value.items()}
        elif isinstance(value, list):
            entries = {str(index): item for index, item in enumerate(value)}
        if name not in entries:
            hint = did_you_mean(name, entries, prefix=walked)
            if not walked and part != "all" and (name == "hydra" or part == "hydra"):
                hint = " Write --cfg all."
            raise Refusal(f"--cfg {part} has no package {package}.{hint}")
        value = entries[name]
        walked += f"{name}."
    return value


def _as_yaml(values: Any) -> str:
    """Return plain data as YAML that is safe to print on a terminal."""
    return printable(yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
