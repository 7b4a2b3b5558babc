"""Resolves and validates a run, cheapest check first, before any weights load."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.check.init_from import check_init_from, inherit
from runner.check.model_files import ModelFiles
from runner.check.paths import resolve_paths
from runner.check.rules.training import can_shrink_packs
from runner.check.validate import validate
from runner.config.migrations import keep_former_values
from runner.config.rule import Facts
from runner.config.schema import RunConfig
from runner.config.sections.model import ModelConfig
from runner.core.console import quiet_libraries
from runner.core.errors import Refusal
from runner.core.machine import GIB, Machine, detect_machine
from runner.methods.online import OnlineMethod
from runner.models.base.spec import BaseModelSpec
from runner.models.start import find_start
from runner.runs.folder import RunFolder
from runner.specs.from_config import policy_spec, tokenizer_spec

if TYPE_CHECKING:
    from runner.check.memory.sizing import Memory
    from runner.data.prepare import PreparedData


@dataclass
class Checked:
    config: RunConfig  # with nothing left open
    facts: Facts
    warnings: list[str]
    data: "PreparedData | None" = None  # None when `plan` could not reach the model or the data
    memory: "Memory | None" = None  # None when the model's sizes are not known


def preflight(config: RunConfig, *, launching: bool, files: ModelFiles | None = None) -> Checked:
    """With `launching`, the run has to work on this machine. Without, it is checked for the hardware it names."""
    checked = examine(config, launching=launching, files=files)
    checked.warnings = validate(checked.config, checked.facts) + checked.warnings
    return checked


def examine(config: RunConfig, *, launching: bool, files: ModelFiles | None = None) -> Checked:
    """`preflight` without the last round of rules, so that `plan` can show the estimate that they go by."""
    validate(config)
    config = resolve_paths(config)
    if config.output_dir and (folder := RunFolder(Path(config.output_dir))).has_trained:
        with suppress(Refusal):  # claiming the folder says what is wrong with it
            keep_former_values(config, folder.read_config())
    inherit(config)
    check_init_from(config)
    start = find_start(policy_spec(config))
    config.train.lr = config.learning_rate
    if launching:
        _guard_against_fragmentation(config)

    needs_machine = launching or not config.hardware.is_resolved or config.hardware.memory_gib is None
    machine = detect_machine() if needs_machine else Machine()
    if config.hardware.processes is None and config.rollout.gpus:  # vLLM takes the last GPUs
        config.hardware.processes = max(len(machine.gpus) - config.rollout.gpus, 1)
    config.hardware = config.hardware.resolved_on(machine)
    if config.train.shrink_packs is None:
        config.train.shrink_packs = config.train.pack_tokens == "auto" and can_shrink_packs(config)
    checked = Checked(config, Facts(machine=machine if launching else None), [])
    validate(config, checked.facts)

    from runner.models.base.files import HubUnreachable

    files = files or ModelFiles()
    quiet_libraries()
    try:
        checked.facts = replace(checked.facts, model=files.config(start))
    except HubUnreachable as error:
        if launching:
            raise
        checked.warnings.append(f"{error} The model and the data were not checked.")
    else:
        validate(config, checked.facts)
        _read_data(checked, start, files, launching=launching)
    if isinstance(config.rl_method, OnlineMethod) and checked.data is not None:
        from runner.check.online import check_online, check_rewards

        try:
            check_rewards(config, checked.data)
        except HubUnreachable as error:
            if launching:
                raise
            checked.warnings.append(f"{error} The reward model was not checked.")
        check_online(config, checked.data)

    from runner.check.memory.sizing import available_gib, in_gib, size_run
    from runner.check.memory.workload import Workload

    available = available_gib(config, machine, launching=launching) * GIB
    workload, is_reachable = Workload.of(config, checked.data), checked.facts.model is not None
    checked.config, checked.memory = size_run(
        config, start, files, workload, available, checked.warnings, is_reachable=is_reachable
    )
    if checked.memory:
        checked.facts = replace(
            checked.facts,
            memory_gib=in_gib(checked.memory),
            memory_fix=checked.memory.fix,
            has_unknown_experts=checked.memory.shape.has_unknown_experts,
        )
    return checked


def _guard_against_fragmentation(config: RunConfig) -> None:
    """Packs of ever new lengths would splinter CUDA's allocator. It reads this once, so before any call to CUDA."""
    shares_memory = config.engine.vllm.mode == "colocate"  # vLLM's own pool refuses the setting
    if config.hardware.device != "cpu" and not shares_memory and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def _read_data(checked: Checked, start: BaseModelSpec, files: ModelFiles, *, launching: bool) -> None:
    from runner.check.batch_size import with_batch_tokens
    from runner.data.prepare import prepare
    from runner.data.readers.paths import is_hub_id
    from runner.data.retain import check_retain_file
    from runner.models.vocabulary.tokens import check_ids

    config = checked.config
    try:
        tokenizer = files.tokenizer(config.model)
    except Refusal as error:
        if launching or _has_tokenizer(config.model):
            raise
        checked.warnings.append(f"{error} The data was not checked.")
        return
    try:
        data = checked.data = prepare(config, tokenizer)
        if config.train.batch_tokens:
            data = checked.data = with_batch_tokens(config, tokenizer, data)
    except Refusal as error:
        sources = [*config.data.sources, *filter(None, [config.data.eval_source])]
        is_remote = any(is_hub_id(source.path) for source in sources)
        if launching or not (is_remote and _is_about_access(error)):
            raise
        checked.warnings.append(f"{str(error).splitlines()[0]} The data was not checked.")
        return
    if config.retain.path:
        check_retain_file(config, tokenizer)
    check_ids(policy_spec(config), start, tokenizer, data, (checked.facts.model or {}).get("vocab_size"))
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
    from runner.rendering.tokenizer import stored_tokenizer

    try:
        stored_tokenizer(tokenizer_spec(model))
    except Refusal:
        return False
    return True


def _is_about_access(error: Refusal) -> bool:
    """A data set that cannot be reached or found raises an OSError, and a wrong split or config does not."""
    return isinstance(error.__context__, OSError)
