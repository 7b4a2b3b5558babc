"""Train, or continue the run in output_dir."""

from argparse import ArgumentParser, Namespace

from runner.cli.compose import note_unused_hydra_settings, single_run_config
from runner.cli.flags import add_overrides

USAGE = "KEY=VALUE ..."
EXAMPLES = (
    "rl_method=kto adapter=qlora data.path=rows.jsonl",
    "-m rl_method=dpo,ipo,orpo,simpo,kto data.path=pairs.jsonl",
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the overrides and Hydra's flags."""
    add_overrides(parser, sweeps=True)


def run(options: Namespace) -> int | None:
    """Train one run, or with -m a sweep, whose exit status is returned."""
    if options.multirun:
        from runner.sweep.run import sweep

        return sweep(options.overrides)
    config = single_run_config(options.overrides)
    note_unused_hydra_settings(options.overrides)
    from runner.launch import run as launcher

    launcher.run(config)
    return None
