"""Resolves and validates a run, cheapest check first, before any weights load."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from runner.config.hardware import Machine
from runner.config.rules.base import Facts
from runner.config.schema import ModelConfig, RunConfig
from runner.config.validate import validate
from runner.errors import Refusal
from runner.launch.machine import detect_machine
from runner.methods.online import OnlineMethod
from runner.models.start import find_start
from runner.plugins import activated
from runner.runs.console import quiet_libraries
from runner.runs.paths import resolve_paths

if TYPE_CHECKING:
    from runner.data.prepare import PreparedData
    from runner.launch.sizing import Memory


@dataclass
class Checked:
    config: RunConfig  # with nothing left open
    facts: Facts
    warnings: list[str]
    data: "PreparedData | None" = None  # None when `plan` could not reach the model or the data
    memory: "Memory | None" = None  # None when the model's sizes are not known


def preflight(config: RunConfig, *, launching: bool) -> Checked:
    """With `launching`, the run has to work on this machine. Without, it is checked for the hardware it names."""
    checked = examine(config, launching=launching)
    checked.warnings = validate(checked.config, checked.facts) + checked.warnings
    return checked


def examine(config: RunConfig, *, launching: bool) -> Checked:
    """`preflight` without the last round of rules, so that `plan` can show the estimate that they go by."""
    validate(config)
    config = resolve_paths(config)
    start = find_start(config)
    if start.earlier and config.model.chat_template is None:
        config.model.chat_template = start.earlier.model.chat_template
    config.train.lr = config.learning_rate

    needs_machine = launching or not config.hardware.is_resolved or config.hardware.memory_gib is None
    machine = detect_machine() if needs_machine else Machine()
    config.hardware = config.hardware.resolved_on(machine)
    checked = Checked(config, Facts(machine=machine if launching else None), [])
    validate(config, checked.facts)

    from runner.models.files import HubUnreachable, read_model_config

    quiet_libraries()
    try:
        checked.facts = replace(checked.facts, model=read_model_config(start.base, start.revision))
    except HubUnreachable as error:
        if launching:
            raise
        checked.warnings.append(f"{error} The model and the data were not checked.")
    else:
        validate(config, checked.facts)
        _read_data(checked, launching=launching)
    _check_rewards(checked)

    from runner.launch.sizing import available_gib, in_gib, size_run
    from runner.models.memory.estimate import GIB
    from runner.models.memory.workload import Workload

    available = available_gib(config, machine, launching=launching) * GIB
    workload, is_reachable = Workload.of(config, checked.data), checked.facts.model is not None
    checked.config, checked.memory = size_run(config, start, workload, available, is_reachable=is_reachable)
    if checked.memory:
        checked.facts = replace(checked.facts, memory_gib=in_gib(checked.memory), memory_fix=checked.memory.fix)
    return checked


def _read_data(checked: Checked, *, launching: bool) -> None:
    from runner.data.files import is_hub_id
    from runner.data.prepare import prepare
    from runner.data.tokenizer import load_tokenizer

    config = checked.config
    try:
        tokenizer = load_tokenizer(config.model)
    except Refusal as error:
        if launching or _has_tokenizer(config.model):
            raise
        checked.warnings.append(f"{error} The data was not checked.")
        return
    try:
        data = checked.data = prepare(config, tokenizer)
    except Refusal as error:
        sources = [*config.data.sources, *filter(None, [config.data.eval_source])]
        is_remote = any(is_hub_id(source.path) for source in sources)
        if launching or not (is_remote and _is_about_access(error)):
            raise
        checked.warnings.append(f"{str(error).splitlines()[0]} The data was not checked.")
        return
    reserved = config.rl_method.reserved_tokens
    checked.facts = replace(
        checked.facts,
        longest_row=data.longest_row + reserved,
        longest_sequence=data.longest_sequence + reserved,
        eval_rows=len(data.eval),
    )
    validate(config, checked.facts)
    if data.label_counts and (advice := config.rl_method.advice(*data.label_counts)):
        checked.warnings.append(advice)


def _has_tokenizer(model: ModelConfig) -> bool:
    from runner.data.tokenizer import load_tokenizer

    try:
        load_tokenizer(replace(model, chat_template=None))
    except Refusal:
        return False
    return True


def _is_about_access(error: Refusal) -> bool:
    """A data set that cannot be reached or found raises an OSError, and a wrong split or config does not."""
    return isinstance(error.__context__, OSError)


def _check_rewards(checked: Checked) -> None:
    from runner.rollout.rewards import check_rewards

    with activated(checked.config) as config:
        if isinstance(config.rl_method, OnlineMethod) and checked.data is not None:
            check_rewards(config.rl_method.rewards, next(checked.data.batches())[0].extras)
