"""Rules on models whose layers do more than attend, each by itself, to the tokens before."""

import re
from collections.abc import Iterator

from runner.check.rules.base import Fact, rule
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig

_CONVOLUTION_KEY = r"conv_kernel|d_conv|conv_L_cache|conv1d_width"


@rule("context-parallel-recurrent", needs=Fact.MODEL)
def context_parallel_recurrent(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`hardware.context_parallel` is set for a model with recurrent or convolution layers."""
    model = facts.model or {}
    kinds = model.get("layer_types") or model.get("layers_block_type")
    if isinstance(kinds, list):
        has_state = bool({"linear_attention", "conv", "mamba", "hybrid"} & set(map(str, kinds)))
    else:
        has_state = any(re.search(_CONVOLUTION_KEY, key) for key in model)
    if config.hardware.context_parallel > 1 and has_state:
        yield Problem(
            f"{config.model.path} has recurrent or convolution layers, which need a whole sequence on one process.",
            "hardware.context_parallel=1",
        )


@rule("reentrant-shared-key-values", needs=Fact.MODEL)
def reentrant_shared_key_values(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Reentrant checkpointing is used with a model whose layers share keys and values, as Gemma 4's do."""
    is_reentrant = config.train.gradient_checkpointing and config.train.use_reentrant
    if is_reentrant and (facts.model or {}).get("num_kv_shared_layers"):
        yield Problem(
            f"Layers of {config.model.path} share keys and values, whose gradient reentrant checkpointing would lose.",
            "train.use_reentrant=false",
        )
