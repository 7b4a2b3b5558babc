"""Rules on whether a run fits in memory."""

from collections.abc import Iterator

from runner.check.rules.base import Fact, rule
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig

LARGER = "a smaller model, or hardware with more memory"


def _has(config: RunConfig, available: float) -> str:
    each = "each GPU" if config.hardware.device == "cuda" else "each process"
    return f"hardware={config.hardware.name} has {available:.1f} GiB for {each}"


@rule("out-of-memory", needs=Fact.MEMORY)
def out_of_memory(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """What the run is certain to need is more than its hardware has, and `skip_memory_check` is not set."""
    least, estimate, available = facts.memory_gib or (0, 0, 0)
    if 0 < available < least and not config.skip_memory_check:
        yield Problem(
            f"The run needs about {estimate:.1f} GiB, and {least:.1f} at the least; {_has(config, available)}.",
            f"{facts.memory_fix or LARGER}; or skip_memory_check=true to try anyway",
        )


@rule("tight-memory", needs=Fact.MEMORY, warns=True)
def tight_memory(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The estimate of the run's memory is more than its hardware has."""
    least, estimate, available = facts.memory_gib or (0, 0, 0)
    if 0 < available < estimate and (least <= available or config.skip_memory_check):
        yield Problem(
            f"The run may not fit. It needs about {estimate:.1f} GiB, and {_has(config, available)}.",
            facts.memory_fix or LARGER,
        )
