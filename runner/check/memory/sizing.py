"""Fits a run to its hardware's memory: chooses the sizes that are `auto`, and finds a fix if it does not fit."""

import copy
import itertools
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from runner.check.memory.estimate import MemoryEstimate, estimate
from runner.check.memory.host import NO_HOST_LIMIT, HostEstimate, HostLimit, estimate_host
from runner.check.memory.layers import bytes_per_value
from runner.check.memory.loading import including_loading
from runner.check.memory.workload import PassSize, Workload, expected_detached_pass
from runner.check.model_files import ModelFiles
from runner.check.validate import validate
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.machine import Machine
from runner.engines.trl.rounds import local_batch_size
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.models.base.files import HubUnreachable
from runner.models.base.spec import BaseModelSpec
from runner.models.shape import ModelShape, UnknownShape, preset_shape
from runner.models.start import saved_model_spec
from runner.rewards.classifier import Classifier
from runner.rewards.registry import RewardRegistry
from runner.rewards.reward_model import PackedRewardModel
from runner.scoring.teacher import open_teacher
from runner.specs.from_config import micro_batch_spec, policy_spec

# A CPU gains nothing from long packs; a GPU needs them to keep busy.
PREFERRED_PACK_TOKENS = {"cpu": 1024, "cuda": 16384}
# A GPU is still busy with packs of this size, so they shrink to it before a layer is recomputed.
SMALLEST_BUSY_PACK_TOKENS = 4096
# How much of the memory `auto` may plan to fill. Other programs share a CPU's.
AUTO_SHARE = {"cpu": 0.6, "cuda": 0.9}
# And how much to fill with activations that could be computed again. A miss here would end a run that had room.
SPARE_SHARE = {"cpu": 0.5, "cuda": 0.8}
SHORTEST_MAX_LENGTH = 256


@dataclass(frozen=True)
class Memory:
    """A run's memory estimate, beside what its hardware has."""

    estimate: MemoryEstimate
    available: float  # bytes for one process; 0: not known
    fix: str | None  # where it does not fit, there or on the host: the cheapest overrides with which it would
    shape: ModelShape
    host: HostEstimate | None  # of a GPU run
    host_limit: HostLimit


def available_gib(config: RunConfig, machine: Machine, *, launching: bool) -> float:
    """Return the GiB available to one process. A plan trusts the config; a launch is capped by the machine."""
    hardware = config.hardware
    host = machine.memory_gib
    if not launching and hardware.host_memory_gib:
        host = hardware.host_memory_gib
    if hardware.device == "cuda":
        found = machine.gpu_memory_gib
    else:
        found = host / (hardware.processes or 1)

    if hardware.memory_gib is None:
        return found
    if launching:
        return min(hardware.memory_gib, found)
    return hardware.memory_gib


def size_run(
    config: RunConfig,
    start: BaseModelSpec,
    files: ModelFiles,
    workload: Workload,
    available: float,
    warnings: list[str],
    *,
    is_reachable: bool,
    host_limit: HostLimit,
) -> tuple[RunConfig, Memory | None]:
    """Return the config with its pack size, held tokens and recomputed layers chosen, and its memory estimate.

    The estimate is None if the model's sizes are not known. Reasons for that are appended to `warnings`.
    """
    if is_reachable:
        shape = _find_shape(start, config, files, warnings)
    else:
        shape = preset_shape(start.path)
    if shape is None:
        if config.train.pack_tokens == "auto" and config.engine.name == "packed":
            config = config.with_train(pack_tokens=default_pack_tokens(config, workload))
        return config, None

    sizer = Sizer(shape, workload, available, _other_model_bytes(config, files, available, warnings), host_limit)
    resolved = sizer.resolve_sizes(config)
    peak = sizer.estimate(resolved)
    host = estimate_host(config, shape, workload)
    if 0 < available < peak.total or sizer.exceeds_machine(config):
        changes = sizer.cheapest_fix(config)
    else:
        changes = sizer.host_request(config)
    fix = None
    if changes:
        fix = " ".join(map(str, changes))
    return resolved, Memory(peak, available, fix, shape, host, host_limit)


