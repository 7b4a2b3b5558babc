"""Gives the NLL term of a loss on pairs its own weight in each pass of a step of lists.

A pass is weighted by its share of the step's pairs, but the NLL term is a mean over tokens. Lists of different sizes
cannot share a pass, so `MicroBatch.nll_factor` multiplies that term, to give it the share of the tokens instead.
"""

from typing import Any

from transformers import Trainer

from runner.engines.trl.feed import MicroBatch

NLL_OUTPUT = 4  # the NLL's index in what `concatenated_forward` returns


class WeightedSftLoss(Trainer):
    """Weights the NLL term of DPOTrainer, which is its loss type `sft`."""

    current_pass: MicroBatch
    loss_types: list[str]
    loss_weights: list[float]

    def compute_loss(self, *arguments: Any, **options: Any) -> Any:
        """Return the trainer's loss, with the weight of `sft` multiplied by the pass's factor."""
        configured = self.loss_weights
        self.loss_weights = list(configured)
        for index, loss_type in enumerate(self.loss_types):
            if loss_type == "sft":
                self.loss_weights[index] *= self.current_pass.nll_factor
        try:
            return super().compute_loss(*arguments, **options)
        finally:
            self.loss_weights = configured


class WeightedNllOutput(Trainer):
    """Weights the NLL term of CPOTrainer and ORPOTrainer, which their forward pass returns."""

    current_pass: MicroBatch

    def concatenated_forward(self, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        """Return the trainer's outputs, with the NLL multiplied by the pass's factor."""
        outputs = list(super().concatenated_forward(*arguments, **options))
        outputs[NLL_OUTPUT] = outputs[NLL_OUTPUT] * self.current_pass.nll_factor
        return tuple(outputs)


NLL_WEIGHTING: dict[str, type] = {"DPO": WeightedSftLoss, "CPO": WeightedNllOutput, "ORPO": WeightedNllOutput}
