"""Find the best method and rate, for less than a sweep."""

from argparse import ArgumentParser, Namespace

from runner.cli.flags import add_overrides

USAGE = "race KEY=A,B ..."
EXAMPLES = ("race rl_method=dpo,simpo,kto data.path=pairs.jsonl",)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the overrides, which may list several values."""
    add_overrides(parser)


def run(options: Namespace) -> int:
    """Run the race, and return its exit status."""
    from runner.sweep.race.run import race

    return race(options.overrides)
