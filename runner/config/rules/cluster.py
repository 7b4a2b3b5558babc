"""Rules on sweeps, and on what a run asks of its node."""

from collections.abc import Iterator

from runner.config.rules.base import Facts, Problem, rule
from runner.config.schema import RunConfig

# The system keeps some of a machine's memory for itself.
USABLE_SHARE = 0.9


@rule("sweep-metric-without-sweep")
def sweep_metric_without_sweep(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`sweep_metric` is set for a single run."""
    if config.sweep_metric is not None:  # a sweep takes it out of its jobs
        yield Problem(f"sweep_metric={config.sweep_metric} is read by sweeps only.", "add -m, or sweep_metric=null")


@rule("node-smaller", warns=True)
def node_smaller(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """At launch, the machine has fewer cores than `hardware.cpus` or less memory than `hardware.host_memory_gib`."""
    hardware, machine = config.hardware, facts.machine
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
