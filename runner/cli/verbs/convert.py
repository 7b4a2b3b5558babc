"""Translate a config of Axolotl, TRL or LLaMA-Factory."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from runner.core.console import logging_to
from runner.core.errors import Refusal

USAGE = "convert FILE"
EXAMPLES = ("convert axolotl.yml > mine.yaml",)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the file to convert, and the number of GPUs and the method that it was written for."""
    add = parser.add_argument
    add("file", metavar="FILE", help="a config of Axolotl, TRL or LLaMA-Factory, or a run's config.yaml")
    add("--gpus", type=int, metavar="N", help="how many it ran on, for the batch size (default: this machine's)")
    add("--method", metavar="NAME", help="TRL's command that it is for, such as dpo (default: as its keys show)")


def run(options: Namespace) -> None:
    """Print the experiment file, with its notes on standard error. Refuse afterwards if a setting was lost."""
    from runner.migrate.convert import convert

    with logging_to():  # which keeps the libraries quiet, where a tower is built to list its layers
        converted = convert(Path(options.file), gpus=options.gpus, method=options.method)
    print(converted.text, end="", flush=True)
    for note in converted.notes:
        print(note, file=sys.stderr)
    if converted.lost:
        raise Refusal("\n  ".join(["The experiment does not train as the config does. Lost:", *converted.lost]))
