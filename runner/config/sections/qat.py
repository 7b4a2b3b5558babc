"""The `qat` section: quantization-aware training."""

from dataclasses import dataclass

from runner.core.options import option


@dataclass(kw_only=True)
class QatConfig:
    """The rounding that training simulates, and the step from which it does."""

    enabled: bool = False
    start_step: int = option(1, at_least=1)  # the first step with fake quantization
    weights: str = option("int4", choices=("int4", "int8"))
    activations: str = option("int8", choices=("int8", "none"))
    group_size: int = option(32, at_least=1)  # weights that share a scale
