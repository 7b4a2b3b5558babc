"""Rules on what the hardware can do, and on whether this machine has it."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

from runner.check.rules.base import rule
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.core.errors import did_you_mean
from runner.core.gpus import GPUS, find_gpu, is_named

# The GPUs before Turing left torch's wheels after this CUDA, and the newest need a later one.
OLD_WHEEL, NEW_WHEEL, OLD_UP_TO = "cu126", "cu130", (7, 0)


@rule("dtype-unsupported")
def dtype_unsupported(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`hardware.dtype` is not among those that the hardware runs, such as bf16 on `hardware=cpu`."""
    hardware = config.hardware
    available = hardware.dtypes
    if hardware.device != "cpu" and (gpu := find_gpu(hardware.gpu or "")):
        available = [dtype for dtype in available or gpu.dtypes if dtype in gpu.dtypes] or gpu.dtypes
        hardware = replace(hardware, dtypes=hardware.dtypes or available)
    if available and facts.machine and facts.machine.gpus and hardware.device == "cuda":
        available = [dtype for dtype in available if dtype in facts.machine.gpu_dtypes] or facts.machine.gpu_dtypes
    if available and hardware.compute_dtype not in available:
        named = f"hardware.gpu={hardware.gpu}" if hardware.gpu else f"hardware={hardware.name}"
        yield Problem(
            f"{named} does not run {hardware.compute_dtype}; it has {', '.join(available)}.",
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


@rule("unknown-gpu", warns=True)
def unknown_gpu(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A plan names a GPU whose memory is not known."""
    name = config.hardware.gpu
    if name and facts.machine is None and config.hardware.memory_gib is None and find_gpu(name) is None:
        known = [gpu.name for gpu in GPUS]
        yield Problem(
            f"hardware.gpu={name} is not a known GPU, so its memory and dtypes are taken from this machine."
            + did_you_mean(name, known),
            f"set hardware.memory_gib and hardware.dtypes, or name one of {', '.join(known)}",
        )


@rule("gpu-without-kernels")
def gpu_without_kernels(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """At launch, the installed torch was not compiled for one of the run's GPUs, such as a V100."""
    machine = facts.machine
    if machine is None or config.hardware.device != "cuda":
        return
    used = list(zip(machine.gpus, machine.gpu_capabilities, strict=False))[: config.hardware.processes]
    for name, capability in dict.fromkeys(used):
        if not machine.has_kernels_for(capability):
            release, wheel = version("torch").partition("+")[0], OLD_WHEEL if capability <= OLD_UP_TO else NEW_WHEEL
            yield Problem(
                f"The installed torch has no kernels for {name} (sm_{capability[0]}{capability[1]}). "
                f"It has {', '.join(machine.torch_architectures)}.",
                f"install the wheel torch=={release}+{wheel} from PyTorch's {wheel} index, "
                "or hide that GPU with CUDA_VISIBLE_DEVICES",
            )


@rule("hardware-missing")
def hardware_missing(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """At launch, the machine has fewer or other GPUs than the run asks for."""
    hardware, machine = config.hardware, facts.machine
    if machine is None or hardware.device != "cuda":
        return
    wanted = hardware.processes or 1
    matching = [name for name in machine.gpus[:wanted] if is_named(name, hardware.gpu or "")]
    if len(matching) < wanted:
        yield Problem(
            f"hardware={hardware.name} needs {wanted} x {hardware.gpu or 'GPU'} on this machine, which has {machine}.",
            "hardware=auto to use what is here; `python -m runner plan ...` to check the run from here; "
            "or `-m hydra/launcher=submitit_slurm` to submit it to a cluster",
        )
