"""Train, or continue the run in output_dir."""

from argparse import ArgumentParser, Namespace

from runner.cli.compose import compose, single_run_config
from runner.cli.flags import add_overrides
from runner.config.storage import to_display_yaml
from runner.core.console import printable
from runner.core.errors import Refusal

USAGE = "KEY=VALUE ..."
EXAMPLES = (
    "rl_method=kto adapter=qlora data.path=rows.jsonl",
    "-m rl_method=dpo,ipo,orpo,simpo,kto data.path=pairs.jsonl",
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the overrides, -m and --cfg."""
    add_overrides(parser, sweeps=True)
    parser.add_argument("--cfg", "-c", choices=("job",))


def run(options: Namespace) -> int | None:
    """Train one run, or with -m a sweep, whose exit status is returned. With --cfg, only print the config."""
    if options.cfg and options.multirun:
        raise Refusal("--cfg prints one run's config; use plan -m for a sweep. See python -m runner --help.")
    if options.cfg:
        print(printable(to_display_yaml(compose(options.overrides))), end="")
        return None
    if options.multirun:
        from runner.sweep.run import sweep

        return sweep(options.overrides)
    config = single_run_config(options.overrides)
    from runner.launch import run as launcher

    launcher.run(config)
    return None
