"""Rules on the hardware, its memory and kernels, and on what a run or a sweep asks of its node."""

import math
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

from runner.check.rules.base import Fact, rule
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.config.sections.hardware import KERNELS, HardwareConfig
from runner.config.storage import changed_keys
from runner.core.errors import did_you_mean, program
from runner.core.machine import GPUS, find_gpu, gpu_name_matches

# The GPUs before Turing left torch's wheels after this CUDA, and the newest need a later one.
OLD_WHEEL = "cu126"
NEW_WHEEL = "cu130"
OLD_UP_TO = (7, 0)  # the last compute capability that needs the old wheel

FALLBACK_MEMORY_FIX = "a smaller model, or hardware with more memory"

# The system keeps some of a machine's memory for itself.
USABLE_SHARE = 0.9


@rule("dtype-unsupported")
def dtype_unsupported(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The hardware does not support `hardware.dtype`, such as bf16 with `hardware=cpu`."""
    if not config.hardware.dtypes:  # only a named GPU can tell so far
        yield from _check_dtype(config.hardware, _dtypes_by_config(config.hardware))


@rule("dtype-unsupported", needs=Fact.DTYPES)
def dtype_unlisted(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The dtype is not among `hardware.dtypes`, or the named GPU does not run it."""
    if config.hardware.dtypes:
        yield from _check_dtype(config.hardware, _dtypes_by_config(config.hardware))


@rule("dtype-unsupported", needs=Fact.MACHINE)
def dtype_unsupported_here(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The config allows the dtype, and this machine's GPUs do not run it."""
    hardware = config.hardware
    machine = facts.machine
    allowed = _dtypes_by_config(hardware)
    if machine is None or not machine.gpus or hardware.device != "cuda":
        return
    if _compute_dtype(hardware) in allowed:
        yield from _check_dtype(hardware, _common_dtypes(allowed, machine.gpu_dtypes))


def _dtypes_by_config(hardware: HardwareConfig) -> list[str]:
    """Return the dtypes that the config lists and its named GPU runs. Empty if it has neither a list nor a GPU."""
    listed = hardware.dtypes or []
    gpu = find_gpu(hardware.gpu or "")
    if gpu is None or hardware.device == "cpu":
        return listed
    return _common_dtypes(listed, gpu.dtypes)


def _common_dtypes(wanted: list[str], supported: list[str]) -> list[str]:
    """Return the `wanted` dtypes that are `supported`, or all the supported ones if there is no overlap."""
    common = [dtype for dtype in wanted if dtype in supported]
    if common:
        return common
    return supported


def _compute_dtype(hardware: HardwareConfig) -> str:
    """Return the run's compute dtype, taking the named GPU's dtypes if `hardware.dtypes` is not yet resolved."""
    if not hardware.dtypes:
        hardware = replace(hardware, dtypes=_dtypes_by_config(hardware))
    return hardware.compute_dtype


def _check_dtype(hardware: HardwareConfig, available: list[str]) -> Iterator[Problem]:
    """Yield a problem if the available dtypes are known, and the run's is not one of them."""
    dtype = _compute_dtype(hardware)
    if not available or dtype in available:
        return
    named = f"hardware={hardware.name}"
    if hardware.gpu:
        named = f"hardware.gpu={hardware.gpu}"
    yield Problem(f"{named} does not run {dtype}; it has {', '.join(available)}.", f"hardware.dtype={available[0]}")


@rule("sharding-one-process", needs=Fact.PROCESSES)
def sharding_one_process(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`hardware.strategy` shards the model, but the run has only one process."""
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


@rule("unknown-gpu", needs=Fact.MACHINE, warns=True)
def unknown_gpu(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`plan` is given a `hardware.gpu` whose memory size Espalier does not know."""
    name = config.hardware.gpu
    if name and facts.machine is None and config.hardware.memory_gib is None and find_gpu(name) is None:
        known = [gpu.name for gpu in GPUS]
        yield Problem(
            f"hardware.gpu={name} is not a known GPU, so its memory and dtypes are taken from this machine."
            + did_you_mean(name, known),
            f"set hardware.memory_gib and hardware.dtypes, or name one of {', '.join(known)}",
        )


@rule("gpu-without-kernels", needs=Fact.MACHINE)
def gpu_without_kernels(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """At launch, the installed torch was not compiled for one of the run's GPUs, such as a V100."""
    machine = facts.machine
    if machine is None or config.hardware.device != "cuda":
        return
    used = list(zip(machine.gpus, machine.gpu_capabilities, strict=False))[: config.hardware.processes]
    for name, capability in dict.fromkeys(used):
        if not machine.has_kernels_for(capability):
            release = version("torch").partition("+")[0]
            wheel = NEW_WHEEL
            if capability <= OLD_UP_TO:
                wheel = OLD_WHEEL
            yield Problem(
                f"The installed torch has no kernels for {name} (sm_{capability[0]}{capability[1]}). "
                f"It has {', '.join(machine.torch_architectures)}.",
                f"install the wheel torch=={release}+{wheel} from PyTorch's {wheel} index, "
                "or hide that GPU with CUDA_VISIBLE_DEVICES",
            )


@rule("hardware-missing", needs=Fact.MACHINE)
def hardware_missing(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """At launch, the machine has too few GPUs, or GPUs of another type than the run asks for."""
    hardware = config.hardware
    machine = facts.machine
    if machine is None or hardware.device != "cuda":
        return
    wanted = hardware.processes or 1
    matching = [name for name in machine.gpus[:wanted] if gpu_name_matches(name, hardware.gpu or "")]
    if len(matching) < wanted:
        yield Problem(
            f"hardware={hardware.name} needs {wanted} x {hardware.gpu or 'GPU'} on this machine, which has {machine}.",
            f"hardware=auto to use what is here; `{program()} plan ...` to check the run from here; "
            "or `-m hydra/launcher=submitit_slurm` to submit it to a cluster",
        )


@rule("kernels-need-packed-engine")
def kernels_need_packed_engine(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A `kernels` key is `on` with `engine=trl`. Only the packed engine runs the kernels."""
    demanded = [key for key in ("all", *KERNELS) if getattr(config.kernels, key) == "on"]
    if demanded and config.engine.name == "trl":
        yield Problem(
            f"kernels.{demanded[0]} is on, but only the packed engine runs the kernels.",
            "engine=packed, or " + " ".join(f"kernels.{key}=auto" for key in demanded),
        )


@rule("fused-lora-needs-lora")
def fused_lora_needs_lora(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`kernels.lora=on` is set, but the adapter is not plain LoRA without dropout on an unquantized or 4-bit model."""
    adapter = config.adapter
    if config.kernels.mode("lora") != "on":
        return
    if not adapter.is_plain_lora:
        yield Problem(
            "kernels.lora is on, but it covers only plain LoRA on a dense or 4-bit base.",
            "kernels.lora=off, or adapter=lora",
        )
    elif adapter.dropout:
        yield Problem(
            "kernels.lora is on, but adapter dropout gives each projection its own input.",
            "kernels.lora=off, or adapter.dropout=0",
        )


def _describe_available(config: RunConfig, available: float) -> str:
    """Return the clause that says how many GiB the hardware has."""
    holder = "process"
    if config.hardware.device == "cuda":
        holder = "GPU"
    return f"hardware={config.hardware.name} has {available:.1f} GiB for each {holder}"


@rule("out-of-memory", needs=Fact.MEMORY)
def out_of_memory(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Even the lowest estimate of the run's memory exceeds the hardware's, and `skip_memory_check` is not set."""
    least, estimate, available = facts.memory_gib or (0, 0, 0)
    if 0 < available < least and not config.skip_memory_check:
        yield Problem(
            f"The run needs about {estimate:.1f} GiB, and {least:.1f} at the least; "
            f"{_describe_available(config, available)}.",
            f"{facts.memory_fix or FALLBACK_MEMORY_FIX}; or skip_memory_check=true to try anyway",
        )


@rule("tight-memory", needs=Fact.MEMORY, warns=True)
def tight_memory(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The run's estimated memory exceeds the hardware's, so the run may not fit."""
    least, estimate, available = facts.memory_gib or (0, 0, 0)
    if 0 < available < estimate and (least <= available or config.skip_memory_check):
        yield Problem(
            f"The run may not fit. It needs about {estimate:.1f} GiB, and {_describe_available(config, available)}.",
            facts.memory_fix or FALLBACK_MEMORY_FIX,
        )


def _host_memory_problem(config: RunConfig, facts: Facts, opening: str, other_fix: str = "") -> Problem:
    """Return the problem of a node that has too little host memory, whose reason starts with `opening`."""
    least, estimate, available = facts.host_memory_gib or (0, 0, 0)
    requested = config.hardware.host_memory_gib
    limit = f"this machine gives it {available:.0f} GiB"
    if available == requested:
        limit = f"hardware={config.hardware.name} asks for {requested} GiB"
    fix = f"a node with more memory and hardware.host_memory_gib={math.ceil(estimate)}, or a smaller model"
    return Problem(
        f"{opening} about {estimate:.1f} GiB of host memory on a node, and {least:.1f} at the least; {limit}.",
        (facts.memory_fix or fix) + other_fix,
    )


@rule("out-of-host-memory", needs=Fact.MEMORY)
def out_of_host_memory(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A GPU run needs more host memory to load, offload or save its model than `hardware.host_memory_gib` or
    this machine provides.
    """
    least, _, available = facts.host_memory_gib or (0, 0, 0)
    if available < least and not config.skip_memory_check:
        yield _host_memory_problem(config, facts, "The run needs", "; or skip_memory_check=true to try anyway")


@rule("tight-host-memory", needs=Fact.MEMORY, warns=True)
def tight_host_memory(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A GPU run's estimated host memory exceeds `hardware.host_memory_gib` or this machine's memory."""
    least, estimate, available = facts.host_memory_gib or (0, 0, 0)
    if available < estimate and (least <= available or config.skip_memory_check):
        yield _host_memory_problem(config, facts, "The run may not fit. It needs")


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
        yield Problem(f"race.{name} is read by races only.", f"write `{program()} race`, or remove it")


@rule("race-budget")
def race_budget(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`race.budget` is not a duration, such as `2h` or `90s`."""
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
