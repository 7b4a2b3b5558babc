"""Chooses the pack size, and finds the cheapest overrides with which a run would fit."""

import copy
import itertools
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any

from runner.check.memory.estimate import Estimate, estimate
from runner.check.memory.workload import PassSize, Workload
from runner.check.validate import validate
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.engines.trl.rounds import share_of_step
from runner.models.shape import ModelShape
from runner.specs.from_config import micro_batch_spec

# A CPU gains nothing from long packs; a GPU needs them to keep busy.
PREFERRED_PACK_TOKENS = {"cpu": 1024, "cuda": 16384}
# How much of the memory `auto` may plan to fill. Other programs share a CPU's.
AUTO_SHARE = {"cpu": 0.6, "cuda": 0.9}
# And how much to fill with activations that could be computed again. A miss here would end a run that had room.
SPARE_SHARE = {"cpu": 0.5, "cuda": 0.8}
SHORTEST_MAX_LENGTH = 256


def default_pack_tokens(config: RunConfig, workload: Workload) -> int:
    return max(workload.longest_row, PREFERRED_PACK_TOKENS[config.hardware.device])


@dataclass(frozen=True)
class Change:
    key: str
    value: Any
    cost: int  # below 16 it costs time only; from there it changes what is learned

    def __str__(self) -> str:
        return f"{self.key.removesuffix('.name')}={str(self.value).lower()}"


