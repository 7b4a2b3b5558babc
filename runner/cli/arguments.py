"""Finds the verb in a command line, reads its flags, and writes the help."""

import argparse
import importlib
import pkgutil
from pathlib import Path
from typing import NoReturn

from runner.cli import verbs
from runner.cli.compose import is_config_file
from runner.config.peers import OURS
from runner.config.schema import RunConfig
from runner.config.storage import walk
from runner.core.errors import Refusal, did_you_mean
from runner.core.overrides import quoted, uninterpolated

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


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


class MainParser(Parser):
    def format_help(self) -> str:
        import textwrap

        from runner.config.composition.compose import CONF, GROUPS

        lines = []
        for group in GROUPS:
            names = ", ".join(sorted(file.stem for file in (CONF / group).glob("*.yaml")))
            lines += textwrap.wrap(
                names, 80, initial_indent=f"  {group}=".ljust(14), subsequent_indent=" " * 14, break_on_hyphens=False
            )
        examples = [f"  python -m runner {example}" for verb in VERBS.values() for example in verb.EXAMPLES]
        usages = [f"  {verb.USAGE:<22}{verb.__doc__}" for verb in VERBS.values()]
        return HELP.format(examples="\n".join(examples), verbs="\n".join(usages), presets="\n".join(lines))


def read_arguments(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    verb, rest = _split_verb(arguments)
    parser = _parser(verb)
    options, unknown = parser.parse_known_intermixed_args(rest)
    if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
        hint = f": {HYDRA_FLAGS[flag]}" if flag in HYDRA_FLAGS else ""
        if "overrides" in options and not hint and (ours := _key_for(flag)):
            hint = f", and a setting is written KEY=VALUE. Did you mean {ours}?"
        raise Refusal(
            f"{parser.prog} has no flag {flag}{hint}{'' if hint.endswith('?') else '.'} See {parser.prog} --help."
        )
    if unknown:
        parser.error(f"there is an argument too many: {unknown[0]}")
    if "overrides" in options:
        _check_overrides(options.overrides, verb)
        options.overrides = [*_search_path(options.config_dir, options.overrides), *options.overrides]
    return verb, options


def _key_for(flag: str) -> str | None:
    """Our peers take settings as flags."""
    name = flag.lstrip("-").replace("-", "_")
    own = (key for key, _, _ in walk(RunConfig()) if name in (key, key.rpartition(".")[2]))
    return OURS.get(name) or next(own, None)


def _split_verb(arguments: list[str]) -> tuple[str, list[str]]:
    """The verb is the first word that is neither a flag nor a flag's value."""
    for index, word in enumerate(arguments):
        if not word.startswith("-") and (index == 0 or arguments[index - 1] not in ("--config-dir", "-cd")):
            if word in VERBS:
                return word, arguments[:index] + arguments[index + 1 :]
            break
    return DEFAULT_VERB, arguments


def _check_overrides(overrides: list[str], verb: str) -> None:
    for index, word in enumerate(overrides):
        if "=" in word or word.startswith("~") or is_config_file(word):
            continue
        if word in NAMED_VERBS:
            raise Refusal(f"The verb comes first, and only once: python -m runner {word} ...")
        if verb == DEFAULT_VERB and index == 0:
            raise Refusal(
                f"There is no verb {word}.{did_you_mean(word, NAMED_VERBS)} The verbs are {', '.join(NAMED_VERBS)}, "
                "and a setting is written KEY=VALUE. See python -m runner --help."
            )


def _search_path(folders: list[str], overrides: list[str]) -> list[str]:
    if not folders:
        return []
    if any(text.startswith("hydra.searchpath=") for text in overrides):
        raise Refusal("--config-dir and hydra.searchpath set the same thing. Repeat --config-dir for each folder.")
    entries = []
    for folder in folders:
        if not (path := Path(folder).expanduser().resolve()).is_dir():
            raise Refusal(f"--config-dir {folder} is not a folder. Name the one that holds experiment/ or model/.")
        entries.append(quoted(uninterpolated(f"file://{path}")))
    return [f"hydra.searchpath=[{','.join(entries)}]"]


def _parser(verb: str) -> Parser:
    if verb == DEFAULT_VERB:
        parser: Parser = MainParser("python -m runner", allow_abbrev=False)
    else:
        parser = Parser(f"python -m runner {verb}", description=VERBS[verb].__doc__, allow_abbrev=False)
    VERBS[verb].add_arguments(parser)
    return parser
