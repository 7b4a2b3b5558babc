"""Decides everything that a config leaves open, and checks that the run can work, before any weights load."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.check.allocator import allocator_environment
from runner.check.init_from import check_init_from, inherit_settings
from runner.check.model_files import ModelFiles
from runner.check.paths import default_output_dir, resolve_paths
from runner.check.resolution import RefusedAfterEstimate, Resolution
from runner.check.rules.base import Fact
from runner.check.rules.training import shrinks_packs_by_default
from runner.check.validate import ALL_FACTS, Validator
from runner.config.migrations import keep_former_values
from runner.config.rule import Facts
from runner.config.schema import RunConfig
from runner.config.sections.hardware import HardwareConfig
from runner.core.console import quiet_libraries
from runner.core.environment import set_variables
from runner.core.errors import Refusal
from runner.core.machine import GIB, Machine, detect_machine
from runner.engines.schedule import overlap_warning
from runner.engines.steps import count_steps
from runner.methods.online import OnlineMethod
from runner.models.base.files import HubUnreachable
from runner.models.start import find_start
from runner.runs.folder import RunFolder
from runner.specs.from_config import policy_spec, resolved_run

if TYPE_CHECKING:
    from runner.check.memory.sizing import Memory
    from runner.data.base import PreparedData


def resolve(given: RunConfig, *, launching: bool, files: ModelFiles | None = None) -> Resolution:
    """Return the frozen run that `given` asks for, or raise a Refusal. `given` is left as it is.

    The cheapest steps come first, and each is followed by the rules that were waiting for what it found.

    With `launching`, the run has to work on this machine. Without, it is checked for the hardware that it names, and
    what cannot be reached from here is left unchecked. `files` is shared by the jobs of a sweep.
    """
    files = files or ModelFiles()
    warnings: list[str] = []

    # Paths, the keys that a stored run keeps, those that init_from decides, and the learning rate. No torch so far.
    config = resolve_paths(given)
    _keep_stored_values(config)
    inherit_settings(config)
    rules = Validator(config)
    rules.check(config, Facts(), _facts_set_by_user(config))
    check_init_from(config)
    start = find_start(policy_spec(config))
    config.train.lr = config.learning_rate

    # The hardware.
    machine = _inspect_machine(config, launching=launching)
    config.hardware = _resolve_hardware(machine, config)
    if config.train.shrink_packs is None:
        config.train.shrink_packs = shrinks_packs_by_default(config)
    facts = Facts()
    if launching:
        facts = Facts(machine=machine)
    rules.check(config, facts, Fact.MACHINE | Fact.DEVICE | Fact.PROCESSES | Fact.DTYPES)

    # The model's config.json.
    quiet_libraries()
    try:
        facts = replace(facts, model=files.config(start))
    except HubUnreachable as error:
        if launching:
            raise
        warnings.append(f"{error} The model and the data were not checked.")
    else:
        rules.check(config, facts, Fact.MODEL)

    # The data, and the batch size that holds train.batch_tokens.
    data = None
    if facts.model is not None:
        from runner.check.data import batch_size_for, check_data, read_data, with_image_facts

        data = read_data(config, files, warnings, launching=launching)
        if data is not None and config.train.batch_tokens:
            config.train.batch_size = batch_size_for(config.train.batch_tokens, data)
            data = read_data(config, files, warnings, launching=launching)  # in steps of the new size
        if data is not None:
            facts = _with_data(facts, data, config.rl_method.reserved_tokens)
            facts = with_image_facts(facts, config, start, data)
            check_data(config, start, files, data, facts)
            rules.check(config, facts, Fact.DATA | Fact.BATCH_SIZE)
            _check_method(config, data, warnings, launching=launching)

    # The pack size, the held tokens and the recomputed layers, each within the memory that those before it leave.
    from runner.check.memory.host import find_host_limit
    from runner.check.memory.sizing import available_gib, size_run

    available = available_gib(config, machine, launching=launching) * GIB
    host_limit = find_host_limit(config, machine, launching=launching)
    config, memory = size_run(
        config, start, files, data, available, warnings, is_reachable=facts.model is not None, host_limit=host_limit
    )
    if memory is not None:
        facts = _with_memory(facts, memory)
    try:
        rules.check(config, facts, ALL_FACTS)  # also those whose facts could not be had
    except Refusal as refusal:
        refused = Resolution(run=resolved_run(config), facts=facts, warnings=warnings, data=data, memory=memory)
        raise RefusedAfterEstimate(str(refusal), refused) from None

    # The output folder. It is named last, so that the name is still free when the launcher creates it.
    if not given.output_dir:
        config.output_dir = str(Path(default_output_dir(given)).resolve())

    run = resolved_run(config)
    warnings = rules.warnings + warnings
    if data is not None and (overlap := overlap_warning(run.optimizer.schedule, count_steps(run.steps, data))):
        warnings.append(overlap)
    return Resolution(run=run, facts=facts, warnings=warnings, data=data, memory=memory)


def _keep_stored_values(config: RunConfig) -> None:
    """If the config resumes a run, set in place the former defaults that the run was started with."""
    if not config.output_dir:
        return
    folder = RunFolder(Path(config.output_dir))
    if folder.has_trained:
        with suppress(Refusal):  # claiming the folder says what is wrong with it
            keep_former_values(config, folder.read_config())


def _facts_set_by_user(config: RunConfig) -> Fact:
    """Return the `Fact` flags that the config already fixes, so that their rules can run before torch is imported."""
    known = Fact.NONE
    if config.hardware.device != "auto":
        known |= Fact.DEVICE
    if config.hardware.processes is not None:
        known |= Fact.PROCESSES
    if config.hardware.dtypes is not None:
        known |= Fact.DTYPES
    if not config.train.batch_tokens:
        known |= Fact.BATCH_SIZE
    return known


def _inspect_machine(config: RunConfig, *, launching: bool) -> Machine:
    """Detect this machine, or return an empty `Machine` for a plan whose hardware is fully specified.

    For a launch, this first configures CUDA's allocator.
    """
    if launching:
        set_variables(allocator_environment(config))
    elif config.hardware.is_resolved and config.hardware.memory_gib is not None:
        return Machine()
    return detect_machine()


def _resolve_hardware(machine: Machine, config: RunConfig) -> HardwareConfig:
    """Return the `hardware` section with its device, processes and dtypes filled in."""
    hardware = config.hardware
    if hardware.processes is None and config.rollout.gpus:  # vLLM takes the last GPUs
        hardware = replace(hardware, processes=max(len(machine.gpus) - config.rollout.gpus, 1))
    return hardware.resolved_on(machine)


def _with_data(facts: Facts, data: "PreparedData", reserved_tokens: int) -> Facts:
    """Return a copy of `facts` with the data's lengths added. `reserved_tokens` is what sampling may add to a row."""
    return replace(
        facts,
        longest_row=data.longest_row + reserved_tokens,
        longest_sequence=data.longest_sequence + reserved_tokens,
        eval_rows=len(data.eval),
    )