@dataclass(frozen=True)
class Sizer:
    shape: ModelShape
    workload: Workload
    available: float  # bytes for one process; 0: not known
    beside: float = 0

    def resolved(self, config: RunConfig) -> RunConfig:
        """With a value for each `auto` that applies. Each has the memory that those before it leave."""
        if config.train.pack_tokens == "auto" and config.engine.name == "packed":
            config = _with_train(config, pack_tokens=self._auto_pack_tokens(config))
        if config.train.held_tokens == "auto" and config.holds_packs:
            config = _with_train(config, held_tokens=self._auto_held_tokens(config))
        if config.train.recomputed_layers == "auto" and config.chooses_recomputed_layers:
            config = _with_train(config, recomputed_layers=self._auto_recomputed_layers(config))
        return config

    def estimate(self, config: RunConfig) -> Estimate:
        config = self.resolved(config)
        return estimate(config, self.shape, self.workload, self.workload.largest_pass(config), self.beside)

    def _auto_pack_tokens(self, config: RunConfig) -> int:
        device, workload = config.hardware.device, self.workload
        preferred = PREFERRED_PACK_TOKENS[device] * config.hardware.context_parallel
        if not self.available:
            return default_pack_tokens(config, workload)

        def total(tokens: int) -> float:
            return estimate(config, self.shape, workload, PassSize(tokens, 0), self.beside).total

        # The estimate is linear in the tokens, but for the parts that take turns.
        whole_step = workload.whole_step(config)
        fitting = bisect_right(range(1, max(preferred, whole_step) + 1), AUTO_SHARE[device] * self.available, key=total)
        if config.rl_method.has_statistic:  # one pack a step spares KTO a second pass over its prompts
            unlimited = replace(config, train=replace(config.train, pack_tokens=whole_step))
            if workload.largest_pass(unlimited).tokens <= fitting:
                return max(workload.longest_row, min(max(whole_step, preferred), fitting))
        tokens = min(preferred, fitting)
        if device == "cuda" and tokens:  # FlexAttention pads to a power of two
            tokens = 1 << (tokens.bit_length() - 1)
        return max(workload.longest_row, tokens)

    def _has_room(self, config: RunConfig, tokens: int) -> bool:
        total = estimate(config, self.shape, self.workload, PassSize(tokens, 0), self.beside).total
        return total <= SPARE_SHARE[config.hardware.device] * self.available

    def _auto_held_tokens(self, config: RunConfig) -> int:
        sizes = range(1, self.workload.whole_step(config) + 1)
        fitting = bisect_right(sizes, False, key=lambda tokens: not self._has_room(config, tokens))
        return fitting if fitting > int(config.train.pack_tokens) else 0

    def _auto_recomputed_layers(self, config: RunConfig) -> int | str:
        held = int(config.train.held_tokens) if config.holds_packs else 0
        tokens = min(max(int(config.train.pack_tokens), held), self.workload.whole_step(config))
        counts = range(self.shape.layers)
        return next((n for n in counts if self._has_room(_with_train(config, recomputed_layers=n), tokens)), "all")

    def cheapest_fix(self, config: RunConfig) -> list[Change] | None:
        """`config` is as the user gave it, with `auto` still open."""
        axes = [[None, *options] for options in self._options(config)]
        choices = ([change for change in choice if change] for choice in itertools.product(*axes))
        for changes in sorted(filter(None, choices), key=lambda changes: sum(change.cost for change in changes)):
            changed, sizer = _with(config, changes), self
            if shorter := {"data.max_length", "train.batch_size"} & {change.key for change in changes}:
                sizer = replace(self, workload=self._bounded(changed, cuts_rows="data.max_length" in shorter))
            # The smallest pack is enough to tell, because `auto` goes down to it.
            trial = changed
            if changed.train.pack_tokens == "auto" and changed.engine.name == "packed":
                trial = _with(changed, [Change("train.pack_tokens", sizer.workload.longest_row, 0)])
            if not sizer._works(trial, changed):
                continue
            # A shorter limit drops rows, which the default allows for only a few.
            if "data.max_length" in shorter and config.data.overlong == "auto" and config.rl_method.row_kind != "text":
                changes.append(Change("data.overlong", "drop", 0))
            return changes
        return None

    def _works(self, trial: RunConfig, changed: RunConfig) -> bool:
        try:
            fits = self.estimate(trial).total <= self.available
            if fits:
                validate(changed)
        except Refusal:
            return False
        return fits

    def _bounded(self, config: RunConfig, *, cuts_rows: bool) -> Workload:
        workload, limit = self.workload, config.data.max_length
        if not cuts_rows:
            return Workload(workload.longest_row, workload.longest_sequence)
        return Workload(min(workload.longest_row, Workload.of(config, None).longest_row), limit)

    def _options(self, config: RunConfig) -> list[list[Change]]:
        """Each list holds alternatives."""
        train, hardware, adapter, method = config.train, config.hardware, config.adapter, config.rl_method
        is_full, is_shared, is_trl = adapter.trains_base, hardware.world_size > 1, config.engine.name == "trl"
        can_quantize = not (adapter.is_4bit or adapter.needs_gptq_base or adapter.tunes_prompt)
        halves = [(share_of_step(micro_batch_spec(config)) >> shift, shift) for shift in (1, 2, 3)] + [(2, 4), (1, 5)]
        lengths = [(1 << (self.workload.longest_sequence - 1).bit_length() >> shift, shift) for shift in (1, 2, 3)]
        options = [
            [Change("train.pack_tokens", "auto", 1)] * (not is_trl and train.pack_tokens != "auto"),
            [Change("engine.micro_batch", rows, cost) for rows, cost in halves if is_trl and rows],
            [Change("train.held_tokens", "auto", 1)] * (config.holds_packs and train.held_tokens not in ("auto", 0)),
            [Change("train.recomputed_layers", "auto", 2)] * isinstance(train.recomputed_layers, int),
            [Change("precompute_reference", True, 1)] * (is_full and method.uses_reference),
            [Change("train.gradient_checkpointing", True, 4)] * (not train.gradient_checkpointing),
            [Change("hardware.strategy", "fsdp", 3)] * (is_shared and hardware.strategy in ("ddp", "zero2")),
            [Change("hardware.context_parallel", hardware.context_parallel * 2, 6)] * (is_shared and not is_trl),
            [Change("hardware.cpu_offload", True, 12)] * (is_shared and hardware.device == "cuda"),
            [Change("adapter.experts", False, 24)] * (adapter.is_lora and self.shape.has_experts),
            [Change("train.optimizer", "adamw_8bit", 16)] * (is_full and train.optimizer == "adamw"),
            [Change("adapter.name", "lora", 40)] * (is_full or adapter.has_magnitudes)
            + [Change("adapter.name", "qlora", 60)] * can_quantize,
            [Change("train.batch_size", train.batch_size >> shift, 30 + shift) for shift in (1, 2, 3)]
            * (method.row_kind == "prompts" and train.batch_size >= 8),
            [Change("data.max_length", n, 100 + 70 * shift) for n, shift in lengths if n >= SHORTEST_MAX_LENGTH],
        ]
        return [alternatives for alternatives in options if alternatives]


def _with_train(config: RunConfig, **values: Any) -> RunConfig:
    return replace(config, train=replace(config.train, **values))


def _with(config: RunConfig, changes: list[Change]) -> RunConfig:
    config = copy.copy(config)
    for change in changes:
        section, _, name = change.key.rpartition(".")
        if section:
            setattr(config, section, replace(getattr(config, section), **{name: change.value}))
        else:
            setattr(config, name, change.value)
    return config
