"""Repeats a step in smaller packs when the GPU runs out of memory, which changes nothing but its speed."""

import logging
from dataclasses import dataclass, replace

import torch

from runner.engines.packed.plan import Planner, StepPlan
from runner.engines.packed.step import Stepper
from runner.models.policy import recompute_layers
from runner.specs.engines import RecomputeSpec

log = logging.getLogger(__name__)


@dataclass
class ShrinkingPacks:
    """Takes a step's passes, with ever less memory until they fit."""

    stepper: Stepper
    planner: Planner
    recompute: RecomputeSpec
    may_shrink: bool  # otherwise running out of memory ends the run

    def __post_init__(self) -> None:
        self._has_shrunk = False
        self._recomputes_less = self.recompute.is_partial

    def __call__(self, plan: StepPlan) -> dict[str, float]:
        """`Stepper.backward`, with the pack size that has fitted so far."""
        while True:
            if self._has_shrunk:
                plan = replace(self.planner.plan(plan.rows, training=True), counts=plan.counts)
            try:
                return self.stepper.backward(plan)
            except torch.OutOfMemoryError:
                can_shrink = plan.held > 1 or any(pack.rows > 1 for pack in plan.packs)
                if not (self.may_shrink and (can_shrink or self._recomputes_less)):
                    raise
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self.stepper.strategy.scorer.zero_grad()
            torch.cuda.empty_cache()
            log.warning("The GPU ran out of memory. The step is repeated, and the run goes on %s.", self._shrink(plan))

    def _shrink(self, plan: StepPlan) -> str:
        if self._recomputes_less:
            recompute_layers(self.stepper.strategy.scorer.model, None, reentrant=self.recompute.reentrant)
            self._recomputes_less = False
            return "recomputing every layer"
        self._has_shrunk = True
        if plan.held > 1:
            self.planner = replace(self.planner, held_tokens=sum(map(len, plan.packs[: plan.held])) // 2)
            return f"holding packs of {self.planner.held_tokens} tokens in all"
        tokens = min(self.planner.pack_tokens, max(map(len, plan.packs))) // 2
        self.planner = replace(self.planner, pack_tokens=tokens, held_tokens=0)
        return f"in packs of {tokens} tokens"