def _find_shape(start: BaseModelSpec, config: RunConfig, files: ModelFiles, warnings: list[str]) -> ModelShape | None:
    """Return a model's sizes, from its files or a preset. If neither has them, add to `warnings` and return None."""
    try:
        return files.shape(start, config.model.trust_remote_code)
    except UnknownShape as error:
        shape = preset_shape(start.path)
        if shape is None:  # a teacher may be out of reach, as the policy may
            warnings.append(str(error))
        return shape


def _other_model_bytes(config: RunConfig, files: ModelFiles, available: float, warnings: list[str]) -> float:
    """Return the bytes of what shares the device with the policy: vLLM, reward models and a teacher."""
    method = config.rl_method
    if not isinstance(method, OnlineMethod):
        return 0
    total = 0.0
    vllm = config.engine.vllm
    if vllm.mode == "colocate" and not vllm.sleep_mode:
        total = vllm.gpu_memory_utilization * available

    models = []  # each with whether it has a scalar head
    for scorer in _reward_models(config, method):
        if isinstance(scorer, Classifier):
            total += scorer.parameters * bytes_per_value(config)
        else:
            models.append((saved_model_spec(scorer.saved), True))
    if isinstance(method, Distill) and method.teacher:
        models.append((open_teacher(method, policy_spec(config)).files(), False))
    for model, scalar_head in models:
        shape = _find_shape(model, config, files, warnings)
        if shape:
            total += shape.weight_bytes(model.quantization, bytes_per_value(config), scalar_head)
    return total


def _reward_models(config: RunConfig, method: OnlineMethod) -> list[PackedRewardModel | Classifier]:
    """Return the reward models among the method's rewards, without loading their weights."""
    try:
        return RewardRegistry().open_scorers(method.rewards, config.model.trust_remote_code)
    except HubUnreachable:  # the check of the rewards reports it
        return []


def default_pack_tokens(config: RunConfig, workload: Workload) -> int:
    """Return the pack size for a run whose memory cannot be estimated."""
    return max(workload.smallest_pack(config), PREFERRED_PACK_TOKENS[config.hardware.device])


def _is_free_to_recompute(config: RunConfig) -> bool:
    """True if the number of layers that checkpointing recomputes is still to be chosen."""
    return config.train.recomputed_layers == "auto" and config.chooses_recomputed_layers


@dataclass(frozen=True)
class Change:
    """One override that saves memory, with a rank of how much it costs the user."""

    key: str
    value: Any
    cost: int  # below 16 it costs time only; from there it changes what is learned

    def __str__(self) -> str:
        """Format the change as a command-line override."""
        return f"{self.key.removesuffix('.name')}={str(self.value).lower()}"


