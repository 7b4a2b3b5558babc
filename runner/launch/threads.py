"""How many CPU threads each of a run's processes gets."""

from collections.abc import Iterator
from contextlib import contextmanager

from runner.core import machine
from runner.specs.training import HardwareSpec


def threads_per_process(hardware: HardwareSpec) -> int:
    """Return a process's share of the CPUs that the run may use, and at least 1."""
    return max(min(machine.usable_cpus(), hardware.cpus or machine.usable_cpus()) // hardware.processes, 1)


@contextmanager
def limited_threads(hardware: HardwareSpec) -> Iterator[None]:
    """Limit torch's threads to `hardware.cpus` within the block, in a process that started without the limit."""
    import torch

    before = torch.get_num_threads()
    if hardware.cpus is None or before <= threads_per_process(hardware):
        yield
        return
    torch.set_num_threads(threads_per_process(hardware))
    try:
        yield
    finally:
        torch.set_num_threads(before)
