"""Chooses the attention backend, and checks the layout that the probe found against the run's settings."""

import logging

import torch

from runner.core.errors import Refusal
from runner.core.installation import install_command
from runner.scoring.mixers import missing_kernels
from runner.scoring.scorer import Scorer
from runner.specs.engines import FASTEST_ATTENTION, RecomputeSpec
from runner.specs.training import HardwareSpec
from runner_kernels.attention.flex import prefers_flex

log = logging.getLogger(__name__)


def attention_backend(attention: str, device: torch.device) -> str:
    """Resolve the `PackedSpec`'s `attention` setting to "sdpa" or "flex" for this device."""
    if attention != FASTEST_ATTENTION:
        return attention
    if device.type == "cuda" and prefers_flex(torch.cuda.get_device_capability(device)):
        return "flex"
    return "sdpa"


def check_layout(scorer: Scorer, attention: str, hardware: HardwareSpec, recompute: RecomputeSpec) -> None:
    """Log which layout the model got, and refuse the settings that cannot work with it."""
    layout = scorer.layout
    if hardware.context_parallel > 1 and (scorer.mixers or not layout.shared):
        why = f"runs {layout}"
        if layout.shared:
            why = "has recurrent or convolution layers"
        raise Refusal(f"This model {why}, so its rows cannot be split. Set hardware.context_parallel=1.")
    if layout.shared:
        log.info("Layout: %s, with %s attention.", layout, scorer.backend)
    else:
        log.warning("This model cannot take packs, so it runs %s.", layout)
        if attention == "flex":
            log.warning("model.attention=flex has no effect: this model uses its own attention.")
        if recompute.is_reentrant and hardware.world_size > 1:
            raise Refusal(
                "With one sequence at a time, reentrant checkpointing would hand each gradient to the other processes "
                "once for every sequence. Set train.use_reentrant=false."
            )

    if scorer.device.type != "cuda":
        return
    missing = missing_kernels(scorer.mixers)
    if missing:
        log.warning(
            "This model's recurrent or convolution layers run in plain PyTorch, which is much slower. "
            "For their GPU kernels, run: %s",
            install_command("--no-build-isolation", *missing),
        )
