"""Resolves and validates a run, cheapest check first, before any weights load."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from runner.config.hardware import Machine
from runner.config.rules.base import Facts
from runner.config.schema import RunConfig
from runner.config.validate import validate
from runner.launch.machine import detect_machine
from runner.methods.online import OnlineMethod
from runner.models.memory import auto_pack_tokens
from runner.models.start import find_start
from runner.plugins import activated
from runner.runs.console import quiet_libraries
from runner.runs.paths import resolve_paths

if TYPE_CHECKING:
    from runner.data.prepare import PreparedData


@dataclass
class Checked:
    config: RunConfig  # with nothing left open
    facts: Facts
    warnings: list[str]
    data: "PreparedData | None" = None  # None when `plan` could not reach the model


def preflight(config: RunConfig, *, launching: bool) -> Checked:
    """With `launching`, the run has to work on this machine. Without, it is checked for the hardware it names."""
    validate(config)
    config = resolve_paths(config)
    start = find_start(config)
    if start.earlier and config.model.chat_template is None:
        config.model.chat_template = start.earlier.model.chat_template
    config.train.lr = config.learning_rate

    needs_machine = launching or not config.hardware.is_resolved or config.hardware.memory_gib is None
    machine = detect_machine() if needs_machine else Machine()
    config.hardware = config.hardware.resolved_on(machine)
    facts = Facts(machine=machine if launching else None)
    warnings = validate(config, facts)

    from runner.models.files import HubUnreachable, read_model_config

    try:
        model = read_model_config(start.base, start.revision)
    except HubUnreachable as error:
        if launching:
            raise
        return Checked(config, facts, [*warnings, f"{error} The model and the data were not checked."])
    facts = replace(facts, model=model)
    validate(config, facts)

    quiet_libraries()
    from runner.data.prepare import prepare
    from runner.data.tokenizer import load_tokenizer

    data = prepare(config, load_tokenizer(config.model))
    reserved = config.rl_method.reserved_tokens
    facts = replace(
        facts,
        longest_row=data.longest_row + reserved,
        longest_sequence=data.longest_sequence + reserved,
        eval_rows=len(data.eval),
    )
    warnings = validate(config, facts)
    if data.label_counts and (advice := config.rl_method.advice(*data.label_counts)):
        warnings.append(advice)
    if isinstance(config.rl_method, OnlineMethod):
        from runner.rollout.rewards import check_rewards

        with activated(config):
            check_rewards(config.rl_method.rewards, next(data.batches())[0].extras)
    if config.train.pack_tokens == "auto" and config.engine.name == "packed":
        memory_gib = memory_per_process_gib(config, machine, launching=launching)
        config.train.pack_tokens = auto_pack_tokens(config, model, memory_gib, data.longest_row + reserved)
    return Checked(config, facts, warnings, data)


def memory_per_process_gib(config: RunConfig, machine: Machine, *, launching: bool) -> float:
    hardware = config.hardware
    found = machine.gpu_memory_gib if hardware.device == "cuda" else machine.memory_gib / (hardware.processes or 1)
    if hardware.memory_gib is None:
        return found
    return min(hardware.memory_gib, found) if launching else hardware.memory_gib
