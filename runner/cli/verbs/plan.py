"""Show a run, sweep or race before it starts."""

from argparse import ArgumentParser, Namespace

from runner.cli.compose import note_unused_hydra_settings, single_run_config
from runner.cli.flags import add_overrides
from runner.config.composition.compose import note
from runner.core.errors import Refusal

USAGE = "plan [race] KEY=VALUE"
EXAMPLES = (
    "plan model=llama3.1-8b adapter=qlora hardware=8xa100",
    "plan -m hydra/launcher=submitit_slurm hardware=8xa100",
    "plan race data.path=pairs.jsonl",
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the overrides, -m and --all."""
    add_overrides(parser, sweeps=True)
    parser.add_argument("--all", action="store_true", help="also print every key as it resolves")
    parser.set_defaults(race=False)  # true if the word `race` comes before the overrides
    parser.epilog = (
        "`plan race KEY=VALUE ...` shows a race's jobs, rounds and cost. With hydra/launcher=submitit_slurm, "
        "`plan` and `plan race` also print the batch scripts. Nothing is trained or submitted."
    )


def run(options: Namespace) -> None:
    """Print the plan of one run, of a sweep or of a race."""
    if options.race and options.multirun:
        raise Refusal("A race takes lists such as rl_method=dpo,kto without -m. Remove -m.")
    names_slurm = any(text.lstrip("+") == "hydra/launcher=submitit_slurm" for text in options.overrides)
    if options.race:
        from runner.sweep.race.plan import plan_race

        plan_race(options.overrides, every_key=options.all)
    elif options.multirun or names_slurm:
        from runner.sweep.plan import plan_sweep

        plan_sweep(options.overrides, every_key=options.all)
        if not options.multirun:
            note("To submit this, write -m in place of plan. Hydra uses a launcher only with -m, even for one job.")
    else:
        from runner.launch.plan import plan

        config = single_run_config(options.overrides)
        note_unused_hydra_settings(options.overrides)
        plan(config, every_key=options.all)
