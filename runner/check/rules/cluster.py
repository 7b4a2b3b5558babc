"""Rules on sweeps, and on what a run asks of its node."""

from collections.abc import Iterator

from runner.check.rules.base import Fact, rule
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.config.storage import changed_keys

# The system keeps some of a machine's memory for itself.
USABLE_SHARE = 0.9


@rule("sweep-metric-without-sweep")
def sweep_metric_without_sweep(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`sweep_metric` is set for a single run."""
    if config.sweep_metric is not None:  # a sweep takes it out of its jobs
        yield Problem(f"sweep_metric={config.sweep_metric} is read by sweeps only.", "add -m, or sweep_metric=null")


@rule("sweep-key-without-sweep")
def sweep_key_without_sweep(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`sweep_parallel` or a key of `race` is set for a single run."""
    if config.sweep_parallel != "auto":
        yield Problem("sweep_parallel is read by sweeps and races only.", "add -m, or remove it")
    for name in changed_keys(config.race, *vars(config.race)):
        yield Problem(f"race.{name} is read by races only.", "write `python -m runner race`, or remove it")


@rule("race-budget")
def race_budget(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`race.budget` is not a time."""
    if config.race.budget is not None and not config.race.budget_seconds:
        yield Problem(f"race.budget={config.race.budget} is not a length of time.", "race.budget=2h, or 90s, or 1h30m")


@rule("node-smaller", needs=Fact.MACHINE, warns=True)
def node_smaller(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """At launch, the machine has fewer cores than `hardware.cpus` or less memory than `hardware.host_memory_gib`."""
    hardware = config.hardware
    machine = facts.machine
    if machine is None:
        return
    if hardware.cpus and machine.cpus < hardware.cpus:
        yield Problem(
            f"hardware={hardware.name} asks for {hardware.cpus} CPU cores, and the run gets {machine.cpus}.",
            f"hardware.cpus={machine.cpus}",
        )
    if hardware.host_memory_gib and machine.memory_gib < hardware.host_memory_gib * USABLE_SHARE:
        yield Problem(
            f"hardware={hardware.name} asks for {hardware.host_memory_gib} GiB of host memory, and the run gets "
            f"{machine.memory_gib:.0f}.",
            f"hardware.host_memory_gib={max(int(machine.memory_gib), 1)}",
        )
