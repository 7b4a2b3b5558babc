"""Stops a run whose importance weights, which correct for vLLM's probabilities, leave nearly no gradient."""

from collections.abc import Mapping

from runner.methods.grpo import DEFAULT_CORRECTION, GRPO, MEAN_WEIGHT
from runner.methods.online import OnlineMethod
from runner.rollout.limits import RolloutFailed

# Sound weights have a mean of 1, or of the probability that `top_p` keeps. This is the least share of that.
LEAST_SHARE = 0.1
# One small batch can have all its completions masked by chance, which must not end a long run.
PATIENCE_STEPS = 3


class CollapseWatch:
    """Follows the mean importance weight from step to step. It is equal on every process, so all stop together."""

    def __init__(self, method: OnlineMethod) -> None:
        self.method = method
        self.collapsed_steps = 0

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        """Raise `RolloutFailed` if the weights have been collapsed for several steps, or since the first one."""
        weight = metrics.get(MEAN_WEIGHT)
        if weight is None or not isinstance(self.method, GRPO):
            return
        if weight >= LEAST_SHARE * self.method.top_p:
            self.collapsed_steps = 0
            return
        self.collapsed_steps += 1
        if self.collapsed_steps >= min(PATIENCE_STEPS, step):
            raise RolloutFailed(
                f"The importance weights of vLLM's samples have collapsed: their mean is {weight:.2g} in step {step}, "
                f"where it should be near 1, so nearly no gradient is left. {_fix(self.method)}"
            )


def _fix(method: GRPO) -> str:
    if method.vllm_importance_sampling_mode == DEFAULT_CORRECTION:
        return (
            "Check that the server has the run's model and its latest weights, or sample with "
            "rollout.backend=native (engine.vllm.mode=none on the TRL engine)."
        )
    return (
        f"As it is, it would collapse again. Set rl_method.vllm_importance_sampling_mode={DEFAULT_CORRECTION} "
        "and a new output_dir. To keep what was learned before, give this run's newest checkpoint as init_from."
    )
