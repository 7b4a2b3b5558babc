"""Rules on what the hardware can do, and on whether this machine has it."""

from collections.abc import Iterator

from runner.config.rules.base import Facts, Problem, rule
from runner.config.schema import RunConfig


@rule("dtype-unsupported")
def dtype_unsupported(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`hardware.dtype` is not among those that the hardware runs, such as bf16 on `hardware=cpu`."""
    hardware = config.hardware
    available = hardware.dtypes
    if available and facts.machine and facts.machine.gpus and hardware.device == "cuda":
        available = [dtype for dtype in available if dtype in facts.machine.gpu_dtypes] or facts.machine.gpu_dtypes
    if available and hardware.compute_dtype not in available:
        yield Problem(
            f"hardware={hardware.name} does not run {hardware.compute_dtype}; it has {', '.join(available)}.",
            f"hardware.dtype={available[0]}",
        )


@rule("sharding-one-process")
def sharding_one_process(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A sharded `hardware.strategy` has one process to shard over."""
    hardware = config.hardware
    if hardware.strategy != "ddp" and hardware.processes is not None and hardware.world_size == 1:
        yield Problem(
            f"hardware.strategy={hardware.strategy} shards over processes, and hardware={hardware.name} has one.",
            "hardware.strategy=ddp, or hardware with several processes such as hardware=8xa100",
        )


@rule("gpu-on-cpu")
def gpu_on_cpu(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`hardware.gpu` names a GPU for a run on the CPU."""
    if config.hardware.gpu and config.hardware.device == "cpu":
        yield Problem(f"hardware.gpu={config.hardware.gpu} has no effect on a CPU.", "hardware.gpu=null")


@rule("hardware-missing")
def hardware_missing(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """At launch, the machine has fewer or other GPUs than the run asks for."""
    hardware, machine = config.hardware, facts.machine
    if machine is None or hardware.device != "cuda":
        return
    wanted = hardware.processes or 1
    matching = [name for name in machine.gpus[:wanted] if (hardware.gpu or "").lower() in name.lower()]
    if len(matching) < wanted:
        yield Problem(
            f"hardware={hardware.name} needs {wanted} x {hardware.gpu or 'GPU'} on this machine, which has {machine}.",
            "hardware=auto to use what is here; `python -m runner plan ...` to check the run from here; "
            "or `-m hydra/launcher=submitit_slurm` to submit it to a cluster",
        )
