"""The verbs, the parser of each verb's flags, and the program's help."""

import argparse
import importlib
import pkgutil
import textwrap
from typing import Any, NoReturn

from runner.cli import verbs
from runner.cli.flags import FLAGS_WITH_VALUES
from runner.config.composition.sources import GROUPS, Sources
from runner.core.errors import Refusal, program

HELP = """\
Examples:
{examples}

Verbs (each has its own --help):
{verbs}

Presets:
{presets}

Common keys ('~KEY' resets one; +vars.NAME=X adds your own, for ${{vars.NAME}}):
  model.path=ID_OR_FOLDER   data.path=FILE_FOLDER_GLOB_OR_ID   output_dir=DIR
  data.max_length=2048      data.eval_fraction=0.1             init_from=RUN
  train.batch_size=16       train.epochs=1   train.max_steps=N   train.lr=X
  adapter.r=16   rl_method.beta=0.1   train.gradient_checkpointing=true

Flags (--hydra-help has the rest, and tab completion):
  FILE.yaml             an experiment file, or a run's config.yaml
  -m KEY=A,B ...        train every combination, then compare them
  --config-dir DIR      your presets; --config-name NAME: your primary config
  --cfg job             print every key and stop; takes --package and --resolve
  --info, --version     show where each preset was found; show the version

Exit status: 0 done, 2 refused with cause and fix, other: failed or stopped.
"""
DEFAULT_VERB = "train"
NAMED_VERBS = [file.name for file in pkgutil.iter_modules(verbs.__path__) if file.name != DEFAULT_VERB]
VERBS = {name: importlib.import_module(f"{verbs.__name__}.{name}") for name in (DEFAULT_VERB, *NAMED_VERBS)}


def split_verb(arguments: list[str]) -> tuple[str, list[str]]:
    """Return the verb and the remaining arguments. If the first positional word is no verb, the verb is `train`."""
    for index, word in enumerate(arguments):
        is_flag_value = index > 0 and arguments[index - 1] in FLAGS_WITH_VALUES
        if word.startswith("-") or is_flag_value:
            continue
        if word in VERBS:
            return word, arguments[:index] + arguments[index + 1 :]
        break
    return DEFAULT_VERB, arguments


class Parser(argparse.ArgumentParser):
    """A parser whose errors are refusals, like those of the rest of the program."""

    def __init__(self, prog: str, description: str | None = None) -> None:
        self.flags: dict[str, argparse.Action] = {}  # for tab completion
        self.takes_overrides = False
        super().__init__(prog, description=description, allow_abbrev=False)

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        """Add an argument as argparse does, and keep a note of it."""
        action = super().add_argument(*names, **settings)
        self.flags |= dict.fromkeys(action.option_strings, action)
        self.takes_overrides |= action.dest == "overrides"
        return action

    def error(self, message: str) -> NoReturn:
        """Refuse the command line, where argparse would exit."""
        raise Refusal(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


class MainParser(Parser):
    """The parser of a command without a verb, whose help is that of the whole program."""

    def format_help(self) -> str:
        """Return `HELP`, filled in with the verbs, their examples and the presets."""
        lines = []
        for group in GROUPS:
            names = ", ".join(Sources().options(group))
            lines += textwrap.wrap(
                names, 80, initial_indent=f"  {group}=".ljust(14), subsequent_indent=" " * 14, break_on_hyphens=False
            )
        examples = [f"  {program()} {example}" for verb in VERBS.values() for example in verb.EXAMPLES]
        usages = [f"  {verb.USAGE:<22}{verb.__doc__}" for verb in VERBS.values()]
        return HELP.format(examples="\n".join(examples), verbs="\n".join(usages), presets="\n".join(lines))


def make_parser(verb: str) -> Parser:
    """Return the parser for a verb's flags."""
    if verb == DEFAULT_VERB:
        parser: Parser = MainParser(program())
    else:
        parser = Parser(f"{program()} {verb}", description=VERBS[verb].__doc__)
    VERBS[verb].add_arguments(parser)
    return parser