def _check_method(config: RunConfig, data: "PreparedData", warnings: list[str], *, launching: bool) -> None:
    """Add the method's advice on the labels to `warnings`, and refuse rewards, tools or a teacher that cannot work."""
    if data.label_counts:
        advice = config.rl_method.advice(*data.label_counts)
        if advice:
            warnings.append(advice)
    if not isinstance(config.rl_method, OnlineMethod):
        return
    from runner.check.online import check_rewards, check_teacher_and_tools

    try:
        check_rewards(config, data)
    except HubUnreachable as error:
        if launching:
            raise
        warnings.append(f"{error} The reward model was not checked.")
    check_teacher_and_tools(config, data)


def _with_memory(facts: Facts, memory: "Memory") -> Facts:
    """Return a copy of `facts` with the memory estimates, their fix, and what the model's sizes show."""
    if memory.host is not None:
        host = (memory.host.least / GIB, memory.host.total / GIB, memory.host_limit.available / GIB)
        facts = replace(facts, host_memory_gib=host)
    if facts.has_images:
        facts = replace(facts, has_tower=memory.tower is not None)
    return replace(
        facts,
        memory_gib=(memory.estimate.least / GIB, memory.estimate.total / GIB, memory.available / GIB),
        memory_fix=memory.fix,
        has_unknown_experts=memory.shape.has_unknown_experts,
    )