@dataclass(frozen=True)
class Sizer:
    """Chooses the sizes that are `auto`, and finds the cheapest overrides with which a run would fit."""

    shape: ModelShape
    workload: Workload
    available: float  # bytes for one process; 0: not known
    other_models: float = 0  # bytes of the reward models, the teacher and vLLM on the same device
    host_limit: HostLimit = NO_HOST_LIMIT

    def resolve_sizes(self, config: RunConfig) -> RunConfig:
        """Return the config with its `auto` pack size, recomputed layers and held tokens chosen, in that order.

        Each gets the memory that the earlier ones leave.
        """
        if config.train.pack_tokens == "auto" and config.engine.name == "packed":
            config = config.with_train(pack_tokens=self._auto_pack_tokens(config))
        if _is_free_to_recompute(config):
            config = config.with_train(recomputed_layers=self._auto_recomputed_layers(config))
        if config.train.held_tokens == "auto" and config.holds_packs:
            config = config.with_train(held_tokens=self._auto_held_tokens(config))
        return config

    def estimate(self, config: RunConfig) -> MemoryEstimate:
        """Resolve the config's `auto` sizes, and return its memory estimate."""
        config = self.resolve_sizes(config)
        largest = self.workload.largest_pass(config, expected_detached_pass(config, self.shape))
        training = estimate(config, self.shape, self.workload, largest, self.other_models)
        return including_loading(training, config, self.shape, self.other_models)

    def exceeds_machine(self, config: RunConfig) -> bool:
        """True if a GPU run needs more host memory than this machine has."""
        host = estimate_host(config, self.shape, self.workload)
        return host is not None and host.total > self.host_limit.present

    def host_request(self, config: RunConfig) -> list[Change]:
        """Return the change that asks for the host memory which the run needs, or none if it asks for enough."""
        host = estimate_host(config, self.shape, self.workload)
        if host is None or host.total <= self.host_limit.requested:
            return []
        return [Change("hardware.host_memory_gib", host.request_gib, 0)]

    def _auto_pack_tokens(self, config: RunConfig) -> int:
        """Return the preferred pack size, or the largest that fits, and at least the longest row.

        Only a list of answers may be longer than the pack, and only if it does not fit, since its parts run twice.
        """
        device = config.hardware.device
        workload = self.workload
        preferred = PREFERRED_PACK_TOKENS[device] * config.hardware.context_parallel
        if not self.available:
            return default_pack_tokens(config, workload)

        def total(tokens: int) -> float:
            """Return the peak bytes with packs of this size."""
            return estimate(config, self.shape, workload, PassSize(tokens, 0), self.other_models).total

        # The estimate is linear in the tokens, but for the parts that take turns.
        step_tokens = workload.step_tokens(config)
        fitting = bisect_right(
            range(1, max(preferred, step_tokens) + 1), AUTO_SHARE[device] * self.available, key=total
        )
        if config.rl_method.has_statistic:  # one pack a step spares KTO a second pass over its prompts
            whole_step = workload.largest_pass(config.with_train(pack_tokens=step_tokens)).tokens
            would_recompute = config.holds_packs and self._would_recompute(config, whole_step)
            if whole_step <= fitting and not would_recompute:
                return max(workload.longest_row, min(max(step_tokens, preferred), fitting))
        tokens = min(preferred, fitting)
        if device == "cuda" and tokens:  # FlexAttention pads to a power of two
            tokens = 1 << (tokens.bit_length() - 1)
        if config.hardware.strategy == "ddp":  # a sharded model's weights or gradients would travel for each pack
            smallest = SMALLEST_BUSY_PACK_TOKENS * config.hardware.context_parallel
            while tokens // 2 >= smallest and self._would_recompute(config, min(tokens, step_tokens)):
                tokens //= 2
        return max(workload.smallest_pack(config), min(workload.longest_row, fitting), tokens)

    def _would_recompute(self, config: RunConfig, tokens: int) -> bool:
        """True if `recomputed_layers=auto` would have to recompute a layer in a pass of this many tokens."""
        return _is_free_to_recompute(config) and not self._has_room(config.with_train(recomputed_layers=0), tokens)

    def _has_room(self, config: RunConfig, tokens: int) -> bool:
        """True if a pass of this many tokens stays within `SPARE_SHARE` of the available memory."""
        total = estimate(config, self.shape, self.workload, PassSize(tokens, 0), self.other_models).total
        return total <= SPARE_SHARE[config.hardware.device] * self.available

    def _fitting_tokens(self, config: RunConfig) -> int:
        """Return the most tokens of a step whose activations leave memory to spare."""
        sizes = range(1, self.workload.step_tokens(config) + 1)
        return bisect_right(sizes, False, key=lambda tokens: not self._has_room(config, tokens))

    def _auto_held_tokens(self, config: RunConfig) -> int:
        """Return the most tokens whose autograd graphs fit while KTO's KL is computed, or 0 if one pack or fewer."""
        fitting = self._fitting_tokens(config)
        pack_tokens = int(config.train.pack_tokens)
        if fitting > pack_tokens:
            return fitting
        if expected_detached_pass(config, self.shape) and pack_tokens < self.workload.step_tokens(config):
            return pack_tokens  # the memory of one pack holds the trained tokens of several
        return 0

    def _auto_recomputed_layers(self, config: RunConfig) -> int | str:
        """Return the number of recomputed layers that leaves memory to spare for the least arithmetic, or "all"."""
        held = 0
        if config.holds_packs and isinstance(config.train.held_tokens, int):
            held = config.train.held_tokens
        tokens = min(max(int(config.train.pack_tokens), held), self.workload.step_tokens(config))
        count = self._fewest_recomputed_layers(config, tokens)

        if config.holds_packs and config.train.held_tokens == "auto":
            # More recomputed layers make room to hold more of KTO's step, which spares its prompts a second pass.
            # Each further layer makes more room than the one before, so the best number is at one of the two ends.
            unlimited = config.with_train(held_tokens=self.workload.step_tokens(config))
            whole_step = self.workload.largest_pass(unlimited, expected_detached_pass(config, self.shape)).tokens
            to_hold_all = max(self._fewest_recomputed_layers(config, whole_step), count)
            count = min(count, to_hold_all, key=lambda layers: self._repeated_share(config, layers, whole_step))
        if count == self.shape.layers:
            return "all"
        return count

    def _fewest_recomputed_layers(self, config: RunConfig, tokens: int) -> int:
        """Return the fewest recomputed layers with which this many tokens leave memory to spare, or else all."""
        for count in range(self.shape.layers):
            if self._has_room(config.with_train(recomputed_layers=count), tokens):
                return count
        return self.shape.layers

    def _repeated_share(self, config: RunConfig, layers: int, whole_step: int) -> float:
        """Return the share of its forward pass that a KTO step repeats: these layers, and the prompts not held."""
        held = self._fitting_tokens(config.with_train(recomputed_layers=layers))
        return layers / self.shape.layers + self.workload.prompt_share * max(1 - held / whole_step, 0)

    def cheapest_fix(self, config: RunConfig) -> list[Change] | None:
        """Return the cheapest changes with which the run fits, or None. `config` must still have its `auto`s."""
        axes = [[None, *options] for options in self._candidate_changes(config)]
        candidates = ([change for change in choice if change] for choice in itertools.product(*axes))
        for changes in sorted(filter(None, candidates), key=lambda changes: sum(change.cost for change in changes)):
            changed = _with_changes(config, changes)
            keys = {change.key for change in changes}
            cuts_rows = "data.max_length" in keys
            sizer = self
            if cuts_rows or "train.batch_size" in keys:
                sizer = replace(self, workload=self._bounded_workload(changed, cuts_rows=cuts_rows))

            # The smallest pack is enough to tell, because `auto` goes down to it.
            trial = changed
            if changed.train.pack_tokens == "auto" and changed.engine.name == "packed":
                smallest = sizer.workload.smallest_pack(changed)
                trial = _with_changes(changed, [Change("train.pack_tokens", smallest, 0)])
            if not sizer._fits_and_validates(trial, changed):
                continue

            # A shorter limit drops rows, which the default allows for only a few.
            if cuts_rows and config.data.overlong == "auto" and config.rl_method.row_kind != "text":
                changes.append(Change("data.overlong", "drop", 0))
            return changes + self.host_request(changed)
        return None

    def _fits_and_validates(self, trial: RunConfig, changed: RunConfig) -> bool:
        """True if `trial` fits in memory, and `changed` passes the rules."""
        try:
            fits = not (0 < self.available < self.estimate(trial).total or self.exceeds_machine(trial))
            if fits:
                validate(changed)
        except Refusal:
            return False
        return fits

    def _bounded_workload(self, config: RunConfig, *, cuts_rows: bool) -> Workload:
        """Return a workload without the sampled steps, which a new batch size or length limit makes invalid.

        With `cuts_rows`, its lengths are capped by the config's `data.max_length`.
        """
        workload = self.workload
        if not cuts_rows:
            return Workload(workload.longest_row, workload.longest_sequence)
        longest_allowed = Workload.from_config(config, None).longest_row
        return Workload(min(workload.longest_row, longest_allowed), config.data.max_length)

    def _candidate_changes(self, config: RunConfig) -> list[list[Change]]:
        """Return the changes that could save memory. Those in one list are alternatives."""
        options = [*self._slower_options(config), *self._lossy_options(config)]
        return [alternatives for alternatives in options if alternatives]

    def _slower_options(self, config: RunConfig) -> Iterator[list[Change]]:
        """Yield lists of alternative changes that save memory and cost only time."""
        train = config.train
        hardware = config.hardware
        is_trl = config.engine.name == "trl"
        if is_trl:
            share = local_batch_size(micro_batch_spec(config))
            sizes = [share // 2, share // 4, share // 8, 2, 1]
            yield [Change("engine.micro_batch", rows, cost) for cost, rows in enumerate(sizes, start=1) if rows]
        elif train.pack_tokens != "auto":
            yield [Change("train.pack_tokens", "auto", 1)]
        if config.holds_packs and train.held_tokens not in ("auto", 0):
            yield [Change("train.held_tokens", "auto", 1)]
        if isinstance(train.recomputed_layers, int):
            yield [Change("train.recomputed_layers", "auto", 2)]
        if config.adapter.trains_base and config.rl_method.uses_reference:
            yield [Change("precompute_reference", True, 1)]
        if not train.gradient_checkpointing:
            yield [Change("train.gradient_checkpointing", True, 4)]

        if hardware.world_size == 1:
            return
        if hardware.strategy != "fsdp":
            yield [Change("hardware.strategy", "fsdp", 3)]
        elif self.exceeds_machine(config):  # FSDP's first process holds the whole model on the host
            yield [Change("hardware.strategy", "ddp", 3)]
        if not is_trl:
            yield [Change("hardware.context_parallel", hardware.context_parallel * 2, 6)]
        if hardware.device == "cuda":
            yield [Change("hardware.cpu_offload", not hardware.cpu_offload, 12)]

    def _lossy_options(self, config: RunConfig) -> Iterator[list[Change]]:
        """Yield lists of alternative changes that save memory and alter what is learned."""
        train = config.train
        adapter = config.adapter
        if adapter.is_lora and self.shape.has_experts:
            yield [Change("adapter.experts", False, 24)]
        if adapter.trains_base and train.optimizer == "adamw":
            yield [Change("train.optimizer", "adamw_8bit", 16)]

        adapters = []
        if adapter.trains_base or adapter.has_magnitudes:
            adapters.append(Change("adapter.name", "lora", 40))
        if not (adapter.is_4bit or adapter.needs_gptq_base or adapter.tunes_prompt):
            adapters.append(Change("adapter.name", "qlora", 60))
        yield adapters

        if config.rl_method.row_kind == "prompts" and train.batch_size >= 8:
            yield [Change("train.batch_size", train.batch_size // 2**halvings, 30 + halvings) for halvings in (1, 2, 3)]

        rounded_up = 2 ** (self.workload.longest_sequence - 1).bit_length()
        lengths = []
        for halvings in (1, 2, 3):
            length = rounded_up // 2**halvings
            if length >= SHORTEST_MAX_LENGTH:
                lengths.append(Change("data.max_length", length, 100 + 70 * halvings))
        yield lengths


def _with_changes(config: RunConfig, changes: list[Change]) -> RunConfig:
    """Return a copy of the config with the changes made."""
    config = copy.copy(config)
    for change in changes:
        section, _, name = change.key.rpartition(".")
        if section:
            setattr(config, section, replace(getattr(config, section), **{name: change.value}))
        else:
            setattr(config, name, change.value)
    return config
