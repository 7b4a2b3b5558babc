"""What a run makes of its GPU and of the layout that the probe found for its model."""

import logging

import torch

from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.scoring.mixers import missing_kernels
from runner.scoring.scorer import Scorer
from runner_kernels.attention.gpus import prefers_flex

log = logging.getLogger(__name__)


def attention_backend(config: RunConfig, device: torch.device) -> str:
    if config.model.attention != "auto":
        return config.model.attention
    can_flex = device.type == "cuda" and not config.model.keep_dropout
    return "flex" if can_flex and prefers_flex(torch.cuda.get_device_capability(device)) else "sdpa"


def settle_layout(config: RunConfig, scorer: Scorer) -> None:
    """Says which layout the model got, and refuses the settings that cannot work with it."""
    layout, hardware = scorer.layout, config.hardware
    if hardware.context_parallel > 1 and (scorer.mixers or not layout.shared):
        why = "has recurrent or convolution layers" if layout.shared else f"runs {layout}"
        raise Refusal(f"This model {why}, so its rows cannot be split. Set hardware.context_parallel=1.")
    if layout.shared:
        log.info("Layout: %s, with %s attention.", layout, scorer.backend)
    else:
        log.warning("This model cannot take packs, so it runs %s.", layout)
        if config.model.attention == "flex":
            log.warning("model.attention=flex has no effect: this model uses its own attention.")
        is_reentrant = config.train.gradient_checkpointing and config.train.use_reentrant
        if is_reentrant and hardware.world_size > 1:
            raise Refusal(
                "With one sequence at a time, reentrant checkpointing would hand each gradient to the other processes "
                "once for every sequence. Set train.use_reentrant=false."
            )
    if scorer.device.type == "cuda" and (missing := missing_kernels(scorer.mixers)):
        log.warning(
            "This model's recurrent or convolution layers run in plain PyTorch, which is much slower. "
            "For their GPU kernels: pip install --no-build-isolation %s (all are in the extra `hybrid`)",
            " ".join(missing),
        )
