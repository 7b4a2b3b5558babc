"""Validate a run, and estimate its memory and time."""

from argparse import ArgumentParser, Namespace

from runner.cli.compose import compose, single_run_config
from runner.cli.flags import add_overrides
from runner.core.console import printable
from runner.core.errors import Refusal
from runner.core.redaction import without_credentials

USAGE = "plan KEY=VALUE ..."
EXAMPLES = ("plan model=llama3.1-8b adapter=qlora hardware=8xa100",)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the overrides, -m and --all."""
    add_overrides(parser, sweeps=True)
    parser.add_argument("--all", action="store_true", help="also print every key as it resolves")


def run(options: Namespace) -> None:
    """Print the plan of one run, or with -m that of each job of a sweep."""
    from runner.launch.plan import plan

    if not options.multirun:
        plan(single_run_config(options.overrides), every_key=options.all)
        return
    from runner.sweep.jobs import as_single_run
    from runner.sweep.run import list_jobs

    jobs = list_jobs(options.overrides)
    refused = []
    for name, overrides in jobs:
        print(printable(f"\n{name}"), flush=True)
        try:
            plan(as_single_run(compose(overrides)), brief=not options.all, every_key=options.all)
        except Refusal as error:
            print(printable(without_credentials(str(error))), flush=True)
            refused.append(name)
    if refused:
        raise Refusal(f"{len(refused)} of {len(jobs)} jobs cannot work: {'; '.join(refused)}")
