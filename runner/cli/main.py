"""Finds the verb in a command line, reads its flags, runs it, and turns errors into a status."""

import argparse
import sys
from collections.abc import Sequence

from runner.cli import inspection
from runner.cli.completion import shell_completion
from runner.cli.compose import (
    asks_for_multirun,
    command_overrides,
    is_config_file,
    note_unread_input,
)
from runner.cli.flags import check_hydra_flags, with_info_topic
from runner.cli.parsers import DEFAULT_VERB, NAMED_VERBS, VERBS, make_parser, split_verb
from runner.config.composition.compose import shown_notes
from runner.config.peers import OURS
from runner.config.schema import RunConfig
from runner.config.storage import walk
from runner.core.console import printable
from runner.core.errors import Refusal, RunFailed, RunInterrupted, did_you_mean, program
from runner.core.redaction import without_credentials
from runner.core.version import VERSION

__all__ = ["NAMED_VERBS", "main", "read_arguments"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        return _run(list(arguments))
    except RunInterrupted as stop:  # the user asked for it. The status still tells a script that there is no result
        print(printable(without_credentials(str(stop))), file=sys.stderr)
        return 1
    except (Refusal, RunFailed) as error:
        print(printable(without_credentials(f"Error: {error}")), file=sys.stderr)
        if isinstance(error, Refusal):
            return 2
        return 1
    except KeyboardInterrupt:
        return 130


def _run(arguments: list[str]) -> int:
    """Do what a command line says: show something for one of Hydra's flags, or else run its verb."""
    verb, options = read_arguments(arguments)
    if "overrides" not in options:
        return VERBS[verb].run(options) or 0

    shown_notes.clear()
    if options.version:
        print(f"espalier {VERSION}")
    elif options.hydra_help:
        inspection.show_hydra_help()
    elif options.shell_completion:
        shell_completion(options.overrides)
    else:
        options.overrides = command_overrides(options)
        note_unread_input(options.overrides)
        if options.cfg:
            inspection.show_config(options.overrides, options.cfg, options.package, resolve=options.resolve)
        elif options.info:
            inspection.show_info(options.overrides, options.info)
        else:
            is_race = getattr(options, "race", False)  # `plan race`, which takes no -m
            if "multirun" in options and not (options.multirun or options.run or is_race):
                options.multirun = asks_for_multirun(options.overrides)
            return VERBS[verb].run(options) or 0
    return 0


def read_arguments(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    """Return a command line's verb and its options. Refuse a word that the verb does not take."""
    verb, rest = split_verb(with_info_topic(arguments))
    parser = make_parser(verb)
    options, unknown = parser.parse_known_intermixed_args(rest)
    unknown_flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
    if unknown_flags:
        flag = unknown_flags[0]
        advice = _advice_on_flag(flag, takes_overrides="overrides" in options)
        raise Refusal(f"{parser.prog} has no flag {flag}{advice} See {parser.prog} --help.")
    if unknown:
        parser.error(f"there is an argument too many: {unknown[0]}")

    if verb == "plan" and options.overrides[:1] == ["race"]:
        options.race = True
        del options.overrides[0]
    if "overrides" in options:
        check_hydra_flags(options)
        if not options.shell_completion:
            _check_overrides(options.overrides, verb)
    return verb, options


def _advice_on_flag(flag: str, *, takes_overrides: bool) -> str:
    """Return the end of the sentence that refuses an unknown flag, with what to write instead if that is known."""
    if flag == "--experimental-rerun":
        return ": to repeat a run, give its config.yaml as an argument."
    if takes_overrides and (key := _key_for_flag(flag)):
        return f", and a setting is written KEY=VALUE. Did you mean {key}?"
    return "."


def _key_for_flag(flag: str) -> str | None:
    """Return the config key that a flag such as --learning-rate probably means, or None if there is none."""
    name = flag.lstrip("-").replace("-", "_")
    same_name = (key for key, _, _ in walk(RunConfig()) if name in (key, key.rpartition(".")[2]))
    return OURS.get(name) or next(same_name, None)


def _check_overrides(overrides: list[str], verb: str) -> None:
    """Refuse a word among the overrides that is a misplaced or a misspelt verb."""
    for index, word in enumerate(overrides):
        if "=" in word or word.startswith("~") or is_config_file(word):
            continue
        if word in NAMED_VERBS:
            raise Refusal(f"The verb comes first, and only once: {program()} {word} ...")
        if verb == DEFAULT_VERB and index == 0:
            raise Refusal(
                f"There is no verb {word}.{did_you_mean(word, NAMED_VERBS)} The verbs are {', '.join(NAMED_VERBS)}, "
                f"and a setting is written KEY=VALUE. See {program()} --help."
            )
