"""Rules on DPO's choice of loss."""

from collections.abc import Iterator

from runner.check.rules.base import rule
from runner.check.rules.values import without_effect
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.methods.dpo import DPO
from runner.methods.dpo_losses import BY_MICRO_BATCH, SMOOTHED


@rule("dpo-loss")
def dpo_loss(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """DPO's `loss_type` does not go with its weights, its label smoothing, `discopop_tau` or the engine."""
    method = config.rl_method
    if not isinstance(method, DPO):
        return
    names = method.loss_types
    weights = method.loss_weights
    if not names or not all(isinstance(name, str) for name in names):
        yield Problem(f"rl_method.loss_type={method.loss_type} names no loss.", "rl_method.loss_type=sigmoid")
        return
    if weights is not None and (len(weights) != len(names) or not any(weights)):
        yield Problem(
            f"rl_method.loss_weights needs one weight for each of the {len(names)} losses, and not all 0.",
            f"rl_method.loss_weights=[{','.join('1' * len(names))}]",
        )
    if "exo_pair" in names and not method.label_smoothing:
        yield Problem("exo_pair is infinite without label smoothing.", "rl_method.label_smoothing=0.001")
    why = f"with rl_method.loss_type={method.loss_type}"
    if not set(names) & set(SMOOTHED):
        yield from without_effect("rl_method.", method, ["label_smoothing"], why, "rl_method.loss_type=robust")
    if "discopop" not in names:
        yield from without_effect("rl_method.", method, ["discopop_tau"], why, "rl_method.loss_type=discopop")
    if config.engine.name == "trl":
        return
    for name in set(names) & set(BY_MICRO_BATCH):
        yield Problem(
            f"{name} sorts the pairs of a micro-batch, so its value would depend on how a step is packed.",
            "engine=trl, or another rl_method.loss_type",
        )
