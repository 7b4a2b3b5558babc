"""Print the experiment file for an Axolotl config."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from runner.core.errors import Refusal

USAGE = "convert FILE"
EXAMPLES = ("convert axolotl.yml > mine.yaml",)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the file to convert, and the number of GPUs that it was written for."""
    add = parser.add_argument
    add("file", metavar="FILE", help="an Axolotl config, or a run's config.yaml")
    add("--gpus", type=int, metavar="N", help="how many Axolotl ran on, for the batch size (default: this machine's)")


def run(options: Namespace) -> None:
    """Print the experiment file, with its notes on standard error. Refuse afterwards if a setting was lost."""
    from runner.migrate.convert import convert

    converted = convert(Path(options.file), gpus=options.gpus)
    print(converted.text, end="", flush=True)
    for note in converted.notes:
        print(note, file=sys.stderr)
    if converted.lost:
        raise Refusal("\n  ".join(["The experiment does not train as the config does. Lost:", *converted.lost]))
