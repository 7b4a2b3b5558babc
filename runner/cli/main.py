"""Finds the verb in a command line, reads its flags, runs it, and turns errors into a status."""

import argparse
import importlib
import pkgutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from runner.cli import verbs
from runner.cli.compose import is_config_file, with_config_file, with_quoted_paths
from runner.config.peers import OURS
from runner.config.schema import RunConfig
from runner.config.storage import walk
from runner.core.console import printable
from runner.core.errors import Refusal, RunFailed, RunInterrupted, did_you_mean, program
from runner.core.overrides import escape_interpolation, quoted
from runner.core.redaction import without_credentials

HELP = """\
Examples:
{examples}

Verbs (each has its own --help):
{verbs}

Presets:
{presets}

Common keys:
  model.path=ID_OR_FOLDER     data.path=FILE_FOLDER_GLOB_OR_ID
  data.max_length=2048        data.eval_fraction=0.1
  train.batch_size=16         train.epochs=1   train.max_steps=N   train.lr=X
  rl_method.beta=0.1          adapter.r=16     train.gradient_checkpointing=true
  init_from=RUN               output_dir=DIR   wandb.mode=online

Flags:
  FILE.yaml             an experiment file, or a run's config.yaml
  -m KEY=A,B ...        train every combination, then compare them
  --config-dir DIR      also look for presets in DIR/experiment/ and the like
  --cfg job             print every key with its value, and stop

Exit status: 0 done, 2 refused with cause and fix, other: failed or stopped.
"""
DEFAULT_VERB = "train"
NAMED_VERBS = [file.name for file in pkgutil.iter_modules(verbs.__path__) if file.name != DEFAULT_VERB]
VERBS = {name: importlib.import_module(f"{verbs.__name__}.{name}") for name in (DEFAULT_VERB, *NAMED_VERBS)}
# The flags of Hydra's that we lack, with what to do instead.
HYDRA_FLAGS = {
    **dict.fromkeys(
        ("--info", "-i", "--hydra-help", "--package", "-p"), "--help lists the presets, --cfg job the keys"
    ),
    **dict.fromkeys(
        ("--config-name", "-cn", "--config-path", "-cp"),
        "name the file as an argument, or pass --config-dir DIR experiment=NAME for DIR/experiment/NAME.yaml",
    ),
    **dict.fromkeys(("--run", "--resolve"), "it is the default"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        verb, options = read_arguments(list(arguments))
        if "overrides" in options:
            options.overrides = with_quoted_paths(with_config_file(options.overrides))
        return VERBS[verb].run(options) or 0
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


def read_arguments(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    """Return a command line's verb and its options. Refuse a word that the verb does not take."""
    verb, rest = _split_verb(arguments)
    parser = _make_parser(verb)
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
        _check_overrides(options.overrides, verb)
        options.overrides = [*_search_path_overrides(options.config_dir, options.overrides), *options.overrides]
    return verb, options


def _advice_on_flag(flag: str, *, takes_overrides: bool) -> str:
    """Return the end of the sentence that refuses an unknown flag, with what to write instead if that is known."""
    if flag in HYDRA_FLAGS:
        return f": {HYDRA_FLAGS[flag]}."
    if takes_overrides and (key := _key_for_flag(flag)):
        return f", and a setting is written KEY=VALUE. Did you mean {key}?"
    return "."


def _key_for_flag(flag: str) -> str | None:
    """Return the config key that a flag such as --learning-rate probably means, or None if there is none."""
    name = flag.lstrip("-").replace("-", "_")
    same_name = (key for key, _, _ in walk(RunConfig()) if name in (key, key.rpartition(".")[2]))
    return OURS.get(name) or next(same_name, None)


def _split_verb(arguments: list[str]) -> tuple[str, list[str]]:
    """Return the verb and the remaining arguments. If the first positional word is no verb, the verb is `train`."""
    for index, word in enumerate(arguments):
        is_flag_value = index > 0 and arguments[index - 1] in ("--config-dir", "-cd")
        if word.startswith("-") or is_flag_value:
            continue
        if word in VERBS:
            return word, arguments[:index] + arguments[index + 1 :]
        break
    return DEFAULT_VERB, arguments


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


def _search_path_overrides(folders: list[str], overrides: list[str]) -> list[str]:
    """Return the override, if any, that makes Hydra look for presets in the folders of --config-dir."""
    if not folders:
        return []
    if any(text.startswith("hydra.searchpath=") for text in overrides):
        raise Refusal("--config-dir and hydra.searchpath set the same thing. Repeat --config-dir for each folder.")
    entries = []
    for folder in folders:
        path = Path(folder).expanduser().resolve()
        if not path.is_dir():
            raise Refusal(f"--config-dir {folder} is not a folder. Name the one that holds experiment/ or model/.")
        entries.append(quoted(escape_interpolation(f"file://{path}")))
    return [f"hydra.searchpath=[{','.join(entries)}]"]


class Parser(argparse.ArgumentParser):
    """A parser whose errors are refusals, like those of the rest of the program."""

    def error(self, message: str) -> NoReturn:
        """Refuse the command line, where argparse would exit."""
        raise Refusal(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


class MainParser(Parser):
    """The parser of a command without a verb, whose help is that of the whole program."""

    def format_help(self) -> str:
        """Return `HELP`, filled in with the verbs, their examples and the presets."""
        from runner.config.composition.compose import CONF, GROUPS

        lines = []
        for group in GROUPS:
            names = ", ".join(sorted(file.stem for file in (CONF / group).glob("*.yaml")))
            lines += textwrap.wrap(
                names, 80, initial_indent=f"  {group}=".ljust(14), subsequent_indent=" " * 14, break_on_hyphens=False
            )
        examples = [f"  {program()} {example}" for verb in VERBS.values() for example in verb.EXAMPLES]
        usages = [f"  {verb.USAGE:<22}{verb.__doc__}" for verb in VERBS.values()]
        return HELP.format(examples="\n".join(examples), verbs="\n".join(usages), presets="\n".join(lines))


def _make_parser(verb: str) -> Parser:
    """Return the parser for a verb's flags."""
    if verb == DEFAULT_VERB:
        parser: Parser = MainParser(program(), allow_abbrev=False)
    else:
        parser = Parser(f"{program()} {verb}", description=VERBS[verb].__doc__, allow_abbrev=False)
    VERBS[verb].add_arguments(parser)
    return parser
