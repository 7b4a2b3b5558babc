"""Goes on with less memory when a step runs out of it, in a run of one process. engines/recovery.py does the rest."""

import logging
from dataclasses import dataclass, replace

import torch

from runner.engines.packed.plan import Planner, StepPlan
from runner.engines.packed.step import Stepper
from runner.methods.lists import can_split_lists
from runner.models.policy import recompute_layers
from runner.specs.engines import RecomputeSpec

log = logging.getLogger(__name__)


@dataclass
class ShrinkingPacks:
    """Repeats a step with less memory when the GPU runs out, which changes nothing but its speed."""

    stepper: Stepper
    planner: Planner
    recompute: RecomputeSpec
    may_shrink: bool  # otherwise running out of memory ends the run

    def __post_init__(self) -> None:
        """Start with the planned pack size and the configured activation checkpointing."""
        self._has_shrunk = False
        self._recomputes_less = self.recompute.is_partial

    def __call__(self, plan: StepPlan) -> dict[str, float]:
        """Return `Stepper.backward(plan)`. After running out of GPU memory, use less and retry, if that is allowed."""
        while True:
            if self._has_shrunk:
                plan = replace(self.planner.plan(plan.rows, training=True), counts=plan.counts)
            try:
                return self.stepper.backward(plan)
            except torch.OutOfMemoryError:
                if not (self.may_shrink and (self._can_shrink(plan) or self._recomputes_less)):
                    raise
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self.stepper.strategy.scorer.zero_grad()
            torch.cuda.empty_cache()
            measure = self._shrink(plan)
            log.warning("The GPU ran out of memory. The step is repeated, and the run goes on %s.", measure)

    def _can_shrink(self, plan: StepPlan) -> bool:
        """True if smaller packs, or fewer held ones, would lower the step's peak of memory."""
        if plan.held > 1 or any(pack.rows > 1 for pack in plan.packs):
            return True
        if can_split_lists(self.planner.method) and any(pack.pairs for pack in plan.packs):
            return True
        return any(len(long_list.packs) < long_list.answers for long_list in plan.long_lists)

    def _shrink(self, plan: StepPlan) -> str:
        """Reduce memory use by one notch, and return a description for the log.

        In order: recompute every layer, halve the tokens that wait for the statistic, and halve the pack size.
        """
        if self._recomputes_less:
            recompute_layers(self.stepper.strategy.scorer.model, None, reentrant=self.recompute.reentrant)
            self._recomputes_less = False
            return "recomputing every layer"
        self._has_shrunk = True
        if plan.held > 1:
            self.planner = replace(self.planner, held_tokens=plan.held_tokens // 2)
            return f"holding packs of {self.planner.held_tokens} tokens in all"
        tokens = min(self.planner.pack_tokens, max(map(len, [*plan.packs, *plan.part_packs]))) // 2
        self.planner = replace(self.planner, pack_tokens=tokens, held_tokens=0)
        return f"in packs of {tokens} tokens"
